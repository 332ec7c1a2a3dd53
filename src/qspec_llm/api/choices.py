"""Gives each of a fixed set of answers its probability among them."""

import math
from collections.abc import Iterable, Sequence

from qspec_llm.api.prepare import EngineRequest, Preparer
from qspec_llm.core import arithmetic
from qspec_llm.core.errors import InputError, QSpecError
from qspec_llm.core.results import RequestOutput
from qspec_llm.engine.choices import ChoiceParams, TokenIds
from qspec_llm.text.control import ControlTokens
from qspec_llm.text.tokenizer import PromptTooLong

MAX_SCORED_CHOICES = 4096


class Choices:
    """The choices of one call or job, which all its prompts share."""

    def __init__(self, preparer: Preparer, choices: object) -> None:
        self._preparer, tokenizer = preparer, preparer.tokenizer
        control = ControlTokens(tokenizer, tokenizer.special_tokens)
        self._texts: dict[TokenIds, str] = {}
        for text in _checked(choices):
            # A choice is text, even where it spells a control token.
            ids = tuple(control.encode(control.marked(text), field="choice"))
            if not ids:
                raise InputError(f"the choice {text!r:.80} has no tokens, so it cannot be scored")
            if ids in self._texts:
                both = f"{self._texts[ids]!r:.80} and {text!r:.80}"
                raise InputError(f"the choices {both} have the same tokens; leave one out")
            self._texts[ids] = text
        self.token_ids = {text: ids for ids, text in self._texts.items()}
        self._longest = max(self._texts, key=len)
        self._settings = preparer.settings(ChoiceParams(choices=tuple(self._texts)))
        self._extensions = {
            ids: shorter
            for ids in self._texts
            if (shorter := _longest_start(ids, self._texts)) is not None
        }
        """Maps each choice that begins with another to the longest such one."""

    def request(self, prompt: Sequence[int]) -> EngineRequest:
        """Raises InputError if the prompt cannot be scored."""
        request = self._preparer.request(prompt, self._settings)
        try:
            self._preparer.request([*prompt, *self._longest], self._settings)
        except PromptTooLong as error:
            raise PromptTooLong(f"with the longest choice after it, {error}") from None
        return request

    def probabilities(self, result: RequestOutput) -> dict[str, float]:
        logprobs = result.choice_logprobs or []
        if any(map(math.isnan, logprobs)) or not math.isfinite(best := max(logprobs)):
            raise QSpecError("the choices cannot be scored, since the logits are not finite")
        weights = {
            ids: arithmetic.exp(value - best)
            for ids, value in zip(self._texts, logprobs, strict=True)
        }
        own = dict(weights)
        for longer, shorter in self._extensions.items():
            own[shorter] = max(own[shorter] - weights[longer], 0.0)  # Rounding may overshoot.
        total = math.fsum(own.values())
        return {text: own[ids] / total for ids, text in self._texts.items()}


def _checked(choices: object) -> list[str]:
    is_list = isinstance(choices, Iterable) and not isinstance(choices, str | bytes)
    listed = list(choices) if is_list else []  # type: ignore[call-overload]
    if not listed or not all(isinstance(text, str) for text in listed):
        raise InputError(f"choices must be a list of one or more strings, got {choices!r:.80}")
    if len(listed) > MAX_SCORED_CHOICES:
        raise InputError(f"there are {len(listed)} choices; the limit is {MAX_SCORED_CHOICES}")
    return listed


def _longest_start(ids: TokenIds, choices: dict[TokenIds, str]) -> TokenIds | None:
    return next((ids[:end] for end in range(len(ids) - 1, 0, -1) if ids[:end] in choices), None)
