"""Runs the records of a job through an engine."""

import copy
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple, Protocol

from qspec_llm.api.adapters import BlockingEngine
from qspec_llm.api.choices import Choices
from qspec_llm.api.prepare import EngineRequest, Preparer
from qspec_llm.api.replies import fill_reply
from qspec_llm.batch.defaults import default_effort, refuse
from qspec_llm.batch.inputs.prompts import ErrorKind, PromptRecord
from qspec_llm.batch.scoring import ScoredOutput, check_scorable
from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.turns import Turn
from qspec_llm.core.errors import InputError
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import RequestOutput, Stats
from qspec_llm.engine.generation import predicted_ids
from qspec_llm.engine.loop import Engine
from qspec_llm.text.tokenizer import PromptTooLong

KEPT_TOKENS = 1 << 25
"""This many checked prompt tokens are kept, at four bytes each. The rest are encoded again."""


class AnswerOptions(NamedTuple):
    params: SamplingParams
    probabilities: bool = False
    """The choices of `params` are then scored, and nothing is generated."""


class Checked(NamedTuple):
    prompt_tokens: int
    refused: dict[int, PromptRecord]
    """Maps the place of each record that cannot run to a copy of it that has the error."""
    fingerprint: str
    """This is of the engine that will answer."""


class Answerer(Protocol):
    def check(self, records: Iterable[PromptRecord], skip_errors: bool) -> Checked:
        """Finds a prompt that cannot run before any time is spent on the others."""

    def answers(self, records: Sequence[PromptRecord]) -> Iterator[list[RequestOutput]]:
        """Yields the next results in order, or none just to show that it is alive."""

    def stats(self) -> Stats:
        """Returns the counts of tokens that were prefilled, cached, generated and drafted."""


class _Prepared(NamedTuple):
    record: PromptRecord
    request: EngineRequest
    turn: Turn | None
    """The turn has no prompt, which the request holds in less memory."""


class EngineAnswerer:
    def __init__(self, engine: Engine, options: AnswerOptions) -> None:
        params, structured = options.params, options.params.structured_outputs
        self._engine, self._preparer = BlockingEngine(engine), Preparer(engine)
        self._fingerprint, self._vocab = engine.fingerprint, engine.backend.program.vocab
        self._params, self._checked = params, deque[_Prepared]()
        self._last_asked: object = None
        # Made now, so that a fault of the flags is not put down to the first record.
        self._last_settings = self._preparer.settings(params)
        self._choices = None
        if options.probabilities:
            self._choices = Choices(self._preparer, structured and structured.choice)

    def check(self, records: Iterable[PromptRecord], skip_errors: bool) -> Checked:
        tokens, refused = 0, {}
        for place, record in enumerate(records):
            if record.error:
                continue
            try:
                prepared = self._prepare(record)
            except InputError as error:
                is_long = isinstance(error, PromptTooLong)
                kind = ErrorKind.TOO_LONG if is_long else ErrorKind.MALFORMED
                refused[place] = refuse(record, kind, error, skip_errors)
                continue
            tokens += len(prepared.request.prompt)
            if tokens <= KEPT_TOKENS:
                self._checked.append(prepared)
        return Checked(tokens, refused, self._fingerprint)

    def answers(self, records: Sequence[PromptRecord]) -> Iterator[list[RequestOutput]]:
        turns = deque[Turn | None]()

        def requests() -> Iterator[EngineRequest]:
            for record in records:
                is_kept = self._checked and self._checked[0].record is record
                prepared = self._checked.popleft() if is_kept else self._prepare(record)
                turns.append(prepared.turn)
                yield prepared.request

        for results in self._engine.in_order(requests()):
            for result in results:
                if turn := turns.popleft():
                    fill_reply(result, turn)
            choices = self._choices
            yield [ScoredOutput.of(result, choices) for result in results] if choices else results

    def stats(self) -> Stats:
        return self._engine.stats()

    def close(self) -> None:
        self._engine.close()

    def _prepare(self, record: PromptRecord) -> _Prepared:
        params = replace(self._params, **record.sampling) if record.sampling else self._params
        if isinstance(record.prompt, str):
            ids, turn = self._preparer.encode(record.prompt), None
        else:
            own = {"reasoning_effort": default_effort(params), **(record.conversation or {})}
            if record.template_time and isinstance(given := own.get("variables", {}), dict):
                clock = datetime.fromisoformat(record.template_time).strftime
                own["variables"] = {"strftime_now": clock, **given}
            structured = params.structured_outputs
            conversation = Conversation(record.prompt, structured_outputs=structured, **own)
            whole = self._preparer.chat().turn(conversation)
            ids, turn = whole.prompt, replace(whole, prompt=[])
        if self._choices:
            check_scorable(params, self._params)
            if turn and (turn.calling or (turn.thinking and turn.thinking.delays_answer)):
                raise InputError("--probabilities scores a reply with no reasoning and no tools")
            return _Prepared(record, self._choices.request(array("i", ids)), None)
        # Most records ask what the one before them did, and a grammar takes time to write.
        # Settings are compared as text, since the order of a schema's keys counts.
        asked = (f"{record.sampling} {record.conversation}", turn)
        if asked != self._last_asked:
            self._last_asked, self._last_settings = asked, self._preparer.settings(params, turn)
        request = self._preparer.request(array("i", ids), self._last_settings)
        return _Prepared(record, self._predicting(request, record.prediction), turn)

    def _predicting(self, request: EngineRequest, text: str) -> EngineRequest:
        if not text:
            return request
        params = copy.copy(request.params)
        params.prediction = text
        try:
            params.prediction = array(
                "i", predicted_ids(params, self._vocab, self._preparer.tokenizer)
            )
        except PromptTooLong:  # No answer is so long, and one needs no prediction.
            return request
        return request._replace(params=params)
