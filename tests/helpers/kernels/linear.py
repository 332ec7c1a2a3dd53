"""Matrices of every format, and a program of one linear op."""

from dataclasses import replace

import numpy as np
from helpers.kernels.programs import (
    HIDDEN,
    LOGITS,
    Tensors,
    floats,
    program,
    random_run,
    with_second_plane,
)

from qspec_llm.core.matrix import Matrix, Run, bfloat16
from qspec_llm.core.ops import Embed, Linear, PickRows

WIDTH, OUTPUTS = 576, 75
LEVELS = (-128, -90, -61, -40, -23, -10, -3, 0, 1, 7, 18, 33, 52, 74, 99, 127)
SMALL_LEVELS = tuple(level >> 1 for level in LEVELS)


def matrices(random, outputs=OUTPUTS):
    """Every feature of the linear format, alone or with others."""

    def run(*arguments, **options):
        return random_run(random, outputs, *arguments, **options)

    def small(columns, group, scales=None):
        codes = random.integers(256, size=(outputs, columns // 2), dtype=np.uint8)
        shape = (outputs, columns // group)
        drawn = random.choice(scales, shape) if scales else random.normal(0, 0.01, shape)
        return Run(4, codes, drawn.astype(np.uint8 if scales else np.float16), levels=SMALL_LEVELS)

    scale = random.uniform(0.5, 2, WIDTH).astype(np.float32)
    order = random.permutation(WIDTH).astype(np.int32)
    plain = random.normal(size=(outputs, WIDTH))
    return [
        Matrix((run(WIDTH, 4),), None, scale, 64),
        Matrix((run(WIDTH, 8),)),
        Matrix((run(WIDTH, 4, 32, np.float32, zero_points=True),), None, None, 32),
        Matrix((run(WIDTH, 4, WIDTH, zero_points=True),), order),
        Matrix((run(480, 4, 96), run(96, 8, 32, zero_points=True)), order, scale),
        Matrix((Run(16, plain.astype(np.float16)),)),
        Matrix((run(384, 4, 128), Run(16, plain[:, :192].astype(bfloat16()))), order),
        Matrix((with_second_plane(random, run(WIDTH, 4)),), None, scale, 64),
        Matrix((with_second_plane(random, run(480, 4, 32, zero_points=True)), run(96, 8, 32))),
        Matrix(
            (
                replace(run(384, 8, 32), split=True),
                replace(run(192, 8, zero_points=True), split=True),
            )
        ),
        Matrix(
            (run(512, 4, 32, zero_points=True, steps=True), replace(run(64, 5, 32), from_zero=True))
        ),
        Matrix(
            (run(256, 5, 32, np.float32, True, True), run(256, 6, 16, steps=True), run(64, 6, 16))
        ),
        Matrix(tuple(replace(r, levels=LEVELS) for r in (run(512, 4, 32, steps=True), run(64, 4)))),
        Matrix((small(288, 32, (0, 1, 120, 121, 122)), small(128, 64), small(160, 16))),
    ]


def one_linear(random, matrix):
    width = matrix.shape[1]
    x = random.normal(size=(OUTPUTS, width)) * random.lognormal(size=width)
    x[1] = 0
    x[2, 7] = 26000
    tensors = Tensors(x=floats(x), w=matrix)
    tensors["norm"], tensors["bias"] = (random.normal(size=n).astype("f") for n in (width, OUTPUTS))
    linear = Linear(("w",), (OUTPUTS,), HIDDEN, LOGITS, "norm", biases=("bias",))
    ops = [Embed("x", HIDDEN), PickRows((HIDDEN,)), linear]
    return program(ops, (width, 1, 1, 1, OUTPUTS)), tensors
