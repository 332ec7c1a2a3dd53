"""Speed of rewriting a file, with and without a prediction of the answer. Prints a Markdown table.

The file is made of HumanEval's solutions. It is in the prompt, as it is in any edit, so lookup
finds it with no prediction too. The last row's prompt does not hold the text at all: its prediction
is an earlier answer with every tenth line changed. Engines take turns round by round.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import workloads
from tables import header, row

from qspec_llm import SamplingParams
from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.bench.race import prefill
from qspec_llm.core.options import EngineOptions

EDIT = "Rename the variable `result` to `answer` in this file, and give the whole file back."
WRITE = "Write a Python module with a class for a bank account, and tests for it."


def code_files(data, lines):
    text = ""
    for record in workloads.records(data / "humaneval/HumanEval.jsonl.gz")[1::2]:
        start = next(s for s in reversed(record["prompt"].splitlines()) if s.startswith("def "))
        text += f"{start}\n{record['canonical_solution'].rstrip()}\n\n\n"
        if text.count("\n") >= lines:
            yield text
            text = ""


def speeds(engine, prompt, lanes):
    """Tokens a second after the first, and the outputs. A lane is a draft and its params."""
    engines = [engine.twin(draft=draft) for draft, _ in lanes]
    outputs, seconds = [], [0.0] * len(lanes)
    for each, (_, params) in zip(engines, lanes, strict=True):
        outputs.append(each.add(prompt, params).outputs[0])
        while not outputs[-1].token_ids:
            each.step()
    while running := [lane for lane, each in enumerate(engines) if each.busy]:
        lane = min(running, key=lambda lane: len(outputs[lane].token_ids))
        start = time.perf_counter()
        engines[lane].step()
        seconds[lane] += time.perf_counter() - start
    assert all(output.token_ids == outputs[0].token_ids for output in outputs)
    return [(len(outputs[0].token_ids) - 1) / spent for spent in seconds], outputs


def compare(engine, title, cases, params):
    """Each case is a prompt, a good prediction and a wrong one."""
    turns, shares = [], []
    for prompt, good, wrong in cases:
        prefill(engine, [prompt])
        lanes = [("auto", replace(params, prediction=text)) for text in (None, good, wrong)]
        found, outputs = speeds(engine, prompt, [("off", params), *lanes])
        turns.append(found)
        shares.append(outputs[2].accepted_prediction_tokens / len(outputs[2].token_ids))
    ratios = (f"{median(turn[lane] / turn[0] for turn in turns):.2f}x" for lane in (1, 2, 3))
    row(title, f"{median(turn[0] for turn in turns):.1f}", *ratios, f"{median(shares):.0%}")


def earlier_answer(engine, prompt, params):
    (output,) = engine.add(prompt, params).outputs
    while engine.busy:
        engine.step()
    lines = output.text.splitlines(keepends=True)
    return "".join("    pass\n" if i % 10 == 9 else line for i, line in enumerate(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of evaluation sets")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--precision", default="w4a16")
    parser.add_argument("--lines", type=int, default=150)
    parser.add_argument("--tokens", type=int, default=400, help="of each answer that are timed")
    parser.add_argument("--count", type=int, default=3, help="files")
    options = parser.parse_args()

    engine = open_engine(load_model(options.model), EngineOptions(precision=options.precision))
    params = SamplingParams(max_tokens=options.tokens, temperature=0)
    files = list(code_files(options.data, options.lines))
    edits = [
        (workloads.chat(engine.tokenizer, f"{EDIT}\n\n```python\n{text}```"), text, other)
        for text, other in zip(files[: options.count], reversed(files), strict=False)
    ]
    header("Work", "Off, tokens/s", "`auto`", "Predicted", "Wrongly predicted", "Answer predicted")
    compare(engine, f"Rewriting {options.lines} lines", edits, params)
    prompt = workloads.chat(engine.tokenizer, WRITE)
    case = prompt, earlier_answer(engine, prompt, params), files[0]
    compare(engine, "Text that is not in the prompt", [case], params)


if __name__ == "__main__":
    main()
