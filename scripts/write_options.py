"""Writes docs/options.md from the commands' flags and the fields of the request's options.

Run it after changing a flag, a help string or the docstring of such a field.
"""

import ast
import inspect
import itertools
import textwrap
from collections import Counter
from dataclasses import fields
from pathlib import Path

import typer

from qspec_llm.cli import make_app
from qspec_llm.cli.flags import SamplingFlags
from qspec_llm.core import params
from qspec_llm.core.options import EngineOptions

PAGE = Path(__file__).parents[1] / "docs/options.md"
WIDTH = 100
OPENING = """\
# Options

<!-- scripts/write_options.py writes this page. -->

Defaults are in parentheses. `qspec COMMAND -h` shows the same, and `qspec --version` the version.

Every flag can be set by a variable, as `QSPEC_THREADS=4` for `--threads 4`, or `QSPEC_CHAT=1` for a
switch. The flag itself overrides it. For a flag that may be repeated, the variable is one value or
a JSON list, except that `QSPEC_API_KEY` is always one key. `QSPEC_CACHE` moves the model cache,
`QSPEC_ISA` forces [a kernel set](architecture.md#one-arithmetic), and `XDG_CACHE_HOME`,
`XDG_STATE_HOME` and `NO_COLOR` have their usual meanings."""
GROUPS = {
    "Engine options": (
        EngineOptions,
        "Each is also a keyword of `LLM` and `AsyncLLM`, as in `max_model_len`.",
    ),
    "Sampling flags": (SamplingFlags, "Unlike `SamplingParams`, they default to greedy decoding."),
}


def wrapped(text, indent=""):
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def named(names, default):
    return ", ".join(f"`{name}`" for name in names) + ("" if default is None else f" ({default})")


def item(names, default, text):
    return wrapped(f"- {named(names, default)}: {text}", "  ")


def flag_item(flag):
    default = "on" if flag.default is True else None if flag.default is False else flag.default
    names = [*flag.opts, *flag.secondary_opts]
    return item(names, "required" if flag.required else default, flag.help)


def parameters(command, kind):
    return [parameter for parameter in command.params if parameter.param_type_name == kind]


def argument_name(argument):
    name = argument.name.upper()
    return argument.metavar or (name if argument.required else f"[{name}]")


def command_sections():
    """A flag that is the same in several commands is described once, before them."""
    commands = typer.main.get_command(make_app()).commands
    flags = {
        name: {flag_item(p): p for p in parameters(command, "option")}
        for name, command in commands.items()
    }
    members = {title: {f.name for f in fields(kind)} for title, (kind, _) in GROUPS.items()}
    grouped = {
        title: [line for line, flag in flags["generate"].items() if flag.name in names]
        for title, names in members.items()
    }
    for title, lines in grouped.items():
        yield from (f"## {title}", GROUPS[title][1], "\n".join(lines))

    taken = {}
    for name, own in flags.items():
        present = {flag.name for flag in own.values()}
        taken[name] = [title for title, names in members.items() if names <= present]
        for line in itertools.chain.from_iterable(grouped[title] for title in taken[name]):
            own.pop(line, None)
    uses = Counter(line for own in flags.values() for line in own)
    yield from ("## Shared flags", "\n".join(line for line, count in uses.items() if count > 1))

    for name, own in flags.items():
        others = [f"the {title.lower()}" for title in taken[name]]
        others += [f"`{flag.opts[0]}`" for line, flag in own.items() if uses[line] > 1]
        takes = " and ".join(filter(None, (", ".join(others[:-1]), *others[-1:])))
        arguments = [argument_name(p) for p in parameters(commands[name], "argument")]
        yield " ".join(["## qspec", name, *arguments])
        yield wrapped(commands[name].help + (f" It takes {takes}." if takes else ""))
        yield "\n".join(line for line in own if uses[line] == 1)


def field_sections(kind):
    """A field that has no docstring means what the flag of the same name does."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    texts = {
        field.target.id: " ".join(after.value.value.split())
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    yield from (f"## {kind.__name__}", inspect.getdoc(kind).splitlines()[0])
    if flags := [f for f in fields(kind) if f.name not in texts]:
        assert {f.name for f in flags} <= {f.name for f in fields(SamplingFlags)}
        names = ", ".join(named([f.name], f.default) for f in flags)
        yield wrapped(f"These mean what [their flags](#sampling-flags) do: {names}.")
    yield "\n".join(
        item([f.name], f.default, texts[f.name]) for f in fields(kind) if f not in flags
    )


def page():
    sections = [OPENING, *command_sections()]
    for kind in (params.SamplingParams, params.StructuredOutputsParams):
        sections += field_sections(kind)
    return "\n\n".join(filter(None, sections)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
