"""Back ends run a Program. They know no architecture and no request."""

import logging
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.backends.cuda import open_cuda
from qspec_llm.backends.cuda.driver import CudaError, NoGpuError, find_gpu
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PageTable, PassResult, Segment

if TYPE_CHECKING:
    from qspec_llm.backends.cuda.backend import CudaBackend

log = logging.getLogger(__name__)


class Backend(Protocol):
    program: Program
    name: str
    weight_bytes: int
    second_plane_bytes: int
    """A pass over the first plane does not read this part of `weight_bytes`."""
    skipped_bytes: int
    """An output head that runs in two stages leaves nearly all of this part unread."""

    def allocate_cache(self, pages: int, window_pages: int = 0, states: int = 1) -> None:
        """By default, the caches that have a window get as many pages as the others."""

    def run(self, segments: list[Segment], bits: int, first_plane: bool = False) -> PassResult:
        """Runs one pass with `bits`-bit activations, and samples a token for each output row.

        With `first_plane`, weights that have two planes are read from the first alone.
        """

    def logits(self, segments: list[Segment], bits: int, first_plane: bool = False) -> Floats:
        """Runs the same pass as `run`, and returns its logits as [output rows, vocab]."""


@runtime_checkable
class DeviceBackend(Protocol):
    """A back end with memory of its own, which computes while the host goes on."""

    model_bytes: int
    """It takes this much device memory before it has a KV cache."""

    def run_chain(
        self, segments: list[Segment], counts: list[int], bits: int, first_plane: bool = False
    ) -> list[tuple[list[Segment], PassResult]]:
        """Decodes each segment for its count of steps, and waits only once, at the end.

        A segment has one output and no masks. Each step returns the segments that took part in it,
        in order, with its result.
        """

    def keep_scores(self, pages: int) -> PageTable:
        """Makes a place for `Segment.scores` in device memory."""

    def best_pages(self, scores: PageTable, count: int) -> PageTable:
        """Lists, as `Segment.blocks`, the first page and those with the highest scores."""

    def cache_room(self) -> tuple[int, str]:
        """Returns the bytes that the cache may take, and a clause that says why."""

    def read_bandwidth(self) -> float:
        """Measures the bytes a second that it reads from device memory."""


def open_backend(
    device: str,
    program: Program,
    weights: Weights,
    threads: int | None,
    options: EngineOptions | None = None,
) -> Backend:
    """`options` gives a GPU its share of memory and the largest pass to expect."""
    if device == "reference":
        return _open_reference(program, weights)
    if device != "cpu":
        try:
            if device == "auto":
                find_gpu()  # Triton's interpreter is only for those who name cuda.
            return open_cuda(program, weights, options or EngineOptions(threads=threads))
        except CudaError as error:
            if device == "cuda":
                raise InputError(f"device cuda cannot be used: {error}") from None
            level = logging.INFO if isinstance(error, NoGpuError) else logging.WARNING
            log.log(level, "Running on the CPU: %s", str(error))
    return CpuBackend(program, weights, threads)


def runs_on_gpu(device: str) -> bool:
    """Tells whether `open_backend` would try a GPU."""
    if device != "auto":
        return device == "cuda"
    try:
        find_gpu()
    except CudaError:
        return False
    return True


def open_drafter(
    first: Backend, program: Program, weights: Weights, borrows: bool = False
) -> Backend:
    """Opens a drafter on the device and the threads of the first model, so the two must take turns.

    A draft head `borrows` the first model's embedding and output head, where it names them.
    """
    if isinstance(first, CpuBackend):
        second = CpuBackend(program, weights, first.threads, first.isa, first if borrows else None)
        second.model.share_threads(first.model)
        return second
    if not isinstance(first, DeviceBackend):
        return _open_reference(program, weights)
    from qspec_llm.backends.cuda.start import start_beside

    main, what = cast("CudaBackend", first), "draft head" if borrows else "draft model"
    try:
        return start_beside(main, program, weights, borrows)
    except CudaError as error:
        if main.options.device == "cuda":
            raise InputError(f"device cuda cannot be used for the {what}: {error}") from None
        log.warning("Running the %s on the CPU: %s", what, str(error))
    return CpuBackend(program, weights, main.options.threads)


def _open_reference(program: Program, weights: Weights) -> Backend:
    from qspec_llm.backends.reference import backend  # Most models start without it.

    return backend.ReferenceBackend(program, weights)
