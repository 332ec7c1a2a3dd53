"""Many mixed requests on a cache that is too small, with a fifth of the clients leaving early.

python benchmarks/server_soak.py DATA

Meanwhile one more client sends what could stall the rest: oversized prompts, many choices, and a
template that never ends. Fails on a 5xx, on an answer that differs from the same request run
alone, on a page left in use, on a slow /health, or on memory spent before a refusal.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from server_process import MODEL, questions, serving
from tables import header, row

from qspec_llm.api.loading import load_model
from qspec_llm.bench.load import Endpoint, events
from qspec_llm.quantize.pipeline import builtin_text

SCHEMA = {"properties": {"answer": {"type": "string"}}, "required": ["answer"], "type": "object"}
TOOL = {"type": "function", "function": {"name": "reply", "parameters": SCHEMA}}
CHAT = "/v1/chat/completions"
NEVER_ENDS = (
    "{% if spin %}" + "{% for _ in range(100000) %}" * 2 + "{% endfor %}" * 2 + "{% endif %}"
)
SCORED = {"n": 128, "logprobs": True, "top_logprobs": 20}
HEAVY = {
    "`n=64`": ({"n": 64, "max_tokens": 16}, 200),
    "`n=128`, `top_logprobs=20`, 4 tokens": (SCORED | {"max_tokens": 4}, 200),
    "`n=128`, `top_logprobs=20`, 2,000 tokens": (SCORED | {"max_tokens": 2000}, 400),
    "A template that never ends": ({"chat_template_kwargs": {"spin": True}}, 400),
}
"""What each adds to a short chat, and the status that it must get."""
OVERSIZED = "12 at once of 1,000,000 characters"
MAX_HEALTH_SECONDS = 0.5
MAX_REFUSAL_MIB = 200


def make_request(rng, prompts):
    text, chat = rng.choice(prompts), rng.random() < 0.5
    body = {
        "max_tokens": rng.randint(2, 20),
        "temperature": rng.choice([0, 0.8]),
        "seed": rng.getrandbits(32),
        "stream": rng.random() < 0.6,
        "return_token_ids": True,
    }
    body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    extras = [
        {},
        {"n": 2},
        {"stop": [".", " the "]},
        {"frequency_penalty": 1, "top_p": 0.9},
        {"draft": False},
        {"logprobs": True, "top_logprobs": 2} if chat else {"logprobs": 2, "echo": True},
        {"structured_outputs": {"json": SCHEMA}},
        {"tools": [TOOL], "tool_choice": "required"} if chat else {},
    ]
    return f"/v1{'/chat' * chat}/completions", body | rng.choice(extras)


def answer(endpoint, path, body):
    """All that each choice says, however it was cut into chunks."""
    said = defaultdict(list)
    with endpoint.open(path, body) as response:
        for chunk in events(response) if body["stream"] else [json.load(response)]:
            for choice in chunk["choices"]:
                message = choice.get("delta") or choice.get("message") or {}
                for name, values in {
                    "text": choice.get("text") or message.get("content"),
                    "calls": [call["function"] for call in message.get("tool_calls", ())],
                    "ids": choice["token_ids"],
                    "end": choice["finish_reason"],
                    **(choice["logprobs"] or {}),
                }.items():
                    said[choice["index"], name] += values or ()
    return said


def leave(url, path, body, rng):
    """Asks for a long answer, and goes while it is queued or after a few of its chunks."""
    data = json.dumps(body | {"max_tokens": 200})
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", path, data, {"Content-Type": "application/json"})
        if body["stream"] and rng.random() < 0.7:
            with connection.getresponse() as response:
                list(zip(range(rng.randint(1, 3)), events(response), strict=False))
        else:
            time.sleep(rng.random())


def status_of(url, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            response.read()
            return response.status


def send_oversized(url):
    """Whether all were refused."""
    text = (builtin_text() * 200)[:1_000_000]
    said = [{"role": "user", "content": text}]
    requests = 3 * [
        (CHAT, {"messages": said}),
        ("/v1/completions", {"prompt": text}),
        ("/v1/responses", {"input": said}),
        ("/v1/messages", {"messages": said}),
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        return set(pool.map(lambda request: status_of(url, *request), requests)) == {400}


@contextlib.contextmanager
def repeating(action, pause):
    """Yields the list of what `action` returns, while another thread calls it again and again."""
    results, done = [], threading.Event()

    def repeat():
        results.append(action())
        while not done.wait(pause):
            results.append(action())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield results
        finally:
            done.set()
            running.result()


def send_heavy(url):
    """By kind, whether it got the status that it should."""
    chat = {"messages": [{"role": "user", "content": "Name a river."}]}
    right = {kind: status_of(url, CHAT, chat | f) == status for kind, (f, status) in HEAVY.items()}
    return right | {OVERSIZED: send_oversized(url)}


def health_seconds(url):
    start = time.perf_counter()
    assert status_of(url, "/health") == 200
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The folder that holds mt_bench/")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--distinct", type=int, default=500, help="Each is also run alone")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kv-cache-tokens", type=int, default=768)
    args = parser.parse_args()

    with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
        template.write(NEVER_ENDS + load_model(args.model).text.chat_template)
        template.flush()
        flags = ("--draft", args.draft, "--kv-cache-tokens", args.kv_cache_tokens)
        with serving(args.model, *flags, "--chat-template", template.name) as server:
            checks = soak(args, *server)
    header("Check", "Result", "Passed")
    for name, result, passed in checks:
        row(name, result, {True: "Yes", False: "NO", None: ""}[passed])
    if any(passed is False for _, _, passed in checks):
        raise SystemExit("FAILED")


def soak(args, url, process, log):
    """Rows of a name, a result, and whether it passed or None if it only informs."""
    rng, prompts = random.Random(0), questions(args.data, 8)
    requests = [make_request(rng, prompts) for _ in range(args.distinct)]
    order = [number % args.distinct for number in range(args.requests)]
    rng.shuffle(order)
    endpoint, memory = Endpoint(url), []
    alone = [answer(endpoint, path, body | {"draft": False}) for path, body in requests]

    def resident():
        return process.memory_info().rss >> 20

    def run(number):
        if number % max(args.requests // 10, 1) == 0:
            memory.append(resident())
        path, body = requests[order[number]]
        if number % 5 == 4:
            leave(url, path, body, random.Random(number))
            return "left"
        return "equal" if answer(endpoint, path, body) == alone[order[number]] else "different"

    before = resident()
    with repeating(resident, 0.002) as sizes:
        refused = send_oversized(url)
    rise, start = max(sizes) - before, time.perf_counter()
    with (
        repeating(lambda: health_seconds(url), 0.05) as waits,
        repeating(lambda: send_heavy(url), 1) as heavy,
        ThreadPoolExecutor(args.clients) as pool,
    ):
        outcomes = Counter(pool.map(run, range(args.requests)))
    seconds = time.perf_counter() - start
    time.sleep(1)
    memory.append(resident())
    with endpoint.open("/metrics") as response:
        metrics = dict(re.findall(r"(?m)^qspec:(\w+)\S* (\S+)$", response.read().decode()))
    faults = re.findall(r"(?m)^POST \S+ 5\d\d|stream_error|Traceback", log.read_text())
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    idle = not any(float(metrics[name]) for name in gauges)
    equal, finished = outcomes["equal"], outcomes["equal"] + outcomes["different"]
    right = {kind: sum(cycle[kind] for cycle in heavy) for kind in heavy[0]}
    return [
        ("Requests", f"{args.requests} in {seconds:.0f} s", None),
        ("5xx", len(faults), not faults),
        ("Equal to the request run alone", f"{equal} of {finished}", equal == finished),
        *((kind, f"{n} of {len(heavy)} as expected", n == len(heavy)) for kind, n in right.items()),
        (f"Memory for {OVERSIZED}", f"{rise} MiB", refused and rise < MAX_REFUSAL_MIB),
        (
            f"Slowest of {len(waits)} `/health`",
            f"{max(waits):.2f} s",
            max(waits) < MAX_HEALTH_SECONDS,
        ),
        ("Preemptions", f"{float(metrics['num_preemptions_total']):.0f}", None),
        ("Pages or requests left over", "None" if idle else "Some", idle),
        ("Resident MiB, at each tenth", ", ".join(map(str, memory)), None),
    ]


if __name__ == "__main__":
    main()
