import json
import sys
import time
from collections.abc import Collection
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.cli.flags import Json, Model, with_flags
from qspec_llm.core import checks
from qspec_llm.core.errors import InputError, QSpecError
from qspec_llm.core.options import PRECISIONS, EngineOptions
from qspec_llm.evaluate.catalog import TASKS, UNQUANTIZED

LOG_SECONDS = 30
"""Between lines of progress, where there is no terminal to rewrite one on."""


@with_flags
def evaluate(
    model: Model,
    options: EngineOptions,
    task: Annotated[str, typer.Option(help=f"Any of {', '.join(TASKS)}; or all.")],
    precision: Annotated[
        str | None, typer.Option(help="By default w16a16 (if unquantized), w4a16 and w4a4.")
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(help="The QSpec column's drafts, or off. By default a4, or the draft model."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A folder of data. By default, the hub.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Only the first samples of each task.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="The folder for samples. By default, in the cache.")
    ] = None,
    run_generated_code: Annotated[
        bool, typer.Option("--run-generated-code", help="Needed for mbpp and humaneval.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compare quality at each precision and with drafts. Lists are joined by commas."""
    # Imported here to keep them out of the other commands' start-up.
    from qspec_llm.api.engines import load_draft_model
    from qspec_llm.api.loading import cached_checkpoint, load_model, open_model
    from qspec_llm.evaluate.data import read_splits
    from qspec_llm.text.vocabulary import check_same_tokens

    if draft is None:
        draft = "model" if options.draft_model else "a4"
    options = replace(options, draft=draft)
    names = list(TASKS) if task == "all" else _listed("--task", task, TASKS)
    precisions = _listed("--precision", precision or "w4a16,w4a4", [UNQUANTIZED, *PRECISIONS])
    if limit is not None:
        checks.integer("--limit", limit, 1)
    if (risky := [name for name in names if TASKS[name].runs_code]) and not run_generated_code:
        raise InputError(
            f"{' and '.join(risky)} can be scored only by running the model's code, with your "
            "rights, on this machine; pass --run-generated-code to allow that"
        )
    if find_spec("lm_eval") is None:
        raise QSpecError("qspec eval needs the eval extra: pip install 'lm-eval[math]'")
    splits = {name: read_splits(name, data) for name in names}
    if precision is None and open_model(model, options.revision, options.lora).quantization is None:
        precisions.insert(0, UNQUANTIZED)
    # A draft model that cannot be used is found now, and not after hours of other columns.
    if draft_model := load_draft_model(options):
        check_same_tokens(load_model(model, options.revision, options.lora), draft_model)
    else:
        options = replace(options, draft_model=None)
    checkpoint = cached_checkpoint(model, options.revision, options.lora)
    folder = output or checkpoint.parent / "eval" / checkpoint.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot keep samples in {folder}: {error.strerror}") from None

    from qspec_llm.evaluate.harness_task import HarnessTask
    from qspec_llm.evaluate.report import as_markdown
    from qspec_llm.evaluate.run import Study

    print(f"Samples are kept in {folder}; the same command resumes.", file=sys.stderr)
    tasks = [HarnessTask(name, splits[name], limit) for name in names]
    results = Study(model, options, precisions, folder).run(tasks, _Meter().show)
    report = {"model": model, "draft": draft, "results": list(map(asdict, results))}
    print(json.dumps(report, indent=2) if as_json else as_markdown(results))


def _listed(flag: str, text: str, choices: Collection[str]) -> list[str]:
    names = dict.fromkeys(part.strip().lower() for part in text.split(","))
    return [checks.one_of(flag, name, choices) for name in names]


class _Meter:
    def __init__(self) -> None:
        self._label, self._first, self._start, self._shown = "", 0, 0.0, 0.0

    def show(self, label: str, done: int, total: int) -> None:
        now, live = time.monotonic(), sys.stderr.isatty()
        if label != self._label:
            self._label, self._first, self._start = label, done, now
        elif not live and done < total and now < self._shown + LOG_SECONDS:
            return
        self._shown, text = now, f"{label}: {done} of {total}"
        if self._first < done < total:
            left = (now - self._start) * (total - done) / (done - self._first)
            text += f", about {left / 60:.0f} min left"
        elif done == self._first > 0:
            text += " from an earlier run"
        end = "" if live and done < total else "\n"
        print("\r\x1b[K" * live + text, end=end, file=sys.stderr, flush=True)
