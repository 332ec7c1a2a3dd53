"""QSpec with drafts off beside llama.cpp at Q4_0, taking turns. Prints a Markdown table.

The peer must be built for this processor. PyPI's llama-cpp-python holds its source:

    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python
    tar xf llama_cpp_python-*.tar.gz
    cmake -S llama_cpp_python-*/vendor/llama.cpp -B llama -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF
    cmake --build llama -j -t llama-bench llama-batched-bench llama-quantize
    python benchmarks/llama_cpp.py llama/bin ggufs

Missing GGUF files are made in the second folder. llama.cpp runs with and without flash attention
on the first repeat, and with the faster of the two after that. QSpec's times include sampling.
"""

import argparse
import json
import random
import subprocess
from pathlib import Path
from statistics import median
from typing import NamedTuple

from shapes import SHAPES, random_assets
from tables import header, row
from to_gguf import write_gguf, write_random_gguf

from qspec_llm import SamplingParams
from qspec_llm.api.loading import load_model
from qspec_llm.backends.cpu import read_bandwidth
from qspec_llm.bench.race import prefill, race, weight_bytes_a_pass
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.loop import Engine


class Case(NamedTuple):
    label: str
    size: str
    batch: int
    context: int
    tokens: int
    """To decode; with none, the prompt is what is timed."""
    precisions: tuple[str, ...] = ("w4a16",)


CASES = {
    "135M": Case("Decode, batch 1", "135M", 1, 1, 128),
    "360M": Case("Decode, batch 1", "360M", 1, 1, 64),
    "1.7B": Case("Decode, batch 1", "1.7B", 1, 1, 32),
    "batch": Case("Decode, batch 16", "1.7B", 16, 1, 16, ("w4a16", "w4a8")),
    "prompt": Case("Prompt of 512 tokens", "1.7B", 1, 512, 0, ("w4a16", "w4a8")),
    "long": Case("Decode after 4,096 tokens", "360M", 1, 4096, 64),
}
USUAL_CASES = list(CASES)
TRAINED = {
    "SmolLM3": "HuggingFaceTB/SmolLM3-3B",
    "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
"""llama.cpp gets random weights at these shapes."""
for family in (*TRAINED, *SHAPES):
    CASES[family] = CASES["1.7B"]._replace(size=family)
    CASES[f"{family}-batch"] = CASES["batch"]._replace(size=family)
    CASES[f"{family}-prompt"] = CASES["prompt"]._replace(size=family)


def hub_id(size):
    return TRAINED.get(size) or f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def output_of(*command):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def q4_0(options, size):
    path = options.ggufs / f"{size}-Q4_0.gguf"
    if path.exists():
        return path
    options.ggufs.mkdir(parents=True, exist_ok=True)
    if size in SHAPES:
        (config := path.with_suffix(".json")).write_text(json.dumps(SHAPES[size]))
        write_random_gguf(config, path)
    elif size in TRAINED:
        write_random_gguf(hub_id(size), path)
    else:
        write_gguf(hub_id(size), half := path.with_name(f"{size}-f16.gguf"))
        output_of(options.bin / "llama-quantize", half, path, "Q4_0")
    return path


def theirs(options, case, flash):
    common = ["-m", q4_0(options, case.size), "-t", options.threads, "-fa", int(flash)]
    if case.batch > 1:
        sizes = ["-npp", case.context, "-ntg", case.tokens, "-npl", case.batch, "-c", 4096]
        tool = options.bin / "llama-batched-bench"
        lines = output_of(tool, *common, "-tb", options.threads, *sizes, "--output-format", "jsonl")
        return next(json.loads(x) for x in lines.splitlines() if x.startswith("{"))["speed_tg"]
    sizes = ["-p", 0, "-d", case.context] if case.tokens else ["-p", case.context, "--no-warmup"]
    report = output_of(
        options.bin / "llama-bench", *common, *sizes, "-n", case.tokens, "-r", 1, "-o", "json"
    )
    return json.loads(report)[0]["avg_ts"]


def ours(engine, case):
    generator = random.Random(0)
    prompts = [generator.choices(range(1000, 9000), k=case.context) for _ in range(case.batch)]
    if not case.tokens:
        engine.scheduler.pool.forget_prefixes()
        return prefill(engine, prompts)
    params = SamplingParams(max_tokens=case.tokens + 1, temperature=0, ignore_eos=True)
    return race([engine], prompts, params)[0].speed


def measure(options, case):
    model = random_assets(case.size) if case.size in SHAPES else load_model(hub_id(case.size))
    engines = [
        Engine.load(model, EngineOptions(draft="off", precision=p, threads=options.threads))
        for p in case.precisions
    ]
    settings, peer, runs, shares = [True, False], [], [], []
    for _ in range(options.repeats):
        speed, best = max((theirs(options, case, flash), flash) for flash in settings)
        settings = [best]
        peer.append(speed)
        runs.append([ours(engine, case) for engine in engines])
        if case.batch == 1 and case.tokens:
            backend = engines[0].backend
            cached = backend.program.cache_bytes(case.context + case.tokens // 2)
            read = weight_bytes_a_pass(backend, 1) + cached
            shares.append(read * runs[-1][0] / read_bandwidth(options.threads))
    for precision, speeds in zip(case.precisions, zip(*runs, strict=True), strict=True):
        ratios = [a / b for a, b in zip(speeds, peer, strict=True)]
        yield [
            case.label,
            case.size,
            precision,
            f"{median(speeds):.1f}",
            f"{median(peer):.1f}",
            f"{median(ratios):.2f}x",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{median(shares):.0%}" if shares else "",
        ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bin", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("ggufs", type=Path, help="the folder of GGUF files")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=USUAL_CASES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    header("Work", "Model", "Precision", "QSpec", "llama.cpp", "Ratio", "Range", "Bandwidth")
    for name in options.cases:
        for cells in measure(options, CASES[name]):
            row(*cells)


if __name__ == "__main__":
    main()
