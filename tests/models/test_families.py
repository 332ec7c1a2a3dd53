"""Every family, RoPE scaling and config spelling, against transformers on tiny random models."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import tiny
from helpers.families import EXPERTS, FAMILIES, LLAMA3, LONG, ORIGINAL, YARN
from helpers.foreign_models import (
    TOKENS,
    assert_drafts_change_nothing,
    edit_json,
    edit_tensors,
    expected_logits,
    logits_of,
)
from helpers.support import all_logits, answers, greedy, relative_error
from hypothesis import example, given
from hypothesis import strategies as st

from qspec_llm import LLM
from qspec_llm.api.loading import load_model, open_model
from qspec_llm.backends import open_backend
from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import Experts, StoreKV
from qspec_llm.models import architectures, build_program
from qspec_llm.quantize.pipeline import QuantizeOptions, builtin_text, quantize


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder, (kind, config) = tmp_path_factory.mktemp(request.param), FAMILIES[request.param]
    return folder, tiny.save_model(folder, kind, **config)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_logits_match_transformers(family, device):
    folder, model = family
    assert relative_error(logits_of(open_model(str(folder)), device), expected_logits(model)) < 2e-3


@pytest.mark.slow
def test_quantized_family_stays_close_on_both_back_ends(family):
    folder, model = family
    quantized = load_model(str(folder))
    native = logits_of(quantized, "cpu")
    error = relative_error(native, logits_of(quantized, "reference"))
    program = build_program(quantized.config)
    if error >= 2e-3 and any(isinstance(op, Experts) for op in program.ops):
        # A router's near tie may fall either way, which changes every later row of that one text.
        backends = (open_backend(d, program, quantized.weights, 1) for d in ("cpu", "reference"))
        error = relative_error(*(all_logits(backend, TOKENS[::-1]) for backend in backends))
    assert error < 2e-3
    # A random recurrent layer doubles any rounding error, as it multiplies several products.
    bound = 0.6 if program.state_bytes else 0.4
    assert relative_error(native, expected_logits(model)) < bound


@pytest.mark.slow
def test_drafts_change_nothing(family):
    assert_drafts_change_nothing(family[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen4_moe", "gemma4-small", "gemma4-experts"])
def test_compensated_rounding_beats_plain_rounding(tmp_path, name):
    kind, config = FAMILIES[name]
    model = tiny.save_model(tmp_path / "source", kind, **config)
    text = builtin_text()
    ids = tiny.tokenizer().encode(text)[:200]
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].numpy()
    errors = []
    for gptq in (False, True):
        options = QuantizeOptions(gptq=gptq, calibration=text, calibration_tokens=2048)
        quantize(open_model(str(tmp_path / "source")), tmp_path / str(gptq), options)
        backend = LLM(tmp_path / str(gptq), kv_cache_tokens=16)._engine.backend
        errors.append(relative_error(all_logits(backend, ids), expected))
    assert errors[1] < errors[0]


def test_an_expert_that_no_token_chose_is_still_calibrated(tmp_path):
    tiny.save_model(tmp_path / "source", "qwen3_moe", **EXPERTS)
    at = "model.layers.0.mlp."
    # Of equal scores the first win, so the last expert is never chosen.
    edit_tensors(tmp_path / "source", lambda tensors: tensors[f"{at}gate.weight"].zero_())
    source = open_model(str(tmp_path / "source"))
    quantize(source, tmp_path / "out", QuantizeOptions(calibration_tokens=64))
    pair = (load_model(str(tmp_path / "out")), source)
    matrices = (m.weights.matrix(f"{at}experts.5.down_proj", (128, 64)).dequantize() for m in pair)
    assert relative_error(*matrices) < 0.12


SPELLINGS = {
    "theta at the top": {"rope_theta": 500.0},
    "theta only in rope_parameters": {"rope_parameters": {"rope_theta": 500.0}},
    "theta in both": {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 500.0}},
    "null scaling": {"rope_scaling": None, "rope_parameters": {"rope_theta": 500.0}},
    "type": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "rope_type": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 500.0},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 5e5},
    "yarn": {"rope_scaling": {"type": "yarn", **YARN}},
    "yarn with no original length": {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    "yarn tuned": {
        "rope_parameters": {"rope_type": "yarn", "beta_fast": 16, "beta_slow": 2, **YARN}
        | {"truncate": False, "attention_factor": 1.3}
    },
    "yarn mscale": {"rope_scaling": {"type": "yarn", "mscale": 2, "mscale_all_dim": 0.5, **YARN}},
    "no num_key_value_heads": {"num_key_value_heads": None, "head_dim": None},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_config_spellings(tmp_path, spelling):
    tiny.save_model(tmp_path, num_key_value_heads=4)
    edit_json(tmp_path / "config.json", **{"rope_parameters": None} | SPELLINGS[spelling])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(logits_of(open_model(str(tmp_path))), expected_logits(model)) < 2e-3


@pytest.mark.parametrize("name", ["longrope", "su"])
def test_long_rope_follows_max_model_len(tmp_path, name):
    model = tiny.save_model(tmp_path, "phi3", **FAMILIES["phi4-mini"][1])
    scaling = {"rope_scaling": {"type": name, **LONG}, "partial_rotary_factor": 0.75}
    edit_json(tmp_path / "config.json", rope_parameters=None, **scaling)
    source = open_model(str(tmp_path))
    short, long = (logits_of(source, length=40, max_model_len=limit) for limit in (64, 65))
    assert relative_error(short, expected_logits(model, 40)) < 2e-3
    # transformers takes the long factors only for a long input.
    assert relative_error(long, expected_logits(model, 65)[:40]) < 2e-3
    assert relative_error(long, short) > 0.05


def test_long_rope_keys_do_not_depend_on_chunking(tmp_path):
    tiny.save_model(tmp_path, "phi3", **FAMILIES["phi4-mini"][1])
    whole, chunked = (
        LLM(tmp_path, max_num_batched_tokens=rows, kv_cache_tokens=256).generate(
            list(range(2, 62)), greedy(12, logprobs=2, ignore_eos=True)
        )
        for rows in (512, 7)
    )
    assert answers(whole) == answers(chunked)


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in FAMILIES.values()}))
def test_defaults_are_those_of_transformers(kind):
    given = {k: v for k, v in tiny.SHAPE.items() if k != "max_position_embeddings"}
    given |= {"num_hidden_layers": 12, "vocab_size": 262144}
    if kind == "granitemoehybrid":  # By default it has Mamba layers and experts.
        given |= {"layer_types": ["attention"] * given["num_hidden_layers"], "num_local_experts": 0}
    if kind == "lfm2_moe":  # transformers has no default for it.
        given["layer_types"] = ["conv", "full_attention"] * 6
    full = json.loads(transformers.AutoConfig.for_model(kind, **given).to_json_string())
    assert build_program(given | {"model_type": kind}) == build_program(full)


def test_lfm2_as_its_first_configs_spell_it(tmp_path):
    model = tiny.save_model(tmp_path, "lfm2", **FAMILIES["lfm2"][1])
    old = {"full_attn_idxs": [1], "block_ff_dim": 192, "rope_theta": 1e6, "tie_embedding": True}
    new = ("layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings")
    edit_json(tmp_path / "config.json", **old, **dict.fromkeys(new))
    assert relative_error(logits_of(open_model(str(tmp_path))), expected_logits(model)) < 2e-3


def test_lfm3_as_it_was_published_calls_its_partial_rotation_default(tmp_path):
    model = tiny.save_model(tmp_path, "lfm3", **FAMILIES["lfm3"][1])
    ropes = {k: r | {"rope_type": "default"} for k, r in model.config.rope_parameters.items()}
    edit_json(tmp_path / "config.json", rope_parameters=ropes)
    assert ropes["full_attention"]["partial_rotary_factor"] == 0.5
    assert relative_error(logits_of(open_model(str(tmp_path))), expected_logits(model)) < 2e-3


def test_dual_chunk_attention_runs_within_its_first_chunk(tmp_path):
    tiny.save_model(tmp_path, "qwen2")
    chunks = {"chunk_size": 128, "local_size": 32, ORIGINAL: 128}
    edit_json(tmp_path / "config.json", dual_chunk_attention_config=chunks)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    source = open_model(str(tmp_path))
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3
    assert build_program(source.config).max_positions == 96
    with pytest.raises(ModelError, match="96 positions without dual chunk attention"):
        build_program(source.config, 97)


def test_settings_that_transformers_passes_over_are_named(tmp_path, caplog):
    tiny.save_model(tmp_path)
    scaling = {"type": "yarn", "attn_factor": 0.8, **YARN}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=scaling, scale_emb=12)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert relative_error(logits_of(open_model(str(tmp_path))), expected_logits(model)) < 2e-3
    assert "ignoring rope_scaling.attn_factor, scale_emb" in caplog.text


def test_yarn_extends_the_context():
    config = tiny.SHAPE | {"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4}}
    assert build_program(config).max_positions == 4 * 2048


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mixtral"}, "'mixtral'.*gemma4, .*llama, mistral, .*phi3, qwen2, .*qwen3"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'.*yarn"),
        ({"rope_scaling": {"type": "default", "mrope_section": [4, 6, 6]}}, "mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "longrope", **LONG}}, "short_factor.*16"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "full_attention"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "gemma3", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma4", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "gemma4_unified", "per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip"),
        ({"model_type": "gemma4", "num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ({"model_type": "qwen3_5", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "granitemoe", "shared_intermediate_size": 64}, "shared_intermediate"),
        ({"model_type": "granitemoe", "num_experts_per_tok": 9}, "9 of 8 experts"),
        ({"model_type": "gpt_oss", "swiglu_limit": 9.0}, "swiglu_limit"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.0}, "swiglu_alpha"),
        ({"model_type": "lfm2", "block_use_swiglu": False}, "block_use_swiglu"),
        ({"model_type": "lfm2", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "lfm2", "architectures": ["Lfm2BidirectionalModel"]}, "encoder"),
        ({"model_type": "lfm3", "rope_scaling": {"type": "yarn", **YARN}}, "rope_scaling"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
    ],
)
def test_unsupported_arithmetic_is_refused_by_name(change, named):
    with pytest.raises(ModelError, match=named):
        build_program(tiny.SHAPE | {"model_type": "llama"} | change)


VALUES = st.one_of(
    st.sampled_from([None, True, 0, 1, 2, -1, 1e-320, 1e30, 10**400, "", [], {}, [[]], [1.0] * 16]),
    st.floats(),
    st.integers(0, 100),
)
FIELDS = [*tiny.SHAPE, "model_type", "head_dim", "sliding_window", "layer_types", "rope_scaling"]
ROPE_FIELDS = [*LLAMA3, *LONG, "rope_theta", "beta_fast", "beta_slow", "attention_factor", "type"]


@given(
    st.sampled_from(list(architectures())),
    st.sampled_from(["linear", "llama3", "yarn", "longrope"]),
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=1),
    st.dictionaries(st.sampled_from([*ROPE_FIELDS, "partial_rotary_factor"]), VALUES, max_size=2),
)
@example("llama", "yarn", {}, {})
@example("llama", "yarn", {}, {"attention_factor": 1e30})
def test_any_config_gives_a_program_or_a_clear_error(kind, scaling, fields, rope_fields):
    rope = {"type": scaling, **LLAMA3, **dict.fromkeys(LONG, [2.0] * 16), **rope_fields}
    try:
        program = build_program(tiny.SHAPE | {"model_type": kind, "rope_scaling": rope} | fields)
    except ModelError:
        assert fields or rope_fields or kind != "llama"
        return
    for op in program.ops:
        if isinstance(op, StoreKV) and op.rope:
            assert np.isfinite(np.float32([*op.rope.frequencies, op.rope.scale])).all()
            assert 0 < 2 * len(op.rope.frequencies) <= program.caches[op.cache].head_dim
