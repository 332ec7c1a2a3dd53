"""Each protocol's streaming throughput as a share of the Python API's, and the cost of idling.

python benchmarks/server_speed.py DATA

The sides take turns on the same prompts, and the clients share the server's cores.
"""

import argparse
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from server_process import MODEL, questions, serving
from tables import header, row

from qspec_llm import LLM, SamplingParams
from qspec_llm.bench.load import Endpoint

PYTHON = "Python API"
FIELDS = {
    "/v1/completions": "prompt",
    "/v1/chat/completions": "messages",
    "/v1/responses": "input",
    "/v1/messages": "messages",
}


def stream(endpoint, path, body):
    """Seconds to each arrival of tokens, and how many came."""
    start, arrivals, rest, usage = time.perf_counter(), [], b"", {}
    with endpoint.open(path, body) as response:
        while data := response.read1():
            *lines, rest = (rest + data).split(b"\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
            if any(event.get("choices") or "delta" in event for event in events):
                arrivals.append(time.perf_counter() - start)
            for event in events:
                usage = event.get("response", event).get("usage") or usage
    return arrivals, usage.get("completion_tokens") or usage["output_tokens"]


def run_side(side, llm, endpoint, chats, max_tokens):
    """Tokens a second, and each client's arrivals."""
    settings = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    if side == PYTHON:
        start = time.perf_counter()
        llm.chat(chats, SamplingParams(**settings), use_tqdm=False)
        return len(chats) * max_tokens / (time.perf_counter() - start), []
    if FIELDS[side] == "prompt":
        chats = [tokens(endpoint, chat) for chat in chats]
    if "completions" in side:
        settings["stream_options"] = {"include_usage": True}
    bodies = [{FIELDS[side]: chat, "stream": True, **settings} for chat in chats]
    with ThreadPoolExecutor(len(bodies)) as pool:
        start = time.perf_counter()
        answers = list(pool.map(lambda body: stream(endpoint, side, body), bodies))
        seconds = time.perf_counter() - start
    assert all(count == max_tokens for _, count in answers)
    return len(chats) * max_tokens / seconds, [arrivals for arrivals, _ in answers]


def tokens(endpoint, chat):
    with endpoint.open("/tokenize", {"messages": chat}) as response:
        return json.load(response)["tokens"]


def report(clients, rounds):
    direct = [found[PYTHON][0] for found in rounds]
    for path in FIELDS:
        speeds = [found[path][0] for found in rounds]
        arrivals = [client for found in rounds for client in found[path][1]]
        ratios = [speed / base for speed, base in zip(speeds, direct, strict=True)]
        gaps = [b - a for client in arrivals for a, b in itertools.pairwise(client)]
        row(
            clients,
            f"`{path}`",
            f"{median(direct):.0f} tokens/s",
            f"{median(speeds):.0f} tokens/s",
            f"{median(ratios):.1%} ({min(ratios):.0%} to {max(ratios):.0%})",
            f"{1e3 * median(client[0] for client in arrivals):.0f} ms",
            f"{1e3 * median(gaps):.1f} ms",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The folder that holds mt_bench/")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft", default="off", help="Lookup would recall earlier turns")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, nargs=2, default=(5, 3), help="For 1 and 16 clients")
    parser.add_argument("--idle-seconds", type=float, default=10)
    args = parser.parse_args()

    texts = itertools.cycle(questions(args.data, 16))
    llm = LLM(args.model, draft=args.draft, enable_prefix_caching=False)
    flags = ("--draft", args.draft, "--no-enable-prefix-caching")
    with serving(args.model, *flags) as (url, process, _):
        endpoint, sides = Endpoint(url), [PYTHON, *FIELDS]

        def run_round(sides, clients):
            chats = [[{"role": "user", "content": next(texts)}] for _ in range(clients)]
            return {side: run_side(side, llm, endpoint, chats, args.max_tokens) for side in sides}

        header("Clients", "Route", PYTHON, "Server", "Ratio (range)", "First token", "Between")
        for clients, count in zip((1, 16), args.rounds, strict=True):
            run_round(sides if clients == 1 else sides[:2], clients)  # Warms the planners.
            turns = (number % len(sides) for number in range(count))
            report(clients, [run_round(sides[at:] + sides[:at], clients) for at in turns])
        process.cpu_percent()
        time.sleep(args.idle_seconds)
        print(f"\nIdle: {process.cpu_percent():.2f}% of a core")


if __name__ == "__main__":
    main()
