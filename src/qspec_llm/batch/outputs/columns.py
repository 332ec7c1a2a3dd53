"""Names the keys or columns of `qspec generate`'s results, so that none overwrites another."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from qspec_llm.batch.inputs.field_names import field_key
from qspec_llm.batch.inputs.prompts import PromptRecord
from qspec_llm.batch.outputs.formats import Result

QUESTION_KEYS = ("index", "id", "prompt", "messages")
REPLY_KEYS = ("text", "content", "reasoning", "tool_calls")
OUTCOME_KEYS = ("finish_reason", "error", "prompt_tokens", "completion_tokens")
VERIFYING_KEYS = ("fingerprint", "made_with")
MAKING_KEYS = ("kernels", "model_files", *VERIFYING_KEYS, "settings")


class ResultColumns:
    def __init__(
        self,
        records: Sequence[PromptRecord],
        keep_fields: bool,
        added: Collection[str] = (),
        left_out: Collection[str] = (),
    ) -> None:
        """`added` names the further values of an answer, such as the keys of its JSON.

        The results lack the keys in `left_out`, so a field may have such a name.
        """
        used = {key for record in records for key in _asked(record)}
        asked = ["index", *(key for key in QUESTION_KEYS if key in used)]
        ours = {*asked, *REPLY_KEYS, *OUTCOME_KEYS, *MAKING_KEYS} - set(left_out)
        self.added = added_columns(added)
        """Maps each further value of an answer to its column."""
        fields = (name for record in records if keep_fields for name in _all_fields(record))
        names = dict.fromkeys(fields)
        # A field that already holds our value is not written twice.
        self._spared = {field_key(n): n for n in names if _repeats_question(records, n)}
        taken = (ours | set(map(field_key, self.added.values()))) - self._spared.keys()
        self.kept = _free_names(names, taken, "input_")
        """Maps each of the input's fields to its column."""

        answer = ["text", *self.added.values()]
        if "messages" in asked:
            answer += ["content", "reasoning"]
        if any("tools" in (record.conversation or ()) for record in records):
            answer.append("tool_calls")
        answer += OUTCOME_KEYS
        question = [key for key in asked if key not in self._spared]
        # In a sheet, the answer belongs right beside the user's own columns.
        self.names = [*self.kept.values(), *answer, *question] if self.kept else question + answer

    def question(self, index: int, record: PromptRecord) -> Result:
        fields = _all_fields(record) if self.kept else {}
        ours = {"index": index, **_asked(record)}
        return {
            **{self.kept[name]: value for name, value in fields.items()},
            **{key: value for key, value in ours.items() if key not in self._spared},
        }

    def prompt_column(self, record: PromptRecord) -> str:
        key = "prompt" if isinstance(record.prompt, str) else "messages"
        return self._spared.get(key, key)


def added_columns(names: Collection[str]) -> dict[str, str]:
    ours = {*QUESTION_KEYS, *REPLY_KEYS, *OUTCOME_KEYS, *MAKING_KEYS}
    return _free_names(names, ours, "answer_")


def _free_names(names: Collection[str], ours: Collection[str], prefix: str) -> dict[str, str]:
    """Maps each name to itself, with the prefix in front as long as it clashes."""
    taken, free = {*ours, *map(field_key, names)}, {}
    for name in names:
        new = name
        if field_key(name) in ours:
            while field_key(new) in taken:
                new = prefix + new
            taken.add(field_key(new))
        free[name] = new
    return free


def _asked(record: PromptRecord) -> dict[str, Any]:
    asked: dict[str, Any] = {} if record.id is None else {"id": record.id}
    if record.prompt:
        asked["prompt" if isinstance(record.prompt, str) else "messages"] = record.prompt
    return asked


def _all_fields(record: PromptRecord) -> dict[str, Any]:
    return {**dict.fromkeys(record.columns, ""), **(record.fields or {})}


def _repeats_question(records: Iterable[PromptRecord], name: str) -> bool:
    key = field_key(name)
    return key in QUESTION_KEYS[1:] and all(
        (record.fields or {}).get(name) == _asked(record).get(key)
        for record in records
        if record.prompt
    )
