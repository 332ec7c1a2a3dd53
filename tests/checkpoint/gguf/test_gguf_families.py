"""GGUF files of the families with experts, recurrent layers or several kinds of attention."""

import functools
import itertools

import gguf
import numpy as np
import pytest
from helpers import tiny
from helpers.families import FAMILIES
from helpers.foreign_models import expected_logits, info_report, logits_of
from helpers.gguf_families import add_draft_head, save_family
from helpers.gguf_runs import random_blocks
from helpers.support import PARIS, answers, greedy, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st

from qspec_llm import LLM
from qspec_llm.api.loading import load_model, open_model
from qspec_llm.backends import open_backend
from qspec_llm.checkpoint.gguf.blocks import EXACT
from qspec_llm.checkpoint.gguf.file import GgufFile, open_gguf
from qspec_llm.checkpoint.gguf.model import GgufWeights, gguf_config, read_gguf
from qspec_llm.core import matrix
from qspec_llm.core.errors import ModelError
from qspec_llm.models import build_program

CHANGES = {
    "smollm3": {},
    "granite": {},
    "granitemoe": {},
    "qwen3_moe": {},
    "qwen3_5": {"linear_num_value_heads": 6},  # With two to a key head, a swap is its own inverse.
    "qwen3_5_moe": {},
    # Its files give neither the pattern of windows nor the scale of attention.
    "gemma3": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
    "gemma4-small": {},
    "gemma4-experts": {"global_head_dim": 64},
    "gemma4_unified": {"global_head_dim": 64},
    "ministral3": {},
    "qwen2": {},
    "qwen3": {},
    "gpt_oss": {},
    "lfm2": {},
    "lfm2_moe": {},
    "lfm3": {},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(family):
        """The folder, the model, and a function that writes it as GGUF."""
        folder, (kind, config) = tmp_path_factory.mktemp(family), FAMILIES[family]
        model = tiny.save_model(folder, kind, **config | CHANGES[family])
        head = add_draft_head(folder, model) if "qwen3_5" in kind else None
        return folder, model, functools.partial(save_family, model=model, head=head)

    return make


@pytest.fixture(autouse=True)
def three_table_parts(monkeypatch):
    monkeypatch.setattr(matrix, "PART_WEIGHTS", 128 * 150)


@pytest.mark.parametrize("family", CHANGES)
def test_logits_match_transformers(made, family, tmp_path, caplog):
    _, model, save = made(family)
    source = open_model(str(save(tmp_path / "m.gguf")))
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("family", CHANGES)
def test_every_tensor_is_the_folders(made, family, merged, tmp_path):
    """The draft head's too, on which no logit depends."""
    folder, _, save = made(family)
    ours, theirs = (
        open_model(str(save(tmp_path / "m.gguf", merged=merged))),
        open_model(str(folder)),
    )
    program = build_program(ours.config)
    assert program.matrices() == build_program(theirs.config).matrices()
    for name, shape in program.matrices().items():
        assert np.array_equal(*(m.weights.matrix(name, shape).dequantize() for m in (ours, theirs)))
    for name, length in program.vectors().items():
        assert np.allclose(*(m.weights.vector(name, length) for m in (ours, theirs)), atol=1e-6)


@pytest.mark.parametrize(
    "family", ["granitemoe", "qwen3_5", "qwen3_5_moe", "gemma4-small", "gpt_oss", "lfm2_moe"]
)
def test_quantized_values_are_unchanged(made, family, tmp_path, caplog):
    def round_trip(fields, tensors):
        for tensor in gguf.GGUFReader(path).tensors:
            tensors[tensor.name] = gguf.dequantize(tensor.data, tensor.tensor_type)

    save = functools.partial(made(family)[2], merged=True)
    path = save(tmp_path / "q.gguf", kind="Q4_0")
    ours, floats = (
        load_model(str(path)),
        open_model(str(save(tmp_path / "f.gguf", edit=round_trip))),
    )
    program = build_program(ours.config)
    for name, shape in program.matrices().items():
        assert np.array_equal(*(m.weights.matrix(name, shape).dequantize() for m in (ours, floats)))
    assert "converting" not in caplog.text
    assert relative_error(logits_of(ours), logits_of(floats)) < 0.1
    loaded = open_backend("reference", program, ours.weights, 1).weight_bytes
    assert info_report(path)["model"]["weight_bytes"] == pytest.approx(loaded, rel=0.01)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
WIDE_EXPERTS = {"moe_intermediate_size": 256, "num_experts": 2, "num_hidden_layers": 2}
WIDE_FAMILIES = {
    "granite": {"attention_bias": False, "mlp_bias": False},
    "qwen3_5_moe": WIDE_EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "linear_value_head_dim": 128}
    | {"linear_num_value_heads": 6, "shared_expert_intermediate_size": 256},
    "gemma4-small": {"head_dim": 64, "hidden_size_per_layer_input": 256},
}


@pytest.mark.parametrize("family", WIDE_FAMILIES)
def test_mixed_types_keep_their_values_wherever_rows_and_columns_move(family, tmp_path):
    """Tensors take the types in turn, so neighbours differ. Rows of 256 allow the K-quants."""
    kind, config = FAMILIES[family]
    model = tiny.save_model(tmp_path, kind, **config | WIDE | WIDE_FAMILIES[family])
    kinds, stored = itertools.cycle(reversed(EXACT)), {}

    def blocks(name, values):
        kind = gguf.GGMLQuantizationType[next(kinds)]
        data = random_blocks(kind.name, (values.size // values.shape[-1], values.shape[-1]))
        stored[name] = gguf.dequantize(data, kind).reshape(values.shape)
        return data.reshape(*values.shape[:-1], -1), kind

    save = functools.partial(save_family, model=model, merged=family == "qwen3_5_moe")
    ours = load_model(str(save(tmp_path / "q.gguf", blocks=blocks)))
    floats = open_model(str(save(tmp_path / "f.gguf", edit=lambda _, found: found.update(stored))))
    for name, shape in build_program(ours.config).matrices().items():
        assert np.array_equal(*(m.weights.matrix(name, shape).dequantize() for m in (ours, floats)))
    assert relative_error(logits_of(ours, length=8), logits_of(floats, length=8)) < 3e-3


def test_granite_4_without_mamba_layers_is_a_granite_file(tmp_path, caplog):
    model = tiny.save_model(tmp_path, FAMILIES["granite4"][0], **FAMILIES["granite4"][1])
    source = open_model(str(save_family(tmp_path / "m.gguf", model)))
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3
    assert "ignoring" not in caplog.text


def test_qwen3_vl_with_experts_is_qwen3_with_experts(made, tmp_path):
    _, model, save = made("qwen3_moe")
    file = open_gguf(save(tmp_path / "m.gguf"))
    fields = {k.replace("qwen3moe", "qwen3vlmoe"): v for k, v in file.fields.items()}
    fields |= {"general.architecture": "qwen3vlmoe", "qwen3vlmoe.n_deepstack_layers": 3}
    source = read_gguf(GgufFile(file.path, fields, file.tensors), "m")
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3


def test_the_draft_head_of_a_quantized_file_drafts(made, tmp_path):
    path = made("qwen3_5_moe")[2](tmp_path / "m.gguf", kind="Q4_0")
    plain, drafting = (
        LLM(path, draft=draft, spec_tokens=2, kv_cache_tokens=256) for draft in ("off", "mtp")
    )
    assert answers(drafting.chat(PARIS, greedy(12))) == answers(plain.chat(PARIS, greedy(12)))
    assert drafting.stats().drafted > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4-small"])
def test_a_file_of_floats_is_quantized(made, family, tmp_path):
    _, model, save = made(family)
    quantized = load_model(str(save(tmp_path / "m.gguf", kind="F16", merged=True)))
    assert quantized.quantization["method"] != "gguf"
    assert relative_error(logits_of(quantized), expected_logits(model)) < 0.5


def without(*words):
    return lambda fields, tensors: [
        tensors.pop(name) for name in list(tensors) if any(word in name for word in words)
    ]


def with_fields(changes):
    return lambda fields, tensors: fields.update(changes)


def with_tensor(name, values):
    return lambda fields, tensors: tensors.update({name: np.asarray(values)})


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("gemma4-small", with_tensor("blk.3.attn_k.weight", np.ones((128, 128)))),
        ("qwen3_5", without("blk.3.")),
        ("qwen3_5", with_tensor("blk.3.nextn.embed_tokens.weight", np.ones((tiny.VOCAB, 128)))),
        ("gpt_oss", lambda fields, tensors: fields.pop("rope.scaling.yarn_truncate")),
        ("granite", with_fields({"attention.head_count_kv": [2, 2], "expert_count": 0})),
    ],
)
def test_what_changes_no_logit_is_accepted(made, family, edit, tmp_path):
    _, model, save = made(family)
    source = open_model(str(save(tmp_path / "m.gguf", edit=edit)))
    assert build_program(source.config).head is None
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3


def test_what_gemma_3_files_leave_out_follows_the_size(made, tmp_path):
    shape = {"block_count": 62, "embedding_length": 5376, "attention.head_count": 32}
    path = made("gemma3")[2](tmp_path / "m.gguf", edit=with_fields(shape))
    assert gguf_config(open_gguf(path))["query_pre_attn_scalar"] == 168


@pytest.mark.parametrize(
    ("family", "edit", "named"),
    [
        ("granite", with_fields({"rope.scaling.finetuned": False}), "rope.scaling.finetuned"),
        ("granitemoe", with_fields({"expert_shared_feed_forward_length": 64}), "expert_shared"),
        ("qwen3_moe", with_fields({"expert_gating_func": 2}), "expert_gating_func of 2"),
        ("qwen3_moe", with_fields({"expert_weights_scale": 2.5}), "expert_weights_scale"),
        ("qwen3_moe", with_tensor("blk.0.ffn_up_exps.weight", np.ones((7, 64, 128))), "another"),
        ("qwen3_moe", with_tensor("blk.0.ffn_up_exps.weight", np.ones((5, 64, 128))), "6 or more"),
        ("qwen3_moe", with_tensor("blk.0.ffn_up_exps.scale", np.ones(6)), "scale.*no part"),
        ("qwen3_5", without("blk.0.", "blk.1.", "blk.2."), "only an MTP head"),
        ("qwen3_5", with_tensor("blk.0.ssm_a", np.ones(6)), "A_log.*not finite"),
        ("qwen3_5", with_fields({"attention.recurrent_layers": [True]}), "one value a layer"),
        ("gemma3", with_fields({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        ("gemma4-small", with_tensor("rope_freqs.weight", np.full(32, 2)), "rope_freqs"),
        ("gemma4-small", with_fields({"rope.dimension_count_swa": 16}), "partial_rotary"),
        ("gpt_oss", with_fields({"rope.freq_base_swa": 1e4}), "freq_base_swa"),
        ("lfm2", with_fields({"attention.sliding_window": 16}), "sliding_window"),
        ("lfm2_moe", with_fields({"expert_gating_func": 1}), "expert_gating_func of 1"),
        ("lfm3", with_fields({"attention.head_count_kv": [2, 0, 1]}), "differs between"),
        ("gemma4-small", with_fields({"attention.causal": False}), "is_causal"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(made, family, edit, named, tmp_path):
    with pytest.raises(ModelError, match=named):
        open_model(str(made(family)[2](tmp_path / "m.gguf", edit=edit)))


@pytest.fixture(scope="module")
def files(made, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return [open_gguf(made(family)[2](folder / family, merged=True)) for family in CHANGES]


ODD = [None, 0, -1, 1, 3, 2**32 - 1, True, 0.5, float("nan"), "a", [], [1], [0, 1], ["a", "b"] * 2]


@settings(max_examples=200)
@given(st.data())
def test_any_field_gives_a_model_or_a_clear_error(files, data):
    file = data.draw(st.sampled_from(files))
    key = data.draw(st.sampled_from([k for k in file.fields if not k.startswith("tokenizer")]))
    fields = file.fields | {key: data.draw(st.sampled_from(ODD))}
    changed = GgufFile(file.path, {k: v for k, v in fields.items() if v is not None}, file.tensors)
    try:
        config = gguf_config(changed)
        program = build_program(config)
        types = GgufWeights(changed, config).check(program)
    except ModelError:
        assert gguf_config(file) and fields != file.fields  # Only a change may be refused.
        return
    assert set(types.values()) == {"F32"}
