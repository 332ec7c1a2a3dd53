"""Runs calibration text through a model op by op, quantizing each matrix as it is reached."""

import json
import logging
import math
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from qspec_llm.backends import open_backend
from qspec_llm.checkpoint.foreign import CHUNK_WEIGHTS, finite, read_chunks, rounded_matrix
from qspec_llm.checkpoint.native.format import VERSION, tensor_checksum, text_checksum
from qspec_llm.checkpoint.native.reader import read_checkpoint
from qspec_llm.checkpoint.native.staging import check_destination
from qspec_llm.checkpoint.native.writer import write_checkpoint
from qspec_llm.core import checks
from qspec_llm.core.allocation import Role, allocate_zero_points, table_group
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import InputError, ModelError
from qspec_llm.core.matrix import UNIT, Floats, Matrix, Run, row_chunks
from qspec_llm.core.ngrams import open_table
from qspec_llm.core.ops import Buffer, Epilogue, HiddenStatesOut, Linear
from qspec_llm.core.program import Program
from qspec_llm.models import build_program
from qspec_llm.models.heads import is_published
from qspec_llm.quantize import calibration, gptq
from qspec_llm.quantize.calibration import Documents
from qspec_llm.quantize.calibration import builtin_text as builtin_text
from qspec_llm.quantize.device import ArrayDevice, fastest_device
from qspec_llm.quantize.drafter import quantize_drafter
from qspec_llm.quantize.methods import LIKE_QUAROT, METHODS, Arrangement, arrange
from qspec_llm.quantize.moments import Moments
from qspec_llm.quantize.provenance import source_digests
from qspec_llm.quantize.resume import ResumeFolder, resume_folder
from qspec_llm.quantize.streams import CalibrationStage, Streams, batches, stages
from qspec_llm.quantize.workers import open_workers
from qspec_llm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

PLAIN_TOKENS = 8192
GPTQ_TOKENS = 32768
SMALL_WEIGHTS, SMALL_MODEL_TOKENS = 500_000_000, 4096
"""A model under this size loses the most by rounding, and has time for this much built-in text."""
RECIPE = 3
"""Raised when the rounding changes, so that a resumed run never mixes two kinds."""

Windows = list[list[int]]


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions:
    method: str = "hadamard"
    gptq: bool = False
    group_size: int | None = None
    """The default is 64, or 32 where 64 does not divide the model's widths."""
    calibration: str | Documents | None = None
    """The text itself, or texts and conversations. By default, the text that ships with QSpec."""
    calibration_tokens: int | None = None
    """The most that are used. For GPTQ, the model writes as many as the text lacks."""

    def __post_init__(self) -> None:
        if str(self.method).lower() == "quarot":
            raise InputError(f"there is no method quarot; use hadamard. {LIKE_QUAROT}")
        checks.one_of("method", self.method, METHODS)
        checks.flag("gptq", self.gptq)
        if self.group_size is not None:
            checks.integer("group_size", self.group_size, 1)
        if self.calibration_tokens is not None:
            low = calibration.MIN_TOKENS
            checks.integer("calibration_tokens", self.calibration_tokens, low, 1 << 20)


def quantize(
    source: ModelAssets,
    destination: Path,
    options: QuantizeOptions,
    device: ArrayDevice | None = None,
    threads: int | None = None,
) -> None:
    """By default GPTQ uses a GPU if PyTorch has one, and everything else runs on NumPy."""
    check_destination(destination)
    if (is_drafter := is_published(source.config)) and options != QuantizeOptions():
        raise InputError(f"{source.name} is a drafter, which is quantized with no options")
    device = (device or fastest_device()) if options.gptq else ArrayDevice()
    with open_workers(threads) as workers:
        if is_drafter:
            quantize_drafter(source, destination)
            return
        columns = (*Progress.get_default_columns(), TimeElapsedColumn())
        progress = Progress(*columns, console=Console(stderr=True))
        job = _Job(source, options, replace(device, workers=workers), progress)
        with progress:
            if options.gptq:
                job.run_gptq(destination)
            else:
                job.run_plain(destination, "Quantizing")


def choose_group(program: Program, wanted: int | None, method: str) -> int:
    widths = sorted({inputs for _, inputs in program.matrices().values()})
    # Atom's outliers take a whole group, and must leave at least one other.
    largest = widths[0] // (2 if method == "atom" else 1)
    fitting = [g for g in range(UNIT, largest + 1, UNIT) if not any(w % g for w in widths)]
    listed = ", ".join(map(str, widths))
    if not fitting:
        least = f", and at least {2 * UNIT}" if method == "atom" else ""
        raise ModelError(f"the model's widths ({listed}) must be multiples of {UNIT}{least}")
    if wanted is None:
        return 2 * UNIT if 2 * UNIT in fitting else UNIT
    if wanted not in fitting:
        raise InputError(
            f"a group size of {wanted} does not suit the model's widths ({listed}); "
            f"these fit: {', '.join(map(str, fitting))}"
        )
    return wanted


class _Job:
    def __init__(
        self, source: ModelAssets, options: QuantizeOptions, device: ArrayDevice, progress: Progress
    ) -> None:
        if source.quantization is not None or source.text is None:
            raise ModelError(f"{source.name} is already quantized; start from the original model")
        self.source, self.options, self.device, self.progress = source, options, device, progress
        self.program = build_program(source.config)
        parts = [self.program, self.program.head] if self.program.head else [self.program]
        self.linears = [
            (part, op) for part in parts for stage in stages(part) for op in stage.linears
        ]
        """Those that are calibrated, in order."""
        self.group = choose_group(self.program, options.group_size, options.method)
        self.with_zero_points = allocate_zero_points(self.program, self.group)
        self.tokenizer = Tokenizer(source.text)
        self.limit = options.calibration_tokens or (GPTQ_TOKENS if options.gptq else PLAIN_TOKENS)
        text = options.calibration
        text = calibration.builtin_documents(self.tokenizer) if text is None else text
        documents = [text] if isinstance(text, str) else text
        self.windows = calibration.cut_windows(documents, self.tokenizer, self.program, self.limit)
        is_small = sum(map(math.prod, self.program.matrices().values())) < SMALL_WEIGHTS
        room = min(self.limit, SMALL_MODEL_TOKENS) - sum(map(len, self.windows))
        if (
            is_small
            and options.calibration is None
            and not options.gptq
            and room >= calibration.MIN_TOKENS
        ):
            self.windows += calibration.further_windows(self.tokenizer, self.program, room)

    def run_plain(self, destination: Path, title: str) -> None:
        total = len(self.linears)
        self._write(destination, self.progress.track(self._rounded(), total, description=title))

    def _rounded(self) -> Iterator[Matrix]:
        """The text goes on through the original weights, while each op is rounded behind it.

        The next op's tasks queue behind those of the last, so few matrices are ever held.
        """
        started = deque[gptq.Rounding]()
        for step in self._remaining_linears(self._new_streams(1), 0, lambda done: None):
            started.append(gptq.round_quickly(*self._measure(*step), self.group))
            while started and started[0].is_done():
                yield started.popleft().matrix()
        while started:
            yield started.popleft().matrix()

    def run_gptq(self, destination: Path) -> None:
        facts = [VERSION, RECIPE, self.source.config, self.options.method, self.group, self.limit]
        identity = text_checksum(json.dumps([*facts, self.windows], sort_keys=True, default=str))
        with resume_folder(destination, identity) as folder:
            if saved := folder.windows():
                self.windows = saved
            else:
                log.warning("If this stops, the same command resumes from %s", folder.path)
                self.windows += self._written_windows(folder.scratch / "writer")
                folder.save_windows(self.windows)
            self._compensate(folder)
            self._write(destination, map(folder.matrix, range(len(self.linears))))

    def _written_windows(self, scratch: Path) -> Windows:
        """A quick quantization writes the text: the original might not fit in memory."""
        count = (self.limit - sum(map(len, self.windows))) // calibration.window_size(self.program)
        if count <= 0:
            return []
        plain, device = QuantizeOptions(), ArrayDevice(workers=self.device.workers)
        _Job(self.source, plain, device, self.progress).run_plain(scratch, "First pass")
        weights = read_checkpoint(scratch, self.source.name).weights
        backend = open_backend("cpu", self.program, weights, None)
        shutil.rmtree(scratch)
        windows = calibration.write_windows(backend, self.tokenizer, count)
        return list(self.progress.track(windows, count, description="Writing text"))

    def _compensate(self, folder: ResumeFolder) -> None:
        done, hidden = folder.streams() or (0, self._new_streams(2))
        total = len(self.linears)
        for index, (part, op) in enumerate(self.linears[:done]):
            folder.check_stage(index, tensor_checksum(self._weights(part, op)))
        if done:
            log.warning("Resuming from %s: %d of %d done", folder.path, done, total)
        task = self.progress.add_task("Quantizing", total=total, completed=done)
        steps = self._remaining_linears(
            hidden, done, lambda count: folder.save_streams(count, hidden)
        )
        for index, (streams, stage, op) in enumerate(steps, done):
            weights, moments, arrangement = self._measure(streams, stage, op)
            residual = op.epilogue == Epilogue.ADD
            matrix = gptq.round_with_compensation(
                weights, moments, arrangement, self.group, residual
            )
            folder.save_matrix(index, matrix, tensor_checksum(weights))
            del weights
            streams.follow(stage, op, matrix.dequantize())
            self.progress.advance(task)

    def _new_streams(self, count: int) -> Floats:
        shape = (count, sum(map(len, self.windows)), self.program.widths[Buffer.HIDDEN])
        return np.empty(shape, np.float32)

    def _remaining_linears(
        self, hidden: Floats, done: int, at_boundary: Callable[[int], None]
    ) -> Iterator[tuple[Streams, CalibrationStage, Linear]]:
        """The linear ops after the first `done`, which `hidden` has been through.

        It is [streams, tokens, width]. At a boundary, it is all that a later run would need.
        """
        streams, count = self._streams(self.program, hidden), 0
        for stage in stages(self.program):
            count += len(stage.linears)
            if count > done or not done:
                yield from streams.linears(stage)
                if count and stage.is_boundary:
                    at_boundary(count)
        if self.program.head is None:
            return
        # With several streams there is no final norm, and the head reads them as they are.
        norm = next(op.norm for op in self.program.ops if isinstance(op, HiddenStatesOut))
        head = self._streams(self.program.head, hidden)
        for state in (*head.original, *head.quantized):
            hidden_states = streams.normed(state.buffers[Buffer.HIDDEN], norm)
            for segment, rows in state.rows():
                segment.input_hidden_states = np.pad(hidden_states[rows][:-1], [(1, 0), (0, 0)])
        for stage in stages(self.program.head):
            yield from head.linears(stage)

    def _write(self, destination: Path, matrices: Iterable[Matrix]) -> None:
        """`matrices` has one for each of `linears`, with the rows of all of its weights."""
        program, weights = self.program, self.source.weights
        with write_checkpoint(destination, self.source.permissions) as writer:
            for name, length in program.vectors().items():
                writer.add_vector(name, finite(name, weights.vector(name, length)))
            for table in program.ngram_tables:
                writer.add_table(
                    table.name, table.shape, open_table(weights, table.name, table.shape)
                )
            calibrated = {name for _, op in self.linears for name in op.weights}
            delicate = program.delicate_matrices()
            for name, shape in program.matrices().items():
                if name in delicate:
                    values = finite(name, weights.matrix(name, shape).dequantize())
                    writer.add_matrix(name, Matrix((Run(16, values.astype(np.float16)),)))
                elif name not in calibrated:  # The embeddings and the output head keep 8 bits.
                    writer.add_matrix(
                        name, rounded_matrix(weights, name, shape, table_group(shape[1]))
                    )
            for matrix, (_, op) in zip(matrices, self.linears, strict=True):
                first = 0
                for name, rows in zip(op.weights, op.outputs, strict=True):
                    own = matrix.take_rows(slice(first, first := first + rows))
                    if name in calibrated:  # Of the ops that share a matrix, the first rounds it.
                        calibrated.remove(name)
                        writer.add_matrix(name, own)
            record = {
                "method": self.options.method,
                "gptq": self.options.gptq,
                "group_size": self.group,
                "calibration_tokens": sum(map(len, self.windows)),
                **source_digests(self.source),
            }
            writer.finish(self.source.config, self.tokenizer.assets, record)

    def _streams(self, program: Program, hidden: Floats) -> Streams:
        original, *others = (batches(self.windows, rows) for rows in hidden)
        quantized = others[0] if others else []
        return Streams(program, self.source.weights, self.device, original, quantized)

    def _weights(self, program: Program, op: Linear) -> Floats:
        found = np.empty((sum(op.outputs), program.widths[op.source]), np.float32)

        def read(task: tuple[str, Floats, range]) -> None:
            name, part, rows = task
            (values,) = read_chunks(self.source.weights, name, (len(part), part.shape[1]), [rows])
            part[rows.start : rows.stop] = values
            finite(name, part[rows.start : rows.stop])

        parts = zip(op.weights, np.split(found, np.cumsum(op.outputs)[:-1]), strict=True)
        tasks = [(n, p, rows) for n, p in parts for rows in row_chunks(p.shape, CHUNK_WEIGHTS)]
        self.device.each(read, tasks)
        return found

    def _measure(
        self, streams: Streams, stage: CalibrationStage, op: Linear
    ) -> tuple[Floats, Moments, Arrangement]:
        weights = self._weights(streams.program, op)
        moments = streams.measure(stage, op, weights)
        power = finite(f"the input of {op.weights[0]}", moments.squares / moments.rows)
        parts = np.split(weights, np.cumsum(op.outputs)[:-1])
        role = self.with_zero_points.get(op)
        traits = {"zero_points": role is not None, "uneven": role == Role.MIXING}
        return weights, moments, arrange(self.options.method, parts, power, self.group, **traits)
