"""Text to token ids and back."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from qspec_llm.core.assets import TextAssets
from qspec_llm.core.errors import InputError, ModelError
from qspec_llm.text.template import ChatTemplate, Message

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

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._max_tokens and len(text) > self._max_tokens * MAX_CHARACTERS_PER_TOKEN:
            raise InputError(
                f"the prompt has {len(text)} characters, far more than fit in max_model_len "
                f"({self._max_tokens} tokens)"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        if len(text) > SHORT_TEXT:
            # Unlike `encode`, this lets go of the GIL, so other requests keep streaming.
            (found,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        else:
            found = self._inner.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = found.ids
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self._inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        # The template writes any opening token itself.
        return self.encode(self.template.render(messages, variables), add_special_tokens=False)

    @cached_property
    def template(self) -> ChatTemplate:
        if self.assets.chat_template is None:
            raise InputError("this model has no chat template; give it a plain prompt instead")
        return ChatTemplate(self.assets.chat_template, self.assets.special_tokens)
