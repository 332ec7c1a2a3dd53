"""Both methods, with and without GPTQ, from an unquantized model to drafts."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import tiny
from helpers.support import SMOL, all_logits, answers, assert_refused, greedy, qspec, relative_error

from qspec_llm import LLM, SamplingParams
from qspec_llm.api.loading import load_model, open_model
from qspec_llm.backends import open_backend
from qspec_llm.core.errors import InputError
from qspec_llm.models import build_program
from qspec_llm.quantize.device import ArrayDevice
from qspec_llm.quantize.pipeline import QuantizeOptions, builtin_text, quantize

METHODS = ["hadamard", "atom"]
UNSEEN = (
    "Seven geese flew over the frozen lake while the children counted them aloud. By noon the ice "
    "had begun to creak, so their teacher marched everyone back to the bus. On the way, a farmer "
    "sold them forty apples from a cart, and explained why hedges keep snow off a road. Nobody "
    "wrote that down, although it was the only question in the test next week."
)


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    @functools.cache
    def make(method, gptq, device=None):
        folder = tmp_path_factory.mktemp(method)
        options = QuantizeOptions(method=method, gptq=gptq, calibration_tokens=8192)
        quantize(open_model(str(tiny_model)), folder, options, device)
        return folder

    return make


def logits(assets, tokens, device="cpu", bits=16):
    backend = open_backend(device, build_program(assets.config), assets.weights, 1)
    return all_logits(backend, tokens, bits)


def error_against_transformers(original, folder):
    tokens = tiny.tokenizer().encode(UNSEEN)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(original)
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    return relative_error(logits(open_model(str(folder)), tokens), expected)


@pytest.mark.slow
@pytest.mark.parametrize("gptq", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_drafts_change_nothing(checkpoint, method, gptq):
    prompts = ["The harbour", "def merge(", UNSEEN]
    sampled = SamplingParams(max_tokens=32, seed=3, logprobs=2, ignore_eos=True)
    params = [greedy(32, logprobs=2, ignore_eos=True), sampled, sampled]
    folder = checkpoint(method, gptq)
    expected = answers(LLM(folder, draft="off", threads=1).generate(prompts, params))
    for draft in ("a8", "a4"):
        llm = LLM(folder, draft=draft, spec_tokens=3, threads=1)
        assert answers(llm.generate(prompts, params)) == expected
    assert 0 < llm.stats().accepted < llm.stats().drafted


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_gptq_is_closer_to_transformers_in_the_same_bytes(tiny_model, checkpoint, method):
    folders = [checkpoint(method, gptq) for gptq in (False, True)]
    plain, compensated = (error_against_transformers(tiny_model, folder) for folder in folders)
    assert compensated < 0.95 * plain < 0.3
    assert len({(folder / "weights-00001.safetensors").stat().st_size for folder in folders}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_gptq_on_pytorch_tensors_is_as_close_as_on_numpy(tiny_model, checkpoint, method):
    folders = [checkpoint(method, True), checkpoint(method, True, ArrayDevice(torch, "cpu"))]
    on_numpy, on_torch = (error_against_transformers(tiny_model, folder) for folder in folders)
    assert on_torch == pytest.approx(on_numpy, rel=0.1)


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_runs_natively_as_the_reference_defines(checkpoint, method, bits):
    assets, found = open_model(str(checkpoint(method, False))), []
    # One activation that rounds the other way moves all after it. So each token is alone, and the
    # cache has the type that both back ends round alike.
    program = build_program(assets.config).with_cache_bits(8)
    for device in ("cpu", "reference"):
        backend = open_backend(device, program, assets.weights, 1)
        found.append([all_logits(backend, [token], bits) for token in range(2, 20)])
    assert np.median(list(map(relative_error, *found))) < 0.01


def test_atom_keeps_the_outlier_channels_at_8_bits(tmp_path):
    model, loud = tiny.save_model(tmp_path / "model"), [3, 70, 101]
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight[loud] *= 30
    model.save_pretrained(tmp_path / "model")
    arguments = ("-o", tmp_path / "out", "--method", "atom", "--group-size", 32)
    assert qspec("quantize", tmp_path / "model", *arguments).returncode == 0
    weights = open_model(str(tmp_path / "out")).weights
    matrix = weights.matrix("model.layers.0.self_attn.q_proj", (128, 128))
    assert [(run.bits, run.columns) for run in matrix.runs] == [(4, 96), (8, 32)]
    assert set(loud) <= set(matrix.permutation[96:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen2", {}), ("qwen3", {"head_dim": 32}), ("phi3", {}), ("mistral", {"sliding_window": 9})],
)
def test_gptq_helps_other_families(tmp_path, family, config):
    tiny.save_model(tmp_path / "model", family, **config)
    errors = []
    for gptq in (False, True):
        options = QuantizeOptions(gptq=gptq, calibration_tokens=3072)
        quantize(open_model(str(tmp_path / "model")), tmp_path / str(gptq), options)
        errors.append(error_against_transformers(tmp_path / "model", tmp_path / str(gptq)))
    assert errors[1] < errors[0] < 0.35


@pytest.mark.slow
def test_the_real_model_stays_close_to_its_16_bit_self():
    # Its first token has activations 20,000 times the usual, which calibration must allow for.
    text = (
        "The lighthouse keeper kept a diary for thirty years. Most entries record only the wind, "
        "the oil that he used and the ships that passed, but in the winter of 1902 he began to "
        "write about his daughter, who had left for the mainland to train as a teacher. Scholars "
        "have since used the diary to reconstruct the climate of the northern coast, and a "
        "selection was published by the county library together with his drawings of seabirds."
    )
    tokens = transformers.AutoTokenizer.from_pretrained(SMOL).encode(text)
    exact, rounded = (
        torch.tensor(logits(read(SMOL), tokens)).log_softmax(1) for read in (open_model, load_model)
    )
    assert (exact.exp() * (exact - rounded)).sum(1).mean() < 0.14


@pytest.mark.slow
def test_a_calibration_file_gives_the_same_checkpoint_however_it_was_saved(tiny_model, tmp_path):
    paragraphs = builtin_text().split("\n\n")[:2]
    files = {
        "clean.txt": "\n\n".join(paragraphs).encode(),
        "windows.txt": ("\r\n" + " \r\n\r\n\r\n".join(paragraphs) + "\r\n").encode("utf-16"),
        "rows.jsonl": "\n".join(json.dumps({"Text": p}) for p in paragraphs).encode("utf-8-sig"),
        "other.txt": paragraphs[0].encode(),
    }
    prints = []
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        out = tmp_path / f"{name}.out"
        qspec("quantize", tiny_model, "-o", out, "--calibration", tmp_path / name, check=True)
        prints.append(json.loads((out / "qspec.json").read_text())["fingerprint"])
    assert prints[0] == prints[1] == prints[2] != prints[3]


@pytest.mark.slow
def test_conversations_are_calibrated_through_the_template(tiny_model, tmp_path):
    chat = [{"role": "user", "content": UNSEEN}, {"role": "assistant", "content": "Seven."}]
    quantize(open_model(str(tiny_model)), tmp_path, QuantizeOptions(calibration=[chat]))
    expected = tiny.tokenizer().apply_chat_template(chat, return_dict=False)
    assert open_model(str(tmp_path)).quantization["calibration_tokens"] == len(expected)


@pytest.mark.slow
def test_a_broken_chat_template_does_not_stop_quantizing(tiny_model, tmp_path):
    source = open_model(str(tiny_model))
    tokens = []
    for name, template in (("none", None), ("broken", "{% for"), ("good", tiny.TEMPLATE)):
        changed = replace(source, text=replace(source.text, chat_template=template))
        quantize(changed, tmp_path / name, QuantizeOptions())
        tokens.append(open_model(str(tmp_path / name)).quantization["calibration_tokens"])
    assert tokens[0] == tokens[1] < tokens[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "awq"}, "hadamard, atom"),
        ({"group_size": 128}, "these fit: 32, 64"),
        ({"calibration": "Too short."}, "needs 32 or more"),
        ({"calibration_tokens": 0}, "calibration_tokens"),
    ],
)
def test_bad_options_are_refused(tiny_model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        quantize(open_model(str(tiny_model)), tmp_path / "out", QuantizeOptions(**options))
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_is_not_quantized_twice_or_overwritten(tiny_model, checkpoint, tmp_path):
    folder = checkpoint("hadamard", False)
    assert_refused(qspec("quantize", folder, "-o", tmp_path / "out"), "already quantized")
    assert_refused(qspec("quantize", tiny_model, "-o", folder), "already exists")


def test_quarot_is_refused_with_the_sentence_of_the_docs():
    with pytest.raises(InputError, match="use hadamard") as caught:
        QuantizeOptions(method="QuaRot")
    docs = (Path(__file__).parents[2] / "docs/quantization.md").read_text().replace("`", "")
    assert str(caught.value).partition(". ")[2] in " ".join(docs.split())
