"""`qspec generate --input`: results as they finish, and resuming."""

import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from filelock import lock_descriptor
from helpers.commands import invoke, refusal
from helpers.jobs import FINGERPRINT, identity
from helpers.support import PARIS, assert_refused, qspec

from qspec_llm import LLM, SamplingParams
from qspec_llm.backends.cpu.backend import instruction_sets
from qspec_llm.batch.inputs.prompts import PromptRecord
from qspec_llm.batch.prompt_job import PromptJob, ResultOptions
from qspec_llm.core.errors import InputError

PROMPTS = [f"Number {n} is \u2028 caf\u00e9 " + "x" * n for n in range(12)]
OPTIONS = ("--max-tokens", 12, "--temperature", 1, "--seed", 5, "--threads", 1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("job") / "prompts.jsonl"
    records = [*({"prompt": p} for p in PROMPTS), {"id": "paris", "messages": PARIS}]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture(scope="module")
def generate(tiny_model, source):
    def run(output, *options, prompts=source, **how):
        files = ("--input", prompts, "--output", output)
        return qspec("generate", tiny_model, *files, *OPTIONS, *options, **how)

    return run


@pytest.fixture(scope="module")
def whole(generate, source):
    result = generate(source.with_name("whole.jsonl"), "--draft", "off")
    assert "13 of 13 results" in result.stderr
    return source.with_name("whole.jsonl").read_bytes()


def test_results_equal_those_of_the_python_api(tiny_model, whole):
    llm, params = LLM(tiny_model, draft="off", threads=1), SamplingParams(max_tokens=12, seed=5)
    expected = [*llm.generate(PROMPTS, params), *llm.chat(PARIS, params)]
    results = list(map(json.loads, whole.decode().splitlines()))
    assert [r["text"] for r in results] == [e.outputs[0].text for e in expected]
    assert [r["index"] for r in results] == list(range(13))
    assert [r.get("prompt") for r in results] == [*PROMPTS, None]
    assert (results[-1]["id"], results[-1]["messages"]) == ("paris", PARIS)
    assert results[-1]["prompt_tokens"] == len(expected[-1].prompt_token_ids)


@pytest.mark.slow
def test_a_pipe_can_be_the_input_and_the_output(tiny_model, source, whole):
    result = qspec("generate", tiny_model, "-i", "/dev/stdin", *OPTIONS, input=source.read_text())
    assert result.stdout == whole.decode()


@pytest.mark.slow
@pytest.mark.parametrize("extra", [0, 4, 40])
def test_a_cut_output_is_resumed_with_any_draft_or_batch(generate, whole, tmp_path, extra):
    kept = sum(map(len, whole.splitlines(keepends=True)[:5]))
    (tmp_path / "out").write_bytes(whole[: kept + extra])
    result = generate(tmp_path / "out", "--draft", "a4", "--max-num-seqs", 3)
    assert "after 5 of 13" in result.stderr
    assert (tmp_path / "out").read_bytes() == whole


@pytest.mark.slow
def test_ctrl_c_keeps_what_has_finished(tiny_model, generate, tmp_path):
    prompts, out = tmp_path / "many.txt", tmp_path / "out"
    prompts.write_text("".join(f"Prompt {n}\n" for n in range(5000)))
    arguments = ["generate", tiny_model, "-i", prompts, "-o", out, *OPTIONS, "--max-num-seqs", 1]
    command = [sys.executable, "-m", "qspec_llm", *map(str, arguments)]
    # A test run in the background would pass on its own deafness to Ctrl-C.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].endswith("qspec: interrupted\n")
    done = len(list(map(json.loads, out.read_text().splitlines())))
    assert 0 < done < 5000

    prompts.write_text("".join(f"Prompt {n}\n" for n in range(done + 3)))
    assert f"after {done} of" in generate(out, prompts=prompts).stderr
    generate(tmp_path / "fresh", prompts=prompts)
    assert out.read_bytes() == (tmp_path / "fresh").read_bytes()


def room_for_999_bytes():
    resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ab", "r+b"], ids=["appended", "shared with an earlier command"])
def test_a_full_disk_spares_what_stdout_held(tiny_model, source, whole, tmp_path, mode):
    out, held = tmp_path / "old.jsonl", b"last week's results\n" * 20
    out.write_bytes(held)
    command = [sys.executable, "-m", "qspec_llm", "generate", tiny_model, "-i", source, *OPTIONS]
    with out.open(mode) as file:
        file.seek(0, os.SEEK_END)
        how = {"stdout": file, "stderr": subprocess.PIPE, "preexec_fn": room_for_999_bytes}
        result = subprocess.run(list(map(str, command)), text=True, **how)
    assert_refused(result, "cannot write", "only a job with --output resumes")
    assert out.read_bytes() == held + whole[: whole.rindex(b"\n", 0, 999 - len(held)) + 1]


@pytest.mark.slow
def test_a_model_that_changed_unseen_is_not_resumed(tiny_model, source, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    command = ("generate", model, "-i", source, "-o", tmp_path / "out", *OPTIONS)
    qspec(*command, check=True)
    path = model / "model.safetensors"
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-4] + bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_refused(qspec(*command), "line 1", "another model")


def opened(path, kernels="avx2"):
    """How many of two results a job finds in `path`."""
    records = [PromptRecord("a", 1), PromptRecord("b", 2)]
    job = PromptJob(records, identity(), kernels, ResultOptions())
    with job.output(path):
        return job.done


def first_result():
    making = {"kernels": "avx2", "fingerprint": FINGERPRINT, "made_with": {}}
    return json.dumps({"index": 0, "prompt": "a", "settings": identity().digest(), **making})


@pytest.mark.parametrize(
    "text",
    [
        '{"index": 0, "label": "mine"}',
        '{"index": 0, "prompt": "another", "text": "cut sho',
        '{"index": 0, "prompt": "a", "text": "whole", "settings": "other"}',
    ],
)
def test_a_last_line_that_is_not_ours_is_never_dropped(tmp_path, text):
    (tmp_path / "out").write_text(text)
    with pytest.raises(InputError, match="line 1"):
        opened(tmp_path / "out")
    assert (tmp_path / "out").read_text() == text


def test_a_whole_result_without_its_newline_is_kept(tmp_path):
    (tmp_path / "out").write_text(first_result())
    assert opened(tmp_path / "out") == 1
    assert (tmp_path / "out").read_text() == first_result() + "\n"


@pytest.mark.parametrize("name", ["out", "out.csv", "out.parquet"])
def test_a_job_of_another_fingerprint_is_not_resumed(tiny_model, tmp_path, name):
    command = ("generate", tiny_model, "-i", "-", "-o", tmp_path / name, "--max-tokens", 1)
    invoke(*command, "--device", "reference", input="A")
    before = (tmp_path / name).read_bytes()
    assert "the arithmetic is reference" in refusal(*command, input="A\nB")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_results_of_two_fingerprints_are_no_job(tmp_path):
    second = json.loads(first_result()) | {"index": 1, "prompt": "b", "fingerprint": "another"}
    (tmp_path / "out").write_text(f"{first_result()}\n{json.dumps(second)}\n")
    with pytest.raises(InputError, match="line 2: this has another fingerprint"):
        opened(tmp_path / "out")


@pytest.mark.parametrize("precision", ["w4a16", "w4a8"])
def test_a_job_resumes_with_any_kernels_and_no_other_answer(
    tiny_model, tmp_path, monkeypatch, precision
):
    def run(output, count):
        command = ("generate", tiny_model, "-i", "-", "-o", tmp_path / output, *OPTIONS)
        lines = "".join(f"Prompt {number}\n" for number in range(count))
        errors = invoke(*command, "--precision", precision, input=lines).stderr
        assert "differ" not in errors
        return list(map(json.loads, (tmp_path / output).read_bytes().splitlines()))

    sets = instruction_sets()
    unbroken = run("unbroken", 3 * len(sets))
    for count, name in enumerate(sets, 1):
        monkeypatch.setenv("QSPEC_ISA", name)
        resumed = run("resumed", 3 * count)
    assert [result["kernels"] for result in resumed[::3]] == list(sets)
    assert [r | {"kernels": ""} for r in resumed] == [r | {"kernels": ""} for r in unbroken]
    assert "Verified" in invoke("verify", tiny_model, "-i", tmp_path / "resumed").stderr


def test_a_job_that_wrote_nothing_leaves_what_it_found(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    (tmp_path / "empty").touch()
    for name in ("link", "empty", "new"):
        assert opened(tmp_path / name) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"link", "empty"}


@pytest.mark.slow
def test_a_full_disk_leaves_whole_lines_and_can_be_resumed(generate, whole, tmp_path):
    out = tmp_path / "out"
    result = generate(out, preexec_fn=room_for_999_bytes)
    assert_refused(result, "cannot write", "resumes")
    assert out.read_bytes() == whole[: whole.rindex(b"\n", 0, 999) + 1]
    generate(out)
    assert out.read_bytes() == whole
    assert "already holds all 13" in generate(out).stderr


@pytest.mark.slow
def test_an_output_that_is_not_this_jobs_is_left_alone(generate, source, whole, tmp_path):
    out = tmp_path / "out"
    out.write_bytes(whole[:-9])
    assert_refused(generate(out, "--max-tokens", 5), "line 1", "other options")
    assert_refused(generate(out, "--chat"), "line 1", "another prompt")
    with out.open() as held:
        lock_descriptor(held.fileno())
        assert_refused(generate(out), "another run")
    assert out.read_bytes() == whole[:-9]
    out.write_text("my notes")
    assert_refused(generate(out), "not a result")
    assert out.read_text() == "my notes"
    assert_refused(generate(source), "both the input and the output")


@pytest.mark.slow
def test_a_prompt_that_cannot_run_is_found_before_any_work(generate, tmp_path):
    (tmp_path / "in.txt").write_text("short\n\n" + "long " * 50)
    result = generate(tmp_path / "out", "--max-model-len", 32, prompts=tmp_path / "in.txt")
    assert_refused(result, "in.txt, line 3", "max_model_len (32)")
    assert not (tmp_path / "out").exists()
