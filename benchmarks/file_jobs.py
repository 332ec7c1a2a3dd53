"""What a file job costs: against the Python API, and as the file grows.

python benchmarks/file_jobs.py

Every side is a process of its own, timed from its start to its end. The rows are made up here.
"""

import argparse
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from tables import header, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You sort customer reviews for a shop. Read the review, decide how its writer feels about the "
    "product as a whole, and answer with one word: positive, negative or neutral."
)
TEMPLATE = "Review: {review}"
CHOICES = ["positive", "negative", "neutral"]
THINGS = ["kettle", "lamp", "chair", "cable", "jacket", "blender", "tent", "mouse"]
VERDICTS = ["broke in a week", "works very well", "came on time", "is too loud", "feels solid"]
PAGE_TOKENS = 16


def write_reviews(path, rows):
    pick = random.Random(0).choice
    with path.open("w", newline="") as file:
        reviews = ((n, f"Order {n}: the {pick(THINGS)} {pick(VERDICTS)}.") for n in range(rows))
        csv.writer(file).writerows([("id", "review"), *reviews])
    return path


def read_table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def run(*arguments):
    """Seconds, peak megabytes and stderr."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        if status:
            sys.exit(log.read())
        return seconds, usage.ru_maxrss / 1024, log.read()


def label_by_command(model, source, output, *options):
    output.unlink(missing_ok=True)
    flags = ["--system", SYSTEM, "--template", TEMPLATE, "--keep-fields", *options]
    flags += [word for choice in CHOICES for word in ("--choice", choice)]
    return run("-m", "qspec_llm", "generate", model, "-i", source, "-o", output, *flags)


def label_by_api(model, source, output):
    """The script that a user would write instead."""
    from qspec_llm import LLM, SamplingParams, StructuredOutputsParams

    opening = {"role": "system", "content": SYSTEM}
    chats = [
        [opening, {"role": "user", "content": TEMPLATE.format(**r)}] for r in read_table(source)
    ]
    form = StructuredOutputsParams(choice=CHOICES)
    params = SamplingParams(temperature=0, max_tokens=512, structured_outputs=form)
    results = LLM(model).chat(chats, params, use_tqdm=False)
    Path(output).write_text(json.dumps([(r.outputs[0].text, r.prompt_token_ids) for r in results]))


def times_read(prompts, cached):
    """Of the pages that all prompts share, from what the cache gave and what it could have."""
    parting = next(at for at, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1)
    shared = parting // PAGE_TOKENS * PAGE_TOKENS
    pages = [
        tuple(ids[:end]) for ids in prompts for end in range(PAGE_TOKENS, len(ids), PAGE_TOKENS)
    ]
    possible = (len(pages) - len(set(pages))) * PAGE_TOKENS
    return shared, 1 + (possible - cached) / shared


def against_the_api(folder, model, rows, pairs):
    source = write_reviews(folder / "reviews.csv", rows)
    table, listing = folder / "labels.csv", folder / "labels.json"
    label_by_command(model, write_reviews(folder / "warm.csv", 2), table)
    sides = {
        "command": lambda: label_by_command(model, source, table),
        "api": lambda: run(__file__, "--api-side", model, source, listing),
    }
    runs = {name: [] for name in sides}
    for number in range(pairs):
        for name in list(sides)[:: (-1) ** number]:
            runs[name].append(sides[name]())
    labels, prompts = zip(*json.loads(listing.read_text()), strict=True)
    assert [result["text"] for result in read_table(table)] == list(labels)
    cached = int(re.search(r"(\d+) prompt tokens from the cache", runs["command"][-1][2])[1])
    shared, times = times_read(prompts, cached)

    ours, theirs = ([seconds for seconds, *_ in runs[name]] for name in sides)
    ratio = median(b / a for a, b in zip(ours, theirs, strict=True))
    header("Rows", "Command, rows/s", "Python API, rows/s", "Ratio", "Shared tokens", "Times read")
    speeds = (f"{rows / median(side):.1f}" for side in (ours, theirs))
    row(f"{rows:,}", *speeds, f"{ratio:.1%}", shared, f"{times:.2f}")


def save_tiny_model(folder):
    """One random layer, so that the job's own work is most of what is measured."""
    import numpy as np
    import tokenizers
    from safetensors.numpy import save_file

    from qspec_llm.models import build_program

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    words = [SYSTEM, TEMPLATE, *THINGS, *VERDICTS] * 2
    tokenizer.train_from_iterator(
        words, vocab_size=512, special_tokens=["</s>"], show_progress=False
    )
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, **sizes}
    program, generator = build_program(config), np.random.default_rng(0)
    matrices = {f"{n}.weight": generator.normal(0, 0.1, s) for n, s in program.matrices().items()}
    tensors = matrices | {name: np.ones(length) for name, length in program.vectors().items()}
    folder.mkdir()
    save_file({n: t.astype(np.float32) for n, t in tensors.items()}, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    (folder / "chat_template.jinja").write_text(template)
    return folder


def as_the_file_grows(folder, rows):
    os.environ["QSPEC_CACHE"] = str(folder / "cache")
    model = save_tiny_model(folder / "tiny")
    source, output = folder / "reviews.csv", folder / "labels.csv"
    label_by_command(model, write_reviews(folder / "warm.csv", 2), output)
    # The small file runs before and after the large one, in case the machine's speed drifts.
    before, large, after = (
        label_by_command(model, write_reviews(source, count), output, "--draft", "off")[:2]
        for count in (rows // 10, rows, rows // 10)
    )
    small = [median(pair) for pair in zip(before, after, strict=True)]
    header("Rows", "Seconds", "Peak MiB")
    row(f"{rows // 10:,}", f"{small[0]:.1f}", f"{small[1]:.0f}")
    row(f"{rows:,}", f"{large[0]:.1f}", f"{large[1]:.0f}")
    row("Ratio", *(f"{b / a:.2f}x" for a, b in zip(small, large, strict=True)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=1000, help="Against the API; 0 to skip")
    parser.add_argument("--pairs", type=int, default=2, help="Of runs against the API")
    parser.add_argument("--large", type=int, default=100_000, help="For the tiny model; 0 to skip")
    parser.add_argument("--api-side", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.api_side:
        label_by_api(*args.api_side)
        return
    with tempfile.TemporaryDirectory() as folder:
        if args.rows:
            against_the_api(Path(folder), args.model, args.rows, args.pairs)
        if args.large:
            as_the_file_grows(Path(folder), args.large)


if __name__ == "__main__":
    main()
