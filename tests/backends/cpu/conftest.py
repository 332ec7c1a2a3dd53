import platform

import pytest
from helpers.kernels import cuda
from helpers.kernels.driver import EMULATED_AMX, VNNI_AS_AVX512, DrivenModel

from qspec_llm.backends.cpu import backend as cpu

BUILDS = [(kind, isa) for kind in ("installed", "sanitized") for isa in cpu.instruction_sets()]
if VNNI_AS_AVX512:
    BUILDS.append(("sanitized", "avxvnni"))
if EMULATED_AMX:
    BUILDS.append(("sanitized", "amx"))
if platform.machine() == "x86_64":
    BUILDS.append(("arm", "neon"))
WIDTHS = [("widths", f"portable{lanes}") for lanes in ("", 8, 16)]
# The sanitized builds are slow, so they come in only for a set that can run in no other.
INSTALLED = cpu.instruction_sets()
KERNEL_SETS = [b for b in BUILDS if b[0] == "installed" or b[1] not in INSTALLED] + WIDTHS
if ("arm", "neon") in BUILDS:
    KERNEL_SETS.append(("arm", "portable"))
CUDA = ("cuda", "gpu" if cuda.gpu() else "interpreter")
# The interpreter takes minutes over most tests, so it must be asked for: TRITON_INTERPRET=1.
USUAL = [*BUILDS, CUDA] if cuda.gpu() or cuda.INTERPRETER_ASKED_FOR else BUILDS


def marked(build):
    kind, isa = build
    direct = kind == "installed" or isa == "gpu"
    return pytest.param(build, id=f"{kind}-{isa}", marks=() if direct else pytest.mark.emulated)


@pytest.fixture(params=list(map(marked, USUAL)))
def native(request, monkeypatch):
    """Opens CUDA, or one build of one instruction set, with a cache full of NaN."""
    yield from opener(request, monkeypatch)


@pytest.fixture(params=list(map(marked, [*BUILDS, CUDA])))
def any_backend(request, monkeypatch):
    """This is `native` for the tests that are quick enough for Triton's interpreter too."""
    yield from opener(request, monkeypatch)


@pytest.fixture(params=list(map(marked, KERNEL_SETS)))
def kernel_set(request, monkeypatch):
    """This is `native` for all that must keep to the one arithmetic."""
    yield from opener(request, monkeypatch)


def opener(request, monkeypatch):
    kind, isa = request.param
    if kind == "cuda":
        yield lambda program, weights, pages=8, threads=2, states=1: cuda.open_cuda(
            program, weights, pages, states=states
        )
        return
    driven = []

    def drive(*arguments):
        driven.append(DrivenModel(kind, *arguments))
        return driven[-1]

    def open_backend(program, weights, pages=8, threads=2, states=1):
        with monkeypatch.context() as patch:
            if kind != "installed":
                patch.setattr(cpu._native, "Model", drive)
            backend = cpu.CpuBackend(program, weights, threads, isa)
        backend.allocate_cache(pages, states=states)
        if kind == "installed":
            backend.model.cache().fill(0xFF)
        else:
            backend.model.fill_cache(0xFF)
        return backend

    yield open_backend
    for model in driven:
        model.close()
