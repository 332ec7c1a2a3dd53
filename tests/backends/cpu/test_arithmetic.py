"""The rules of csrc/arithmetic.h, at the edges that whole models seldom reach."""

import ast
import re
import subprocess
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers.kernels.attention import PAGES, attention, part, sequences
from helpers.kernels.linear import WIDTH, matrices, one_linear
from helpers.kernels.programs import floats, identity_model
from helpers.kernels.segments import VOCAB, random_segment
from helpers.support import program

import qspec_llm
from qspec_llm.backends import _native
from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.core.matrix import Matrix, Run
from qspec_llm.core.rows import Segment, pages_for

INEXACT = r"exp(2|10|m1)?|log(2|10|1p)?|pow(er)?|(a|arc)?(sin|cos|tan)h?|sincos|erfc?|cbrt|hypot"
ON_THE_WAY_TO_AN_ANSWER = (
    "models/*.py",
    "models/families/*.py",
    "backends/cpu/*.py",
    "backends/key_balance.py",
    "checkpoint/gguf/*.py",
    "checkpoint/hf/[!a]*.py",  # An adapter is merged before quantizing, which rests on BLAS anyway.
    "engine/embedding.py",
    "engine/sampling.py",
    "*/choices.py",
)


@pytest.fixture
def both(kernel_set):
    """Opens a model on the kernel set at hand, and on the installed portable one."""

    def open_both(model, weights, pages=8):
        plain = CpuBackend(model, weights, 1, "portable")
        plain.allocate_cache(pages)
        return kernel_set(model, weights, pages), plain

    return open_both


def logits(backend, count, bits=16):
    return backend.logits([Segment(range(count), 0, range(8), count)], bits)


def assert_same_bits(actual, wanted):
    """A NaN's sign is the processor's own, and never reaches an answer."""
    actual, wanted = (np.where(np.isnan(x), np.nan, x).view(np.uint32) for x in (actual, wanted))
    assert np.array_equal(actual, wanted)


def test_the_native_module_takes_no_inexact_function_from_libm():
    listed = subprocess.check_output([program("nm"), "-Du", _native.__file__], text=True)
    names = re.findall(r"^ +\w (\w+)", listed, re.MULTILINE)
    assert "memcpy" in names
    assert not [
        name for name in names if re.fullmatch(rf"_*(\w+_)?({INEXACT})[fl]?(_finite)?", name)
    ]


def test_python_takes_no_inexact_function_on_the_way_to_an_answer():
    def inexact(node):
        if isinstance(node, ast.Attribute):
            return re.fullmatch(rf"(np|math)\.({INEXACT}|dot|einsum|linalg)", ast.unparse(node))
        operator = isinstance(node, ast.BinOp) and node.op
        if isinstance(operator, ast.Pow):  # Only powers of a whole number pass.
            return not (isinstance(node.left, ast.Constant) and type(node.left.value) is int)
        return isinstance(operator, ast.MatMult)

    root = Path(qspec_llm.__file__).parent
    files = [list(root.glob(pattern)) for pattern in ON_THE_WAY_TO_AN_ANSWER]
    assert all(files)
    found = [
        f"{file.relative_to(root)}:{node.lineno}"
        for matches in files
        for file in matches
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if inexact(node)
    ]
    assert not found, "use core/arithmetic.py or math.sqrt"


def nearest_float(exact):
    guess = np.float32(float(exact))
    near = (np.nextafter(guess, -np.inf), guess, np.nextafter(guess, np.inf))
    return min(near, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) & 1))


@pytest.mark.parametrize("size", [1.0, 2.0**-128], ids=["normal", "denormal"])
def test_a_multiply_add_rounds_once(kernel_set, size):
    # Logit j of row i is a[i] * b[j] + c[i]. Each product is nearly half of c's last place, so a
    # sum that is rounded to a double first often lands on a tie.
    random, steps = np.random.default_rng(0), np.arange(-16, 16) * 2.0**-23
    c = np.float32(random.uniform(1, 2, 32) * random.choice([-size, size], 32))
    half_place = float(np.spacing(np.float32(size))) / 2
    a, b = np.float32((1 + steps) * 2.0**-60), np.float32((1 - steps) * 2.0**60 * half_place)
    model, tensors = identity_model(np.eye(32))
    rows, head = np.zeros((2, 32, 32), np.float32)
    rows[:, 0], rows[:, 1], head[:, 0], head[:, 1] = c, a, 1, b
    tensors.update(rows=floats(rows), head=floats(head))
    x, y, z = ([Fraction(float(value)) for value in values] for values in (a, b, c))
    wanted = np.float32([[nearest_float(x[i] * y[j] + z[i]) for j in range(32)] for i in range(32)])
    assert (np.float32(np.outer(np.float64(a), b) + c[:, None]) != wanted).any()
    assert_same_bits(logits(kernel_set(model, tensors), 32), wanted)


def test_every_finite_half_is_widened_exactly(kernel_set):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    head = np.where(np.isfinite(halves), halves, 0).reshape(-1, 64)
    model, tensors = identity_model(np.eye(len(head)))
    tensors.update(head=Matrix((Run(16, np.pad(head, ((0, 0), (0, len(head) - 64)))),)))
    assert np.array_equal(logits(kernel_set(model, tensors), 64), head.T)


@pytest.mark.parametrize("normed", [True, False])
def test_every_format_gives_the_same_bits_on_awkward_rows(both, normed):
    random = np.random.default_rng(0)
    for matrix in matrices(random):
        model, tensors = one_linear(random, matrix)
        if not normed:
            model = replace(model, ops=(*model.ops[:-1], replace(model.ops[-1], norm=None)))
        x = tensors["x"].runs[0].codes
        x[3] *= 1e-39
        x[4] = random.choice([-1.0, 1.0], WIDTH)
        x[5] = random.integers(-256, 257, WIDTH) / 2
        x[6, 70], x[7, 3], x[8, 61], x[9, 9] = np.inf, np.nan, np.nan, 3e38
        x[10] = -0.0
        backends = both(model, tensors)
        for bits in (16, 8, 4):
            actual, wanted = (logits(backend, 13, bits) for backend in backends)
            assert_same_bits(actual, wanted)
            assert np.isnan(actual[7:9]).all()


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dim", [8, 40, 64])
def test_attention_and_its_page_scores_have_the_same_bits(both, dim, bits):
    model, tensors = attention(4, 2, dim, window=280, norms=dim == 40, bits=bits)
    x = tensors["x"].runs[0].codes
    x[1] *= 1e4
    x[2] *= 1e-38
    x[3, ::dim] = 3000
    (sequence,), found = sequences(300), []
    for backend in both(model, tensors, PAGES):
        scores = np.zeros((2, 2, pages_for(300)), np.float32)
        found.append((backend.logits([part(sequence, 0, 300, scores=scores)], 16), scores))
    for actual, wanted in zip(*found, strict=True):
        assert np.isfinite(actual).all()
        assert_same_bits(actual, wanted)


def test_the_sampler_gives_the_same_bits_with_every_option_and_with_ties(both):
    random = np.random.default_rng(0)
    rows = random.normal(0, 3, (VOCAB, VOCAB))
    rows[::2] = rows[::2].round()
    segments = [random_segment(random) for _ in range(40)]
    actual, wanted = (b.run(segments, 16).choices for b in both(*identity_model(rows)))
    assert actual == wanted


@pytest.mark.slow
def test_a_library_that_flushes_denormals_changes_no_bit():
    import torch

    model = identity_model(np.random.default_rng(0).normal(0, 1e-40, (VOCAB, VOCAB)))

    def fresh_logits():
        backend = CpuBackend(*model, threads=2)
        backend.allocate_cache(8)
        return logits(backend, 100)

    wanted = fresh_logits()
    assert torch.set_flush_denormal(True)
    try:
        actual = fresh_logits()
        assert np.float32(1e-30) * np.float32(1e-10) == 0  # The caller's own setting stays.
    finally:
        torch.set_flush_denormal(False)
    assert wanted.any()
    assert_same_bits(actual, wanted)
