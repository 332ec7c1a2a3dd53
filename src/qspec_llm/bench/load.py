"""A load generator for any server that speaks OpenAI's completions API."""

import http.client
import itertools
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from qspec_llm.core import checks
from qspec_llm.core.errors import InputError, QSpecError

MAX_CLIENTS = 1024
TIMEOUT_SECONDS = 600
"""A connection may be silent this long, since a request may wait in a queue."""


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float


@dataclass(frozen=True)
class LoadReport:
    url: str
    model: str
    clients: int
    requests: int
    failed: int
    first_error: str | None
    seconds: float
    prompt_tokens: int
    output_tokens: int
    tokens_per_second: float
    requests_per_second: float
    time_to_first_token: Latency | None
    time_between_tokens: Latency | None
    """It is measured between the chunks of a stream. Accepted drafts arrive as one chunk, and the
    chunks of a fast model arrive a few at a time."""
    time_per_output_token: Latency | None
    """This is each answer's mean, after its first token."""

    def as_text(self) -> str:
        lines = [
            f"{self.model} at {self.url}",
            f"{self.requests} requests from {self.clients} clients in {self.seconds:.1f} s",
            f"{'throughput':<22}{self.tokens_per_second:.1f} tokens/s, "
            f"{self.requests_per_second:.2f} requests/s",
        ]
        for name, latency in (
            ("time to first token", self.time_to_first_token),
            ("time per output token", self.time_per_output_token),
            ("time between tokens", self.time_between_tokens),
        ):
            if latency:
                lines.append(
                    f"{name:<22}median {latency.median_ms:.1f} ms, "
                    f"99th percentile {latency.p99_ms:.1f} ms"
                )
        if self.failed:
            lines.append(f"{self.failed} failed; the first: {self.first_error}")
        return "\n".join(lines)


@dataclass
class _Timing:
    start: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return self.usage.get("completion_tokens", len(self.arrivals))


class Endpoint:
    """Calls a server with blocking sockets, which take the least from cores that it shares."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https"):
            raise InputError(f"the URL must look like http://127.0.0.1:8000, got {url!r:.80}")
        self._url, self._secure = url, parts.scheme == "https"
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json", "Connection": "close"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    @contextmanager
    def open(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        """Sends a GET, or a POST of `body`. Anything but status 200 is a QSpecError."""
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(kind(self._host, self._port, timeout=TIMEOUT_SECONDS)) as connection:
                connection.request(method, self._prefix + path, data, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        said = response.read(300).decode(errors="replace")
                        raise QSpecError(f"{self._url} answered {response.status}: {said!r}")
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise QSpecError(f"no answer from {self._url}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise QSpecError(f"{self._url} does not answer as OpenAI's API does") from None


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """Yields the chunks of a streamed answer."""
    for payload in (line[5:].strip() for line in response if line.startswith(b"data:")):
        if payload == b"[DONE]":
            return
        if "error" in (chunk := json.loads(payload)):
            raise QSpecError(f"the stream failed: {chunk['error']!r:.300}")
        yield chunk
    raise QSpecError("the stream ended early")


def run_load(
    url: str,
    *,
    model: str | None,
    clients: int,
    requests: int,
    prompts: list[str],
    max_tokens: int,
    temperature: float,
    api_key: str | None,
) -> LoadReport:
    """Each client streams one answer of `max_tokens` after another, taking prompts in turn."""
    checks.integer("clients", clients, 1, MAX_CLIENTS)
    endpoint = Endpoint(url, api_key)
    if model is None:
        with endpoint.open("/v1/models") as response:
            model = str(json.load(response)["data"][0]["id"])
    body = {
        "model": model,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }

    def attempt(prompt: str) -> _Timing | str:
        try:
            return _time(endpoint, body | {"prompt": prompt})
        except QSpecError as error:
            return str(error)

    # Unlike an executor's, this pool's threads are daemons, so Ctrl-C does not wait for answers.
    with ThreadPool(clients) as pool:
        start = time.perf_counter()
        ends = pool.map(attempt, itertools.islice(itertools.cycle(prompts), requests), chunksize=1)
        seconds = time.perf_counter() - start
    timings = [end for end in ends if isinstance(end, _Timing)]
    errors = [end for end in ends if isinstance(end, str)]
    if not timings:
        raise QSpecError(errors[0])
    tokens = sum(t.tokens for t in timings)
    decoded = [t for t in timings if t.arrivals and t.tokens > 1]
    return LoadReport(
        url=url,
        model=model,
        clients=clients,
        requests=requests,
        failed=len(errors),
        first_error=errors[0] if errors else None,
        seconds=seconds,
        prompt_tokens=sum(t.usage.get("prompt_tokens", 0) for t in timings),
        output_tokens=tokens,
        tokens_per_second=tokens / seconds,
        requests_per_second=len(timings) / seconds,
        time_to_first_token=_latency([t.arrivals[0] - t.start for t in timings if t.arrivals]),
        time_between_tokens=_latency(
            [b - a for t in timings for a, b in itertools.pairwise(t.arrivals)]
        ),
        time_per_output_token=_latency(
            [(t.arrivals[-1] - t.arrivals[0]) / (t.tokens - 1) for t in decoded]
        ),
    )


def _time(endpoint: Endpoint, body: dict[str, Any]) -> _Timing:
    timing = _Timing()
    with endpoint.open("/v1/completions", body) as response:
        for chunk in events(response):
            # A special token has no text, and some servers end with a chunk that has no token.
            if any(c.get("text") or not c.get("finish_reason") for c in chunk.get("choices") or ()):
                timing.arrivals.append(time.perf_counter())
            timing.usage = chunk.get("usage") or timing.usage
    return timing


def _latency(seconds: list[float]) -> Latency | None:
    if not seconds:
        return None
    median, p99 = np.percentile(seconds, [50, 99]) * 1e3
    return Latency(float(median), float(p99))
