"""Peak memory and plain decode speed of a GGUF file, in QSpec and in llama.cpp.

    python benchmarks/imported.py FILE.gguf --llama-bench PATH [--original MODEL]

Memory is the peak resident size of a process that fills a cache of 256 tokens. llama.cpp gets the
lesser of mapping the file and reading it. For speed the engines take turns, and each ratio is the
median over the turns. llama.cpp gets the better of its two attention kernels in every turn.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

from tables import header, row

from qspec_llm import LLM, SamplingParams
from qspec_llm.core import machine

PROMPT, ANSWER = 240, 16
FILL_CACHE = f"""
import sys
from qspec_llm import LLM, SamplingParams
llm = LLM(sys.argv[1], draft="off", kv_cache_tokens={PROMPT + ANSWER})
params = SamplingParams(max_tokens={ANSWER}, ignore_eos=True)
llm.generate([[1] * {PROMPT}], params, use_tqdm=False)
"""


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


def peak_bytes(*command: str) -> int:
    """A child's peak is never less than its parent's, so call this before loading a model."""
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def llama_cpp_peak(program: str, file: str) -> int:
    options = f"-t {machine.usable_cores()} -p 0 -n 0 -pg {PROMPT},{ANSWER} -r 1 --no-warmup"
    return min(
        peak_bytes(program, "-m", file, *options.split(), "--load-mode", mode)
        for mode in ("mmap", "none")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--llama-bench", required=True, help="from a build with GGML_NATIVE=ON")
    parser.add_argument("--original", help="the unquantized model, for QSpec's own 4 bits")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=7, help="0 measures only memory")
    args = parser.parse_args()

    models = {"imported": args.file} | ({"hadamard": args.original} if args.original else {})
    names = [*models, "llama.cpp"]
    peaks = [peak_bytes(sys.executable, "-c", FILL_CACHE, model) for model in models.values()]
    peaks.append(llama_cpp_peak(args.llama_bench, args.file))
    header("Engine", "Peak memory, MB", "The imported file's ratio to it")
    for name, peak in zip(names, peaks, strict=True):
        row(name, f"{peak / 1e6:,.0f}", f"{peaks[0] / peak:.3f}")
    if not args.turns:
        return

    llms = [LLM(model, draft="off", kv_cache_tokens=1024) for model in models.values()]
    for llm in llms:
        qspec_speed(llm, 4)
    turns = [
        [
            *(qspec_speed(llm, args.tokens) for llm in llms),
            llama_cpp_speed(args.llama_bench, args.file, args.tokens),
        ]
        for _ in range(args.turns)
    ]
    header("Engine", "Tokens/s", "The imported file's ratio to it", "Range")
    for index, name in enumerate(names):
        speed = statistics.median(turn[index] for turn in turns)
        ratios = sorted(turn[0] / turn[index] for turn in turns)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        row(name, f"{speed:.1f}", f"{statistics.median(ratios):.2f}", spread)


if __name__ == "__main__":
    main()
