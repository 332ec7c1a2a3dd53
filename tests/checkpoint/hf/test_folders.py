"""The many ways in which a model folder holds its tensors, and what is never run from one."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import tiny
from helpers.foreign_models import edit_json, edit_tensors, expected_logits, logits_of
from helpers.support import EAGER_TO_END, PARIS, SMOL, assert_refused, greedy, qspec, relative_error
from safetensors.torch import load_file, save_file

from qspec_llm import LLM
from qspec_llm.api.loading import cached_checkpoint, load_model, locate, open_model
from qspec_llm.core.errors import InputError, ModelError


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def shards(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="400KB")
    return sorted(folder.glob("model-*.safetensors"))


def test_shards_and_a_stray_file_give_the_same_result(tiny_model, folder, shards):
    assert len(shards) > 2
    stray = {name: 2 * tensor for name, tensor in load_file(shards[0]).items()}
    save_file(stray, folder / "consolidated.safetensors")
    found, expected = (logits_of(open_model(str(path))) for path in (folder, tiny_model))
    assert np.array_equal(found, expected)


def test_a_missing_shard_is_named(folder, shards):
    shards[1].unlink()
    with pytest.raises(ModelError, match=f"{shards[1].name} is missing"):
        LLM(folder)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_cut_file_is_named(folder, shards, kept):
    shards[1].write_bytes(shards[1].read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{shards[1].name} is cut short"):
        LLM(folder)


def test_an_index_cannot_name_a_file_outside_the_folder(folder, shards):
    edit_json(folder / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    with pytest.raises(ModelError, match="not a plain file name"):
        LLM(folder)


@pytest.mark.parametrize("stored", ["twice", "as the head alone", "with other values"])
def test_a_tied_head(tmp_path, stored):
    model = tiny.save_model(tmp_path, tie_word_embeddings=True)

    def change(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if stored == "as the head alone":
            del tensors["model.embed_tokens.weight"]
        elif stored == "with other values":
            tensors["lm_head.weight"][-1] *= 5

    edit_tensors(tmp_path, change)
    if stored == "with other values":
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    source = open_model(str(tmp_path))
    assert source.config["tie_word_embeddings"] == (stored != "with other values")
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3


@pytest.mark.slow
def test_a_group_that_does_not_divide_the_width_is_refused_with_those_that_do(tmp_path):
    result = qspec("quantize", SMOL, "-o", tmp_path / "out", "--group-size", 128)
    assert_refused(result, 128, 576, "32, 64, 96, 192")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_activations_past_the_range_of_16_bit_floats_give_the_same_answer(tmp_path, smol_off):
    open_model(SMOL)
    source = locate(SMOL)
    folder = shutil.copytree(source, tmp_path / "model")

    def change(tensors):
        tensors["model.layers.11.mlp.up_proj.weight"] *= 32
        tensors["model.layers.11.mlp.down_proj.weight"] /= 32

    edit_tensors(folder, change)
    found, expected = (logits_of(open_model(str(path))) for path in (folder, source))
    assert relative_error(found, expected) < 1e-3
    llm = LLM(folder, draft="a4", kv_cache_tokens=256)
    params = greedy(8, logit_bias=EAGER_TO_END)  # Whether it ends there is otherwise a near tie.
    answer, usual = (m.chat(PARIS, params)[0].outputs[0].text for m in (llm, smol_off))
    assert answer == usual
    assert answer.startswith("The capital of France is Paris")
    assert llm.stats().accepted > 0


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickles_and_code_are_never_run(folder, tmp_path):
    mark = tmp_path / "ran"
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch(mark)))
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')\n")
    classes = ("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer")
    for file in ("config.json", "tokenizer_config.json"):
        edit_json(folder / file, auto_map=dict.fromkeys(classes, "custom.Thing"))
    assert LLM(folder, kv_cache_tokens=64).generate("a", greedy(2))[0].outputs[0].token_ids

    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"only from safetensors.*pytorch_model\.bin"):
        LLM(folder)
    with pytest.raises(ModelError, match="name the folder"):
        LLM(folder / "pytorch_model.bin")
    assert not mark.exists()


def test_a_template_cannot_reach_python(folder, tmp_path):
    mark = tmp_path / "ran"
    reach = f"{{{{ raise_exception.__globals__.__builtins__.open({str(mark)!r}, 'w') }}}}"
    (folder / "chat_template.jinja").write_text(reach)
    with pytest.raises(InputError, match="unsafe"):
        LLM(folder, kv_cache_tokens=64).chat(PARIS)
    assert not mark.exists()


@pytest.mark.parametrize(
    ("rest", "cause"),
    [("a model", "is missing"), ("nothing", "no base"), ("a checkpoint", "already quantized")],
)
def test_an_adapter_is_never_passed_over(folder, tiny_model, tmp_path, rest, cause):
    if rest == "nothing":
        (folder := tmp_path / "alone").mkdir()
    elif rest == "a checkpoint":
        load_model(str(tiny_model))
        folder = shutil.copytree(cached_checkpoint(str(tiny_model)), tmp_path / "checkpoint")
    edit_json(folder / "adapter_config.json", peft_type="LORA", r=8)
    with pytest.raises(ModelError, match=cause):
        LLM(folder)


def test_an_adapter_among_the_weights_is_refused(folder):
    name = "model.layers.0.self_attn.q_proj.lora_A.default.weight"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(8, 128)}))
    with pytest.raises(ModelError, match=f"adapter.*{name}"):
        LLM(folder)


def test_the_config_may_name_the_weights(folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].mul_(-1))
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert relative_error(logits_of(open_model(str(folder))), expected_logits(model)) < 2e-3


@pytest.mark.parametrize(
    ("name", "value", "reported"),
    [
        ("model.layers.0.self_attn.q_proj.bias", 1.0, True),
        ("model.layers.0.self_attn.inner_norm.weight", 1.0, True),
        ("model.layers.0.self_attn.q_proj.bias", 0.0, False),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", 1.0, False),
    ],
)
def test_a_tensor_that_is_left_out_is_named(folder, caplog, name, value, reported):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.full((128,), value)}))
    open_model(str(folder))
    assert (name in caplog.text) == reported


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_an_editor_saved_give_the_same_model(folder, tiny_model, encoding):
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text(), encoding)
    found, expected = open_model(str(folder)), open_model(str(tiny_model))
    assert (found.config, found.text) == (expected.config, expected.text)


def test_a_config_that_the_tensors_do_not_bear_out_is_refused_on_opening(folder):
    honest = json.loads((folder / "config.json").read_text())
    for field, value in (
        ("vocab_size", 2**22),
        ("intermediate_size", 2**22),
        ("num_hidden_layers", 999),
    ):
        (folder / "config.json").write_text(json.dumps(honest | {field: value}))
        with pytest.raises(ModelError, match=r"model\.safetensors"):
            open_model(str(folder))
