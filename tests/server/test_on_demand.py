"""A server of several real, tiny models, through each protocol's own client."""

import contextlib
import gc
import json
import math
import re
import shutil
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import ollama
import openai
import psutil
import pytest
from helpers import hub as fake_hub
from helpers import tiny
from helpers.commands import invoke, refusal
from helpers.embedding_model import save_embedding_model
from helpers.foreign_files import save_gguf
from helpers.foreign_models import edit_json
from helpers.server import Client, wait_until
from helpers.support import PARIS, greedy

from qspec_llm import LLM
from qspec_llm.api.loading import cached_checkpoint, load_model
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.loop import Engine
from qspec_llm.quantize import pipeline
from qspec_llm.server import run
from qspec_llm.server.ollama.durations import seconds_of
from qspec_llm.server.on_demand import OnDemand
from qspec_llm.server.options import PoolOptions, ServerOptions
from qspec_llm.server.uploads import LARGE_BODY_BYTES

JSON = {"Content-Type": "application/json"}
ROOM_FOR_ONE = 0.004
"""In GB. Each model's least cache takes more than half of this."""


@pytest.fixture(scope="module")
def pulled(tmp_path_factory):
    """Three models in a cache of their own."""
    root = tmp_path_factory.mktemp("on-demand")
    tiny.save_model(root / "llama")
    tiny.save_model(root / "qwen", "qwen3", head_dim=32, max_position_embeddings=1024)
    save_embedding_model(root / "embedder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QSPEC_CACHE", str(root / "cache"))
        patch.setattr(pipeline, "PLAIN_TOKENS", 64)  # Quality is not what is tested here.
        for name in ("embedder", "qwen", "llama"):
            load_model(str(root / name))
    return root


@pytest.fixture(autouse=True)
def root(pulled, tmp_path, monkeypatch):
    monkeypatch.setenv("QSPEC_CACHE", str(shutil.copytree(pulled / "cache", tmp_path / "cache")))
    monkeypatch.setattr(pipeline, "PLAIN_TOKENS", 64)
    gc.freeze()  # As a server does. Each unload would otherwise walk all of PyTorch.
    yield pulled
    gc.unfreeze()


@contextlib.contextmanager
def serving(*models, idle_timeout=None, budget=None, **options):
    settings, pool = (
        ServerOptions(),
        PoolOptions(idle_timeout=idle_timeout, memory_budget_gb=budget),
    )
    catalog = OnDemand(list(map(str, models)), EngineOptions(threads=1, **options), settings, pool)
    with (
        run.bind("127.0.0.1", 0) as listener,
        run.server_thread(catalog.open_pool, listener, [], settings),
    ):
        server = Client("llama", listener.getsockname()[1], None)
        with server.client:
            yield server


def loaded(server):
    return [entry.model.rpartition("/")[2] for entry in server.ollama.ps().models]


def listed(server):
    return [entry.id.rpartition("/")[2] for entry in server.client.models.list()]


def answer(server, model):
    return server.chat(model=str(model), max_tokens=8).choices[0].message.content


def test_every_route_gives_the_answer_of_the_model_that_it_names(root):
    with serving(budget=ROOM_FOR_ONE) as server:
        cards = {card.id: card for card in server.client.models.list()}
        assert listed(server) == ["llama", "qwen", "embedder"]
        capabilities = [
            server.ollama.show(m.model).capabilities for m in server.ollama.list().models
        ]
        assert capabilities == [["completion", "tools"]] * 2 + [["embedding"]]
        assert (loaded(server), server.send("/health")[0]) == ([], 200)

        texts = {}
        for name in ("llama", "qwen"):
            with LLM(root / name) as llm:
                (result,) = llm.chat([PARIS], greedy(8))
            text = texts[name] = result.outputs[0].text.strip()
            ask = {"model": name, "temperature": 0}
            assert answer(server, name).strip() == answer(server, root / name).strip() == text
            assert server.complete(result.prompt_token_ids, **ask, max_tokens=8).model in cards
            assert server.respond(**ask, max_output_tokens=8).output_text.strip() == text
            message = server.message(model=name, max_tokens=8, extra_body={"temperature": 0})
            assert message.content[0].text.strip() == text
            options = {"temperature": 0, "num_predict": 8}
            reply = server.ollama.chat(f"{name}:latest", PARIS, options=options)
            assert (reply.message.content.strip(), reply.load_duration) == (text, 0)
            counted = server.send("/tokenize", {"model": name, "messages": PARIS})[1]
            assert counted["tokens"] == result.prompt_token_ids
            assert counted["max_model_len"] == cards[str(root / name)].max_model_len
            assert loaded(server) == [name]
        assert texts["llama"] != texts["qwen"]

        with LLM(root / "embedder") as llm:
            vector = llm.embed("The sea")[0].outputs.embedding
        reply = server.ollama.embed("embedder", "The sea")
        assert reply.embeddings == [vector] and reply.total_duration > reply.load_duration > 0
        assert (
            server.client.embeddings.create(model="", input="The sea").data[0].embedding == vector
        )


def test_responses_and_counters_outlast_an_unload_and_nothing_else_does(root, monkeypatch):
    engines, load = weakref.WeakSet(), Engine.load

    def watched(*arguments):
        engine = load(*arguments)
        engines.update([engine.backend, engine.tokenizer])
        return engine

    monkeypatch.setattr(Engine, "load", watched)
    children = set(psutil.Process().children())
    with serving(idle_timeout=0) as server:
        first = server.respond(max_output_tokens=4)
        wait_until(lambda: set(psutil.Process().children()) <= children)
        wait_until(lambda: gc.collect() >= 0 and not engines)
        second = server.respond("More", previous_response_id=first.id, max_output_tokens=4)
        assert second.usage.input_tokens > first.usage.total_tokens
        server.chat(model="qwen", max_tokens=1)
        server.name = str(root / "llama")
        made = first.usage.output_tokens + second.usage.output_tokens
        assert server.metric("generation_tokens_total") == made
        assert server.metric("time_to_first_token_seconds_count") == 2


def test_a_prefix_outlasts_an_unload_with_a_disk_cache():
    with serving(disk_cache_gb=1) as server:
        first = server.complete(list(range(2, 42)), logprobs=1)
        server.ollama.generate("llama", keep_alive=0)
        wait_until(lambda: not loaded(server))
        second = server.complete(list(range(2, 42)), logprobs=1)
    assert (second.usage.prompt_tokens_details.cached_tokens, second.choices) == (32, first.choices)


def test_keep_alive_and_qspec_ps():
    def rows():
        return json.loads(invoke("ps", "--url", server.url, "--json").stdout)

    with serving(idle_timeout=1000) as server:
        assert server.ollama.generate("llama", keep_alive=0).done_reason == "unload"
        assert "no model loaded" in invoke("ps", "--url", server.url).stderr
        assert server.ollama.generate("llama", keep_alive="1h30m").done_reason == "load"
        server.ollama.embed("embedder", "a", keep_alive=-1)
        timings = server.complete(
            model="qwen", max_tokens=20, extra_body={"ignore_eos": True}
        ).timings
        llama, embedder, qwen = rows()
        for row, seconds in ((llama, 5400), (qwen, 1000)):
            left = datetime.fromisoformat(row["expires_at"]) - datetime.now(UTC)
            assert seconds - 100 < left.total_seconds() <= seconds
        assert embedder["expires_at"] is llama["decode_tokens_per_second"] is None
        server.name = qwen["model"]
        seconds = server.metric("inter_token_latency_seconds_sum")
        assert qwen["decode_tokens_per_second"] == (timings["predicted_n"] - 1) / seconds
        assert re.search(
            r"qwen +[\d.]+ kB +cpu +1,024 +0 +0 ", invoke("ps", "--url", server.url).stdout
        )

        assert server.ollama.chat("llama", keep_alive=0).done_reason == "unload"
        server.ollama.generate("qwen", "a", keep_alive="0s", options={"num_predict": 2})
        wait_until(lambda: loaded(server) == ["embedder"])
        with pytest.raises(ollama.ResponseError, match=r"keep_alive: .*5m"):
            server.ollama.chat("llama", PARIS, keep_alive="a day")
    assert "no answer from" in refusal("ps", "--url", server.url)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ("1h0.5m", 3630),
        ("250ms", 0.25),
        ("10", 10),
        ("-1m", math.inf),
        (1e300, math.inf),
        ("-0s", 0),
    ],
)
def test_durations(given, seconds):
    assert seconds_of(given) == seconds


def test_a_wrong_name_opens_nothing_and_is_told_the_right_ones(root, tiny_model, tmp_path):
    with fake_hub.serving(tmp_path) as hub, serving(root / "llama", root / "embedder") as server:
        entry = cached_checkpoint(str(root / "llama"))
        for name in (fake_hub.NAME, tiny_model, entry, root / "qwen", "qwen", "../llama", "a\0"):
            status, error = server.send("/v1/completions", {"model": str(name), "prompt": "a"})
            assert (status, error.code) == (404, "model_not_found")
            assert error.message.endswith(f"ask for '{root}/llama' or '{root}/embedder'")
        with pytest.raises(openai.BadRequestError, match=r"cannot generate; ask for .*llama"):
            server.chat(model="embedder")
        with pytest.raises(openai.BadRequestError, match=r"cannot embed; ask for .*embedder"):
            server.client.embeddings.create(model="llama", input="a")
        assert server.send("/v1/completions", {"model": "llama", "n": "a"})[0] == 400
        assert not hub.requests and not loaded(server)


def test_models_may_be_pulled_changed_and_removed_meanwhile(root, tmp_path):
    other = shutil.copytree(root / "qwen", tmp_path / "llama")
    with serving() as server:
        expected = answer(server, "qwen")
        assert "names no model" in server.send("/v1/completions", {"prompt": "a"})[1].message
        invoke("pull", other)
        assert answer(server, other) == expected
        with pytest.raises(openai.NotFoundError, match=f"ask for '{other}' or '{root}/llama'$"):
            answer(server, "llama")

        edit_json(other / "config.json", max_position_embeddings=512)
        server.ollama.chat(str(other), keep_alive=0)
        with pytest.raises(openai.BadRequestError, match=f"run `qspec pull {other}`"):
            answer(server, other)
        invoke("pull", other)
        assert server.client.models.retrieve(str(other)).max_model_len == 512

        invoke("rm", other)
        invoke("rm", root / "qwen")
        assert listed(server) == ["llama", "embedder"] and answer(server, "llama")
        with pytest.raises(openai.NotFoundError):
            answer(server, "qwen")


def test_a_named_file_runs_where_it_lies_and_is_sized_before_it_is_loaded(root, tmp_path):
    save_gguf(file := tmp_path / "model.gguf", tiny.save_model(tmp_path / "source"), "Q8_0")
    with LLM(file) as llm, serving(file, root / "qwen") as server:
        expected = llm.generate("Once", greedy(8))[0].outputs[0].text
        assert server.complete("Once", model=file.name, max_tokens=8).choices[0].text == expected
        planned, actual = server.ollama.list().models[0], server.ollama.ps().models[0]
        assert planned.size == pytest.approx(actual.size, rel=0.1)
        assert planned.digest == actual.digest


def test_no_request_downloads_or_makes_anything(root, tmp_path):
    with fake_hub.serving(tmp_path) as hub:
        invoke("quantize", root / "qwen", "-o", hub.remote)
        invoke("pull", fake_hub.NAME)
        invoke("pull", root / "llama", "--draft-model", fake_hub.NAME)
        hub.requests.clear()
        with serving(draft="model", draft_model="auto") as server:
            assert listed(server) == ["embedder"]  # No best drafter is known for the others.
        with serving() as server:
            expected = answer(server, "llama")
            assert answer(server, "name") == answer(server, "qwen")
        before = fake_hub.names_in(tmp_path / "cache")
        with serving(precision="w8a16") as server:
            for name in ("llama", "name"):
                with pytest.raises(openai.BadRequestError, match="--planes 2"):
                    answer(server, name)
        shutil.rmtree(hub.cache)
        with serving() as server:
            assert answer(server, "llama") == expected and "name" not in listed(server)
            with pytest.raises(openai.BadRequestError, match="qspec pull owner/name"):
                answer(server, "name")
        assert not hub.requests and fake_hub.names_in(tmp_path / "cache") == before


def test_a_model_that_cannot_fit_is_told_both_sizes_and_the_others_go_on():
    with serving(budget=0.0014, draft="off") as server:
        assert answer(server, "qwen")
        status, error = server.send("/v1/completions", {"model": "llama", "prompt": "a"})
        assert (status, error.code) == (400, "model_too_large")
        assert re.search(r"needs [\d.]+ MB, and the server has 1.4 MB", error.message)
        assert loaded(server) == ["qwen"]


def test_requests_that_wait_for_a_load_hold_up_no_others(monkeypatch):
    begun, gate, load = threading.Event(), threading.Event(), Engine.load
    large = {"prompt": "a", "max_tokens": 1, "user": "x" * LARGE_BODY_BYTES}

    def slow(*arguments):
        begun.set()
        assert gate.wait(60)
        return load(*arguments)

    with serving() as server, ThreadPoolExecutor(2) as clients:
        answer(server, "qwen")
        monkeypatch.setattr(Engine, "load", slow)
        with contextlib.closing(server.connect()) as leaving:
            body = json.dumps(large | {"model": "llama"})
            leaving.request("POST", "/v1/completions", body, JSON)
            assert begun.wait(60)
            waiting = clients.submit(server.send, "/v1/completions", large | {"model": "llama"})
        assert server.send("/v1/completions", large | {"model": "qwen"})[0] == 200
        assert not waiting.done()
        gate.set()
        assert waiting.result()[0] == 200 and loaded(server) == ["qwen", "llama"]


@pytest.mark.slow
def test_a_client_that_stops_reading_holds_up_no_load_and_loses_nothing():
    # More than the kernel buffers.
    body = {"model": "llama", "prompt": "a", "max_tokens": 60, "n": 128, "ignore_eos": True}
    body |= {"stream": True, "logprobs": 20, "return_token_sources": True}
    with serving(budget=ROOM_FOR_ONE) as server, contextlib.closing(server.connect()) as slow:
        slow.connect()
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        slow.request("POST", "/v1/completions", json.dumps(body), JSON)
        response = slow.getresponse()
        assert answer(server, "qwen") and loaded(server) == ["qwen"]
        assert response.read().count(b"data: ") == 128 * 60 + 1


@pytest.mark.parametrize(
    "flags",
    ["--lora x", "--served-model-name x", "--draft-model x", "--revision x", "--replicas 2"],
)
def test_a_flag_that_fits_one_model_is_refused(root, flags):
    for models in ([], [root / "llama", root / "qwen"]):
        message = refusal("serve", *models, "--port", 0, *flags.split())
        assert message.startswith(f"{flags.split()[0]} fits only one model")


def test_headers_that_never_end_lose_their_connection(monkeypatch):
    monkeypatch.setattr(run, "HEADER_SECONDS", 0.2)
    with serving() as server:
        for sent in (b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\nGET /health HTTP/1.1\r\n"):
            with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
                connection.sendall(sent)
                with contextlib.suppress(ConnectionError):
                    while connection.recv(4096):
                        connection.sendall(b"X: y\r\n")
