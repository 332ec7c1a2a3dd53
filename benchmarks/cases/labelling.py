"""Labels with a confidence: what they cost, what they are worth, and on workbooks and Parquet."""

import json
import random
import tempfile
from collections import Counter
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.cases.jobs import SYSTEM, TEMPLATE, THINGS, VERDICTS, read_table, write_reviews
from benchmarks.models import hub_id, tiny_checkpoint
from benchmarks.processes import QSPEC, call, run
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio_and_range, take_turns, typical
from benchmarks.workloads import records

FIVE_CHOICES = ["very positive", "positive", "neutral", "negative", "very negative"]
FIVE_SYSTEM = f"{SYSTEM.rpartition(' one word')[0]} one of these: {', '.join(FIVE_CHOICES)}."
PROBLEMS = "math500/test.jsonl"
SUBJECTS = ["Algebra", "Geometry", "Number Theory", "Counting & Probability"]
"""The set's other three are years of school, which a problem's wording does not show."""
SUBJECT_TEMPLATE = (
    "Which branch of mathematics does this problem belong to? Do not solve it.\n\nProblem: {item}"
)
CATEGORY_TEMPLATE = (
    "Which category does this request belong to? Do not carry it out.\n\nRequest: {item}"
)


def choice_flags(choices):
    return [word for choice in choices for word in ("--choice", choice)]


def probabilities(
    python: Path, model: str = "135M", cache: Path | None = None, rows: int = 1000, turns: int = 2
):
    """Labels rows with --probabilities, in turns with --choice alone in another checkout's Python.

    CACHE is the other's model cache, by default this one's. The times are of whole commands.
    """
    other = ["env", f"QSPEC_CACHE={cache}", python] if cache else [python]
    titles = "`--probabilities`, rows/s", "The other's `--choice`", "Ratio (range)"
    yield Table("probabilities", "Work", *titles)
    with tempfile.TemporaryDirectory() as folder:

        def speed(count, qspec, *flags):
            source = write_reviews(Path(folder, "reviews.csv"), count)
            flags += ("--system", FIVE_SYSTEM, "--template", TEMPLATE, *choice_flags(FIVE_CHOICES))
            return count / run(*qspec, "generate", hub_id(model), "-i", source, *flags).seconds

        commands = (QSPEC, "--probabilities"), ([*other, "-P", "-m", "qspec_llm"],)
        take_turns([partial(speed, 2, *command) for command in commands], 1)  # Warms the caches.
        ours, theirs = take_turns([partial(speed, rows, *command) for command in commands], turns)
    label = f"{rows:,} short rows with five choices, {model}"
    yield label, typical(ours), typical(theirs), ratio_and_range(ours, theirs)


def confidence(data: Path, model: str = "1.7B", rows: int = 500, precision: str = "w4a8"):
    """Labels two public sets, and compares the accuracy of the surer half of the rows with all.

    MT-Bench's questions and categories are by Zheng et al. (2023). MATH-500's problems and subjects
    are by Hendrycks et al. (2021), and the subset is OpenAI's.
    """
    questions = records(data / "mt_bench/question.jsonl")
    problems = (row for row in records(data / PROBLEMS) if row["subject"] in SUBJECTS)
    sets = {
        "MT-Bench": (CATEGORY_TEMPLATE, [(row["turns"][0], row["category"]) for row in questions]),
        "MATH-500": (SUBJECT_TEMPLATE, [(row["problem"], row["subject"]) for row in problems]),
    }
    titles = "All rows", "The surer half", "The other half", "Always the commonest label"
    yield Table("confidence", f"{model} at `{precision}`", *titles)
    for name, (template, pairs) in sets.items():
        labels = Counter(label for _, label in pairs[:rows])
        template += f"\n\nAnswer with one of these: {', '.join(sorted(labels))}."
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "items.json"), Path(folder, "labelled.csv")
            source.write_text(json.dumps([{"item": a, "label": b} for a, b in pairs[:rows]]))
            flags = "--chat", "--template", template, "--keep-fields", "--precision", precision
            flags += ("--probabilities", *choice_flags(sorted(labels)))
            run(*QSPEC, "generate", hub_id(model), "-i", source, "-o", output, *flags)
            results = sorted(read_table(output), key=lambda row: -float(row[f"p_{row['text']}"]))
        right, half = [row["text"] == row["label"] for row in results], len(results) // 2
        shares = [
            *map(fmean, (right, right[:half], right[half:])),
            max(labels.values()) / len(right),
        ]
        yield f"{name}: {len(right)} rows, {len(labels)} labels", *(f"{x:.0%}" for x in shares)


def write_table(path, rows):
    """Each library writes its own format, with a column of each common type."""
    pick, first_day = random.Random(0).choice, date(2024, 1, 1)
    columns = {
        "id": [f"{number:07}" for number in range(rows)],
        "day": [first_day + timedelta(number % 999) for number in range(rows)],
        "price": [number % 9999 / 100 for number in range(rows)],
        "review": [f"The {pick(THINGS)} {pick(VERDICTS)}." for _ in range(rows)],
    }
    if path.endswith(".parquet"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table(columns), path)
        return
    import xlsxwriter

    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        sheet = book.add_worksheet()
        for place, (name, values) in enumerate(columns.items()):
            sheet.write_column(0, place, [name, *values])


def table_jobs(rows: int = 100_000, kinds: str = "xlsx,parquet"):
    """Runs a job from a workbook or Parquet file into another, at a tenth of ROWS and at ROWS.

    The model is tiny and writes one token a row, so that its part is small.
    """
    counts = rows // 10, rows
    titles = [f"{count:,} rows" for count in counts]
    yield Table("table-jobs", "In and out", *titles, "Ratio of times", "Of memory")
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_checkpoint(Path(folder))
        flags = "--field", "review", "--keep-fields", "--max-tokens", 1, "--draft", "off"
        for kind in listed(kinds):
            runs = []
            for count in counts:
                source, output = (Path(folder, f"{name}-{count}.{kind}") for name in ("in", "out"))
                call(write_table, source, count)
                runs.append(run(*QSPEC, "generate", model, "-i", source, "-o", output, *flags))
            small, large = runs
            costs = (f"{done.seconds:.1f} s, {done.peak_bytes >> 20} MiB" for done in runs)
            growth = large.seconds / small.seconds, large.peak_bytes / small.peak_bytes
            yield f"`.{kind}`", *costs, *(f"{ratio:.1f}x" for ratio in growth)
