"""`qspec serve --replicas 2` on the Ray that it starts. The last test stops it."""

import ipaddress
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil
import pytest
from helpers.processes import alive, replicas
from helpers.server import ENDLESS, aborting, joined, serve, wait_until
from helpers.support import COUNT, PARIS, SMOL

from qspec_llm.backends.cpu.backend import instruction_sets
from qspec_llm.core import machine

pytestmark = [
    pytest.mark.networked,
    pytest.mark.skipif(machine.usable_cores() < 2, reason="each replica needs a core"),
]

LIMITS = ("--max-model-len", 2048, "--max-num-seqs", 8, "--max-queue", 8, "--threads", 1)
LONG = {"max_tokens": 40, "temperature": 0.8, "logit_bias": {"0": -100, "2": -100}}
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 30}
REQUESTS = [
    {**LONG, "seed": 1, "logprobs": True, "top_logprobs": 2},
    {**LONG, "seed": 2, "n": 2},
    {**LONG, "seed": 3, "frequency_penalty": 1.5, "stop": [" the zebra"]},
    {**LONG, "seed": 4, "extra_body": {"structured_outputs": {"json": SCHEMA}}},
    {**LONG, "temperature": 0},
    {**LONG, "seed": 5, "presence_penalty": 1},
]
STEER_REPLICAS = """
import os, pathlib, sys, time
folder = pathlib.Path(__file__).parent
if (folder / "kernels").exists():
    os.environ["QSPEC_ISA"] = (folder / "kernels").read_text()
    (folder / str(os.getpid())).touch()

if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from qspec_llm.engine.loop import Engine

    def step(engine, step=Engine.step):
        begun = all(len(s.tokens) - s.prompt_length >= 4 for s in engine._generations)
        if begun and (folder / "hold").exists():
            time.sleep(0.01)
            return []
        return step(engine)

    Engine.step = step
"""
"""A process that starts once there is a file `kernels` uses those, and leaves its id beside it.

While there is a file `hold`, a replica only begins its answers, so none ends before it is killed.
"""


@pytest.fixture(scope="module")
def single(cache):
    with serve(SMOL, *LIMITS, "--draft", "off") as server:
        yield server


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(STEER_REPLICAS)
    return folder


@pytest.fixture(scope="module")
def pair(cache, site):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        with serve(SMOL, *LIMITS, "--replicas", 2, "--shutdown-timeout", 1) as server:
            yield server


def ask(server, number, started=lambda: None):
    """Each choice's text, log-probabilities and end."""
    messages = [{"role": "user", "content": f"Tell me story number {number}."}]
    # With salts of their own, the requests share no prefix, and so go to both replicas.
    request = REQUESTS[number] | {"model": SMOL, "messages": messages, "stream": True}
    request["extra_body"] = request.get("extra_body", {}) | {"cache_salt": str(number)}
    stream = server.client.chat.completions.create(**request)
    chunks = [next(stream)]
    while not chunks[-1].choices[0].delta.content:
        chunks.append(next(stream))
    started()
    chunks += stream
    choices = [choice for chunk in chunks for choice in chunk.choices]
    return (
        [joined(chunks, index=index) for index in range(2)],
        [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content],
        sorted((c.index, c.finish_reason) for c in choices if c.finish_reason),
    )


def ask_all(server, started=lambda: None):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(lambda number: ask(server, number, started), range(len(REQUESTS))))


def test_answers_and_errors_equal_a_single_engines(single, pair):
    scored = {"echo": True, "logprobs": 2, "max_tokens": 4, "n": 2, "temperature": 1, "seed": 9}
    for call in (
        lambda server: server.chat(logprobs=True).choices,
        lambda server: joined(server.chat(stream=True)),
        lambda server: server.complete([COUNT, "a"], **scored).choices,
        lambda server: server.complete(stop="8, 9").choices,
        lambda server: server.client.models.retrieve(SMOL).max_model_len,
        lambda server: server.send("/tokenize", {"messages": PARIS}),
        lambda server: server.send("/health"),
        lambda server: server.send("/"),
    ):
        assert call(pair) == call(single)
    for mistake in (
        {"prompt": [1] * 2048},
        {"prompt": [1 << 20]},
        {"prompt": "a", "n": 17, "stream": True},
        {"prompt": "a", "structured_outputs": {"regex": "("}},
    ):
        status, error = pair.send("/v1/completions", mistake)
        assert status == 400 and (status, error) == single.send("/v1/completions", mistake)


def test_a_client_that_leaves_cancels_the_work(pair):
    with aborting(pair, 2), pair.start_stream(n=2) as stream:
        assert len(list(itertools.islice(stream, 3))) == 3
    with aborting(pair), pytest.raises(openai.APITimeoutError):
        pair.complete(timeout=1, **ENDLESS)


def test_a_conversation_stays_on_its_replica_though_the_other_is_idler(pair):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    streams, cached = [], []
    for number in (1, 2, 3, 4):  # Each is still running when the next comes.
        prompt = list(range(1000, 1000 + 16 * number))
        streams.append(pair.start_stream(prompt=prompt, stream_options=usage))
        cached.append(next(streams[-1]).usage.prompt_tokens_details.cached_tokens)
    for stream in streams:
        stream.close()
    assert cached == [0, 16, 32, 48]
    pair.wait_until_idle()


def test_killing_a_replica_under_load_changes_no_answer_even_on_other_kernels(single, pair, site):
    expected, sets = ask_all(single), instruction_sets()
    (site / "kernels").write_text("avx2" if "avx2" in sets[1:] else sets[-1])

    def kill(victim):
        victim.kill()
        (site / "hold").unlink()

    # The second to die leaves its streams to the replica that took the place of the first.
    for victim in replicas(pair.process.pid):
        tokens, moved = map(pair.metric, ("generation_tokens_total", "num_failovers_total"))
        (site / "hold").touch()
        all_started = threading.Barrier(len(REQUESTS), partial(kill, victim), timeout=60)
        assert ask_all(pair, all_started.wait) == expected
        assert pair.metric("num_failovers_total") > moved
        assert pair.metric("generation_tokens_total") > tokens
        assert pair.send("/health")[0] == 200

        wait_until(lambda: pair.metric("num_replicas") == 2, 120)
        assert not alive(victim)
        assert (site / str(replicas(pair.process.pid)[-1].pid)).exists()
        pair.wait_until_idle()


def test_ray_keeps_to_loopback(pair):
    processes = psutil.Process(pair.process.pid).children(recursive=True)
    sockets = [
        s for p in (*processes, psutil.Process(pair.process.pid)) for s in p.net_connections()
    ]
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts)
    # This is the process that would ask cloud metadata services.
    assert not any("dashboard.py" in " ".join(p.cmdline()) for p in processes)


def test_sigterm_ends_streams_and_stops_ray(pair):
    processes = psutil.Process(pair.process.pid).children(recursive=True)
    stream = pair.start_stream()
    next(stream)
    pair.process.send_signal(signal.SIGTERM)
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert pair.process.wait(60) == 0
    wait_until(lambda: not any(map(alive, processes)))
    assert "Traceback" not in pair.log()
