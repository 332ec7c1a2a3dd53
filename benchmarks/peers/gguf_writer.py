"""Writes GGUF files for timing llama.cpp: SmolLM2 in 16 bits, or any shape with random weights."""

import json
import math
import re
from dataclasses import replace

import gguf
import numpy as np

from benchmarks.peers.gguf_fields import ARCHITECTURES, attentions, describe
from benchmarks.peers.random_blocks import random_blocks
from qspec_llm.api.loading import open_model
from qspec_llm.checkpoint.gguf import families as gguf_families
from qspec_llm.checkpoint.gguf.names import LAYER_TABLE, stored_name
from qspec_llm.models import build_program

Type = gguf.GGMLQuantizationType


def add_tokenizer(writer, config, text):
    tokenizer = json.loads(text.tokenizer_json)
    tokens = [token for token, _ in sorted(tokenizer["model"]["vocab"].items(), key=lambda e: e[1])]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(merges if isinstance(merges[0], str) else list(map(" ".join, merges)))
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(text.chat_template)


def write_gguf(model_id, path):
    model = open_model(model_id)
    program = build_program(model.config)
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    describe(writer, model.config, program)
    add_tokenizer(writer, model.config, model.text)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, program.layers)
    for name, shape in program.matrices().items():
        weights = model.weights.matrix(name, shape).dequantize().astype(np.float16)
        if name.endswith(("q_proj", "k_proj")):
            # llama.cpp rotates neighbouring dimensions of a head, not its two halves.
            order = (
                np.arange(shape[0]).reshape(-1, 2, program.caches[0].head_dim // 2).swapaxes(1, 2)
            )
            weights = weights[order.ravel()]
        writer.add_tensor(f"{names.get_name(name)}.weight", weights)
    for name, length in program.vectors().items():
        vector = model.weights.vector(name, length)
        writer.add_tensor(f"{names.get_name(name.removesuffix('.weight'))}.weight", vector)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def stored_shapes(program, architecture):
    """Gives each tensor's shape by its name in the file. Experts are stacked, and tables whole."""
    own, shapes = gguf_families.ARCHITECTURES[architecture].names, {}
    for name, (outputs, inputs) in program.matrices().items():
        stored = stored_name(f"{name}.weight", program.layers, own)
        if stored.module == LAYER_TABLE:
            shapes[str(stored)] = (program.vocab, inputs)
        elif stored.number is not None:
            shapes[str(stored)] = (stored.number + 1, outputs, inputs)
        else:
            shapes[str(stored)] = (outputs, inputs) if outputs > 1 else (inputs,)
    for name, length in program.vectors().items():
        stored = stored_name(name, program.layers, own)
        is_taps = stored.module == "ssm_conv1d"
        shapes[str(stored)] = (
            (program.states[0].channels, program.states[0].taps) if is_taps else (length,)
        )
        if stored.module in ("shortconv.conv", "ple_conv1d"):
            shapes[str(stored)] = (program.widths[0], length // program.widths[0])
        elif stored.number is not None:
            shapes[str(stored)] = (stored.number + 1, length)
    shapes |= {f"{LAYER_TABLE}.weight": table.shape for table in program.ngram_tables}
    if architecture in ("gemma4", "lfm3"):
        shapes["rope_freqs.weight"] = (program.caches[attentions(program)[-1].cache].head_dim // 2,)
    return shapes


def stored_type(name, shape, tied):
    if len(shape) == 1 or name.endswith(".bias") or re.search(r"gate_inp|conv1d|conv\.conv", name):
        return Type.F32
    if name == "per_layer_model_proj.weight":
        return Type.F16
    if name == "output.weight" or (tied and name.endswith("token_embd.weight")):
        return Type.Q8_0 if shape[-1] % 256 else Type.Q6_K
    return Type.Q4_0


def random_tensor(name, shape, kind, random):
    """Rows keep the size of their inputs, so no value overflows or vanishes."""
    if name.endswith("ssm_a"):
        return np.full(shape, -0.1, np.float32)
    if name == "rope_freqs.weight":
        return np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30).astype(np.float32)
    if len(shape) == 1 and "shexp" not in name:
        return np.full(shape, 0 if name.endswith(".bias") else 1, np.float32)
    if kind in (Type.F32, Type.F16):
        values = random.standard_normal(shape, np.float32) / math.sqrt(shape[-1])
        return values.astype(np.float32 if kind == Type.F32 else np.float16)
    count = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
    blocks = random_blocks(kind, 1 / math.sqrt(shape[-1]))
    return np.resize(
        np.roll(blocks, random.integers(len(blocks)), axis=0), (count, blocks.shape[1])
    )


def write_random_gguf(config, path, type_of=stored_type, text=None):
    """By default its types are those of llama.cpp's Q4_0, and it has no tokenizer or MTP head."""
    program = replace(build_program(config), head=None)
    architecture = ARCHITECTURES[config["model_type"].removesuffix("_text")]
    shapes = stored_shapes(program, architecture)
    kinds = {n: type_of(n, shape, "output.weight" not in shapes) for n, shape in shapes.items()}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    if text:
        add_tokenizer(writer, config, text)
    else:
        writer.add_tokenizer_model("none")
    describe(writer, config, program)
    for name, shape in shapes.items():
        stored = gguf.quant_shape_to_byte_shape(shape, kinds[name])
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.write_tensor_data(random_tensor(name, shape, kinds[name], random))
    writer.close()
