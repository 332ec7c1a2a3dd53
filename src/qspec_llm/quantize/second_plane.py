"""Rounds what a finished checkpoint's 4-bit codes miss to a second plane on the same scales."""

from collections.abc import Iterator
from concurrent.futures import Executor
from enum import Enum, auto
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from qspec_llm import migration
from qspec_llm.checkpoint.foreign import finite, read_chunks
from qspec_llm.checkpoint.native.reader import read_checkpoint, read_description
from qspec_llm.checkpoint.native.second_plane import (
    Codes,
    find_fault,
    one_writer,
    tensor_name,
    write_second_plane,
)
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import (
    SECOND_PLANE_STEPS,
    Floats,
    Matrix,
    Run,
    pack_nibbles,
    rotate,
    row_chunks,
)
from qspec_llm.models import build_program
from qspec_llm.quantize.provenance import find_difference
from qspec_llm.quantize.workers import open_workers

CHUNK_WEIGHTS = 1 << 18
"""A chunk has few enough weights for the work to stay in cache."""
NEAREST_MISS, NEAREST_STRAYS = 0.51, 0.002
"""A nearest code misses its own weight by half a step at most, unless it is the first or last."""
ANY_MISS, ANY_STRAYS = 3, 0.2
"""Compensated codes lie further off, but not as far as those of another model."""


class Evidence(Enum):
    """How a matrix's codes must relate to the weights, if those are its source."""

    CLOSE = auto()
    NEAREST = auto()
    ONE_NEAREST_COLUMN = auto()
    """GPTQ has no error to make up for in the first column that it rounds in the first op."""


def add_second_plane(source: ModelAssets, folder: Path, advice: str) -> bool:
    """Returns False if it has a whole one already. `advice` is given for a wrong source."""
    if source.quantization is not None:
        raise ModelError(f"{source.name} is already quantized; start from the original model")
    stored = read_checkpoint(folder, source.name)
    try:
        if difference := find_difference(source, stored):
            raise _OtherModelError(difference)
        with one_writer(folder):
            if find_fault(folder) is None:
                return False
            names = [n for n, m in read_description(folder)["matrices"].items() if 4 in m["bits"]]
            write_second_plane(folder, _tensors(source, stored, names))
    except _OtherModelError as error:
        raise ModelError(
            f"{source.name} is not the model that {folder} was made from, since {error}; {advice}"
        ) from None
    return True


class _OtherModelError(Exception):
    pass


def _tensors(
    source: ModelAssets, stored: ModelAssets, names: list[str]
) -> Iterator[tuple[str, Codes]]:
    program, record = build_program(stored.config), stored.quantization or {}
    shapes, first_op = program.matrices(), next(iter(program.linears()))

    def evidence(name: str) -> Evidence:
        if migration.records_source(record):
            return Evidence.CLOSE
        if not record.get("gptq"):
            return Evidence.NEAREST
        return Evidence.ONE_NEAREST_COLUMN if name in first_op.weights else Evidence.CLOSE

    with open_workers() as pool:
        for name in track(names, "Second plane", console=Console(stderr=True)):
            first = stored.weights.matrix(name, shapes[name])
            for index, codes in _planes(source, name, first, evidence(name), pool).items():
                yield tensor_name(name, index), codes


def _planes(
    source: ModelAssets, name: str, first: Matrix, evidence: Evidence, pool: Executor
) -> dict[int, Codes]:
    """Returns the second plane of each 4-bit run, by the run's index."""
    planes = {i: np.empty_like(run.codes) for i, run in enumerate(first.runs) if run.bits == 4}
    edges = np.cumsum([run.columns for run in first.runs])[:-1]
    nearest = evidence != Evidence.CLOSE

    def fill(rows: range) -> NDArray[np.int64]:
        (values,) = read_chunks(source.weights, name, first.shape, [rows])
        parts = np.split(_arranged(finite(name, values.astype(np.float32)), first), edges, axis=1)
        place, strays = slice(rows.start, rows.stop), []
        for index, plane in planes.items():
            run = first.runs[index].take_rows(place)
            misses = _misses(parts[index], run)
            strays.append(_strays(misses, run, nearest).sum(axis=0))
            codes = np.rint(misses * SECOND_PLANE_STEPS).clip(-8, 7) + 8
            plane[place] = pack_nibbles(codes.astype(np.uint8))
        return np.concatenate(strays)

    strays = np.sum(list(pool.map(fill, row_chunks(first.shape, CHUNK_WEIGHTS))), axis=0)
    share = strays.min() if evidence == Evidence.ONE_NEAREST_COLUMN else strays.mean()
    if share > first.shape[0] * (NEAREST_STRAYS if nearest else ANY_STRAYS):
        raise _OtherModelError(f"{name} differs")
    return planes


def _arranged(weights: Floats, matrix: Matrix) -> Floats:
    """The weights that the matrix's runs stand for: the inverse of `Matrix.dequantize`."""
    if matrix.permutation is not None:
        weights = weights.take(matrix.permutation, axis=1)
    if matrix.input_scale is not None:
        weights = weights / matrix.input_scale
    return rotate(weights, matrix.hadamard) if matrix.hadamard else weights


def _misses(weights: Floats, run: Run) -> Floats:
    """Returns the first plane's errors in steps. A group whose scale is zero has none."""
    scales = run.group_scales()
    misses: Floats = (weights - run.dequantize()).reshape(*scales.shape, -1)
    misses /= np.where(scales == 0, np.inf, scales)[..., None]
    return misses.reshape(weights.shape)


def _strays(misses: Floats, run: Run, nearest: bool) -> NDArray[np.bool_]:
    """Marks the codes that are too far from the weights to have been made from them."""
    if not nearest:
        return np.abs(misses) > ANY_MISS
    codes = run.signed_codes()
    return (np.abs(misses) > NEAREST_MISS) & (codes > -8) & (codes < 7)
