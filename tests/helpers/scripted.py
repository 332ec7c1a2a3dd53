"""The real routes over a host that says what a test tells it to, and keeps the jobs it got."""

import asyncio
import contextlib
import socket
import threading

import uvicorn
from helpers.server import Client, wait_until
from helpers.templates import COMPLETE, NAMES, byte_level

from qspec_llm.core.assets import TextAssets
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.results import Logprob, Piece
from qspec_llm.server.app import build_app
from qspec_llm.server.catalog import OneModel
from qspec_llm.server.host import Update
from qspec_llm.server.options import ServerOptions
from qspec_llm.server.pool import ModelPool
from qspec_llm.server.served import ServedModel
from qspec_llm.text.stream import Detokenizer, StopMatcher
from qspec_llm.text.tokenizer import Tokenizer

KEY = "sesame"
ORIGIN = "http://localhost:3000"
CONTEXT = 4096
CACHED = 16
TEMPLATE = (
    COMPLETE["tagged"]
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def written_call(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def scores(token, alternatives):
    """A token's log-probability is minus its id. The likeliest are always the first ids."""
    likeliest = {other: Logprob(-float(other), other + 1) for other in range(alternatives)}
    return {token: Logprob(-float(token), token + 1)} | likeliest


class ScriptedHost:
    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.script("Hello")

    def script(self, reply, *, end="stop", stop=None, error=None, step=3, delay=0, gate=None):
        """Sends `step` tokens a round, after `delay` seconds. `error` comes in place of the end.

        Each round first acquires the semaphore `gate`.
        """
        self._gate = gate
        self._script = reply, end, stop, error, step, delay

    async def generate(self, job):
        self.job, (reply, end, stop, error, step, delay) = job, self._script
        yield []
        await asyncio.sleep(delay)
        ids = self._tokenizer.encode(reply, add_special_tokens=False)
        text = Detokenizer(self._tokenizer, job.prompts[0], job.params.skip_special_tokens)
        stops = StopMatcher([stop] if stop else [])
        for start in range(0, len(ids), step):
            if self._gate:
                assert await asyncio.to_thread(self._gate.acquire, timeout=20)
            tokens, last = ids[start : start + step], start + step >= len(ids)
            texts = [stops.push(text.push(token)) for token in tokens]
            texts[-1] += stops.flush() if last else ""
            delta = Piece(0, 0, "".join(texts), tokens, ["verifier"] * len(tokens))
            delta.token_texts, delta.finish_reason = texts, end if last and not error else None
            if (count := job.params.logprobs) is not None:
                delta.logprobs = [scores(token, count) for token in tokens]
            yield [Update(0, delta, 0, 0, stop if last else None, CACHED, None)]
        if error:
            raise error


class Scripted(Client):
    def __init__(self, model, host, port):
        super().__init__(model.name, port, KEY)
        self.tokenizer, self.host, self.script = model.tokenizer, host, host.script
        self.model, self.grammars = model, model.grammars

    @property
    def prompt(self):
        """The text of the latest job's prompt."""
        return self.tokenizer.decode(self.host.job.prompts[0], skip_special_tokens=False)

    def count(self, text):
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def send(self, path, body=None, headers=None):
        return super().send(path, body, {"x-api-key": KEY} | (headers or {}))


@contextlib.contextmanager
def scripted_server(template=TEMPLATE, tokenizer_json=None, **flags):
    tokenizer = Tokenizer(TextAssets(tokenizer_json or byte_level(), template, NAMES), CONTEXT)
    model = ServedModel(
        "m",
        tokenizer,
        len(tokenizer.tokens()),
        CONTEXT,
        EngineOptions(),
        server=ServerOptions(**flags),
    )
    host = ScriptedHost(tokenizer)
    app = build_app(ModelPool(OneModel(model, lambda: host)), [KEY], [ORIGIN])
    config = uvicorn.Config(app, http="h11", ws="none", lifespan="off", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_until(lambda: server.started)
            client = Scripted(model, host, listener.getsockname()[1])
            client.app = app
            with client.client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
