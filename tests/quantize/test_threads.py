"""The number of threads, the quantizer's or BLAS's, changes no bit of a checkpoint."""

import json
import threading

import pytest
from helpers import tiny
from helpers.families import EXPERTS
from threadpoolctl import threadpool_info, threadpool_limits

from qspec_llm.api.loading import open_model
from qspec_llm.core.errors import InputError
from qspec_llm.quantize import gptq, hessian, pipeline
from qspec_llm.quantize.device import ArrayDevice
from qspec_llm.quantize.grids import GroupSearch
from qspec_llm.quantize.pipeline import QuantizeOptions, quantize
from qspec_llm.quantize.resume import ResumeFolder

WIDE = {"hidden_size": 192, "intermediate_size": 448, "num_hidden_layers": 1}
"""BLAS shares out only products that are large enough."""


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("llama", {"gptq": True, "method": "atom"}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {}, marks=pytest.mark.slow),
    ],
)
def test_threads_change_no_bit(tmp_path, monkeypatch, family, options):
    # Small tasks, so that a small model has many.
    monkeypatch.setattr(gptq, "SPAN", 192)
    monkeypatch.setattr(gptq, "CHUNK_TRIALS", 1 << 11)
    monkeypatch.setattr(hessian, "TASK_LINES", 128)
    tiny.save_model(tmp_path / "model", family, **WIDE | (EXPERTS if "moe" in family else {}))
    source, checksums = open_model(str(tmp_path / "model")), []
    chosen = QuantizeOptions(calibration_tokens=700, **options)
    for threads in (1, 3):
        with threadpool_limits(threads, user_api="blas"):
            before = blas_threads()
            quantize(source, tmp_path / str(threads), chosen, ArrayDevice(), threads)
            assert blas_threads() == before
        checksums.append(json.loads((tmp_path / f"{threads}/qspec.json").read_text())["checksums"])
    assert checksums[0] == checksums[1]


def test_a_failure_in_a_task_ends_the_run_and_its_threads(tiny_model, tmp_path, monkeypatch):
    def fail(self, weights):
        raise MemoryError

    monkeypatch.setattr(GroupSearch, "round", fail)
    with pytest.raises(MemoryError):
        quantize(
            open_model(str(tiny_model)), tmp_path / "out", QuantizeOptions(calibration_tokens=64)
        )
    assert not list(tmp_path.iterdir())
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("quantizer")]


def test_progress_that_the_last_release_made_is_not_taken_up(tiny_model, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    options = QuantizeOptions(gptq=True, calibration_tokens=64)
    arguments = (open_model(str(tiny_model)), tmp_path / "out", options, ArrayDevice())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "RECIPE", 2)
        patch.setattr(ResumeFolder, "save_matrix", interrupt)
        quantize(*arguments)
    with pytest.raises(InputError, match="by another release; delete it"):
        quantize(*arguments)
