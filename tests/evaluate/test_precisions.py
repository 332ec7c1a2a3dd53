"""The columns of the w8 precisions, and the task kl."""

import gzip
import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch
import transformers
from helpers.commands import invoke, refusal
from helpers.foreign_models import edit_tensors

from qspec_llm.api.loading import load_model, model_identity, open_model
from qspec_llm.core.options import EngineOptions
from qspec_llm.evaluate.divergence import Predictor, cut_windows, mean_divergence
from qspec_llm.evaluate.report import summarize
from qspec_llm.evaluate.samples import Sample
from qspec_llm.quantize.pipeline import builtin_text


@pytest.fixture
def evaluate(tiny_model, data, tmp_path):
    return lambda *flags: invoke(
        "eval", tiny_model, "--data", data, "--output", tmp_path / "out", "--limit", 2, *flags
    )


def test_loss_and_divergence_are_pytorchs(tiny_model):
    source = open_model(str(tiny_model))
    window = cut_windows(builtin_text(), source.text, 64)[1]
    exact, found = (
        Predictor(model, EngineOptions()).log_probabilities(window)
        for model in (source, load_model(str(tiny_model)))
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    with torch.no_grad():
        labels = torch.tensor([[-100] * 33 + window[33:]])
        output = model(torch.tensor([window]), labels=labels)
    assert -exact[range(31), window[33:]].mean() == pytest.approx(output.loss.item(), abs=1e-3)
    target = output.logits[0, 32:-1].log_softmax(-1)
    expected = torch.nn.functional.kl_div(
        torch.from_numpy(found), target, reduction="batchmean", log_target=True
    )
    assert mean_divergence(exact, found) == pytest.approx(expected.item(), rel=0.02)


def test_kl_ranks_the_precisions_and_resumes(evaluate):
    flags = ("--task", "kl", "--precision", "w16a16,w8a16,w4a16,w4a4")
    (result,) = json.loads(evaluate(*flags, "--json").stdout)["results"]
    scores = {name: score["value"] for name, score in result["scores"].items()}
    assert 0 == scores["w16a16"] < 10 * scores["w8a16"] < scores["w4a16"] < scores["w4a4"]
    again = evaluate(*flags)
    assert "kl at w8a16: 2 of 2 from an earlier run" in again.stderr
    assert f" {scores['w4a16']:.4f} " in again.stdout
    assert "earlier run" not in evaluate(*flags, "--kv-cache-dtype", "int8").stderr


def test_kl_needs_a_whole_window(tiny_model, data):
    flags = ("--task", "kl", "--data", data)
    (data / "wikitext2/test.txt.gz").write_bytes(gzip.compress(b"Too short."))
    assert "at least 512 tokens" in refusal("eval", tiny_model, *flags)
    assert "w8a16" in refusal("eval", tiny_model, *flags, "--precision", "w4a8", "--draft", "w4")


@pytest.mark.slow
def test_the_first_plane_drafts_in_the_qspec_column(evaluate):
    report = json.loads(evaluate("--task", "gsm8k", "--precision", "w8a8", "--json").stdout)
    result = report["results"][0]
    assert (report["draft"], result["baseline"]) == ("w4", "w8a8")
    assert result["scores"]["qspec"]["same_answers"] == 2
    assert 0 < result["scores"]["qspec"]["acceptance"] < 1


def test_an_attached_drafter_drafts_only_where_the_column_asks_for_it(
    data, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    model = shutil.copytree(tiny_model, tmp_path / "model")
    invoke("pull", model, "--draft-model", tiny_model)

    def drafter(*flags):
        flags += ("--data", data, "--output", tmp_path / "out", "--limit", 1)
        invoke("eval", model, "--task", "gsm8k", "--precision", "w4a16", *flags)
        last = (tmp_path / "out/gsm8k.qspec.jsonl").read_text().splitlines()[-1]
        return json.loads(last)["settings"]["draft_model"]

    assert drafter("--draft", "auto") == model_identity(str(tiny_model))
    assert drafter("--draft-model", "none") is None


def test_the_qspec_column_runs_the_papers_k_and_says_so(evaluate, tmp_path):
    flags = ("--task", "gsm8k", "--precision", "w4a16", "--limit", 1)
    report = json.loads(evaluate(*flags, "--json").stdout)
    assert (report["spec_tokens"], report["quantizer"]) == (3, "hadamard --group-size 64")
    sample = json.loads((tmp_path / "out/gsm8k.qspec.jsonl").read_text())
    assert (
        report.items() >= {k: sample["settings"][k] for k in ("spec_tokens", "quantizer")}.items()
    )
    rounds = len(sample["token_ids"]) - sample["accepted"] - 1
    assert sample["drafted"] == pytest.approx(3 * rounds, abs=6)  # The last rounds lack the room.
    assert "is hadamard --group-size 64. QSpec drafts with a4, at k = 3." in evaluate(*flags).stdout
    assert "chose k by the clock" in evaluate(*flags, "--spec-tokens", "auto").stdout


def test_a_checkpoint_keeps_the_column_of_its_source(tiny_model, data, tmp_path, monkeypatch):
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    source, made = shutil.copytree(tiny_model, tmp_path / "source"), tmp_path / "made"
    invoke("quantize", source, "-o", made, "--calibration-tokens", 512)
    flags = ("--task", "wikitext", "--data", data, "--limit", 1, "--draft", "off", "--json")

    def unquantized(model, *more):
        (result,) = json.loads(invoke("eval", model, *flags, *more).stdout)["results"]
        return result["scores"].get("w16a16", {}).get("value")

    expected = unquantized(tiny_model, "--precision", "w16a16")
    assert unquantized(made) == expected
    edit_tensors(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][-1].fill_(0))
    assert unquantized(made) is None
    assert "--source" in refusal("eval", made, *flags, "--precision", "w16a16")
    assert "its matrices differ" in refusal("eval", made, *flags, "--source", source)
    assert unquantized(made, "--source", tiny_model) == expected
    shutil.copytree(tiny_model, tmp_path / "hub/models--owner--name/snapshots" / ("1" * 40))
    assert unquantized(made) == expected


def test_a_standard_error_is_that_of_the_mean():
    scores = np.random.default_rng(0).normal(size=200).tolist()
    samples = [Sample(index, "", score, []) for index, score in enumerate(scores)]
    found = (
        summarize("task", "acc", fmean, {"w4a16": samples}, "w4a16").scores["w4a16"].standard_error
    )
    assert found == pytest.approx(np.std(scores) / len(scores) ** 0.5, rel=0.06)
