"""The server's throughput as a share of the Python API's, and what it costs when idle.

python benchmarks/server_speed.py DATA

The two sides take turns on the same prompts, and the clients share the server's cores.
"""

import argparse
import itertools
import statistics
import time

from server_process import MODEL, questions, serving

from qspec_llm import LLM, SamplingParams
from qspec_llm.bench.load import run_load


def compare(llm, url, prompts, max_tokens, server_first):
    def direct():
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        start = time.perf_counter()
        results = llm.generate(prompts, params)
        return sum(len(r.outputs[0].token_ids) for r in results) / (time.perf_counter() - start)

    before = None if server_first else direct()
    report = run_load(
        url,
        model=None,
        clients=len(prompts),
        requests=len(prompts),
        prompts=prompts,
        max_tokens=max_tokens,
        temperature=0,
        api_key=None,
    )
    assert not report.failed, report.first_error
    return before or direct(), report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="The folder that holds mt_bench/")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--idle-seconds", type=float, default=20)
    args = parser.parse_args()

    prompts = itertools.cycle(questions(args.data, 16))
    llm = LLM(args.model, draft=args.draft, enable_prefix_caching=False)
    flags = ("--draft", args.draft, "--no-enable-prefix-caching")
    with serving(args.model, *flags) as (url, process, _):
        print("| Clients | Python API | Server | Median ratio | Range | First token | Between |")
        for clients, pairs in ((1, 30), (16, 10)):
            _, *runs = (  # The first pair warms both sides.
                compare(llm, url, list(itertools.islice(prompts, clients)), args.max_tokens, n % 2)
                for n in range(pairs + 1)
            )
            median, reports = statistics.median, [report for _, report in runs]
            ratios = [report.tokens_per_second / direct for direct, report in runs]
            print(
                f"| {clients} | {median(direct for direct, _ in runs):.1f} tokens/s "
                f"| {median(r.tokens_per_second for r in reports):.1f} tokens/s "
                f"| {median(ratios):.1%} | {min(ratios):.0%} to {max(ratios):.0%} "
                f"| {median(r.time_to_first_token.median_ms for r in reports):.0f} ms "
                f"| {median(r.time_between_tokens.median_ms for r in reports):.1f} ms |",
                flush=True,
            )
        process.cpu_percent()
        time.sleep(args.idle_seconds)
        print(f"Idle: {process.cpu_percent():.2f}% of a core")


if __name__ == "__main__":
    main()
