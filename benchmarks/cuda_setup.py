"""What the CUDA benchmarks share. With TRITON_INTERPRET=1 they run, but time nothing useful."""

from statistics import median

from qspec_llm.backends import open_backend
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.core.options import EngineOptions
from qspec_llm.models import build_program


def numbers(text):
    return [int(part) for part in text.split(",")]


def row(*cells):
    shown = ("" if c is None else f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells)
    print("| " + " | ".join(shown) + " |", flush=True)


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def random_backend(config, **keywords):
    options = EngineOptions(device="cuda", **keywords)
    program = build_program(config)
    return open_backend("cuda", program, RandomWeights(program.vocab), None, options), options


def graph_ms(device, calls, repeats):
    """The median time of these calls as one CUDA graph."""
    replay, times = device.capture(calls), []
    for _ in range(repeats):
        start = device.mark()
        replay()
        times.append(device.wait(start, device.mark()))
    return 1e3 * median(times)
