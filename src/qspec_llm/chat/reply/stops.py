"""Seeks a request's stop strings in its content, and never in reasoning or in a call."""

from qspec_llm.chat.reply.params import ReplyParams
from qspec_llm.chat.reply.parser import parser_for
from qspec_llm.core.params import SamplingParams
from qspec_llm.text.stream import StopMatcher


class Stops:
    """Lets the text through unchanged, up to the first stop string."""

    def __init__(self, params: SamplingParams) -> None:
        self._matcher = StopMatcher(params.stop or ())
        self._armed = True
        self._parser = parser_for()
        if params.stop and isinstance(params, ReplyParams):
            self._parser = parser_for(params.thinking, params.calling)

    @property
    def matched(self) -> str | None:
        return self._matcher.matched

    def push(self, text: str, *, armed: bool = True) -> str:
        """Unless `armed`, nothing in this text stops the reply."""
        self._armed = armed
        return self._let_out(text, last=False)

    def flush(self) -> str:
        """Returns what was held back, in which a stop string may still be found."""
        return self._let_out("", last=True) + self._matcher.flush()

    def _let_out(self, text: str, last: bool) -> str:
        texts = []
        for kind, part in self._parser.push(text, last=last):
            if kind in ("reasoning", "markup"):
                texts += [self._matcher.flush(), part]
            elif kind == "content":
                texts.append(self._matcher.push(part) if self._armed else part)
            if self.matched is not None:
                break
        return "".join(texts)
