"""`qspec train-draft` on a tiny model, by a scripted clock."""

import importlib.util
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from helpers import tiny
from helpers.commands import invoke, refusal
from helpers.families import FAMILIES
from helpers.support import answers, greedy

from qspec_llm import LLM
from qspec_llm.api.loading import load_model
from qspec_llm.checkpoint.native.writer import CheckpointWriter
from qspec_llm.checkpoint.store.drafters import Drafters
from qspec_llm.cli import INTERRUPTED, app
from qspec_llm.core import machine
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.text.tokenizer import Tokenizer
from qspec_llm.train.fitting import HeadFitter
from qspec_llm.train.questions import HELD_OUT_EVERY, REPEATS, Question, Questions
from qspec_llm.train.writing import TextWriter

pytestmark = pytest.mark.usefixtures("clock")
MODEL = Path(__file__).parents[1] / "checkpoints" / "v1-gptq"
MINUTES = 0.08
TRAIN = ("train-draft", MODEL, "--threads", 1, "--minutes", MINUTES)


def drafters():
    return Drafters(ModelRef(str(MODEL)))


def training_of(head):
    return json.loads((head / "qspec.json").read_text())["config"]["training"]


def interrupt(patch, owner, method, calls):
    """Makes one call of a method, after so many, end as Ctrl-C would end it."""
    original, count = getattr(owner, method), iter(range(10**9))

    def interrupted(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        return original(*arguments)

    patch.setattr(owner, method, interrupted)


def stopped_training(*arguments, at):
    with pytest.MonkeyPatch.context() as patch:
        interrupt(patch, *at)
        assert app(list(map(str, (*TRAIN, *arguments))), standalone_mode=False) == INTERRUPTED


@pytest.mark.slow
def test_a_model_with_several_streams_and_no_final_norm_gets_a_head(tmp_path):
    kind, config = FAMILIES["qwen4"]
    tiny.save_model(folder := tmp_path / "model", kind, **config)
    assert invoke("train-draft", folder, *TRAIN[2:]).stdout.startswith("Measured gain: ")
    llm = LLM(folder, draft="model", draft_model="auto", kv_cache_tokens=256)
    plain = LLM(folder, draft="off", kv_cache_tokens=256)
    assert answers(llm.generate("Why", greedy(40))) == answers(plain.generate("Why", greedy(40)))
    assert llm.stats().drafted > 0


@pytest.mark.slow
def test_it_attaches_a_head_within_its_time_and_reports_the_gain(clock):
    result = invoke(*TRAIN)
    assert 0.8 * 60 * MINUTES < clock.now <= 60 * MINUTES
    assert "writing, " in result.stderr and "accepted on held-out text" in result.stderr
    assert result.stdout.startswith("Measured gain: ")
    assert {path.name for path in drafters().folder.iterdir()} == {
        "drafter.json",
        drafters().fitted_head.name,
    }
    assert drafters().attached == str(drafters().fitted_head)
    llm = LLM(MODEL, draft="model", draft_model="auto", kv_cache_tokens=256)
    plain = LLM(MODEL, draft="off", kv_cache_tokens=256)
    assert answers(llm.generate("Why", greedy())) == answers(plain.generate("Why", greedy()))
    assert llm.stats().drafted > 0

    assert "fitted for 0.08 minutes" in refusal(*TRAIN[:-1], MINUTES / 2)
    good = drafters().fitted_head
    stopped_training(at=(CheckpointWriter, "finish", 0))
    assert drafters().attached == str(good) and load_model(str(good))


@pytest.mark.slow
def test_it_goes_on_after_interrupts_in_the_writing_and_in_the_fitting(clock, tmp_path):
    head = tmp_path / "head"
    stopped_training("-o", head, at=(TextWriter, "step", 50))
    written = (drafters().training_folder() / "rows.bin").read_bytes()
    (prompts := tmp_path / "prompts.txt").write_text("Hello\n")
    assert "started with other prompts" in refusal(*TRAIN, "--prompts", prompts)

    stopped_training("-o", head, at=(HeadFitter, "step", 9))
    grown = (drafters().training_folder() / "rows.bin").read_bytes()
    assert written and grown.startswith(written) and len(grown) > len(written)
    assert not head.exists()
    assert "is too little" in refusal(*TRAIN[:-1], MINUTES / 4, "-o", head)

    result = invoke(*TRAIN, "-o", head)
    assert "Going on" in result.stderr and "writing, " not in result.stderr
    assert clock.now < 1.1 * 60 * MINUTES
    assert training_of(head)["epochs"] > 1 and drafters().attached is None


@pytest.mark.slow
def test_it_answers_the_users_prompts_and_names_those_that_are_too_long(tmp_path, monkeypatch):
    records = [{"prompt": "Name a fish"}, {"messages": [{"role": "user", "content": "x y " * 300}]}]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    asked, encode = [], Questions.encode
    monkeypatch.setattr(Questions, "encode", lambda self, q: asked.append(q) or encode(self, q))
    result = invoke(*TRAIN, "--prompts", prompts, "-o", tmp_path / "head")
    assert [question.prompt for question in asked].count("Name a fish") == REPEATS
    assert "Left out 1 prompt" in result.stderr and "max_model_len" in result.stderr


def test_no_prompt_is_both_held_out_and_trained_on():
    given = [Question(f"Count to {n}", {}) for n in range(3 * HELD_OUT_EVERY)]
    questions = Questions(given, Tokenizer(load_model(str(MODEL)).text))
    listed = [questions[index] for index in range(500)]
    held_out, trained = ({q.prompt for q in listed if q.held_out == side} for side in (True, False))
    assert len(held_out & {question.prompt for question in given}) == 3
    assert not any(prompt.startswith("Count to") for prompt in held_out & trained)
    assert any("tools" in question.settings for question in listed)


def test_what_cannot_work_is_refused_before_any_text_is_written(tmp_path, monkeypatch):
    monkeypatch.delattr(TextWriter, "step")
    assert "give at least 1" in refusal(*TRAIN[:-1], 0.001)
    assert "--minutes" in refusal(*TRAIN[:-1], "nan")
    assert "already exists" in refusal(*TRAIN, "-o", MODEL)
    assert "not a writable folder" in refusal(*TRAIN, "-o", MODEL / "qspec.json" / "head")
    (empty := tmp_path / "prompts.txt").touch()
    assert "is empty" in refusal(*TRAIN, "--prompts", empty)
    with FileLock(drafters().training_folder() / "lock"):
        assert "another `qspec train-draft`" in refusal(*TRAIN)
    for owner, name, stand_in, words in (
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5), "100.0 kB is free"),
        (machine, "free_memory", lambda: 10**4, "for its KV cache"),
        (machine, "free_memory", lambda: 10**6, "of memory beside the model"),
        (importlib.util, "find_spec", lambda _: None, "pip install '.[train]'"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, stand_in)
            assert words in refusal(*TRAIN)
