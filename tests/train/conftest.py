import pytest
from helpers import training


@pytest.fixture(autouse=True)
def one_thread():
    with training.one_thread():
        yield


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Gives a training its own cache, and a scripted clock."""
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    return training.script_clock(monkeypatch)
