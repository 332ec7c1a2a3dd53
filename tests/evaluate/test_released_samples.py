"""Samples that the released versions really saved are found again, and only where they hold."""

import json
import shutil
from pathlib import Path

import pytest
from helpers.commands import invoke
from helpers.hub import NAME, serving

from qspec_llm import migration
from qspec_llm.evaluate import run
from qspec_llm.quantize import pipeline

GOLDEN = Path(__file__).parents[1] / "checkpoints"
HUB_FOLDER, LOCAL_FOLDER = "name-42ca9082c2782206", "checkpoint-8450d4e9cb6786ac"
GSM8K = ("--task", "gsm8k", "--precision", "w4a16", "--spec-tokens", 3)
each_release = pytest.mark.parametrize("release", ["first", "second"])


@pytest.fixture
def cache(release, tmp_path, monkeypatch):
    """The keys hold the kernels and the harness's version, so both are those of the recording."""
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QSPEC_ISA", "portable")
    monkeypatch.setattr(run, "version", lambda package: "0.4.13")
    monkeypatch.setattr(pipeline, "PLAIN_TOKENS", 64)
    shutil.copytree(GOLDEN / f"cache-{release}", tmp_path / "cache")
    shutil.copytree(GOLDEN / f"eval-{release}", tmp_path / "cache/eval")
    return tmp_path / "cache"


@pytest.fixture
def hub(cache, tmp_path):
    with serving(tmp_path) as hub:
        shutil.copytree(GOLDEN / "source", hub.remote)
        yield hub


@pytest.fixture
def checkpoint(cache, tmp_path, monkeypatch):
    """A local model's old name covers its path and its files' times, which a test cannot repeat."""
    monkeypatch.setattr(migration, "released_name", lambda model: LOCAL_FOLDER)
    return shutil.copytree(GOLDEN / "v1-hadamard", tmp_path / "checkpoint")


def evaluate(model, *flags):
    """Returns the results, and the columns that had to be computed."""
    done = invoke(
        "eval", model, "--data", GOLDEN / "eval-data", "--device", "cpu", "--json", *flags
    )
    computed = [line.split(":")[0] for line in done.stderr.splitlines() if ": 0 of " in line]
    return json.loads(done.stdout)["results"], computed


def lines(path):
    return list(map(json.loads, path.read_text().splitlines()))


@each_release
def test_a_hub_models_samples_are_reused(release, hub, cache):
    assert evaluate(NAME, "--task", "piqa")[1] == []
    for column in ("w16a16", "w4a16", "w4a4"):
        old = lines(GOLDEN / f"eval-{release}" / HUB_FOLDER / f"piqa.{column}.jsonl")
        now = lines(cache / "eval" / HUB_FOLDER / f"piqa.{column}.jsonl")
        assert now[: len(old)] == old
        assert [line["responses"] for line in now[len(old) :]] == [o["responses"] for o in old[:2]]
    int8 = evaluate(NAME, "--task", "piqa", "--precision", "w4a16", "--kv-cache-dtype", "int8")
    assert int8[1] == (["piqa at w4a16"] if release == "first" else [])


@pytest.mark.parametrize("release", ["second"])
def test_divergences_are_reused(hub):
    (result,), computed = evaluate(NAME, "--task", "kl", "--limit", 2)
    saved = [line["score"] for line in lines(GOLDEN / "eval-second" / HUB_FOLDER / "kl.w4a4.jsonl")]
    assert (computed, result["scores"]["w4a4"]["value"]) == ([], sum(saved) / len(saved))


@each_release
def test_no_sample_outlives_the_commit_that_it_was_of(hub):
    hub.push()
    (hub.remote / "config.json").write_text(
        (hub.remote / "config.json").read_text().replace("10000.0", "500.0")
    )
    invoke("pull", NAME)
    assert len(evaluate(NAME, "--task", "piqa")[1]) == 3


@each_release
def test_a_local_models_answers_are_reused_and_then_outlive_a_touch(
    release, checkpoint, monkeypatch
):
    (result, _), computed = evaluate(checkpoint, *GSM8K)
    saved = lines(GOLDEN / f"eval-{release}" / LOCAL_FOLDER / "gsm8k.qspec.jsonl")[0]
    assert computed == []
    assert result["scores"]["qspec"]["acceptance"] == saved["accepted"] / saved["drafted"]
    if release == "second":
        assert evaluate(checkpoint, *GSM8K, "--draft-model", checkpoint)[1] == []
    monkeypatch.setattr(migration, "released_name", lambda model: "checkpoint-of-other-times")
    assert evaluate(checkpoint, *GSM8K)[1] == []


@each_release
def test_old_answers_are_not_compared_with_those_of_todays_arithmetic(checkpoint, cache):
    path = cache / "eval" / LOCAL_FOLDER / "gsm8k.w4a16.jsonl"
    old = [line | {"token_ids": [0]} for line in lines(path)]  # As if other last bits had told.
    path.write_text("".join(json.dumps(line) + "\n" for line in old))
    other_drafts, again = (*GSM8K, "--spec-tokens", 2), "again, since the arithmetic has changed"
    (result, _), computed = evaluate(checkpoint, *other_drafts)
    assert result["scores"]["qspec"]["same_answers"] == result["samples"]
    assert computed == ["gsm8k at qspec", f"gsm8k at w4a16 {again}"]
    assert evaluate(checkpoint, *other_drafts)[1] == []
    assert evaluate(checkpoint, *GSM8K)[1] == [f"gsm8k at qspec {again}"]


@pytest.mark.parametrize("release", ["second"])
def test_samples_of_other_files_are_not_reused(checkpoint):
    shutil.rmtree(checkpoint)
    shutil.copytree(GOLDEN / "v1-atom", checkpoint)
    assert evaluate(checkpoint, *GSM8K, "--draft", "off")[1] == ["gsm8k at w4a16"]
