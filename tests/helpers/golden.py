"""Hashes of small models' answers, which every CPU kernel set must give.

`python tests/helpers/golden.py` records the models that have no hashes yet, or all of them once
`arithmetic.VERSION` has been raised. Followed by names, it records those again.
"""

import hashlib
import itertools
import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.checkpoint.gguf.blocks import EXACT, layout_of
from qspec_llm.core import arithmetic
from qspec_llm.core.blocks import Blocks
from qspec_llm.core.matrix import Matrix, Run, block_for
from qspec_llm.core.planes import in_two_planes
from qspec_llm.core.rows import Sampling, Segment, pages_for
from qspec_llm.models import build_program

FILE = Path(__file__).parents[1] / "backends/cpu/golden.json"
PASSES = {
    16: ("w4a16", "w4a8", "w4a4", "w8a16", "w8a8"),
    8: ("w4a16", "w4a8"),
}
"""The precisions that run with a cache of so many bits."""
PROMPT, STEPS, ALTERNATIVES = 37, 2, 20
LONG_MODEL, LONG_PROMPT = "three spans", 530
BLOCKS_MODEL = "every GGUF type"
SAMPLED = Sampling(temperature=0.8, top_p=0.95, frequency_penalty=0.3, stream=7)


def configs():
    """Has every family of the tests' list, and a narrow model whose context crosses spans."""
    from helpers.families import FAMILIES  # It loads PyTorch, which `hashes` does without.
    from helpers.tiny import SHAPE

    narrow = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 48}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    models = FAMILIES | {LONG_MODEL: ("qwen2", narrow | {"rope_parameters": yarn})}
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 64}
    models[BLOCKS_MODEL] = ("llama", wide)
    return {name: SHAPE | {"model_type": kind} | own for name, (kind, own) in models.items()}


def hashed_bytes(name, *shape):
    """NumPy does not promise the same random numbers in every version, and SHAKE does."""
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return np.frombuffer(data, np.uint8).reshape(shape).copy()


def hashed_floats(name, *shape):
    """They are spread evenly between -1 and 1."""
    return hashed_bytes(name, *shape, 2).view("<i2")[..., 0] / np.float32(2**15)


class HashedWeights:
    """Every value follows from its tensor's name, in the formats of the default quantizer."""

    def __init__(self, program):
        self._vocab, self._floats = program.vocab, program.delicate_matrices()

    def matrix(self, name, shape):
        outputs, inputs = shape
        size, group = 2 / math.sqrt(inputs), block_for(inputs)
        if name in self._floats:
            return Matrix((Run(16, (hashed_floats(name, *shape) * size).astype(np.float16)),))
        scales = (hashed_floats(f"{name} scales", outputs, inputs // group) * size / 4).astype("f2")
        if outputs == self._vocab or "embed" in name:
            return Matrix((Run(8, hashed_bytes(name, *shape), scales / np.float16(8)),))
        codes, second = hashed_bytes(name, 2, outputs, inputs // 2)
        zero_points = scales / np.float16(2) if "attn" in name else None
        input_scale = 1 + hashed_floats("input scale", inputs) / 2
        return Matrix(
            (Run(4, codes, scales, zero_points, second=second),), None, input_scale, group
        )

    def vector(self, name, length):
        values = hashed_floats(name, length) / 4
        if name.endswith("A_log"):  # A state that fades at once would hide its errors.
            return values - 3
        return values if name.endswith("bias") else values + np.float32(0.75)

    def table(self, name, shape):
        return hashed_floats(name, *shape).__getitem__


class HashedBlocks(HashedWeights):
    """Its matrices take GGUF's types in turn."""

    def __init__(self, program):
        super().__init__(program)
        self._kinds = dict(zip(sorted(program.matrices()), itertools.cycle(sorted(EXACT))))
        assert set(self._kinds.values()) == set(EXACT)

    def matrix(self, name, shape):
        from helpers.gguf_runs import usable_blocks  # As a script, this file finds helpers late.

        layout = layout_of(kind := self._kinds[name])
        usable = usable_blocks(kind, hashed_bytes(kind, 1024, layout.size))
        choices = hashed_bytes(name, shape[0], shape[1] // layout.columns) % len(usable)
        matrix = Matrix(Blocks(layout, usable[choices].reshape(shape[0], -1)))
        return in_two_planes(matrix) or matrix


def installed(isa=None):
    def open_backend(program, weights, pages):
        backend = CpuBackend(program, weights, 1, isa)
        backend.allocate_cache(pages)
        return backend

    return open_backend


def answer(backend, vocab, prompt, precision):
    """Scores a prompt, then samples a token and takes the likeliest in turn."""
    how = int(precision.partition("a")[2]), precision.startswith("w4")
    tokens = (hashed_bytes("prompt", prompt, 2).view("<u2")[:, 0] % vocab).tolist()
    pages, choices = range(pages_for(prompt + STEPS)), []
    segment = Segment(tokens[:], 0, pages, prompt, targets=tokens[1:], prompt_logprobs=ALTERNATIVES)
    for step in range(STEPS + 1):
        sampled = {} if step % 2 else {"sampling": SAMPLED, "history": tokens[:]}
        choices += backend.run([replace(segment, logprobs=ALTERNATIVES, **sampled)], *how).choices
        tokens.append(choices[-1].token)
        segment = Segment(tokens[-1:], len(tokens) - 1, pages, preceding=tokens[:-1])
    return np.array([[c.token, c.logprob, *np.ravel(c.top)] for c in choices], "<f4")


def hashes(name, config, open_backend, weights=HashedWeights):
    weights = HashedBlocks if name == BLOCKS_MODEL else weights
    found, prompt = {}, LONG_PROMPT if name == LONG_MODEL else PROMPT
    for cache_bits, precisions in PASSES.items():
        program = build_program(config).with_cache_bits(cache_bits)
        backend = open_backend(program, weights(program), pages_for(prompt + STEPS))
        for precision in precisions:
            rows = answer(backend, program.vocab, prompt, precision)
            # A model that always said the same, or nothing, would hide a change.
            assert np.isfinite(rows).all() and len(np.unique(rows[:, 1])) > prompt * 0.9
            label = precision if cache_bits == 16 else f"{precision} int8"
            found[label] = hashlib.sha256(rows.tobytes()).hexdigest()[:10]
    return found


def recorded():
    """Returns the version of the arithmetic, and each model's hashes."""
    models = json.loads(FILE.read_text())
    return models.pop("version"), models


def record(again):
    (version, known), wanted = recorded(), configs()
    if unknown := set(again) - wanted.keys():
        raise SystemExit(f"there is no model {min(unknown)}; the models are {', '.join(wanted)}")
    lines = [f'"version": {arithmetic.VERSION}']
    for name, config in sorted(wanted.items()):
        if name in again or name not in known or version != arithmetic.VERSION:
            known[name] = hashes(name, config, installed())
            print(f"Recorded {name}")
        lines.append(f'"{name}": {json.dumps(known[name])}')
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    record(sys.argv[1:])
