"""Two one-thread replicas on Ray against one one-thread server without it.

python benchmarks/cluster_speed.py DATA

The sides take turns on the same prompts. Ray's processes and the clients share the engines' cores,
so on a larger machine run this under `taskset -c 0,1`.
"""

import argparse
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from server_process import MODEL, questions, serving

from qspec_llm.bench.load import Endpoint, run_load

FOLLOW_UPS = ("Make that shorter.", "Now give an example.")


def take_turns(urls, prompts, clients, max_tokens, pairs):
    """A list of reports for each side."""
    reports = {url: [] for url in urls}
    for number in range(pairs):
        chosen = list(itertools.islice(prompts, clients))
        for url in urls[:: (-1) ** number]:
            report = run_load(
                url,
                model=None,
                clients=clients,
                requests=clients,
                prompts=chosen,
                max_tokens=max_tokens,
                temperature=0,
                api_key=None,
            )
            assert not report.failed, report.first_error
            reports[url].append(report)
    return reports.values()


def throughput(urls, prompts, clients, pairs):
    sides = take_turns(urls, prompts, clients, 64, pairs)
    for name, side in zip(("one engine", "two replicas"), sides, strict=True):
        print(
            f"{clients} clients, {name}: {median(r.tokens_per_second for r in side):.1f} tokens/s, "
            f"first token {median(r.time_to_first_token.median_ms for r in side):.0f} ms, "
            f"between tokens {median(r.time_between_tokens.median_ms for r in side):.1f} ms"
        )
    ratios = [b.tokens_per_second / a.tokens_per_second for a, b in zip(*sides, strict=True)]
    print(f"{clients} clients: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def first_token(urls, prompts, pairs):
    sides = take_turns(urls, prompts, 1, 2, pairs)
    one, two = ([report.time_to_first_token.median_ms for report in side] for side in sides)
    added = median(b - a for a, b in zip(one, two, strict=True))
    print(f"First token: {median(one):.1f} ms and {median(two):.1f} ms; Ray adds {added:.1f} ms")


def chat(url, turns):
    """The cached and the total prompt tokens of each turn, and the answers."""
    messages, usages = [], []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        body = {"messages": messages, "max_tokens": 16, "temperature": 0}
        with Endpoint(url).open("/v1/chat/completions", body) as response:
            answer = json.load(response)
        messages.append(answer["choices"][0]["message"])
        usage = answer["usage"]
        usages.append((usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]))
    return usages, messages


def prefix_hits(urls, turns, chats, clients):
    conversations = [(*turns[2 * n : 2 * n + 2], *FOLLOW_UPS) for n in range(chats)]
    hits, answers = [], []
    for url in urls:
        with ThreadPoolExecutor(clients) as pool:
            results = list(pool.map(chat, itertools.repeat(url), conversations))
        cached, total = map(sum, zip(*(u for usages, _ in results for u in usages), strict=True))
        hits.append(cached)
        answers.append([messages for _, messages in results])
    assert answers[0] == answers[1]
    print(f"Cached of {total} prompt tokens: {hits[0]} and {hits[1]}, or {hits[1] / hits[0]:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The folder that holds mt_bench/")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, nargs="*", default=[16, 2])
    parser.add_argument("--pairs", type=int, default=5, help="Of runs, for each number of clients")
    parser.add_argument("--chats", type=int, default=16)
    parser.add_argument("--one-on-ray", action="store_true", help="Make the one engine a replica")
    args = parser.parse_args()

    turns = questions(args.data, 16)
    # The number keeps a prompt that comes round again out of the prefix cache.
    prompts = (f"{number}. {turn}" for number, turn in enumerate(itertools.cycle(turns)))
    flags = ("--replicas", 1) if args.one_on_ray else ()
    with (
        serving(args.model, "--threads", 1, *flags) as (one, *_),
        serving(args.model, "--threads", 1, "--replicas", 2) as (two, *_),
    ):
        urls = [one, two]
        take_turns(urls, prompts, 4, 16, 1)  # Warms all three engines.
        if not args.one_on_ray:
            first_token(urls, prompts, 30)
        for clients in args.clients:
            throughput(urls, prompts, clients, args.pairs)
        if args.chats:
            prefix_hits(urls, turns, args.chats, 8)


if __name__ == "__main__":
    main()
