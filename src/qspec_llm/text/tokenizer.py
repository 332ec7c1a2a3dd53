"""Text to token ids and back."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import tokenizers

from qspec_llm.core.assets import TextAssets
from qspec_llm.core.errors import InputError, ModelError

MAX_CHARACTERS_PER_TOKEN = 128
"""No prompt averages more, so longer text is refused without the cost of tokenizing it."""
SHORT_TEXT = 4096
"""Characters that take about a millisecond to tokenize."""


class Tokenizer:
    def __init__(self, assets: TextAssets, max_tokens: int | None = None) -> None:
        self.assets = assets
        self._max_tokens = max_tokens
        try:
            self._inner = tokenizers.Tokenizer.from_str(assets.tokenizer_json)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"the model's tokenizer.json cannot be read: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        named = self._inner.token_to_id(assets.special_tokens.get("eos_token", ""))
        self.eos_token_ids = frozenset([*assets.eos_token_ids, *([] if named is None else [named])])

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """The tokens that are matched whole, before the text is split."""
        return {t.content: i for i, t in self._inner.get_added_tokens_decoder().items()}

    @cached_property
    def special_tokens(self) -> frozenset[str]:
        """The added tokens that decoding can skip."""
        added = self._inner.get_added_tokens_decoder().values()
        return frozenset(token.content for token in added if token.special)

    def check_length(self, characters: int) -> None:
        if self._max_tokens and characters > self._max_tokens * MAX_CHARACTERS_PER_TOKEN:
            raise InputError(
                f"the prompt has {characters} characters, far more than fit in max_model_len "
                f"({self._max_tokens} tokens)"
            )

    def check_text(self, text: str) -> None:
        self.check_length(len(text))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.check_text(text)
        return _ids(self._inner, text, add_special_tokens)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def renamed(self, names: Mapping[str, str]) -> Callable[[str], list[int]]:
        """An unchecked `encode` in which some added tokens answer only to these new names.

        Their own spellings are then ordinary text. The vocabulary is shared, not copied.
        """
        inner, model = self._inner, self._inner.model
        twin = tokenizers.Tokenizer(model)
        twin.normalizer, twin.pre_tokenizer = inner.normalizer, inner.pre_tokenizer
        added = inner.get_added_tokens_decoder()
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    names[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                if t.content in names
                else t
                for t in added.values()
            ]
        )
        real = {twin.token_to_id(names.get(t.content, t.content)): [i] for i, t in added.items()}
        # A vocabulary may also hold a renamed token as a piece of its own, and reach it from text.
        unknown = self.assets.special_tokens.get("unk_token")
        for spelling in names:
            if spelling != unknown and (piece := model.token_to_id(spelling)) is not None:
                real[piece] = [token.id for letter in spelling for token in model.tokenize(letter)]

        return lambda text: [i for t in _ids(twin, text, False) for i in real.get(t, (t,))]

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        """Puts around these what `encode` puts around a text."""
        sample = self._inner.encode("a")
        start = sample.special_tokens_mask.index(0)
        end = start + sample.special_tokens_mask.count(0)
        return [*sample.ids[:start], *ids, *sample.ids[end:]]


def _ids(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > SHORT_TEXT:
        # Unlike `encode`, this lets go of the GIL, so other requests keep streaming.
        (found,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    else:
        found = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    ids: list[int] = found.ids
    return ids
