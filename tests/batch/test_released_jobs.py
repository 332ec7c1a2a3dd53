"""Half-finished jobs that released versions wrote are finished.

Each file in `released` was written by the commit or version in its name, with the command that its
test gives and the weights of `checkpoints/v1-hadamard`. A hub model's name is the same on every
machine, so most of them know it as `tests/golden`.
"""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest
from helpers.commands import invoke, refusal
from helpers.support import assert_refused, qspec

from qspec_llm import migration

RELEASED = Path(__file__).with_name("released")
MODEL = Path(__file__).parents[1] / "checkpoints" / "v1-hadamard"
GENERATE = ("-i", RELEASED / "prompts.jsonl", "--max-tokens", 6, "--temperature", 1, "--seed", 5)
UNCHECKED = "did not record the contents"
NEW_ARITHMETIC = "The arithmetic has changed"


@pytest.fixture
def from_the_hub(tmp_path):
    repository, commit = tmp_path / "hub" / "models--tests--golden", "a" * 40
    shutil.copytree(MODEL, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    variables = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    return lambda command, *flags: qspec(command, "tests/golden", *flags, env=variables)


def copy_of(name, tmp_path):
    return Path(shutil.copy(RELEASED / name, tmp_path))


def new_results(path):
    """Checks that what the release wrote is untouched, and returns the results after it."""
    before, after = (RELEASED / path.name).read_bytes(), path.read_bytes()
    assert after.startswith(before)
    return list(map(json.loads, after[len(before) :].splitlines()))


def unbroken(*arguments):
    return list(map(json.loads, invoke(*arguments).stdout.split("\n")[:-1]))


def answers(results):
    return [(result["id"], result["text"]) for result in results]


def test_json_lines_of_the_first_release_keep_their_keys(from_the_hub, tmp_path):
    out = copy_of("8819822-generate.csv", tmp_path)
    errors = from_the_hub("generate", *GENERATE, "-o", out).stderr
    assert UNCHECKED in errors
    assert "1 of the results without their records' own settings" in errors
    results = new_results(out)
    assert answers(results) == answers(unbroken("generate", MODEL, *GENERATE)[3:])
    assert list(results[1]) == list(json.loads(out.read_bytes().splitlines()[2]))
    assert "already holds all 6" in from_the_hub("generate", *GENERATE, "-o", out).stderr


def test_json_lines_of_the_second_release(from_the_hub, tmp_path):
    out, flags = copy_of("857ae09-generate.jsonl", tmp_path), (*GENERATE, "--regex", "[a-z]{4}")
    assert_refused(from_the_hub("generate", *GENERATE, "-o", out), "other options")
    errors = from_the_hub("generate", *flags, "-o", out).stderr
    assert UNCHECKED in errors
    assert NEW_ARITHMETIC in errors
    assert list(new_results(out)[-1])[-2:] == ["settings", "kernels"]
    assert answers(new_results(out)) == answers(unbroken("generate", MODEL, *flags)[4:])


def test_a_batch_of_the_second_release(from_the_hub, tmp_path):
    def choices(results):
        return [(result["custom_id"], result["response"]["body"]["choices"]) for result in results]

    out, flags = copy_of("857ae09-run-batch.jsonl", tmp_path), ("-i", RELEASED / "requests.jsonl")
    assert UNCHECKED in from_the_hub("run-batch", *flags, "-o", out).stderr
    assert choices(new_results(out)) == choices(unbroken("run-batch", MODEL, *flags)[2:])


def test_a_table_of_a_local_model_still_has_its_files_checked(tmp_path, monkeypatch):
    # The name was a hash of the folder's path and times, which no checkout keeps.
    monkeypatch.setattr(migration, "released_name", lambda model: "local-d5a8b65571316b6c")
    model, out = shutil.copytree(MODEL, tmp_path / "local"), copy_of("857ae09-local.csv", tmp_path)
    command = ("generate", model, *GENERATE, "--keep-fields", "-o")
    with monkeypatch.context() as patch:
        patch.setattr(migration, "released_digest", lambda model: "other files")
        assert "another model" in refusal(*command, out)
    assert "after 5 of 6" in invoke(*command, out).stderr
    invoke(*command, tmp_path / "whole.csv")
    assert out.read_bytes().startswith((RELEASED / out.name).read_bytes())
    with out.open(newline="") as resumed, (tmp_path / "whole.csv").open(newline="") as whole:
        last, expected = (list(csv.DictReader(file))[5] for file in (resumed, whole))
    assert last == {k: v for k, v in expected.items() if k not in ("fingerprint", "made_with")}


@pytest.mark.parametrize("name", ["0.3.0-generate.jsonl", "0.3.0-generate.csv"])
def test_results_with_a_fingerprint_are_finished_and_verified_on_any_processor(tmp_path, name):
    out, command = copy_of(name, tmp_path), ("generate", MODEL, *GENERATE, "--keep-fields", "-o")
    errors = invoke(*command, out).stderr
    assert "after 4 of 6" in errors
    assert NEW_ARITHMETIC not in errors
    assert out.read_bytes().startswith((RELEASED / name).read_bytes())
    assert "Verified: 6 of 6" in invoke("verify", MODEL, "-i", out).stderr
