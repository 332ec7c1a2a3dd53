"""`qspec verify`: answers a job's records again, with each stored answer as the draft.

Drafts change only the speed. So the verdict rests on the text alone, however it was tokenized.
"""

import io
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from os.path import commonprefix
from pathlib import Path
from typing import Any

from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.batch.answerer import AnswerOptions, EngineAnswerer
from qspec_llm.batch.inputs.files import naming
from qspec_llm.batch.outputs.answers import answer_values, no_answer
from qspec_llm.batch.outputs.columns import OUTCOME_KEYS, REPLY_KEYS
from qspec_llm.batch.outputs.formats import is_guarded
from qspec_llm.batch.progress import JobProgress
from qspec_llm.batch.stored import StoredJob, StoredResult
from qspec_llm.batch.values import as_text
from qspec_llm.core.errors import InputError
from qspec_llm.core.fingerprint import differences
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import RequestOutput
from qspec_llm.core.terminal import counted, say
from qspec_llm.engine.fingerprint import fingerprint_of
from qspec_llm.engine.loop import Engine
from qspec_llm.engine.speculation.policies import ReplayPolicy
from qspec_llm.text.stream import Detokenizer
from qspec_llm.text.tokenizer import Tokenizer

SHOWN_CHARACTERS = 40


class _Mismatch(Exception):
    def __init__(self, result: StoredResult, cause: str) -> None:
        super().__init__(f"line {result.record.line} (index {result.place}): {cause}")


@dataclass
class _Count:
    total: int
    done: int = 0


def verify_file(model: str, options: EngineOptions, given: Mapping[str, Any], path: Path) -> bool:
    """Tells whether every answer is the model's. The options in `given` go before the file's."""
    job = StoredJob(path)
    asked = [result for result in job.results if not result.record.error]
    if not asked:
        raise InputError(f"{path} holds no answers to verify, only errors")
    with naming(path):
        options = replace(options, **{**asked[0].made_with.engine, **given})
    if is_auto := options.draft == "auto":  # No drafter could know better than the stored answer.
        options = replace(options, draft="lookup")
    assets = load_model(options.model_ref(model))
    with naming(path):
        _check_fingerprints(job, model, fingerprint_of(assets, options))
        _check_one_job(asked)
    repeatable = [result for result in asked if not result.is_unseeded]
    try:
        if repeatable:
            engine = open_engine(assets, options)
            del assets  # The engine has its own layout of the weights.
            if is_auto:
                engine.speculator.policy = ReplayPolicy()
            _replay(job, repeatable, engine)
        else:
            for result in job.results:
                _check_unanswered(job, result)
    except _Mismatch as mismatch:
        say(f"Not verified: {path}, {mismatch}")
        passed = False
    else:
        passed = len(repeatable) == len(asked)
        verdict = "Verified" if passed else "Not verified"
        say(f"{verdict}: {len(repeatable)} of {counted(len(asked), 'answer')} are this model's")
    if unseeded := [result for result in asked if result.is_unseeded]:
        say(
            f"{counted(len(unseeded), 'answer')} sampled with no seed cannot be checked, the first "
            f"in line {unseeded[0].record.line}; "
            "give `qspec generate` a --seed or a temperature of 0"
        )
    if errors := len(job.results) - len(asked):
        say(f"{counted(errors, 'record')} with an error had no answer to check")
    return passed


def _check_fingerprints(job: StoredJob, model: str, own: str) -> None:
    for result in job.results:
        if (stored := as_text(result.values["fingerprint"])) != own:
            try:
                cause = f"this has another fingerprint than {model}: "
                cause += "; ".join(differences(stored, own))
            except InputError as error:
                cause = str(error)
            raise InputError(f"line {result.record.line}: {cause}")


def _check_one_job(asked: list[StoredResult]) -> None:
    """One engine runs them all, and scores one set of choices."""

    def shared(result: StoredResult) -> object:
        made = result.made_with
        return made.engine, made.probabilities and made.params.structured_outputs

    if other := next((result for result in asked if shared(result) != shared(asked[0])), None):
        raise InputError(
            f"line {other.record.line}: this is of another job than line {asked[0].record.line}; "
            "verify each job's results by themselves"
        )


def _replay(job: StoredJob, repeatable: list[StoredResult], engine: Engine) -> None:
    first, tokenizer = repeatable[0].made_with, engine.tokenizer
    assert tokenizer is not None
    params = first.params if first.probabilities else SamplingParams()
    answerer = EngineAnswerer(engine, AnswerOptions(params, first.probabilities))
    count, records = _Count(len(repeatable)), [result.record for result in repeatable]
    with JobProgress(count, io.BytesIO()) as progress:
        for place, refused in answerer.check(progress.checking(records), True).refused.items():
            cause = str(refused.error).split(": ", 2)[-1]
            raise InputError(f"{job.path}, line {records[place].line}: it cannot be run: {cause}")
        rounds, ready = answerer.answers(records), deque[RequestOutput]()
        try:
            for result in job.results:
                _check_unanswered(job, result)
                if result.record.error or result.is_unseeded:
                    continue
                while not ready:
                    ready += next(rounds)
                    progress.show(answerer.stats().generated_tokens)
                _check_answer(job, result, ready.popleft(), tokenizer)
                count.done += 1
        finally:
            answerer.close()
        say(progress.summary())


def _check_unanswered(job: StoredJob, result: StoredResult) -> None:
    """An answer must not pass unseen because an error has been written beside it."""
    if error := result.record.error:
        for cause in _other_values(job, result, no_answer(error)):
            raise _Mismatch(result, f"it has an error and so no answer, but {cause}")


def _check_answer(
    job: StoredJob, result: StoredResult, request: RequestOutput, tokenizer: Tokenizer
) -> None:
    if not job.holds(result.values["text"], request.outputs[0].text):
        raise _Mismatch(result, _other_token(as_text(result.values["text"]), request, tokenizer))
    for cause in _other_values(job, result, request):
        raise _Mismatch(result, f"the text is the model's, but {cause}")


def _other_values(job: StoredJob, result: StoredResult, request: RequestOutput) -> Iterator[str]:
    values = answer_values(request, result.record, result.place, result.added)
    for column in dict.fromkeys([*values, *REPLY_KEYS, *OUTCOME_KEYS]):
        stored, own = result.values.get(column), values.get(column)
        if column == "error":  # After its kind it names a line of the input, which we do not have.
            stored, own = (as_text(each).partition(":")[0] for each in (stored, own))
        if not job.holds(stored, own):
            yield f"{column} is {stored!r:.200} and should be {own!r:.200}"


def _other_token(stored: str, request: RequestOutput, tokenizer: Tokenizer) -> str:
    """Names the first of the model's tokens that the stored text does not follow."""
    text = request.outputs[0].text
    stored = stored[1:] if is_guarded(stored) and not text.startswith("'") else stored
    same = len(commonprefix([stored, text]))  # noqa: RUF071 (These are no paths.)
    ends = _token_ends(request, tokenizer)
    last = next((n for n, end in enumerate(ends) if end > same), len(ends) - 1)
    start = min(ends[last - 1] if last > 0 else 0, same)
    # Tokens that hold only a part of a character give their text together with a later one.
    first = last if same == len(text) else bisect_left([0, *ends], ends[last - 1] if last else 0)
    place = f"after {text[:start][-SHOWN_CHARACTERS:]!r}" if start else "at the start"
    ours = f"writes {text[start : ends[last]]!r}" if same < len(text) else "ends its answer"
    if same == len(text):
        start, place = same, f"after {text[-SHOWN_CHARACTERS:]!r}"
    rest = stored[start : start + SHOWN_CHARACTERS]
    theirs = f"has {rest!r}" if rest else "ends"
    return f"token {first + 1} differs: {place} the model {ours}, and the file {theirs}"


def _token_ends(request: RequestOutput, tokenizer: Tokenizer) -> list[int]:
    """Returns where in the answer's text each token ends."""
    (answer,) = request.outputs
    for skip_special in (True, False):  # A reply keeps special tokens if it is read by them.
        reader = Detokenizer(tokenizer, request.prompt_token_ids, skip_special)
        texts = [*map(reader.push, answer.token_ids)] or [""]
        texts[-1] += reader.flush()
        if "".join(texts).startswith(answer.text):
            break
    return list(accumulate(map(len, texts)))
