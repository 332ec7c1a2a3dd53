"""Writes a study's report: report.md, and a CSV file and a plot for each table."""

import csv
from typing import Any

from qspec_llm.evaluate.catalog import PAPER_K
from qspec_llm.evaluate.report import DRAFTED, PERCENT, STYLES, markdown_table, title_of
from qspec_llm.study import experiments
from qspec_llm.study.experiments import ACCEPTANCE, QSPEC, QUALITY, RIVAL, THROUGHPUT
from qspec_llm.study.plots import PAPER_SPEEDUP, draw
from qspec_llm.study.schedule import Records
from qspec_llm.study.state import StudyState
from qspec_llm.study.tables import study_tables

PAPER_OVER_EAGLE = 1.55
DOTS_PER_INCH = 110
TIMES, TOKENS = (1, 2, "x"), (1, 1, "")
NOT_MEASURED = "Not measured"
OPENING = (
    "These are the experiments of *QSpec: Speculative Decoding with Complementary Quantization "
    "Schemes* (Zhao, Lu, Wang, Kong and Wu, EMNLP 2025, arXiv 2410.11305). The paper measures "
    "Llama models of 3 to 13 billion weights on GPUs, with the quantizers Atom and QuaRot; here "
    "`hadamard` stands in for QuaRot. After ± stands a standard error. It is left out where there "
    "is one sample, and says little where there are few."
)
METHODS = {
    QUALITY: (
        f"These are `qspec eval`'s scores. QSpec drafts at W4A4 with k = {PAPER_K} and verifies at "
        "W4A16. Scoring given text makes no drafts, so there its score is W4A16's own. A lower "
        "perplexity is better."
    ),
    ACCEPTANCE: (
        "The W4A4 draft runs at batch 1, over greedy answers to GSM8K's questions of up to "
        f"{experiments.ACCEPTANCE_TOKENS} tokens. Speed-ups are over W4A16 with drafts off, and "
        "the engines take turns round by round."
    ),
    THROUGHPUT: (
        f"This is the decoding of {experiments.THROUGHPUT_TOKENS} greedy tokens for each of "
        f"GSM8K's questions, with prefill left out. QSpec runs at k = {PAPER_K}, and the planner "
        "chooses k for the other drafts. The engines of one precision take turns round by round. "
        "W4A4 runs alone just after W4A16, so its speed-up is noisier."
    ),
}
TITLES = {QUALITY: "Quality", ACCEPTANCE: "Acceptance by k", THROUGHPUT: "Throughput by batch size"}


def write_report(state: StudyState, command: str, notes: list[str]) -> None:
    tables, folder = study_tables(state), state.folder
    shown = {QUALITY: _quality, ACCEPTANCE: _acceptance, THROUGHPUT: _throughput}
    parts = [f"# The QSpec paper's study, on {state.settings['model']}", OPENING, *notes]
    parts += ["## Beside the paper", markdown_table(_claims(tables))]
    for name, rows in tables.items():
        parts += [f"## {TITLES[name]}", METHODS[name]]
        if not rows:
            parts.append(f"{NOT_MEASURED} yet.")
            continue
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        draw(name, rows).savefig(folder / f"{name}.png", dpi=DOTS_PER_INCH)
        parts += [markdown_table(shown[name](rows)), f"![{TITLES[name]}]({name}.png)"]
        parts.append(f"The figures are in [{name}.csv]({name}.csv).")
    settings = [[name, f"`{value}`"] for name, value in state.settings.items() if value is not None]
    minutes = sum(each.seconds for each in state.experiments.values()) / 60
    parts += ["## Repeating it", f"```sh\n{command}\n```"]
    parts.append(f"The experiments have run for {minutes:.1f} minutes in all.")
    parts.append(markdown_table([["Setting", "Value"], *settings]))
    (folder / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _claims(tables: dict[str, Records]) -> list[list[str]]:
    compared = [
        row
        for row in tables[QUALITY]
        if row["column"] == DRAFTED and row["answers_equal_to_w4a16"] is not None
    ]
    same, answers = (
        sum(r[name] for r in compared) for name in ("answers_equal_to_w4a16", "samples")
    )
    quality = f"{same} of {answers} answers equal W4A16's, token for token" if answers else None
    ours, rivals = (
        {row["batch"]: row for row in tables[THROUGHPUT] if row["setting"] == setting}
        for setting in (QSPEC, RIVAL)
    )
    speedup = over_rival = None
    if ours:
        best = max(ours.values(), key=lambda row: row["speedup"])
        speedup = f"At best {_cell(best, 'speedup', TIMES)}, at batch {best['batch']}"
        over_rival = "The model has no drafter"
    if batched := [(ours[n]["speedup"] / rivals[n]["speedup"], n) for n in rivals if n > 1]:
        over_rival = "At best {:.2f}x over this model's drafter, at batch {}".format(*max(batched))
    elif rivals:
        over_rival = None
    rows = [
        ("QSpec's loss of quality against W4A16", "None", quality),
        ("QSpec's throughput over W4A16", f"Up to {PAPER_SPEEDUP}x", speedup),
        ("QSpec over EAGLE, in batches", f"Up to {PAPER_OVER_EAGLE}x", over_rival),
    ]
    return [["Measure", "The paper", "Here"], *([a, b, c or NOT_MEASURED] for a, b, c in rows)]


def _quality(rows: Records) -> list[list[str]]:
    """Gives a line for each task and quantizer. Both share the unquantized score."""
    found = {(row["task"], row["quantizer"], row["column"]): row for row in rows}
    columns = list(dict.fromkeys(row["column"] for row in rows))
    table = [["Task", "Quantizer", "Samples", *map(title_of, columns), "QSpec's acceptance rate"]]
    for (task, quantizer, column), row in found.items():
        if column == DRAFTED:
            own = (found.get((task, quantizer, c)) or found.get((task, "none", c)) for c in columns)
            cells = [_cell(each or {}, "score", STYLES.get(row["metric"], PERCENT)) for each in own]
            rate = _cell(row, "acceptance_rate", PERCENT)
            table.append([task, quantizer, str(row["samples"]), *cells, rate])
    return table


def _acceptance(rows: Records) -> list[list[str]]:
    titles = ["Quantizer", "k", "Prompts", "Acceptance rate", "Tokens a round", "Speed-up"]
    styles = {"acceptance_rate": PERCENT, "tokens_per_round": (1, 2, ""), "speedup": TIMES}
    return [titles, *(_line(row, ("quantizer", "k", "prompts"), styles) for row in rows)]


def _throughput(rows: Records) -> list[list[str]]:
    titles = ["Batch", "Setting", "Baseline", "Batches", "Tokens/s", "Speed-up", "Acceptance rate"]
    styles = {"tokens_per_second": TOKENS, "speedup": TIMES, "acceptance_rate": PERCENT}
    labels = ("batch", "setting", "baseline", "batches")
    return [titles, *(_line(row, labels, styles) for row in rows)]


def _line(row: dict[str, Any], labels: tuple[str, ...], styles: dict[str, Any]) -> list[str]:
    return [*(str(row[name]) for name in labels), *(_cell(row, *each) for each in styles.items())]


def _cell(row: dict[str, Any], name: str, style: tuple[int, int, str]) -> str:
    (scale, digits, unit), value, error = style, row.get(name), row.get(f"{name}_se")
    if value is None:
        return ""
    spread = "" if error is None else f" ± {error * scale:.{digits}f}"
    return f"{value * scale:.{digits}f}{unit}{spread}"
