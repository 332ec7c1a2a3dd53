"""Holds an answer to a grammar, through llguidance's token masks."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.errors import InputError, ModelError, QSpecError
from qspec_llm.core.params import StructuredOutputsParams
from qspec_llm.core.rows import Constraint
from qspec_llm.text.tokenizer import Tokenizer

MAX_GRAMMAR_LENGTH = 1 << 20
CACHED_GRAMMARS = 32
ANY_TEXT = r"/(?s:.*)/"
# Given free whitespace, a model that would rather not go on writes blanks until max_tokens.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    """Lark for exactly this text."""
    return json.dumps(text)


def json_rule(schema: Mapping[str, Any], *, strict: bool = True) -> str:
    """Lark for a value of this schema. Unless `strict`, what cannot be enforced is let through."""
    options = {**JSON_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def answer_rule(form: StructuredOutputsParams) -> str:
    """Lark for any form but a whole grammar."""
    if form.regex is not None:
        return f"/{llguidance.regex_to_lark(form.regex)}/" if form.regex else '""'
    if form.choice is not None:
        return " | ".join(map(literal, form.choice))
    return json_rule(form.json if isinstance(form.json, Mapping) else {"type": "object"})


class Grammars:
    """Compiles grammars for one vocabulary. Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._start = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    @functools.cached_property
    def tokens(self) -> llguidance.LLTokenizer:
        """llguidance's view of the vocabulary, which takes a good part of a second to build."""
        ends = sorted(t for t in self._tokenizer.eos_token_ids if 0 <= t < self._vocab)
        try:
            if not ends:
                raise ValueError("it has no end-of-text token")
            source = self._tokenizer.assets.tokenizer_json
            tokens = llguidance.LLTokenizer(source, eos_token=ends)
            if tokens.vocab_size < self._vocab:  # Models pad their vocabulary.
                tokens = llguidance.LLTokenizer(source, n_vocab=self._vocab, eos_token=ends)
        except ValueError as error:
            raise ModelError(f"structured output cannot use this tokenizer: {error}") from None
        return tokens

    def constraint(self, form: StructuredOutputsParams) -> Callable[[], Constraint]:
        """What `Engine.add` takes."""
        try:
            lark = f"start: {answer_rule(form)}" if form.grammar is None else form.grammar
            if len(lark) > MAX_GRAMMAR_LENGTH:
                raise InputError(
                    f"the grammar has {len(lark)} characters; the limit is {MAX_GRAMMAR_LENGTH}"
                )
            return functools.partial(GrammarState, self._start(lark))
        except UnicodeEncodeError:
            raise InputError("the grammar is not valid Unicode") from None

    def marker(self, text: str) -> str:
        """Lark for a tag such as <tool_call>, which may be a token that no text can spell."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        special = len(ids) == 1 and self.tokens.is_special_token(ids[0])
        return f"<[{ids[0]}]>" if special else literal(text)

    def text_until(self, name: str, tag: str) -> str:
        """A Lark rule for any text up to and including the first `tag`."""
        marker = self.marker(tag)
        lazy = "[lazy]" if marker == literal(tag) else ""
        return f"{name}{lazy}: {ANY_TEXT} {marker}"

    def _compile(self, lark: str) -> "_Position":
        matcher = llguidance.LLMatcher(
            self.tokens,
            llguidance.LLMatcher.grammar_from_lark(lark),
            log_level=0,
            limits=llguidance.LLParserLimits(verbose_errors=False),
        )
        start = _Position.of(matcher, -(-self._vocab // 32))
        if start.error:
            raise InputError(f"the structured output cannot be enforced: {start.error}")
        return start


class _Position(NamedTuple):
    """A matcher and what it allows next. Never changed, so sequences and drafts can share it."""

    matcher: llguidance.LLMatcher
    mask: NDArray[np.int32]
    error: str

    @classmethod
    def of(cls, matcher: llguidance.LLMatcher, words: int) -> "_Position":
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32, words)
        error = matcher.get_error().replace("<non-verbose/>", "")
        if error.startswith("NoExtension"):
            error = "no text fits it"
        # Past its first lines, llguidance's message quotes the grammar.
        error = " ".join(line for line in error.splitlines()[:4] if " | " not in line)[:400]
        return cls(matcher, np.zeros_like(mask) if error else mask, " ".join(error.split()))

    def after(self, token: int) -> "_Position":
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        return self.of(matcher, len(self.mask))


class GrammarState:
    """One sequence's place in a grammar.

    Drafts are followed on copies and never rolled back. A matcher's work limits depend on what it
    has seen, so only this way does a mask depend on the tokens before it and on nothing else.
    """

    def __init__(self, start: _Position) -> None:
        self._here = start
        self._ahead: list[tuple[int, _Position]] = []

    def allowed(self, drafts: Sequence[int]) -> int:
        return self._here.matcher.deep_copy().validate_tokens(list(drafts))

    def masks(self, drafts: Sequence[int]) -> NDArray[np.int32]:
        return np.stack([position.mask for position in self._follow(drafts)])

    def advance(self, token: int) -> None:
        self._here = self._follow([token])[-1]
        del self._ahead[0]
        if self._here.error:
            raise QSpecError(f"the structured output cannot be enforced: {self._here.error}")

    def _follow(self, tokens: Sequence[int]) -> list[_Position]:
        positions = [self._here]
        for index, token in enumerate(tokens):
            if index == len(self._ahead) or self._ahead[index][0] != token:
                self._ahead[index:] = [(token, positions[-1].after(token))]
            positions.append(self._ahead[index][1])
        return positions
