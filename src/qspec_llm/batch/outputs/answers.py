"""The values of a result that come from its answer, which `qspec verify` works out again."""

from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from qspec_llm.batch.inputs.prompts import ErrorKind, PromptRecord
from qspec_llm.batch.outputs.formats import JsonLines, Result
from qspec_llm.batch.scoring import ScoredOutput, column_of
from qspec_llm.chat.reply.reader import CALL_ID_LENGTH
from qspec_llm.core.results import CompletionOutput, RequestOutput, ToolCall


def no_answer(error: str) -> RequestOutput:
    return RequestOutput(0, [], [CompletionOutput(0, finish_reason="error")], error=error)


def answer_values(
    request: RequestOutput, record: PromptRecord, index: int, added: Mapping[str, str]
) -> Result:
    """`added` maps each probability's name, or else each key of a JSON answer, to its column."""
    (answer,), reply = request.outputs, dict[str, Any]()
    error, content = request.error, answer.text
    if not isinstance(record.prompt, str):
        reply["content"], content = answer.content, answer.content or ""
    if answer.reasoning:
        reply["reasoning"] = answer.reasoning
    if answer.tool_calls:
        reply["tool_calls"] = _with_steady_ids(answer.tool_calls, index)
    values = JsonLines().decode(content.encode()) if added else {}
    if isinstance(request, ScoredOutput):
        values = {column_of(choice): p for choice, p in request.probabilities.items()}
    if values is None and not error:
        cause = "it was cut off" if answer.finish_reason == "length" else "it is something else"
        error = record.failed(ErrorKind.NOT_JSON, f"the answer is no object, as {cause}").error
    return {
        "text": answer.text,
        **{column: (values or {}).get(key) for key, column in added.items()},
        **reply,
        "finish_reason": answer.finish_reason,
        **({"error": error} if error else {}),
        "prompt_tokens": len(request.prompt_token_ids),
        "completion_tokens": len(answer.token_ids),
    }


def _with_steady_ids(calls: Sequence[ToolCall], index: int) -> list[dict[str, Any]]:
    """Random ones would make a resumed file differ from an unbroken one."""
    ids = (xxhash.xxh64_hexdigest(f"{index} {number}".encode()) for number in range(len(calls)))
    return [call | {"id": id[:CALL_ID_LENGTH]} for call, id in zip(calls, ids, strict=True)]
