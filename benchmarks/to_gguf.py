"""Writes a SmolLM2 model as a 16-bit GGUF file, the input of llama.cpp's quantizer."""

import json
import sys

import gguf
import numpy as np

from qspec_llm.api.loading import open_model
from qspec_llm.models import build_program


def describe(writer, config, program):
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(program.vocab)
    writer.add_context_length(program.max_positions)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(program.layers)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(program.caches[0].kv_heads)
    writer.add_layer_norm_rms_eps(program.eps)
    writer.add_rope_dimension_count(program.caches[0].head_dim)
    writer.add_rope_freq_base(config["rope_theta"])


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


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
