"""Checks that the tests of model families and of imported formats share."""

import functools
import json
from collections import Counter

import numpy as np
import tokenizers
import torch
from helpers import tiny
from helpers.gguf_runs import run_bytes
from helpers.support import all_logits, answers, greedy
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from qspec_llm import LLM, SamplingParams
from qspec_llm.backends import open_backend
from qspec_llm.checkpoint.native.format import fingerprint
from qspec_llm.cli import make_app
from qspec_llm.models import build_program
from qspec_llm.quantize.pipeline import builtin_text

TOKENS = np.random.default_rng(0).integers(2, 400, 80).tolist()


def logits_of(model, device="cpu", length=None, max_model_len=None):
    program = build_program(model.config, max_model_len)
    return all_logits(open_backend(device, program, model.weights, 1), TOKENS[:length])


def expected_logits(model, length=None):
    with torch.no_grad():
        return model(torch.tensor([TOKENS[:length]])).logits[0].float().numpy()


def held_bytes(model):
    """Returns the bytes of its matrices in a back end, which gives each code only its own bits."""
    shapes = build_program(model.config).matrices().items()
    return sum(run_bytes(r) for item in shapes for r in model.weights.matrix(*item).stored_runs)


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


def forget_digest(folder):
    """As an earlier release wrote it."""
    description = json.loads((folder / "qspec.json").read_text())
    del description["quantization"]["source_digest"], description["quantization"]["weights_digest"]
    description["fingerprint"] = fingerprint(description)
    (folder / "qspec.json").write_text(json.dumps(description))


def info_report(*arguments):
    result = CliRunner().invoke(
        make_app(), ["info", "--json", *map(str, arguments)], catch_exceptions=False
    )
    return json.loads(result.stdout)


def assert_drafts_change_nothing(model, drafts=("a8", "a4+sparse+lookup")):
    """Nor do batches, threads, chunks, preemption or the prefix cache."""
    prompts = [TOKENS[:5], TOKENS[:30] * 2, TOKENS * 5, TOKENS[::-1] * 2]
    sampled = SamplingParams(max_tokens=40, seed=7, n=2, logprobs=2, ignore_eos=True)
    params = [sampled, *[greedy(40, logprobs=2, ignore_eos=True)] * 3]
    alone = {"threads": 1, "max_num_seqs": 1, "enable_prefix_caching": False}
    plain = LLM(model, draft="off", kv_cache_tokens=1024, **alone)
    expected = answers(plain.generate(prompts, params))
    counts, program = Counter(), plain._engine.backend.program
    # Where every layer has a window, sequences hold so little that more would preempt none.
    cache = 112 if all(0 < cache.window < 64 for cache in program.caches) else 528
    for draft in drafts:
        crowded = {"threads": 2, "max_num_batched_tokens": 61, "kv_cache_tokens": cache}
        llm = LLM(model, draft=draft, spec_tokens=3, **crowded)
        assert answers(llm.generate(prompts, params)) == expected, draft
        for _ in ("cold", "cached"):
            assert answers(llm.generate(prompts[3:], params[3:])) == expected[3:], draft
        assert llm.stats().drafted > 0
        counts.update(llm.stats())
    assert 0 < counts["accepted"] < counts["drafted"]
    assert counts["preemptions"] > 0 and counts["cached_tokens"] > 0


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
