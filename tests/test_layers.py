"""Imports run one way, as the table in docs/architecture.md says."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/qspec_llm"


def layers():
    table = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("\n## ")[0]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("qspec_llm"):
            inner = node.module.split(".")[1:2]
            yield from inner or (alias.name for alias in node.names)


def test_each_package_imports_only_from_those_above_it():
    depth, wrong = layers(), []
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not name.startswith("__"):
            others = set(imported(path)) - {name}
            wrong += [(name, other) for other in others if depth[other] >= max(depth[name], 1)]
    assert not wrong
