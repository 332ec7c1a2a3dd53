"""Prints a case's tables as Markdown, and writes them between their markers in the docs."""

import textwrap
from pathlib import Path

from qspec_llm.backends.cpu.backend import chosen_instruction_set
from qspec_llm.core.machine import processor_name, usable_cores

DOCS = Path(__file__).parents[1] / "docs"
DOCS_WIDTH = 100


class Table:
    """A case yields this, and then each of its rows as a tuple. `name` is that of its marker."""

    def __init__(self, name, *titles):
        self.name, self.lines = name, [line(titles), line(["---"] * len(titles))]


def line(cells):
    return "".join(f"| {cell} " if cell != "" else "| " for cell in cells) + "|"


def show(items):
    """Prints each row as soon as it is measured. Returns the tables."""
    made = []
    for item in items:
        if isinstance(item, Table):
            made.append(item)
            print("", *item.lines, sep="\n", flush=True)
        else:
            made[-1].lines.append(line(item))
            print(made[-1].lines[-1], flush=True)
    return made


def write_docs(made, command, label=""):
    """A table names its processor, unless the page's introduction names the same one for all."""
    where = f"{usable_cores()} cores ({processor_name()}; `{chosen_instruction_set()}` kernels)"
    caption = "\n" + textwrap.fill(f"Measured on {where}.", DOCS_WIDTH) + "\n"
    for table in made:
        name = f"{table.name}-{label}" if label else table.name
        opening, closing = f"<!-- benchmark: {name} -->\n", "<!-- end -->"
        pages = [page for page in DOCS.glob("*.md") if opening in page.read_text()]
        if not pages:
            print(f"Skipped {name}: no page in {DOCS} has the marker {opening.strip()}")
        body = "\n".join(["```sh", command, "```", "", *table.lines, ""])
        for page in pages:
            before, rest = page.read_text().split(opening)
            introduction = " ".join(before.partition("\n## ")[0].split())
            written = body if where in introduction else body + caption
            page.write_text(before + opening + written + rest[rest.index(closing) :])
            print(f"Wrote {name} in {page}")
