"""A job knows each of its models by its contents."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers.commands import invoke, refusal
from helpers.embedding_model import save_embedding_model
from safetensors.numpy import save_file

from qspec_llm.engine import fingerprint
from qspec_llm.quantize import pipeline

SOURCE = Path(__file__).parents[1] / "checkpoints" / "source"


def request(number, url="/v1/completions", **body):
    return json.dumps({"custom_id": str(number), "url": url, "body": body or {"prompt": "Once"}})


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(SOURCE, tmp_path / "model")


@pytest.fixture(params=["generate", "run-batch"])
def job(request, tmp_path):
    """Returns the arguments that answer the first `count` lines of a job."""
    return lambda model, count: arguments(request.param, model, tmp_path, count)


def arguments(command, model, folder, count, **body):
    lines = (
        request(number, **body or {"prompt": "Once", "max_tokens": 2}) for number in range(count)
    )
    (folder / "in.jsonl").write_text("\n".join(lines))
    return command, model, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"


def change_a_weight(model):
    path = Path(model) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))


def test_only_other_contents_make_another_model(job, model):
    invoke(*job(model, 1))
    (model / "model.safetensors").touch()
    (model / "notes.json").write_text("{}")
    moved = model.rename(model.with_name("moved"))
    assert "after 1 of 2" in invoke(*job(moved, 2)).stderr
    change_a_weight(moved)
    assert "another model" in refusal(*job(moved, 3))


def test_an_entry_that_is_quantized_again_in_another_way_is_another_model(job, model, monkeypatch):
    with monkeypatch.context() as patch:
        options = pipeline.QuantizeOptions(group_size=32)
        patch.setattr(pipeline, "QuantizeOptions", lambda: options)
        invoke(*job(model, 1))
    invoke("rm", model)
    assert "another model" in refusal(*job(model, 2))


def test_a_job_is_not_resumed_with_another_arithmetic(job, model, monkeypatch):
    invoke(*job(model, 1))
    monkeypatch.setattr(fingerprint, "_arithmetic", lambda device: "cpu0")
    assert "delete this one to start again" in refusal(*job(model, 2))


def test_an_adapter_counts_too(job, model, tmp_path):
    def save_adapter(size):
        layer = "base_model.model.model.layers.0.self_attn.q_proj"
        shapes = {"A": (1, 64), "B": (64, 1)}
        weights = {f"{layer}.lora_{k}.weight": np.full(v, size, "f4") for k, v in shapes.items()}
        save_file(weights, adapter / "adapter_model.safetensors")

    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for count in (1, 2):
        save_adapter(0.25)
        invoke(*job(model, count), "--lora", adapter)
    save_adapter(0.5)
    assert "another model" in refusal(*job(model, 3), "--lora", adapter)


@pytest.mark.slow
def test_the_embedding_model_counts_too(model, tmp_path):
    def job(embedding_model, count):
        body = {"url": "/v1/embeddings", "input": "Once"}
        start = arguments("run-batch", model, tmp_path, count, **body)
        return *start, "--embedding-model", embedding_model

    first = Path(save_embedding_model(tmp_path / "first"))
    invoke(*job(first, 1))
    moved = first.rename(tmp_path / "moved")
    assert "after 1 of 2" in invoke(*job(moved, 2)).stderr
    change_a_weight(moved)
    assert "another model" in refusal(*job(moved, 3))
