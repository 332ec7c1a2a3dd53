"""Serves the real page, and answers its chat requests from a script at a set speed."""

import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from qspec_llm.server.page import load_page

SOURCES = ("verifier", "draft", "draft", "verifier", "lookup")
ROUND_TOKENS = 4
"""As many are sent together, as the accepted drafts of a round are."""


@dataclass
class Reply:
    text: str = "Hello there."
    speed: float = 2000
    """Tokens a second."""
    reasoning: str = ""
    ending: str = "stop"
    """A finish reason, or what follows the text in place of one: "hang", "break" or "error"."""
    status: int = 200
    code: str | None = None
    param: str | None = None


def tokens_of(text):
    return re.findall(r"\s?\S{1,4}|\s", text)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/":
            page, headers = load_page()
            self._start(200, "text/html; charset=utf-8", headers)
            self.wfile.write(page.encode())
        elif self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self._json(401, {"error": {"message": "the API key is missing or wrong"}})
        else:
            self._json(200, {"data": self.server.models})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        reply = self.server.replies.pop(0) if self.server.replies else Reply()
        error = {"error": {"message": reply.text, "code": reply.code, "param": reply.param}}
        if reply.status != 200:
            return self._json(reply.status, error)
        self._start(200, "text/event-stream")
        with contextlib.suppress(ConnectionError):
            self._stream(reply, body["draft"])
            if reply.ending == "hang":
                self.rfile.read(1)  # Until the page leaves.
            elif reply.ending == "error":
                self._send([error])
            elif reply.ending != "break":
                last = {"delta": {}, "finish_reason": reply.ending}
                self._send([{"choices": [last]}])
                self.wfile.write(b"data: [DONE]\n\n")
        return None

    def _stream(self, reply, drafts):
        deltas = [{"reasoning": token} for token in tokens_of(reply.reasoning)]
        deltas += [{"content": token} for token in tokens_of(reply.text)]
        start, accepted, times = time.perf_counter(), 0, []
        for first in range(0, len(deltas), ROUND_TOKENS):
            chunks = []
            for at, delta in enumerate(deltas[first : first + ROUND_TOKENS], first):
                source = SOURCES[at % len(SOURCES)] if drafts else "verifier"
                if source != "verifier":
                    accepted += 1
                ids = [hash(*delta.values()) % 50_000]
                choice = {"delta": delta, "token_ids": ids, "token_sources": [source]}
                counts = {
                    "accepted_prediction_tokens": accepted,
                    "rejected_prediction_tokens": accepted,
                }
                chunks.append({"choices": [choice], "usage": {"completion_tokens_details": counts}})
            time.sleep(max(start + first / reply.speed - time.perf_counter(), 0))
            self._send(chunks)
            times.append(time.perf_counter())
        if len(times) > 1:
            self.server.true_speed = (len(deltas) - ROUND_TOKENS) / (times[-1] - times[0])

    def _send(self, chunks):
        self.wfile.write("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())

    def _json(self, status, body):
        self._start(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def _start(self, status, kind, headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": kind, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def page_server():
    """Add to its `replies`, and read its `requests` and the `true_speed` of the last answer."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.requests, server.key = [], [], None
        server.models = [{"id": "scripted"}]
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
