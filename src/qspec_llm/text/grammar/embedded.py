"""Puts a caller's Lark grammar inside a tool call, where its text is quoted or ended by a tag.

llguidance's lexer is greedy and never backs up. A terminal such as /.*/ would swallow the tag that
follows it, or the backslash of an escaped line break. So a grammar with no recursion is turned into
one terminal, inside which nothing has to be cut into tokens.
"""

import json
import re
from collections.abc import Iterator

from qspec_llm.core.errors import InputError
from qspec_llm.text.grammar.lark import grammar_error, literal, nested

STRING = r'"(?:\\.|[^"\\\n])*+"'
REGEX = r"/(?:\\.|[^/\\])++/[imslux]*"
# These are compiled when they are first used, since every command that chats imports this module.
TOKEN = (
    r"(?s)(?P<comment>(?://|#)[^\n]*)"
    r"|(?P<alias>->[ \t]*_?[a-z][\w-]*)"
    r"|(?P<imports>%import\s+common(?:\.\w+(?:\s*->\s*\w+)?|\s*\([\w\s,]*\)))"
    rf"|(?P<range>{STRING}\s*\.\.\s*{STRING})"
    rf"|(?P<string>{STRING}i?)"
    rf"|(?P<regex>{REGEX})"
    r"|(?P<directive>%\w+|~(?!\s*\d)|<[^<>\s]+>)"
    r"|(?P<terminal>_?[A-Z][\w-]*)"
    r"|(?P<rule>(?:(?<![^\s])[?!]+)?_?[a-z][\w-]*)"
)
ATOM = (
    r"(?s)(?P<group>\((?:\?(?:P?<\w+>|(?P<flags>[a-zA-Z-]*)(?P<scope>[:)])))?)"
    r"|(?P<syntax>[|*+?^$]|\{[0-9,]+\}|\\[Az])"
    r"|\[\^?\]?(?:\\.|\[(?:\\.|[^\]\\])*+\]|[^\]\\])*+\]"
    r"|\\[xuUpP]\{[^}]*\}|\\x..|\\u....|\\U........|\\[pP].|\\.|."
)
IGNORED = rf"(?m)^[ \t]*%ignore[ \t]+({REGEX}|{STRING}|\w+)"
ESCAPED = ['"', "\\", *map(chr, range(0x20))]
"""JSON escapes these characters."""
COMMON = {
    "CR": r"/\r/",
    "LF": r"/\n/",
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/',
    "SH_COMMENT": r"/#.*/",
    "CPP_COMMENT": r"/\/\/.*/",
    "SQL_COMMENT": r"/--.*/",
    "C_COMMENT": r"/\/\*([^*]|\*+[^*\/])*\*+\//",
}
"""These terminals of Lark's `common` can hold a character that JSON escapes."""


def before_marker(lark: str, marker: str) -> str:
    """Returns Lark for a sentence of the grammar, and then `marker`."""
    is_text = marker.startswith('"')
    if is_text and (whole := _as_terminal(lark, f"start[lazy]: RULE_START {marker}")):
        return whole
    return f"{nested(lark)} {marker}"


def inside_json_string(lark: str) -> str:
    """Returns Lark for a sentence of the grammar, as it stands between JSON's quotes."""
    escaped = re.sub(TOKEN, _escaped_token, lark)
    if whole := _as_terminal(escaped, "start: RULE_START"):
        return whole
    # A run of ignored blanks must not go on into the backslash of whatever follows it.
    return nested(re.sub(IGNORED, r"%ignore (\1) & /[^\\\\]*|(\\\\.)/", escaped))


def _as_terminal(lark: str, start: str) -> str | None:
    """Returns None for a grammar that needs the parser, as one with recursion or %ignore does."""

    def renamed(token: re.Match[str]) -> str:
        if token["alias"]:  # It names a node of the parse tree, which a terminal does not have.
            return ""
        return f"RULE_{token[0].lstrip('?!').upper()}" if token["rule"] else token[0]

    if any(token["directive"] for token in re.finditer(TOKEN, lark)):
        return None
    grammar = f"{start}\n{re.sub(TOKEN, renamed, lark)}"
    return None if grammar_error(grammar) else nested(grammar)


def _escaped_token(token: re.Match[str]) -> str:
    text = token[0]
    if token["imports"]:
        return "\n".join(_escaped_imports(text))
    if token["range"]:
        low, high = (ord(_string(end)) for end in re.findall(STRING, text))
        return _escaped_regex(f"/[\\x{{{low:x}}}-\\x{{{high:x}}}]/")
    if token["string"]:
        value = _string(text.removesuffix("i"))
        if text.endswith("i"):
            return _escaped_regex("/" + "".join(f"\\x{{{ord(c):x}}}" for c in value) + "/i")
        return literal(json.dumps(value, ensure_ascii=False)[1:-1])
    if token["regex"]:
        return _escaped_regex(text)
    if token["directive"] and text != "%ignore":
        raise InputError(f"a grammar with {text!r:.40} cannot be enforced inside a JSON string")
    return text


def _escaped_imports(statement: str) -> Iterator[str]:
    for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", statement.partition("common")[2]):
        if name in COMMON:
            yield f"{alias or name}: {_escaped_regex(COMMON[name])}"
        else:
            yield f"%import common.{name} -> {alias or name}"


def _string(token: str) -> str:
    in_json = re.sub(r"\\(.)", lambda m: {"x": r"\u00", "'": "'"}.get(m[1], m[0]), token)
    value: str = json.loads(in_json, strict=False)
    return value


def _escaped_regex(token: str) -> str:
    """Rewrites each atom that matches an escaped character, so that it matches the escape."""
    source, _, flags = token[1:].rpartition("/")
    dot_all, parts = ["s" in flags], []
    for atom in re.finditer(ATOM, source):
        text = atom[0]
        if atom["group"]:
            on, _, off = (atom["flags"] or "").partition("-")
            inner = "s" in on or (dot_all[-1] and "s" not in off)
            dot_all[len(dot_all) - (atom["scope"] == ")") :] = [inner]
        elif text == ")":
            dot_all.pop()
        elif not atom["syntax"]:
            text = _escaped_atom(text if text != "." else r"[\s\S]" if dot_all[-1] else r"[^\n]")
        parts.append(text)
    return f"/{''.join(parts)}/{flags}"


def _escaped_atom(atom: str) -> str:
    import llguidance

    if len(atom) == 1 and atom not in ESCAPED:
        return atom
    grammar = llguidance.LLMatcher.grammar_from_lark(f"start: /{atom}/")
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    matched = [c for c in ESCAPED if matcher.deep_copy().validate_tokens([ord(c)])]
    if not matched:
        return atom
    escapes = "|".join(re.escape(json.dumps(c)[1:-1]) for c in matched)
    return rf'(?:[{atom}&&[^"\\\x00-\x1f]]|(?-i:{escapes}))'
