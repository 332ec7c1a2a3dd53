"""Answers a file of prompts, and resumes an unfinished output."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from qspec_llm.batch.answerer import Answerer
from qspec_llm.batch.inputs.files import inner_suffix
from qspec_llm.batch.inputs.prompts import ErrorKind, PromptRecord
from qspec_llm.batch.job import FileJob
from qspec_llm.batch.made_with import MadeWithWriter
from qspec_llm.batch.outputs.answers import answer_values, no_answer
from qspec_llm.batch.outputs.columns import VERIFYING_KEYS, ResultColumns
from qspec_llm.batch.outputs.formats import DelimitedText, Result, is_guarded
from qspec_llm.batch.outputs.whole_files import START_AGAIN, WholeFile
from qspec_llm.batch.scoring import column_of
from qspec_llm.batch.settings import OTHER_SETTINGS, JobIdentity, settings_hash
from qspec_llm.batch.values import tables_extra
from qspec_llm.core.errors import InputError
from qspec_llm.core.fingerprint import differences
from qspec_llm.core.results import RequestOutput

SEPARATORS = {".csv": ",", ".tsv": "\t"}
"""Maps a table's suffix to its separator. An output of no known kind gets JSON Lines."""
TABLE_SUFFIXES = (*SEPARATORS, ".xlsx", ".parquet", ".xls", ".xlsm", ".ods")
WRITABLE = ".csv, .tsv, .csv.gz, .tsv.gz, .xlsx or .parquet"
OTHER_ERROR = "failed"


@dataclass(frozen=True)
class ResultOptions:
    """What the flags ask each result to hold, beside its question and its answer."""

    keep_fields: bool = False
    json_keys: Sequence[str] = ()
    """Each of these keys of a JSON answer gets a column."""
    choices: Sequence[str] = ()
    """The answers are counted by these labels."""
    probabilities: bool = False
    """Each choice's probability then gets a column."""

    @property
    def added(self) -> Sequence[str]:
        return list(map(column_of, self.choices)) if self.probabilities else self.json_keys

    def settings(self) -> dict[str, bool]:
        chosen = {
            "keep_fields": self.keep_fields,
            "expand_json": bool(self.json_keys),
            "probabilities": self.probabilities,
        }
        return {name: True for name, is_set in chosen.items() if is_set}


class PromptJob(FileJob):
    def __init__(
        self,
        records: Sequence[PromptRecord],
        identity: JobIdentity,
        kernels: str,
        options: ResultOptions,
    ) -> None:
        super().__init__(len(records), identity)
        self.records, self._options = list(records), options
        self._settings = {**identity.settings, **options.settings()}
        self._hash = identity.digest(**options.settings())
        self._fingerprint: str | None = None
        """This is that of the stored results, and then of the engine."""
        self._columns = ResultColumns(records, options.keep_fields, options.added)
        self._making = {"kernels": kernels}
        if identity.is_local:
            self._making["model_files"] = identity.contents[0]
        added = {"json_keys": options.json_keys, "probabilities": options.probabilities}
        shared = {**identity.settings, **{name: value for name, value in added.items() if value}}
        self._made_with: MadeWithWriter | None = MadeWithWriter(shared)
        """A job that an earlier release began has none, and no fingerprint either."""
        self.labels, self.errors = Counter(dict.fromkeys(options.choices, 0)), Counter[str]()
        self.cut_off = 0
        """With the labels and the kinds of error, this counts over all that the output holds."""

    def choose_format(self, path: Path) -> WholeFile | None:
        suffix = "" if self.released.is_json_lines(path) else inner_suffix(path)
        if self.released.began(path, SEPARATORS.get(suffix)):
            self._columns = ResultColumns(
                self.records, self._options.keep_fields, self._options.added, VERIFYING_KEYS
            )
            self._made_with = None
        verifying = VERIFYING_KEYS if self._made_with else ()
        columns = [*self._columns.names, *self._making, *verifying, "settings"]
        if self.released.is_json_lines(path):
            return None
        if suffix not in TABLE_SUFFIXES:
            return super().choose_format(path)
        if suffix in SEPARATORS:
            self.format = DelimitedText(columns, SEPARATORS[suffix], len(self._hash))
            return super().choose_format(path)
        if path.suffix.lower() not in (".xlsx", ".parquet"):
            raise InputError(f"cannot write {path}; a table's name must end in {WRITABLE}")
        if suffix == ".xlsx":
            with tables_extra("workbooks"):
                from qspec_llm.batch.outputs.workbook import WorkbookOutput
            workbook = WorkbookOutput(path, columns, self.question, self.total)
            workbook.further_cells = self._verifying
            return workbook
        with tables_extra("Parquet files"):
            from qspec_llm.batch.outputs.parquet import ParquetOutput
        output = ParquetOutput(path, columns, self.question, self.total)
        types = getattr(self.records[0].columns, "types", {})
        output.types = {new: types.get(name) for name, new in self._columns.kept.items()}
        return output

    def take_fingerprint(self, fingerprint: str) -> None:
        """Refuses an engine whose answers may not be those of the engine that began the job."""
        if self._fingerprint and (parts := differences(self._fingerprint, fingerprint)):
            raise InputError(
                f"the output was begun with another fingerprint: {'; '.join(parts)}; {START_AGAIN}"
            )
        self._fingerprint = fingerprint

    def run(
        self, answerer: Answerer, file: BinaryIO, report: Callable[[list[RequestOutput]], None]
    ) -> None:
        """`report` is called a few times a second, with the answers that were just written."""
        runnable = [record for record in self.records[self.done :] if not record.error]
        self._append_errors(file)
        for finished in answerer.answers(runnable) if runnable else ():
            for request in finished:
                self._append(file, self._answer(request))
                self._append_errors(file)
            report(finished)

    def question(self, index: int) -> Result:
        return self._columns.question(index, self.records[index])

    def accept(self, result: Result) -> str | None:
        record = self.records[self.done]
        if "settings" not in result:
            return "this is not a result of qspec generate"
        for key, value in self.question(self.done).items():
            if not self.format.holds(result.get(key), value):
                return f"this answers another prompt than input line {record.line} ({key} differs)"
        own_hash = partial(_with_own_settings, record)
        if result["settings"] != own_hash(self._hash) and not self.released.wrote_result(
            result, self._settings, settings_hash, own_hash
        ):
            return OTHER_SETTINGS
        if self._made_with:
            stored = str(result.get("fingerprint"))
            if self._fingerprint not in (None, stored):
                return "this has another fingerprint than the results before it"
            self._fingerprint = stored
        self._verifying(self.done)  # The long values that it holds need not be written again.
        self._count(result)
        return None

    def _append_errors(self, file: BinaryIO) -> None:
        while self.done < self.total and (error := self.records[self.done].error):
            self._append(file, self._answer(no_answer(error)))

    def _append(self, file: BinaryIO, answer: Result) -> None:
        self.append(file, answer)
        self._count(answer)

    def _count(self, result: Result) -> None:
        if error := result.get("error"):
            kind = str(error).partition(":")[0]
            self.errors[kind if kind in tuple(ErrorKind) else OTHER_ERROR] += 1
            return
        self.cut_off += result.get("finish_reason") == "length"
        text = result.get("content") or result.get("text")
        if text in self.labels:
            self.labels[str(text)] += 1
        else:  # A table may hold it with an apostrophe in front.
            self.labels.update(each for each in list(self.labels) if self.format.holds(text, each))

    def _answer(self, request: RequestOutput) -> Result:
        record = self.records[self.done]
        result = {
            **answer_values(request, record, self.done, self._columns.added),
            "settings": _with_own_settings(record, self._hash),
            **self._making,
            **self._verifying(self.done),
        }
        return {k: v for k, v in result.items() if k not in self.released.keys_left_out}

    def _verifying(self, index: int) -> Result:
        if self._made_with is None:
            return {}
        record = self.records[index]
        own = {**(record.sampling or {}), **(record.conversation or {})}
        own["prompt_column"] = self._columns.prompt_column(record)
        if record.template_time:
            own["template_time"] = record.template_time
        if isinstance(record.prompt, str) and is_guarded(record.prompt):
            own["own_apostrophe"] = True
        return {"fingerprint": self._fingerprint, "made_with": self._made_with.values(index, own)}


def _with_own_settings(record: PromptRecord, job_hash: str) -> str:
    if not (record.sampling or record.conversation):
        return job_hash
    return settings_hash({"job": job_hash, **(record.sampling or {}), "chat": record.conversation})
