"""Acceptance of a4 drafts at k = 1, and plain decode speed, for checkpoints of one model.

    python benchmarks/methods.py gsm8k/test.jsonl CHECKPOINT...

Speeds are taken in turns, and each is also given as the median ratio to the first checkpoint's.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from qspec_llm import LLM, SamplingParams

DECODED = 48


def acceptance(llm: LLM, questions: list[str], tokens: int) -> str:
    chats = [[{"role": "user", "content": question}] for question in questions]
    llm.chat(chats, SamplingParams(max_tokens=tokens, temperature=0))
    stats = llm.stats()
    return f"{stats.accepted / stats.drafted:.1%} of {stats.drafted:,}"


def decode_speed(llm: LLM, question: str) -> float:
    params = SamplingParams(max_tokens=DECODED + 1, temperature=0, ignore_eos=True, draft=False)
    times = [time.perf_counter() for _ in llm.stream(question, params)]
    return DECODED / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", type=Path, help="JSON Lines with a `question` field")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="in each answer, at most")
    parser.add_argument("--turns", type=int, default=9, help="timed runs of each checkpoint")
    args = parser.parse_args()

    lines = args.questions.read_text(encoding="utf-8").splitlines()[: args.prompts]
    questions = [json.loads(line)["question"] for line in lines]
    llms = [LLM(model, draft="a4", spec_tokens=1, kv_cache_tokens=16384) for model in args.models]
    accepted = [acceptance(llm, questions, args.tokens) for llm in llms]
    turns = [[decode_speed(llm, questions[0]) for llm in llms] for _ in range(args.turns)]

    print("| Model | Drafts accepted | Decode, tokens/s | Ratio |\n| --- | --- | --- | --- |")
    for index, model in enumerate(args.models):
        speed = statistics.median(turn[index] for turn in turns)
        ratio = statistics.median(turn[index] / turn[0] for turn in turns)
        print(f"| {model} | {accepted[index]} | {speed:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
