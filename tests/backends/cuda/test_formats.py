"""The formats that are widened at load, and two planes."""

import re
from dataclasses import replace

import numpy as np
import pytest
from backends.native import cuda
from backends.native.programs import Tensors, floats, identity_model, random_run, reference
from support import relative_error

from qspec_llm.backends.cuda.kernels import packed
from qspec_llm.core.matrix import Matrix, Run
from qspec_llm.core.rows import Segment

OUTPUTS, WIDTH = 32, 256
LEVELS = tuple(int(127 * x**3) for x in np.linspace(-1, 1, 16))


def runs():
    random = np.random.default_rng(0)

    def plain(*arguments, **options):
        return random_run(random, OUTPUTS, WIDTH, *arguments, **options)

    def narrow(bits, group, stepped, offsets):
        codes = plain(4).codes if bits == 4 else plain(8).codes >> 8 - bits
        shape = (OUTPUTS, WIDTH // group)
        tables = random.normal(0, 0.01, (2, OUTPUTS, 1 if stepped else shape[1])).astype("e")
        steps = random.integers(-32, 64, (2, *shape), np.int8) if stepped else (None, None)
        shifts = {"offsets": tables[1], "offset_steps": steps[1]} if offsets else {}
        return Run(bits, codes, tables[0], steps=steps[0], **shifts)

    return {
        "4 bits, steps and offsets": narrow(4, 32, True, True),
        "5 bits": narrow(5, 32, False, False),
        "5 bits, steps and offsets": narrow(5, 32, True, True),
        "6 bits, steps": narrow(6, 16, True, False),
        "6 bits, steps and offsets": narrow(6, 16, True, True),
        "levels": replace(plain(4, 32), levels=LEVELS),
        "two planes": replace(plain(4), second=plain(4).codes),
        "two planes, offsets": replace(plain(4, 32, offsets=True), second=plain(4).codes),
        "split": replace(plain(8, 32), split=True),
        "split, offsets": replace(plain(8, offsets=True), split=True),
    }


@pytest.mark.emulated
@pytest.mark.parametrize("name", runs())
def test_a_product_and_an_embedding_match_the_reference(name):
    run, program = runs()[name], identity_model(np.eye(OUTPUTS))[0]
    program = replace(program, widths=(WIDTH, *program.widths[1:]))
    tensors = Tensors(rows=Matrix((run,)), head=Matrix((run,), hadamard=32))
    backend, expected = cuda.open_cuda(program, tensors), reference(program, tensors)
    assert backend.second_plane_bytes == 2 * 128 * WIDTH // 2 * run.has_planes
    segments = [Segment([5, 31, 0], 0, [0], 3)]
    assert relative_error(*(b.logits(segments, 16) for b in (backend, expected))) < 1e-4

    # The same inputs to the bit, since one that differs may round to another code.
    tensors["rows"] = floats(np.random.default_rng(1).normal(size=(OUTPUTS, WIDTH)))
    backend, expected = cuda.open_cuda(program, tensors), reference(program, tensors)
    for bits, first_plane in [(4, False), (4, True), (16, True)][: 3 if run.has_planes else 1]:
        actual, wanted = (b.logits(segments, bits, first_plane) for b in (backend, expected))
        assert max(map(relative_error, actual, wanted)) < 1e-5


def run_ptx(text, *inputs):
    """Integer instructions on words of four bytes, with two results."""
    operations = {
        "mov": lambda a: a,
        "shl": np.left_shift,
        "shr": np.right_shift,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "xor": np.bitwise_xor,
        "add": np.add,
    }
    registers = {f"${2 + index}": x.view(np.uint32) for index, x in enumerate(inputs)}
    for name, operands in re.findall(r"; (\w+)\.[bu]32 ([^;]+)", text):
        target, *sources = operands.split(", ")
        values = (np.uint32(int(x, 0)) if x[0].isdigit() else registers[x] for x in sources)
        registers[target] = operations[name](*values)
    return np.stack([registers["$0"], registers["$1"]]).view(np.int8)


def test_the_ptx_that_the_interpreter_skips_unpacks_every_pair_of_bytes():
    pairs = np.random.default_rng(0).permutation(1 << 16)
    first, second = (pairs >> 8).astype(np.uint8), pairs.astype(np.uint8)
    coarse, fine = (np.stack([x & 15, x >> 4]).astype(int) for x in (first, second))
    coarse = (coarse ^ 8) - 8
    assert np.array_equal(run_ptx(packed.NIBBLES_PTX.value, first), 16 * coarse)
    assert np.array_equal(run_ptx(packed.HALVES_PTX.value, first, second), 16 * coarse + fine)
    assert np.array_equal(run_ptx(packed.REFINED_PTX.value, first, second), 8 * coarse + fine - 8)
