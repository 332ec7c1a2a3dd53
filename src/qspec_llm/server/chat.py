"""/v1/chat/completions"""

from collections import defaultdict
from typing import Any

from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.reply import ReplyReader
from qspec_llm.core.results import TokenLogprobs
from qspec_llm.server.bodies import ChatBody, Message, TemplateFields, Tool
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Update
from qspec_llm.server.jobs import answer_form, build_job, check_prompt, sampling_params
from qspec_llm.server.served import ServedModel
from qspec_llm.server.writer import Json, Writer, finite


def conversation_of(messages: list[Message], body: TemplateFields, **options: Any) -> Conversation:
    """`options` are the fields of `Conversation` that only a request for a reply has."""
    variables = dict(body.chat_template_kwargs or {})
    if body.documents is not None:
        variables["documents"] = body.documents
    return Conversation(
        [message.model_dump(exclude_none=True) for message in messages],
        [tool.model_dump(exclude_none=True) for tool in body.tools or ()],
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=bool(body.continue_final_message),
        variables=variables,
        **options,
    )


class ChatWriter(Writer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        choice = body.tool_choice or "auto"
        conversation = conversation_of(
            body.messages,
            body,
            tool_choice=choice.model_dump() if isinstance(choice, Tool) else choice,
            parallel_tool_calls=body.parallel_tool_calls is not False,
            reasoning_effort=body.reasoning_effort,
        )
        limit = body.max_completion_tokens
        asked = sampling_params(
            model,
            body,
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            structured_outputs=answer_form(body),
        )
        turn = model.chat.turn(conversation)
        check_prompt(model, turn.prompt, asked, "messages")
        job = build_job(model, [turn.prompt], turn.params(asked, model.grammars))
        super().__init__(model, body, job)
        self._replies = defaultdict[int, ReplyReader](turn.reader)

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
                call | ({"index": index} if self.stream else {})
                for index, call in enumerate(calls, reply.calls - len(calls))
            ]
        choice: Json = {"delta" if self.stream else "message": message, "logprobs": None}
        if piece.logprobs is not None:
            # Made as they are encoded, since as objects they take ten times the room.
            scored = zip(piece.token_ids, piece.logprobs, strict=True)
            entries = (self._logprobs(token, scores) for token, scores in scored)
            choice["logprobs"] = {"content": entries, "refusal": None}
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
