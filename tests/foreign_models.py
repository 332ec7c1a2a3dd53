"""Checks that the tests of model families and of imported formats share."""

import functools
import json

import numpy as np
import tiny
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support import all_logits, answers, greedy
from typer.testing import CliRunner

from qspec_llm import LLM, SamplingParams
from qspec_llm.backends import open_backend
from qspec_llm.checkpoint.format import fingerprint
from qspec_llm.cli import app
from qspec_llm.models import build_program
from qspec_llm.quantize.pipeline import builtin_text

TOKENS = np.random.default_rng(0).integers(2, 400, 80).tolist()


def logits_of(model, device="cpu", length=None, max_model_len=None):
    program = build_program(model.config, max_model_len)
    return all_logits(open_backend(device, program, model.weights, 1), TOKENS[:length])


def expected_logits(model, length=None):
    with torch.no_grad():
        return model(torch.tensor([TOKENS[:length]])).logits[0].float().numpy()


def edit_json(path, **fields):
    """Sets fields, and removes those given as None."""
    merged = (json.loads(path.read_text()) if path.exists() else {}) | fields
    kept = {k: v for k, v in merged.items() if not (k in fields and v is None)}
    path.write_text(json.dumps(kept))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def as_first_release(entry, **text):
    """Takes from a cache entry what QSpec 0.1.0 did not write."""
    description = json.loads((entry / "qspec.json").read_text())
    del description["text"]["sampling_defaults"]
    description["text"] |= text
    description["fingerprint"] = fingerprint(description)
    (entry / "qspec.json").write_text(json.dumps(description))
    (entry / "origin.json").unlink()


def info_report(*arguments):
    result = CliRunner().invoke(
        app, ["info", "--json", *map(str, arguments)], catch_exceptions=False
    )
    return json.loads(result.stdout)


def assert_drafts_change_nothing(model):
    prompts = [TOKENS[:5], TOKENS[:30] * 2, TOKENS * 9]
    sampled = SamplingParams(max_tokens=24, seed=7, logprobs=2, ignore_eos=True)
    params = [sampled, *[greedy(24, logprobs=2, ignore_eos=True)] * 2]

    def run(draft):
        llm = LLM(model, draft=draft, spec_tokens=3, kv_cache_tokens=1024, threads=1)
        return answers(llm.generate(prompts, params)), llm.stats()

    expected, _ = run("off")
    kept = rejected = 0
    for draft in ("a8", "a4+sparse+lookup"):
        found, stats = run(draft)
        assert found == expected, draft
        assert stats.drafted > 0
        kept, rejected = kept + stats.accepted, rejected + stats.drafted - stats.accepted
    assert kept > 0 and rejected > 0


def assert_within_eight_bits(found, original):
    """The bound that docs/models.md states for a matrix that is rounded to 8 bits."""
    group = 32 if original.shape[1] % 64 else 64
    peaks = np.abs(original).reshape(-1, group).max(axis=1, keepdims=True)
    assert (np.abs(found - original).reshape(-1, group) <= peaks / 120 + 4e-6).all()


@functools.cache
def sentencepiece_vocabulary():
    """Tokens in the order of Llama 2's, best merges first, and the merges that make them."""
    inner = tokenizers.SentencePieceBPETokenizer()
    text = builtin_text().encode("ascii", "ignore").decode().split()
    inner.train_from_iterator(text, vocab_size=tiny.VOCAB - 258, show_progress=False)
    model = json.loads(inner.to_str())["model"]
    learned = sorted(model["vocab"], key=model["vocab"].get)[1:]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned]
    return tokens, list(map(tuple, model["merges"]))
