"""Grammars for two spellings of an object whose strings are raw, and ended by a tag."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from qspec_llm.text.grammar.json_values import JsonWriter, repeat
from qspec_llm.text.grammar.lark import ANY_TEXT, Member, literal, regex
from qspec_llm.text.grammar.patterns import Pattern
from qspec_llm.text.grammar.schema import TYPES, Node, Schema, Shape
from qspec_llm.text.grammar.string_formats import FORMATS

PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
BARE_KEY = r"[A-Za-z0-9_$@.-]+"
LARGE_COUNT = re.compile(r"[0-9]{3}[,}]")
PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
"""Templates print constants as Python does, and so models learn that spelling."""


class _RawStrings(JsonWriter):
    def _raw(self, shape: Shape, end: str) -> str:
        """Returns a terminal for this shape's unescaped strings, which cannot hold `end`."""
        tests = [repeat("/(?s:.)/", *shape.bounds("Length"))]
        # llguidance cannot rule a text out under a large count. The first `end` still ends it.
        if not any(LARGE_COUNT.search(test) for test in (*tests, *shape.all("pattern"))):
            tests.append(f"~({ANY_TEXT} {literal(end)} {ANY_TEXT})")
        if (constants := shape.constants()) is not None:
            tests.append(self._rules.one_of(_strings(list(constants))))
        for source in shape.all("pattern"):
            try:
                tests.append(Pattern(source).lark)
            except ValueError as reason:
                self._schema.cannot_enforce(f"pattern: {reason}", shape.place)
        for name in shape.all("format"):  # llguidance has formats only between JSON's quotes.
            if name in FORMATS:
                tests.append(regex(FORMATS[name]))
            else:
                what = f"the format {name!r:.40} is not supported"
                self._schema.cannot_enforce(what, shape.place)
        return self._rules.terminal(" & ".join(tests))


class ListedParameters(JsonWriter, ABC):
    """Writes the outermost object with no braces, as a list of heads that each have a value."""

    between: ClassVar[str] = ""

    @abstractmethod
    def _head(self, name: str) -> str: ...

    @abstractmethod
    def _any_head(self) -> str:
        """Returns a terminal's body for the head of a parameter that is not listed."""

    @abstractmethod
    def _parameter(self, nodes: list[Node]) -> str:
        """Returns Lark for a value, and for whatever closes it."""

    def _start(self) -> str:
        shapes = self._schema.shapes([self._schema.root])
        forms = [self._parameters(shape) for shape in shapes if "object" in shape.types()]
        return self._either(list(filter(None, forms)))

    def _parameters(self, shape: Shape) -> str:
        if shape.bounds("Properties") != (0, None):
            self._schema.cannot_enforce("a count of the parameters", shape.place)
        (names, unlisted), required, members = self._keys(shape), shape.required(), []
        for name in dict.fromkeys([*names, *required]):
            if value := self._parameter(shape.value_of(name)):
                members.append(Member(f"{self._head(name)} {value}", name in required))
            elif name in required:
                return ""
        if members:
            listed = self._rules.any_order(members, self.between)
            return self._rules.rule(listed if required else f"({listed})?")
        ruled = shape.all("patternProperties") or shape.all("propertyNames")
        if ruled:
            self._schema.cannot_enforce("rules for the names of parameters", shape.place)
        if unlisted and (value := self._parameter(shape.children("additionalProperties"))):
            member = f"{self._rules.terminal(self._any_head())} {value}"
            return self._rules.rule(f"({member} ({self.between} {member})*)?")
        return self._rules.rule('""')


class ParameterWriter(ListedParameters, _RawStrings):
    """Writes an object as lines of <parameter=key>, a value and </parameter>. Strings are raw."""

    def _head(self, name: str) -> str:
        return literal(f"{PARAMETER}{name}>\n")

    def _any_head(self) -> str:
        return f'{literal(PARAMETER)} /{BARE_KEY}/ ">\\n"'

    def _parameter(self, nodes: list[Node]) -> str:
        end, options = literal(f"\n{END_PARAMETER}\n"), []
        for shape in self._schema.shapes(nodes):
            if "string" in shape.value_types():
                options.append(self._rules.shortest(f"{self._raw(shape, END_PARAMETER)} {end}"))
        others = [Node({"type": [kind for kind in TYPES if kind != "string"]}, "#"), *nodes]
        if value := self._value(others):
            constants = self._union(self._schema.shapes(others)).constants
            spelled = [PYTHON_CONSTANTS[text] for text in constants if text in PYTHON_CONSTANTS]
            options += [f"{form} {end}" for form in (value, *map(literal, spelled))]
        return self._rules.rule(" | ".join(options)) if options else ""


class GemmaWriter(_RawStrings):
    """Writes bare keys, and strings between two tags. `marker` is the tag's Lark."""

    def __init__(self, tag: str, marker: str, schema: Schema) -> None:
        super().__init__(schema)
        self._tag, self._marker = tag, marker

    def _quoted(self, terminal: str) -> str:
        body = f"{self._marker} {terminal} {self._marker}"
        # A special token cannot be in one piece with text, and a tag that is text must be.
        is_text = self._marker == literal(self._tag)
        return self._rules.shortest(body) if is_text else self._rules.rule(body)

    def _constants(self, texts: Sequence[str]) -> str:
        strings, others = _strings(texts), [text for text in texts if not text.startswith('"')]
        options = [self._quoted(self._rules.one_of(strings))] if strings else []
        return self._either([*options, self._rules.one_of(others)] if others else options)

    def _key(self, name: str) -> str:
        return literal(name) if re.fullmatch(BARE_KEY, name) else self._quoted(literal(name))

    def _other_key(self, tests: list[str], names: Collection[str]) -> str:
        unlisted = [f"~{self._rules.one_of(names)}"] if names else []
        return " & ".join([f"/{BARE_KEY}/", *tests, *unlisted])

    def _scalar(self, shape: Shape, kind: str, limits: list[dict[str, Any]]) -> str:
        in_json = super()._scalar(shape, kind, limits)  # Which also finds out if none fits.
        return (
            self._quoted(self._raw(shape, self._tag)) if in_json and kind == "string" else in_json
        )


def _strings(constants: Sequence[str]) -> list[str]:
    return [json.loads(text) for text in constants if text.startswith('"')]
