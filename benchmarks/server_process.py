"""A `qspec serve` process for the server's benchmarks."""

import contextlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@contextlib.contextmanager
def serving(model, *flags):
    """Yields the URL, the process and the path of its log."""
    command = [sys.executable, "-m", "qspec_llm", "serve", model, "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as file, psutil.Popen(command, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (found := re.search(r" at (http://\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield found[1], process, log
        finally:
            process.terminate()


def questions(data, words):
    """The opening words of each MT-Bench turn."""
    lines = (Path(data) / "mt_bench" / "question.jsonl").read_text().splitlines()
    turns = [turn for line in lines for turn in json.loads(line)["turns"]]
    return [" ".join(turn.split()[:words]) for turn in turns]
