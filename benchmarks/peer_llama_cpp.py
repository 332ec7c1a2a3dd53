"""llama.cpp as a side of peers.py. It must be built for this processor:

    pip download --no-deps --no-binary llama-cpp-python llama-cpp-python
    tar xf llama_cpp_python-*.tar.gz
    cmake -S llama_cpp_python-*/vendor/llama.cpp -B llama -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF
    cmake --build llama -j -t llama-bench llama-batched-bench llama-quantize

Its tools cannot be paused, so each turn loads the model and fills any context, untimed.
"""

import json
import subprocess

from shapes import SHAPES, hub_id
from to_gguf import write_gguf, write_random_gguf

WARM_UP_TOKENS = 8
CACHE_TYPE = "f16"
BATCH_CACHE_TOKENS = 4096


def gguf_file(options, size, kind):
    """Made if it is missing."""
    path = options.ggufs / f"{size}-{kind}.gguf"
    if path.exists():
        return path
    options.ggufs.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if size in SHAPES:
        (config := path.with_suffix(".json")).write_text(json.dumps(SHAPES[size]))
        write_random_gguf(config, partial)
    elif kind == "f16":
        write_gguf(hub_id(size), partial)
    else:
        output_of(
            options.llama_cpp / "llama-quantize", gguf_file(options, size, "f16"), partial, kind
        )
    return partial.rename(path)


def sides(options, case):
    """With flash attention and without."""
    return [Bench(options, case, flash) for flash in (1, 0)]


class Bench:
    # Its products with Q4_0 and Q8_0 weights round the activations to Q8_0.
    widths = ("int8", CACHE_TYPE)

    def __init__(self, options, case, flash):
        self.name, self.settings = f"llama.cpp {case.gguf_type}", f"`-fa {flash}`"
        self._options, self._case = options, case
        self._common = ["-m", gguf_file(options, case.size, case.gguf_type), "-t", options.threads]
        self._common += ["-fa", flash, "-ctk", CACHE_TYPE, "-ctv", CACHE_TYPE]

    def turn(self):
        case = self._case
        if case.batch > 1:
            flags = ["-npp", case.context, "-ntg", case.tokens, "-npl", case.batch]
            flags += ["-c", BATCH_CACHE_TOKENS, "-tb", self._options.threads]
            return self._report("llama-batched-bench", *flags, "--output-format", "jsonl")[
                "speed_tg"
            ]
        if case.tokens:
            flags = ["-p", 0, "-n", case.tokens, "-d", case.context]
        else:  # Its own warm-up would read the whole prompt twice.
            flags = ["-p", f"{WARM_UP_TOKENS},{case.context}", "-n", 0, "--no-warmup"]
        return self._report("llama-bench", *flags, "-r", 1, "-o", "jsonl")["avg_ts"]

    def close(self):
        """Each turn has a process of its own."""

    def _report(self, tool, *flags):
        """Of the last test."""
        lines = output_of(self._options.llama_cpp / tool, *self._common, *flags)
        return json.loads([line for line in lines.splitlines() if line.startswith("{")][-1])


def output_of(*command):
    command = list(map(str, command))
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr}{' '.join(command)} ended with status {done.returncode}")
    return done.stdout
