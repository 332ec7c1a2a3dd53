import platform

import pytest
from native.driver import DrivenModel

from qspec_llm.backends import cpu

BUILDS = [(kind, isa) for kind in ("installed", "sanitized") for isa in cpu.instruction_sets()]
if platform.machine() == "x86_64":
    BUILDS.append(("arm", "neon"))


@pytest.fixture(params=BUILDS, ids="-".join)
def native(request, monkeypatch):
    """Opens a CPU back end on one build of one instruction set, with a cache full of NaN."""
    kind, isa = request.param
    driven = []

    def drive(*arguments):
        driven.append(DrivenModel(kind, *arguments))
        return driven[-1]

    if kind != "installed":
        monkeypatch.setattr(cpu._native, "Model", drive)

    def open_backend(program, weights, pages=8, threads=2):
        backend = cpu.CpuBackend(program, weights, threads, isa)
        backend.allocate_cache(pages)
        if kind == "installed":
            backend.model.cache().fill(0x7E00)
        else:
            backend.model.fill_cache(0x7E00)
        return backend

    yield open_backend
    for model in driven:
        model.close()
