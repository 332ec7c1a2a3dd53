"""Runs calibration text through a model op by op, quantizing each matrix as it is reached."""

from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from qspec_llm import checks
from qspec_llm.assets import ModelAssets
from qspec_llm.backends.reference import Interpreter, Pass
from qspec_llm.backends.reference_linear import inverse_rms
from qspec_llm.batch import Segment, pages_for
from qspec_llm.checkpoint.writer import CheckpointWriter, write_checkpoint
from qspec_llm.errors import InputError, ModelError
from qspec_llm.matrix import UNIT, Floats, Matrix, Weights
from qspec_llm.models import build_program
from qspec_llm.program import Buffer, Linear, PickRows, Program
from qspec_llm.quantize.hadamard import quantize_hadamard
from qspec_llm.quantize.rounding import round_to_nearest
from qspec_llm.text.tokenizer import Tokenizer

METHODS = ("hadamard",)
WINDOW_TOKENS = 512
MIN_CALIBRATION_TOKENS = 32
MAX_CALIBRATION_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    method: str = "hadamard"
    group_size: int | None = None
    """By default 64, or 32 where 64 does not divide the model's widths."""
    calibration: str | None = None
    """The text itself. By default, the one that ships with QSpec."""

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, METHODS)
        if self.group_size is not None:
            checks.integer("group_size", self.group_size, 1)


def builtin_text() -> str:
    return resources.files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")


def quantize(source: ModelAssets, destination: Path, options: QuantizeOptions) -> None:
    if source.quantization is not None or source.text is None:
        raise ModelError(f"{source.name} is already quantized; start from the original model")
    program = build_program(source.config)
    group = choose_group(program, options.group_size)
    text = builtin_text() if options.calibration is None else options.calibration
    state = Pass(_windows(Tokenizer(source.text), text, program), 16)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with (
        write_checkpoint(destination) as writer,
        Progress(*columns, console=Console(stderr=True)) as progress,
    ):
        task = progress.add_task("Quantizing", total=len(program.ops))
        for name, length in program.vectors().items():
            writer.add_vector(name, _finite(name, source.weights.vector(name, length)))
        calibration = _Calibration(program, source.weights, writer, state.segments, group)
        for op in program.ops:
            if isinstance(op, Linear) and op.target == Buffer.LOGITS:
                if op.weights[0] not in writer:
                    calibration.matrix(op.weights[0], program.matrices()[op.weights[0]])
            elif not isinstance(op, PickRows):  # Every row counts for calibration.
                calibration.execute(op, state)
            progress.advance(task)
        tokens = sum(len(segment.tokens) for segment in state.segments)
        record = {"method": options.method, "group_size": group, "calibration_tokens": tokens}
        writer.finish(source.config, source.text, record)


def choose_group(program: Program, wanted: int | None) -> int:
    widths = sorted({inputs for _, inputs in program.matrices().values()})
    fitting = [g for g in range(UNIT, widths[0] + 1, UNIT) if not any(w % g for w in widths)]
    listed = ", ".join(map(str, widths))
    if not fitting:
        raise ModelError(f"the model's widths ({listed}) must be multiples of {UNIT}")
    if wanted is None:
        return 64 if 64 in fitting else 32
    if wanted not in fitting:
        raise InputError(
            f"a group size of {wanted} does not suit the model's widths ({listed}); "
            f"these fit: {', '.join(map(str, fitting))}"
        )
    return wanted


def _windows(tokenizer: Tokenizer, text: str, program: Program) -> list[Segment]:
    ids = tokenizer.encode(text[: 32 * MAX_CALIBRATION_TOKENS], add_special_tokens=False)
    if len(ids) < MIN_CALIBRATION_TOKENS:
        raise InputError(
            f"the calibration text has {len(ids)} tokens; it needs {MIN_CALIBRATION_TOKENS} or more"
        )
    opening = tokenizer.encode("")[:1]
    if max(ids + opening) >= program.vocab:
        raise ModelError(f"the tokenizer gives ids beyond the model's {program.vocab} tokens")
    size = max(2, min(WINDOW_TOKENS, program.max_positions))
    ids, step, pages = ids[:MAX_CALIBRATION_TOKENS], size - len(opening), pages_for(size)
    return [
        Segment(opening + ids[first : first + step], 0, range(i * pages, (i + 1) * pages))
        for i, first in enumerate(range(0, len(ids), step))
    ]


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        if not (np.isfinite(values.min()) and np.isfinite(values.max())):
            raise ModelError(f"{name} holds values that are not finite")
    return values


class _Calibration(Interpreter):
    """Computes with the original weights, and writes their quantized form on the way."""

    attention_rows = 128

    def __init__(
        self,
        program: Program,
        weights: Weights,
        writer: CheckpointWriter,
        segments: list[Segment],
        group: int,
    ) -> None:
        super().__init__(program, weights)
        self.allocate_cache(sum(len(segment.pages) for segment in segments))
        self._writer, self._group = writer, group
        # A first token's activations are huge and unlike any other's, so they are left out.
        self._typical = np.concatenate([np.arange(len(s.tokens)) > 0 for s in segments])

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        """An embedding or a head: these keep 8 bits."""
        original = self.weights.matrix(name, shape)
        run = round_to_nearest(
            _finite(name, original.runs[0].codes), 8, 32 if shape[1] % 64 else 64
        )
        self._writer.add_matrix(name, Matrix((run,)))
        return original

    def multiply(self, op: Linear, x: Floats, bits: int) -> Floats:
        inputs, parts = x.shape[1], list(zip(op.weights, op.outputs, strict=True))
        if op.norm:
            x = x * inverse_rms(x, self.program.eps) * self.weights.vector(op.norm, inputs)
        weights = np.concatenate(
            [_finite(n, self.weights.matrix(n, (rows, inputs)).dequantize()) for n, rows in parts]
        )
        y: Floats = x @ weights.T
        quantized, first = quantize_hadamard(weights, x[self._typical], self._group), 0
        for name, rows in parts:
            self._writer.add_matrix(name, quantized.take_rows(slice(first, first := first + rows)))
        return y
