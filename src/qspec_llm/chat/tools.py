"""The ways models write tool calls: how to tell them apart, write them and enforce them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qspec_llm.text.grammar import Grammars, literal


@dataclass(frozen=True)
class ToolFormat:
    opening: str
    closing: str = ""
    """Without one, the calls run to the end of the reply."""
    bare: bool = False
    """The opening tag is optional, so the calls must be the whole reply."""
    key: str = "arguments"
    separator: str = ""
    """Between a name and its arguments, where the two are not one JSON object."""

    @property
    def tags(self) -> list[str]:
        return [tag for tag in (self.opening, self.closing, self.separator) if tag]

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        """Names and arguments, as the model would write them."""
        if self.separator:
            return "".join(f"{self.opening}{n}{self.separator}{_json(a)}" for n, a in calls)
        objects = [_json({"name": name, self.key: arguments}) for name, arguments in calls]
        if self.closing:
            return "\n".join(f"{self.opening}\n{text}\n{self.closing}" for text in objects)
        return "; ".join(objects) if self.bare else f"{self.opening}[{', '.join(objects)}]"

    def rules(self, grammars: Grammars, arguments: Mapping[str, str], parallel: bool) -> list[str]:
        """Lark for `opening`, and for `calls`, which follows it. `arguments` is Lark, by name."""
        rules = [f"arguments{i}: {rule}" for i, rule in enumerate(arguments.values())]
        if self.separator:
            separator = grammars.marker(self.separator)
            heads, tail = [f"{literal(name)} {separator}" for name in arguments], ""
        else:
            # llguidance's lexer never backs up, so one long literal would shut out a JSON answer
            # that starts as a call does.
            parts = [
                ("{", '"name"', ": ", json.dumps(name), ", ", f'"{self.key}"', ": ")
                for name in arguments
            ]
            heads = [" ".join(map(literal, head)) for head in parts]
            tail = '"}"'
        calls = " | ".join(f"{head} arguments{i} {tail}" for i, head in enumerate(heads))
        opening = grammars.marker(self.opening)
        if self.closing:
            before, after = r'"\n"', rf'"\n" {grammars.marker(self.closing)}'
            between = rf'{after} "\n" opening {before}'
        elif self.separator:
            before, between, after = "", "opening", ""
        elif self.bare:
            before, between, after, opening = "", '"; "', "", '""'
        else:
            before, between, after = '" "? "["', '", "', '"]"'
        more = f"({between} call)*" if parallel else ""
        return [
            f"opening: {opening}",
            f"calls: {before} call {more} {after}",
            f"call: {calls}",
            *rules,
        ]


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", bare=True, key="parameters")
MISTRAL = ToolFormat("[TOOL_CALLS]")
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", separator="[ARGS]")


def detect_format(shown: str) -> ToolFormat | None:
    """From prompts that hold tools, calls and results."""
    if MISTRAL.opening in shown:
        return MISTRAL_NAMED if MISTRAL_NAMED.separator in shown else MISTRAL
    if HERMES.opening in shown:
        # Some models write XML between the same tags.
        return None if "<function=" in shown or "<arg_key>" in shown else HERMES
    return LLAMA if "<|start_header_id|>" in shown and "ipython" in shown else None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
