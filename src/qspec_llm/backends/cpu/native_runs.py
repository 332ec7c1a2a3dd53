"""Gives a matrix's runs as the fields of `StoredRun` in csrc/weights.h."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.blocks import Blocks
from qspec_llm.core.matrix import RUN_ARRAYS, Matrix, Run

NativeRun = tuple[str, int, int, int, bool, list[NDArray[np.uint8]]]
ARRAYS = (*RUN_ARRAYS, "levels", "layout", "codebook")


def native_runs(matrix: Matrix) -> list[NativeRun]:
    if isinstance(matrix.runs, Blocks):
        return [_of_blocks(matrix.runs)]
    return list(map(_of_run, matrix.runs))


def _of_run(run: Run) -> NativeRun:
    scale_bytes = 0 if run.scales is None else run.scales.itemsize
    arrays = _arrays(run.levels, **run.arrays())
    return run.weight_type, run.columns, run.group, scale_bytes, run.counts_from_zero, arrays


def _of_blocks(blocks: Blocks) -> NativeRun:
    form, scale_bytes = blocks.format, blocks.format.scales.bits // 8
    arrays = _arrays(form.levels, codes=blocks.data, layout=form.numbers, codebook=form.codebook)
    return blocks.weight_type, blocks.columns, form.group, scale_bytes, form.from_zero, arrays


def _arrays(levels: tuple[int, ...], **given: NDArray[Any] | None) -> list[NDArray[np.uint8]]:
    given["levels"] = np.array(levels, np.int8)
    arrays, none = map(given.get, ARRAYS), np.empty(0, np.uint8)
    return [none if a is None else np.ascontiguousarray(a).view(np.uint8) for a in arrays]
