"""`--template`: text with a {field} wherever a record's value goes."""

import re
from collections.abc import Mapping
from typing import Any

from qspec_llm.batch.inputs.field_names import field_key, found, with_body
from qspec_llm.batch.values import prompt_text
from qspec_llm.core.errors import InputError

PLAIN_FIELDS = ("text", "prompt", "line", "input")
"""Each of these names stands for a record that is only text."""
# str.format would take an example in JSON for a field, and lets a name reach into Python objects.
TEMPLATE_PART = re.compile(r"""\{(?P<field>[^{}"'\n]+)\}|(?P<json>\{\s*["'])|\{\{?|\}|[^{}]+""")


class PromptTemplate:
    def __init__(self, source: str) -> None:
        self._texts, self._names = _parsed(source)
        """A text comes before each name, and one after the last."""
        if not self._names:
            raise InputError("the template names no field; write one in braces, such as {text}")
        self.keys = tuple(map(field_key, self._names))

    @property
    def takes_plain_text(self) -> bool:
        return set(self.keys) <= set(PLAIN_FIELDS)

    def fill(self, record: Mapping[str, Any]) -> str:
        fields, parts = with_body(record), [self._texts[0]]
        for name, key, text in zip(self._names, self.keys, self._texts[1:], strict=True):
            if key not in fields:
                raise InputError(
                    f"the template names {{{name:.80}}}, but there is no such field "
                    f"({found(record)})"
                )
            parts += [prompt_text(fields[key]), text]
        return "".join(parts)

    def fill_plain(self, text: str) -> str:
        for name, key in zip(self._names, self.keys, strict=True):
            if key not in PLAIN_FIELDS:
                raise InputError(
                    f"the template names {{{name:.80}}}, but plain text has only the field {{text}}"
                )
        return text.join(self._texts)


def _parsed(source: str) -> tuple[list[str], list[str]]:
    texts, names, position, open_objects = [""], [], 0, 0
    while part := TEMPLATE_PART.match(source, position):
        text, position = part[0], part.end()
        if part["field"]:
            names.append(part["field"])
            texts.append("")
            continue
        if part["json"]:
            open_objects += 1
        elif text == "}" and open_objects:
            open_objects -= 1
        elif text == "{{":
            text = "{"
        elif text == "}" and source.startswith("}", position):
            position += 1
        elif text in ("{", "}"):
            raise InputError(
                f"the template's {text} at character {position} belongs to no field; "
                f"write {text * 2} for the brace itself"
            )
        texts[-1] += text
    return texts, names
