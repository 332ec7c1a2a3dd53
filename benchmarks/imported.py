"""Plain decode speed of an imported GGUF file, beside `hadamard` and beside llama.cpp.

    python benchmarks/imported.py MODEL FILE.gguf --llama-bench PATH

MODEL is the original, which QSpec quantizes itself. The three take turns, and each ratio is the
median over the turns. llama.cpp gets the better of its two attention kernels in every turn.
"""

import argparse
import json
import statistics
import subprocess
import time

from qspec_llm import LLM, SamplingParams
from qspec_llm.core import machine


def qspec_speed(llm: LLM, tokens: int) -> float:
    params = SamplingParams(max_tokens=tokens + 1, temperature=0, ignore_eos=True)
    start = None
    for _ in llm.stream([1], params):
        start = start or time.perf_counter()
    return tokens / (time.perf_counter() - start)


def llama_cpp_speed(program: str, file: str, tokens: int) -> float:
    """Like `qspec_speed`, it starts from an empty context, after a warm-up pass."""
    options = f"-t {machine.usable_cores()} -p 0 -n {tokens} -r 1 -fa 0,1 -o json".split()
    result = subprocess.run([program, "-m", file, *options], capture_output=True, check=True)
    return max(run["avg_ts"] for run in json.loads(result.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--llama-bench", required=True, help="from a build with GGML_NATIVE=ON")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()

    llms = [LLM(model, draft="off", kv_cache_tokens=1024) for model in (args.file, args.model)]
    for llm in llms:
        qspec_speed(llm, 4)
    turns = [
        [
            *(qspec_speed(llm, args.tokens) for llm in llms),
            llama_cpp_speed(args.llama_bench, args.file, args.tokens),
        ]
        for _ in range(args.turns)
    ]
    print(
        "| Engine | Tokens/s | The imported file's ratio to it | Range |\n| --- | --- | --- | --- |"
    )
    for index, name in enumerate(("imported", "hadamard", "llama.cpp")):
        speed = statistics.median(turn[index] for turn in turns)
        ratios = sorted(turn[0] / turn[index] for turn in turns)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"| {name} | {speed:.1f} | {statistics.median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
