"""Turns tokens into text as they arrive, never showing what a later token could take back."""

from collections.abc import Sequence

from qspec_llm.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes each token after its predecessors, which decide its leading space and its bytes."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._pending: list[int] = []
        self._context, self._known = list[int](), ""
        # A character has up to four bytes, so one of these contexts starts on a whole one.
        for size in range(CONTEXT_TOKENS, CONTEXT_TOKENS + 4):
            if not (known := self._decode(prompt[-size:])).endswith("\ufffd"):
                self._context, self._known = list(prompt[-size:]), known
                break

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._new_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._pending = self._pending, []
        self._known = self._decode(self._context)
        return text

    def flush(self) -> str:
        """What is left at the end: at most an unfinished character."""
        return self._new_text() if self._pending else ""

    def _new_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._known):
            return text[len(self._known) :]
        # Byte-fallback decoders let one bad byte spoil the good ones before it.
        return self._decode(self._pending)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=self._skip_special)


class StopMatcher:
    """Holds back any text that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        # The stop that is completed first wins, as it would if text came a character at a time.
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, start, self.matched = min(found)
            self._held = ""
            return text[:start]
        start = next(i for i in range(len(text) + 1) if self._begins_stop(text[i:]))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
