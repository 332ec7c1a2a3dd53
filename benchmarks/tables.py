"""Markdown tables, printed a row at a time."""


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))
