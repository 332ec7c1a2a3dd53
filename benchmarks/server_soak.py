"""Many mixed requests on a cache that is too small, with a fifth of the clients leaving early.

python benchmarks/server_soak.py DATA

Fails on a 5xx, on an answer that differs from the same request run alone, or on a page in use.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from server_process import MODEL, questions, serving

from qspec_llm.bench.load import Endpoint, events

SCHEMA = {"properties": {"answer": {"type": "string"}}, "required": ["answer"], "type": "object"}
TOOL = {"type": "function", "function": {"name": "reply", "parameters": SCHEMA}}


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

    rng, prompts = random.Random(0), questions(args.data, 8)
    requests = [make_request(rng, prompts) for _ in range(args.distinct)]
    order = [number % args.distinct for number in range(args.requests)]
    rng.shuffle(order)
    flags = ("--draft", args.draft, "--kv-cache-tokens", args.kv_cache_tokens)
    with serving(args.model, *flags) as (url, process, log):
        endpoint, memory = Endpoint(url), []
        alone = [answer(endpoint, path, body | {"draft": False}) for path, body in requests]

        def run(number):
            if number % max(args.requests // 10, 1) == 0:
                memory.append(process.memory_info().rss >> 20)
            path, body = requests[order[number]]
            if number % 5 == 4:
                leave(url, path, body, random.Random(number))
                return "left"
            return "equal" if answer(endpoint, path, body) == alone[order[number]] else "different"

        start = time.perf_counter()
        with ThreadPoolExecutor(args.clients) as pool:
            outcomes = Counter(pool.map(run, range(args.requests)))
        seconds = time.perf_counter() - start
        time.sleep(1)
        memory.append(process.memory_info().rss >> 20)
        with endpoint.open("/metrics") as response:
            metrics = dict(re.findall(r"(?m)^qspec:(\w+)\S* (\S+)$", response.read().decode()))
        statuses = Counter(re.findall(r"(?m)^POST \S+ (\d+)", log.read_text())[args.distinct :])
        faults = re.findall(r"(?m)^POST \S+ 5\d\d|stream_error|Traceback", log.read_text())

    print(f"{args.requests} requests in {seconds:.0f} s: {dict(outcomes)}")
    print(f"Statuses in the server's log: {dict(statuses)}")
    left_over = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    for name in ("num_preemptions_total", "spec_decode_num_draft_tokens_total", *left_over):
        print(f"{name}: {metrics[name]}")
    print(f"Resident MiB, at each tenth: {memory}")
    if faults or outcomes["different"] or any(float(metrics[name]) for name in left_over):
        raise SystemExit("FAILED")


if __name__ == "__main__":
    main()
