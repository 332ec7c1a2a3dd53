"""The grammar of an object as the keyword arguments of a call in Python."""

import re
from collections.abc import Sequence

from qspec_llm.text.grammar.lark import literal
from qspec_llm.text.grammar.schema import Node, json_text
from qspec_llm.text.grammar.tagged_json import BARE_KEY, PYTHON_CONSTANTS, ListedParameters


def keyword(name: str) -> str:
    """Spells a parameter's name. One that would not be read back as it stands is quoted."""
    return name if re.fullmatch(BARE_KEY, name) else json_text(name)


class KeywordWriter(ListedParameters):
    """Writes `key=value` with commas between. A value is JSON, or has Python's constants."""

    between = "COMMA"

    def _head(self, name: str) -> str:
        return literal(f"{keyword(name)}=")

    def _any_head(self) -> str:
        return f'/{BARE_KEY}/ "="'

    def _parameter(self, nodes: list[Node]) -> str:
        return self._value(nodes)

    def _constants(self, texts: Sequence[str]) -> str:
        spelled = [PYTHON_CONSTANTS[text] for text in texts if text in PYTHON_CONSTANTS]
        return super()._constants([*texts, *spelled])
