"""`qspec generate --input`: results as they finish, and resuming."""

import fcntl
import functools
import json
import resource
import signal
import subprocess
import sys
import time

import pytest
from support import PARIS, assert_refused, qspec

from qspec_llm import LLM, SamplingParams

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


def test_a_pipe_can_be_the_input_and_the_output(tiny_model, source, whole):
    result = qspec("generate", tiny_model, "-i", "/dev/stdin", *OPTIONS, input=source.read_text())
    assert result.stdout == whole.decode()


@pytest.mark.parametrize("extra", [0, 4, 40])
def test_a_cut_output_is_resumed_with_any_draft_or_batch(generate, whole, tmp_path, extra):
    kept = sum(map(len, whole.splitlines(keepends=True)[:5]))
    (tmp_path / "out").write_bytes(whole[: kept + extra])
    result = generate(tmp_path / "out", "--draft", "a4", "--max-num-seqs", 3)
    assert "after 5 of 13" in result.stderr
    assert (tmp_path / "out").read_bytes() == whole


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


def test_a_full_disk_leaves_whole_lines_and_can_be_resumed(generate, whole, tmp_path):
    out = tmp_path / "out"
    result = generate(out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)))
    assert_refused(result, "cannot write", "resumes")
    assert out.read_bytes() == whole[: whole.rindex(b"\n", 0, 999) + 1]
    generate(out)
    assert out.read_bytes() == whole
    assert "already holds all 13" in generate(out).stderr


def test_an_output_that_is_not_this_jobs_is_left_alone(generate, source, whole, tmp_path):
    out = tmp_path / "out"
    out.write_bytes(whole[:-9])
    assert_refused(generate(out, "--max-tokens", 5), "line 1", "other options")
    assert_refused(generate(out, "--chat"), "line 1", "another prompt")
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused(generate(out), "another run")
    assert out.read_bytes() == whole[:-9]
    out.write_text("my notes")
    assert_refused(generate(out), "not a result")
    assert out.read_text() == "my notes"
    assert_refused(generate(source), "both the input and the output")


def test_a_prompt_that_cannot_run_is_found_before_any_work(generate, tmp_path):
    (tmp_path / "in.txt").write_text("short\n\n" + "long " * 50)
    result = generate(tmp_path / "out", "--max-model-len", 32, prompts=tmp_path / "in.txt")
    assert_refused(result, "in.txt, line 3", "max_model_len (32)")
    assert not (tmp_path / "out").exists()
