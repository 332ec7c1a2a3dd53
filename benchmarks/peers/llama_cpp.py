"""Times llama.cpp. Its tools cannot be paused, so each turn loads the model again, untimed."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.models import SHAPES, hub_id
from benchmarks.peers.gguf_writer import write_gguf, write_random_gguf
from benchmarks.processes import run, seconds_to_output
from qspec_llm.core.machine import usable_cores
from qspec_llm.evaluate.divergence import WINDOW

WARM_UP_TOKENS = 8
BATCH_CACHE_TOKENS = 4096


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    models: Path = Path("ggufs")

    def file(self, model, kind):
        """Makes the GGUF file if it is missing. A name in SHAPES gets random Q4_0 weights."""
        path = self.models / f"{Path(model).name}-{kind}.gguf"
        if path.exists():
            return path
        self.models.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if model in SHAPES:
            write_random_gguf(SHAPES[model], partial)
        elif kind == "f16":
            write_gguf(hub_id(model), partial)
        else:
            run(self.programs / "llama-quantize", self.file(model, "f16"), partial, kind)
        return partial.rename(path)

    def speed(self, file, work, flash_attention):
        """Gives tokens a second."""
        flags = ["-fa", int(flash_attention)]
        if work.batch > 1:
            flags += ["-npp", work.context, "-ntg", work.tokens, "-npl", work.batch]
            flags += ["-c", BATCH_CACHE_TOKENS, "-tb", usable_cores(), "--output-format", "jsonl"]
            return _last_test(self._run("llama-batched-bench", file, *flags))["speed_tg"]
        if work.tokens:
            flags += ["-p", 0, "-n", work.tokens, "-d", work.context]
        else:  # Its own warm-up would prefill the whole prompt twice.
            flags += ["-p", f"{WARM_UP_TOKENS},{work.context}", "-n", 0, "--no-warmup"]
        return _last_test(self._run("llama-bench", file, *flags, "-r", 1, "-o", "jsonl"))["avg_ts"]

    def best_speed(self, file, work):
        return max(self.speed(file, work, flash) for flash in (True, False))

    def peak_bytes(self, file, prompt, answer):
        """Gives the lesser peak of mapping the file and of reading it."""
        flags = ("-p", 0, "-n", 0, "-pg", f"{prompt},{answer}", "-r", 1, "--no-warmup")
        runs = (self._run("llama-bench", file, *flags, "--load-mode", m) for m in ("mmap", "none"))
        return min(finished.peak_bytes for finished in runs)

    def first_output_seconds(self, file, prompt, *flags):
        """The prompt is taken as it is, with no template."""
        command = (self.programs / "llama-completion", "-m", file, "-t", usable_cores(), "-n", 2)
        return seconds_to_output(*command, "-no-cnv", "--no-display-prompt", "-p", prompt, *flags)

    def divergences(self, text, original, files, windows):
        """Gives each file's KL divergence from llama.cpp's own run of the `original` file."""
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "text")).write_text(text, encoding="utf-8")
            flags = ("-c", WINDOW, "--kl-divergence-base", Path(folder, "logits"))
            self._run("llama-perplexity", original, *flags, "-f", source, "--chunks", windows)
            runs = [self._run("llama-perplexity", f, *flags, "--kl-divergence") for f in files]
        return [float(re.search(r"Mean +KLD: +(\S+)", finished.stdout)[1]) for finished in runs]

    def _run(self, tool, file, *flags):
        return run(self.programs / tool, "-m", file, "-t", usable_cores(), *flags)


def _last_test(finished):
    return json.loads([line for line in finished.stdout.splitlines() if line.startswith("{")][-1])
