"""Writes a reply as Ollama does: as one object, or as a line of JSON for each round."""

import json
import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from pydantic import TypeAdapter
from pydantic_core import to_json

from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.reply.reader import Parts
from qspec_llm.chat.turns import Turn
from qspec_llm.server.conversations import (
    conversation_of,
    reply_job,
    within_room,
)
from qspec_llm.server.errors import ApiError
from qspec_llm.server.fields import Json
from qspec_llm.server.host import Update
from qspec_llm.server.ollama.bodies import OllamaBody, OllamaChatBody, OllamaGenerateBody
from qspec_llm.server.openai.chat import template_messages
from qspec_llm.server.replies import ChoiceReader
from qspec_llm.server.sampling import sampling_params
from qspec_llm.server.served import ServedModel
from qspec_llm.server.writer import Writer
from qspec_llm.text.infill import infill

NOTHING = Parts("", "", [], [])
EXCHANGES = TypeAdapter(list[tuple[str, str]])


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """It is never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


class OllamaWriter(Writer):
    STREAM_TYPE = "application/x-ndjson"

    def __init__(self, model: ServedModel, body: OllamaBody, turn: Turn, field: str) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        asked = sampling_params(
            model,
            body,
            max_tokens=body.max_tokens,
            logprobs=logprobs,
            structured_outputs=body.constraint(),
        )
        job = reply_job(model, turn, within_room(model, turn, asked), field)
        super().__init__(model, job, f"ollama-{secrets.token_hex(12)}", bool(body.stream))
        self._name = body.model or model.name
        self._reply = ChoiceReader(model, job, turn)

    @abstractmethod
    def said(self, parts: Parts) -> Json:
        """Returns the fields that hold these parts of the reply."""

    def ending(self) -> Json:
        counts, (prefill, decode) = self.counts(), self.phases()
        return {
            "done": True,
            "done_reason": self.latest[0].delta.finish_reason,
            "total_duration": nanoseconds(self.load_seconds + prefill.seconds + decode.seconds),
            "load_duration": round(self.load_seconds * 1e9),
            "prompt_eval_count": counts.prompt_tokens,
            "prompt_eval_duration": nanoseconds(prefill.seconds),
            "eval_count": counts.completion_tokens,
            "eval_duration": nanoseconds(decode.seconds),
        }

    def keep_alive(self, begun: bool) -> bytes:
        """Lines of JSON have no comments, so this is a line that adds nothing."""
        return self.encode([self._line(NOTHING)])

    def chunks(self, updates: list[Update]) -> Iterator[Json]:
        for update in updates:
            self.record(update)
            parts = self._reply.parts(update.delta)
            if (scored := self._scored()) or any(parts):
                yield self._line(parts) | scored

    def last_chunks(self) -> list[Json]:
        return [self._line(NOTHING) | self.ending()]

    def error_chunks(self, error: ApiError) -> list[Json]:
        return [error.ollama_body()]

    def encode(self, chunks: Iterable[Json]) -> bytes:
        return b"".join(to_json(chunk) + b"\n" for chunk in chunks)

    def whole(self) -> Json:
        line = self._line(self._reply.parts(self.latest[0].delta))
        return line | self._scored() | self.ending()

    def _line(self, parts: Parts) -> Json:
        return {"model": self._name, "created_at": now(), **self.said(parts), "done": False}

    def _scored(self) -> Json:
        entries = list(self._reply.logprobs())
        return {"logprobs": entries} if entries else {}


class OllamaChatWriter(OllamaWriter):
    def __init__(self, model: ServedModel, body: OllamaChatBody) -> None:
        given = body.messages or []
        conversation = conversation_of(
            # Ollama's clients leave out content that is empty.
            [{"content": ""} | message for message in template_messages(given)],
            [tool.plain() for tool in body.tools or ()],
            body,
            continued=given[-1].role == "assistant" and not given[-1].tool_calls,
            tool_choice="auto",
            **body.conversation_options(model.reasons),
        )
        super().__init__(model, body, model.chat.turn(conversation), "messages")
        self._calls = 0

    def said(self, parts: Parts) -> Json:
        message: Json = {"role": "assistant", "content": parts.content}
        if parts.reasoning:
            message["thinking"] = parts.reasoning
        for call in parts.calls:
            arguments = json.loads(call.function.arguments)
            function = {"index": self._calls, "name": call.function.name, "arguments": arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
            self._calls += 1
        return {"message": message}


class OllamaGenerateWriter(OllamaWriter):
    """A `context` is opaque to clients, so it holds the bytes of the exchanges so far, as JSON.

    The template can then write them as it writes any conversation, and the tokens that another
    server or model put in a context are not taken for this one's.
    """

    def __init__(self, model: ServedModel, body: OllamaGenerateBody) -> None:
        self._asked: tuple[list[tuple[str, str]], str] | None = None
        self._content: list[str] = []
        if body.raw or body.suffix or model.tokenizer.assets.chat_template is None:
            turn = _plain_turn(model, body)
        else:
            self._asked = _exchanges(body.context), body.prompt
            messages = [{"role": "system", "content": body.system}] if body.system else []
            for question, answer in self._asked[0]:
                messages += [
                    {"role": "user", "content": question},
                    {"role": "assistant", "content": answer},
                ]
            messages.append({"role": "user", "content": body.prompt})
            options = body.conversation_options(model.reasons)
            turn = model.chat.turn(Conversation(messages, **options))
        super().__init__(model, body, turn, "prompt")

    def said(self, parts: Parts) -> Json:
        self._content.append(parts.content)
        return {"response": parts.content} | (
            {"thinking": parts.reasoning} if parts.reasoning else {}
        )

    def ending(self) -> Json:
        if self._asked is None:
            return super().ending()
        earlier, question = self._asked
        context = to_json([*earlier, (question, "".join(self._content))])
        return super().ending() | {"context": list(context)}


def _plain_turn(model: ServedModel, body: OllamaGenerateBody) -> Turn:
    if body.system or body.context:
        cause = "system and context need a chat template, so they cannot go with raw or suffix"
        raise ApiError(
            400, f"{cause}; put their text in the prompt", "system" if body.system else "context"
        )
    if body.suffix:
        prompt, ends = infill(model.tokenizer, body.prompt, body.suffix)
    else:
        prompt, ends = model.tokenizer.encode_prompt(body.prompt), ()
    return Turn(prompt, thinking=None, calling=None, special_tags=False, end_tokens=ends)


def _exchanges(context: list[int] | None) -> list[tuple[str, str]]:
    try:
        return EXCHANGES.validate_json(bytes(context)) if context else []
    except ValueError:
        message = "context is not one that this server returned; leave it out, or use /api/chat"
        raise ApiError(400, message, "context") from None
