import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.support import SMOL
from hypothesis import settings

from qspec_llm import LLM
from qspec_llm.engine.round import Round
from qspec_llm.engine.speculation import speculator
from qspec_llm.engine.speculation.costs import VERIFIER

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Gives pytest-xdist each file whole, so that its servers and models are set up once.

    The tests of clusters go to one worker, since each finds any Ray that runs on the machine.
    """
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        group = "cluster" if item.path.parent.name == "cluster" else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Keeps the tests out of the user's cache. QSPEC_TEST_CACHE saves quantizing on each run."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # Quantizes once for all.
    folder = os.environ.get("QSPEC_TEST_CACHE") or shared / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QSPEC_CACHE", str(folder))
        yield folder
    # A drafter follows a model's contents, so it would reach every test that has a copy of them.
    attached = list(Path(folder).glob("drafters/*/drafter.json"))
    assert not attached, "a test that attaches a drafter needs a QSPEC_CACHE of its own"


@pytest.fixture
def scripted_clock(monkeypatch):
    """Shows the planner a machine where drafts pay, so that its choices ignore this one's load."""
    record = Round.record

    def scripted(self, kind, segments, result):
        attention = 1e-3 * sum(segment.tokens_read for segment in segments)
        products = kind.bits / 16 * (1 + 0.01 * sum(len(segment.tokens) for segment in segments))
        products *= 0.5 if kind.first_plane else 1
        size = 1 if kind.model == VERIFIER else 0.1
        times = {"seconds": size * (products + attention), "attention_seconds": size * attention}
        record(self, kind, segments, result._replace(**times))

    monkeypatch.setattr(Round, "record", scripted)
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: 0.0))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of an unquantized random Llama. Copy it before changing it."""
    from helpers import tiny  # PyTorch is slow to load, and many tests do without it.

    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_model(folder)
    return folder


@pytest.fixture(scope="session")
def smol_off(cache):
    """The real model with drafts off and no prefix cache: what every other run must equal."""
    return LLM(SMOL, draft="off", enable_prefix_caching=False)


@pytest.fixture(scope="session")
def smol(cache):
    """Opens the real model with the given options."""
    return lambda **options: LLM(SMOL, **options)
