import json
import re
import shutil
from pathlib import Path

import pytest
from helpers.commands import invoke, refusal

from qspec_llm.bench import suite

SOURCE = Path(__file__).parents[1] / "checkpoints/source"
SHORT = ("--tokens", 8, "--repeats", 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shutil.copytree(SOURCE, tmp_path_factory.mktemp("bench") / "model")


@pytest.fixture(autouse=True)
def known_bandwidth(monkeypatch):
    """Measuring it takes a second and a gigabyte."""
    monkeypatch.setattr(suite, "read_bandwidth", lambda threads: 1e10)


def rows(*arguments):
    return json.loads(invoke("bench", *arguments, "--json").stdout)["results"]


def test_a_bare_config_is_raced_with_random_weights(model, monkeypatch):
    monkeypatch.undo()
    found = rows(
        model / "config.json", "--random-weights", "--batch", "1,3", "--context", 20, *SHORT
    )
    expected = [(batch, draft) for batch in (1, 3) for draft in ("off", "a4", "auto")]
    assert [(row["batch"], row["draft"]) for row in found] == expected
    off, a4 = found[:2]
    assert (off["speedup"], off["tokens_per_round"], off["acceptance"]) == (1, 1, None)
    assert off["draft_pass_ms"] is None
    assert min(a4["draft_pass_ms"], a4["verify_pass_ms"], a4["bandwidth_share"]) > 0
    assert 0 <= a4["acceptance"] <= 1


def test_each_k_and_precision_gets_a_row(model):
    lists = ("--draft", "off,a4", "--spec-tokens", "1,3", "--precision", "w4a16,w4a8")
    found = rows(model, *lists, "--context", 20, "--tokens", 40, "--repeats", 1)
    variants = (("off", None), ("a4", 1), ("a4", 3))
    expected = [(precision, *each) for precision in ("w4a16", "w4a8") for each in variants]
    assert [(row["precision"], row["draft"], row["spec_tokens"]) for row in found] == expected
    assert [round(row["mean_spec_tokens"]) for row in found] == [0, 1, 3] * 2
    assert found[0]["speedup"] == found[3]["speedup"] == 1
    assert "planner chose" not in invoke("bench", model, *lists, *SHORT).stdout
    assert "planner chose" in invoke("bench", model, *SHORT).stdout


def test_it_says_what_the_planner_chose(model, tmp_path):
    (tmp_path / "prompts.txt").write_text("One question\nAnd another\n")
    text = invoke("bench", model, "--prompts", tmp_path / "prompts.txt", "--draft", "off,auto")
    assert re.search(r"auto at batch 1.*%\n.*no draft pass", text.stdout)


def test_the_way_out_that_a_prompt_file_is_refused_with_works(model, tmp_path):
    path, flags = tmp_path / "questions.jsonl", ("--draft", "off", *SHORT)
    path.write_text('{"question_id": 1, "turns": ["Name a river.", "And another."]}\n')
    (first_turn,) = rows(model, "--prompts", path, *flags)
    path.write_text('{"number": 1, "ask": "Name a river."}\n')
    assert "--field" in refusal("bench", model, "--prompts", path)
    (named,) = rows(model, "--prompts", path, "--field", "ask", *flags)
    assert named["context"] == first_turn["context"]


def test_an_attached_drafter_is_raced_unless_it_is_left_out(model, tmp_path, monkeypatch):
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    own = shutil.copytree(model, tmp_path / "model")
    invoke("pull", own, "--draft-model", model)
    found = {row["draft"]: row for row in rows(own, "--context", 20, *SHORT)}
    assert list(found) == ["off", "lookup", "model", "auto"]
    assert found["model"]["acceptance"] > 0.5
    without = rows(own, "--context", 20, "--draft-model", "none", *SHORT)
    assert [row["draft"] for row in without] == ["off", "a4", "auto"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--batch 1,x", "--batch must"),
        ("--draft off,a3", "a3"),
        ("--context 5000", "5000.*256"),
        ("--spec-tokens 1,x", "--spec-tokens must"),
        ("--spec-tokens 1,99", "spec_tokens.*99"),
        ("--precision w4a16,w2", "w2"),
        ("--precision w8a16,w4a16 --draft off,w4", "w4a16 reads no more"),
        ("--field ask", "--field needs --prompts"),
        ("--draft model", "--draft-model"),
        ("--kv-cache-tokens 256", "raise --kv-cache-tokens"),
    ],
)
def test_a_mistake_is_named(model, flags, words):
    assert re.search(words, refusal("bench", model, *flags.split()))
