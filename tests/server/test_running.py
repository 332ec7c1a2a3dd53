"""Clients that leave or lag, full queues, failures, keys, metrics, logs and stopping."""

import contextlib
import itertools
import json
import pickle
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from helpers.server import ENDLESS, aborting, serve, wait_until
from helpers.support import COUNT, SMOL, qspec

from qspec_llm import QSpecError, SamplingParams, StructuredOutputsParams
from qspec_llm.bench.load import run_load
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Job

KEY = "sesame"
FAULTY = """
from qspec_llm.cli import main
from qspec_llm.engine.loop import Engine

add, step = Engine.add, Engine.step

def faulty_add(self, prompt, *rest, **keywords):
    self.doomed = prompt == [8]
    return 1 / 0 if prompt == [7] else add(self, prompt, *rest, **keywords)

Engine.add = faulty_add
Engine.step = lambda self: 1 / 0 if self.doomed else step(self)
main()
"""


@pytest.fixture(scope="module")
def narrow(cache):
    """One sequence runs, and one waits."""
    flags = ("--max-num-seqs", 1, "--max-queue", 1, "--max-model-len", 2048)
    with serve(SMOL, *flags, key=KEY) as server:
        yield server


def test_closing_a_stream_stops_its_work(smol):
    with aborting(smol, 2), smol.start_stream(n=2) as stream:
        assert len(list(itertools.islice(stream, 3))) == 3
        assert smol.metric("kv_cache_usage_perc") > 0
    assert "POST /v1/completions 499" in smol.log()


def test_a_call_that_times_out_stops_its_work(smol):
    with aborting(smol), pytest.raises(openai.APITimeoutError):
        smol.complete(timeout=0.5, **ENDLESS)
    assert "Traceback" not in smol.log() and "ASGI" not in smol.log()


def test_a_full_queue_refuses_and_a_dropped_request_makes_room(narrow):
    with aborting(narrow, 3), narrow.start_stream() as running:
        next(running)
        with narrow.start_stream():
            wait_until(lambda: narrow.metric("num_requests_waiting") == 1)
            with pytest.raises(openai.RateLimitError) as caught:
                narrow.complete()
            assert caught.value.response.headers["Retry-After"] == "1"
        wait_until(lambda: narrow.metric("num_requests_waiting") == 0)
        assert narrow.metric("num_requests_running") == 1
        narrow.start_stream().close()


def test_a_slow_reader_holds_up_no_one(tiny):
    # More than the kernel buffers.
    body = {"prompt": "a", "max_tokens": 60, "n": 128, "ignore_eos": True, "stream": True}
    body = json.dumps(body | {"logprobs": 20, "return_token_sources": True})
    with contextlib.closing(tiny.connect()) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert tiny.complete().choices[0].finish_reason
        tiny.wait_until_idle()
        assert response.read().count(b"data: ") == 128 * 60 + 1


def test_the_key(narrow):
    for path, body in (("/v1/models", None), ("/tokenize", {}), ("/v1/completions", {})):
        for given in ({}, {"Authorization": "Bearer sésame"}, {"Authorization": f"Basic {KEY}"}):
            status, error = narrow.send(path, body, given)
            assert (status, error.code) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        narrow.client.with_options(api_key="wrong").models.list()
    assert [narrow.send(path)[0] for path in ("/", "/health", "/metrics")] == [200] * 3
    assert narrow.complete(max_tokens=1).choices
    assert KEY not in narrow.log()


def test_metrics_agree_with_usage(smol):
    smol.complete(COUNT * 3)
    smol.wait_until_idle()
    names = (
        "prompt_tokens_total",
        "prefix_cache_queries_total",
        "prefix_cache_hits_total",
        "generation_tokens_total",
        "spec_decode_num_accepted_tokens_total",
        "spec_decode_num_draft_tokens_total",
        "spec_decode_num_drafts_total",
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
    )
    before = list(map(smol.metric, names))
    *chunks, last = smol.complete(COUNT * 3, stream=True, stream_options={"include_usage": True})
    usage, drafts = last.usage, last.usage.completion_tokens_details
    gained = [smol.metric(name) - value for name, value in zip(names, before, strict=True)]
    assert usage.prompt_tokens_details.cached_tokens == 32
    assert gained[:6] == [
        usage.prompt_tokens,
        usage.prompt_tokens,
        32,
        usage.completion_tokens,
        drafts.accepted_prediction_tokens,
        drafts.accepted_prediction_tokens + drafts.rejected_prediction_tokens,
    ]
    assert 0 < gained[6] < len(chunks)
    assert gained[7:] == [1, len(chunks) - 1]


def test_one_log_line_a_request_and_no_text(tiny):
    tiny.send("/v1/completions", {"prompt": "xyzzy", "n": "xyzzy"})
    tiny.send("/forged%0Aline?xyzzy")
    answer = tiny.complete("xyzzy", max_tokens=2, extra_body={"ignore_eos": True})
    wait_until(lambda: answer.id in tiny.log())
    refused, forged, line = tiny.log().splitlines()[-3:]
    assert refused.startswith("POST /v1/completions 400")
    assert forged.startswith("GET /forged%0Aline 404")
    assert re.match(rf"POST /v1/completions 200 [\d.]+s id={answer.id} .*completion_tokens=2", line)
    assert "xyzzy" not in tiny.log()


def test_a_request_that_fails_in_the_batch_fails_alone(tiny):
    nothing_left = {"min_tokens": 1, "stop_token_ids": list(range(403))}
    expected = tiny.complete(max_tokens=40).choices
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(tiny.complete, max_tokens=40) for _ in range(4)]
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="ruled out"):
                tiny.complete(n=2, stream=stream, extra_body=nothing_left)
    assert [other.result().choices for other in others] == [expected] * 4
    tiny.wait_until_idle()


@pytest.mark.slow
def test_health_fails_once_the_engine_has_died(cache):
    with serve(SMOL, launcher=("-c", FAULTY)) as server, server.start_stream() as stream:
        with pytest.raises(openai.InternalServerError):
            server.complete([7])
        assert server.send("/health")[0] == 200
        assert server.complete().choices and next(stream)
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match="engine has died"):
                server.complete([8])
        with pytest.raises(openai.APIError, match="engine has died"):
            list(stream)
        assert server.send("/health")[0] == 503
        assert "ZeroDivisionError" in server.log()


@pytest.mark.parametrize(("grace", "max_tokens"), [(60, 80), (0, 1900)])
def test_sigterm_lets_requests_finish_within_the_timeout(cache, grace, max_tokens):
    with serve(SMOL, "--shutdown-timeout", grace, "--draft", "off") as server:
        stream = server.start_stream(max_tokens=max_tokens)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        if grace:
            assert len(list(stream)) == max_tokens - 1
        else:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


def test_jobs_and_errors_can_cross_to_another_process():
    job = Job([[1]], SamplingParams(structured_outputs=StructuredOutputsParams(json={})))
    error = ApiError(429, "full", code="queue_full")
    job_there, error_there = pickle.loads(pickle.dumps((job, error)))
    assert (job_there, error_there.body(), error_there.headers) == (
        job,
        error.body(),
        error.headers,
    )


def test_the_bench_command_loads_a_server(smol):
    flags = ("--batch", 2, "--context", 16, "--tokens", 4, "--repeats", 1, "--json")
    (report,) = json.loads(qspec("bench", "--url", smol.url, *flags).stdout)["results"]
    assert (report["clients"], report["failed"], report["output_tokens"]) == (2, 0, 8)


def test_the_load_generator(narrow):
    options = {"model": None, "prompts": [COUNT, "a"], "max_tokens": 8, "temperature": 0}
    before = narrow.metric("generation_tokens_total")
    report = run_load(f"{narrow.url}/v1/", clients=2, requests=5, api_key=KEY, **options)
    assert (report.model, report.failed, report.output_tokens) == (SMOL, 0, 40)
    assert narrow.metric("generation_tokens_total") - before == 40
    assert report.tokens_per_second == pytest.approx(40 / report.seconds)
    decoding = report.time_between_tokens, report.time_per_output_token
    for latency in (report.time_to_first_token, *decoding):
        assert 0 <= latency.median_ms <= latency.p99_ms < report.seconds * 1e3
        assert f"{latency.p99_ms:.1f} ms" in report.as_text()

    options["prompts"] = ["a", ""]
    report = run_load(narrow.url, clients=1, requests=2, api_key=KEY, **options)
    assert report.failed == 1 and "the prompt is empty" in report.as_text()
    for url, words in ((narrow.url, "401"), ("127.0.0.1:80", "must look like")):
        with pytest.raises(QSpecError, match=words):
            run_load(url, clients=1, requests=1, api_key=None, **options)


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_client_that_stopped_reading(tiny_model):
    body = {"prompt": "a", "max_tokens": 60, "n": 128, "ignore_eos": True, "stream": True}
    body = json.dumps(body | {"logprobs": 20, "return_token_sources": True})
    with (
        serve(tiny_model, "--shutdown-timeout", 0) as server,
        contextlib.closing(server.connect()) as connection,
    ):
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 12)
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        wait_until(lambda: server.metric("generation_tokens_total") == 128 * 60)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log() and "ASGI" not in server.log()
