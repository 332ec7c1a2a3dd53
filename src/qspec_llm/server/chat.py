"""/v1/chat/completions"""

import secrets
import string
from collections import defaultdict

from qspec_llm.chat.reasoning import ReasoningParser, Thinking
from qspec_llm.chat.tools import ToolCall, ToolParser
from qspec_llm.core.results import TokenLogprobs
from qspec_llm.server.bodies import ChatBody
from qspec_llm.server.conversation import Calling, render, reply_form
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Update
from qspec_llm.server.jobs import answer_form, build_job
from qspec_llm.server.served import ServedModel
from qspec_llm.server.writer import Json, Writer, finite


class ChatWriter(Writer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        calling = Calling.of(model, body)
        prompt = render(model, body.messages, body, calling)
        thinking = Thinking.detect(model.template, prompt)
        tags = [calling.form.opening] if calling else []
        tags += [thinking.closing] if thinking else []
        limit = body.max_completion_tokens
        job = build_job(
            model,
            body,
            [model.tokenizer.encode(prompt, add_special_tokens=False)],
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            structured_outputs=reply_form(model, answer_form(body), calling, thinking),
            skip_special_tokens=body.skip_special_tokens is not False
            and not any(map(model.is_skipped, tags)),
        )
        super().__init__(model, body, job)
        self._replies = defaultdict[int, Reply](lambda: Reply(thinking, calling))

    def choice(self, update: Update, first: bool) -> Json:
        piece, reply = update.piece, self._replies[update.index]
        reasoning, content, calls = reply.push(piece.text, last=bool(piece.finish_reason))
        message: Json = {"role": "assistant"} if first else {}
        if content or not (reasoning or calls or (piece.finish_reason and self.stream)):
            message["content"] = content
        elif not self.stream:
            message["content"] = None
        if reasoning or not self.stream:
            message["reasoning"] = message["reasoning_content"] = reasoning or None
        if calls:
            message["tool_calls"] = [
                {"id": _call_id(), "type": "function", "function": call._asdict()}
                | ({"index": index} if self.stream else {})
                for index, call in enumerate(calls, reply.calls - len(calls))
            ]
        choice: Json = {"delta" if self.stream else "message": message, "logprobs": None}
        if piece.logprobs is not None:
            entries = map(self._logprobs, piece.token_ids, piece.logprobs)
            choice["logprobs"] = {"content": list(entries), "refusal": None}
        if piece.finish_reason == "stop" and reply.calls:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, token: int, scores: TokenLogprobs) -> Json:
        def entry(token: int) -> Json:
            return {
                "token": self.model.token_text(token),
                "logprob": finite(scores[token].logprob),
                "bytes": list(self.model.token_bytes(token)),
            }

        ranked = sorted((score.rank, other) for other, score in scores.items() if score.rank)
        return entry(token) | {"top_logprobs": [entry(other) for _, other in ranked]}


class Reply:
    """One choice's text, as reasoning, content and calls."""

    def __init__(self, thinking: Thinking | None, calling: Calling | None) -> None:
        self._reasoning = thinking and ReasoningParser(thinking)
        self._tools = calling and ToolParser(calling.form, {f.name for f in calling.functions})
        self._single = calling is not None and not calling.parallel
        self.calls = 0

    def push(self, text: str, last: bool) -> tuple[str, str, list[ToolCall]]:
        reasoning, calls = "", list[ToolCall]()
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, last=last)
        if self._tools:
            text, calls = self._tools.push(text, last=last)
        if self._single:
            calls = calls[: 1 - self.calls]
        self.calls += len(calls)
        return reasoning, text, calls


def _call_id() -> str:
    # Mistral's templates refuse any id that is not nine letters and digits.
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
