"""Time to the first token and peak memory, each in a new process. Prints Markdown tables."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil

from qspec_llm import SamplingParams
from qspec_llm.api.loading import cached_checkpoint, load_model
from qspec_llm.backends.cpu import CpuBackend
from qspec_llm.bench.table import peak_memory
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.loop import Engine
from qspec_llm.models import build_program
from qspec_llm.quantize.pipeline import builtin_text


def first_token_seconds(model, draft):
    command = [Path(sys.executable).with_name("qspec"), "generate", model, "--draft", draft]
    command += ["--chat", "-p", "Why is the sky blue?", "--max-tokens", "2"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.read(1):
            raise SystemExit("qspec generate failed")
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def resident_weights(model):
    assets = load_model(model)
    before = psutil.Process().memory_info().rss
    backend = CpuBackend(build_program(assets.config), assets.weights)
    grown = psutil.Process().memory_info().rss - before
    del backend
    return grown


def peak_while_decoding(model, draft):
    """Four sequences that all but fill a cache of 4,096 tokens."""
    engine = Engine.load(load_model(model), EngineOptions(draft=draft, kv_cache_tokens=4096))
    ids = engine.tokenizer.encode(builtin_text())
    for first in range(0, 400, 100):
        params = SamplingParams(max_tokens=64, temperature=0, ignore_eos=True)
        engine.add(ids[first : first + 940], params)
    while engine.busy:
        engine.step()
    return peak_memory()


def in_new_process(function, *arguments):
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
    return float(subprocess.check_output(command))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafts", default="off,a4,a8+sparse,auto")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(globals()[options.child[0]](*options.child[1:]))
        return
    model, drafts = options.model, options.drafts.split(",")
    first_token_seconds(model, "off")  # Quantizes it if need be, and warms the file cache.
    file_bytes = sum(p.stat().st_size for p in cached_checkpoint(model).glob("*.safetensors"))
    resident = in_new_process(resident_weights, model)
    print(f"Weights: {file_bytes / 1e6:.1f} MB on disk, {resident / 1e6:.1f} MB resident\n")
    starts = [[first_token_seconds(model, draft) for draft in drafts] for _ in range(5)]
    peaks = [in_new_process(peak_while_decoding, model, draft) for draft in drafts]
    print(
        "| Draft | Command to first token | Peak memory | Over the first |\n" + "| --- " * 4 + "|"
    )
    for draft, seconds, peak in zip(drafts, zip(*starts, strict=True), peaks, strict=True):
        extra = f"{peak / peaks[0] - 1:+.1%}"
        print(f"| `{draft}` | {median(seconds):.2f} s | {peak / 1e6:.0f} MB | {extra} |")


if __name__ == "__main__":
    main()
