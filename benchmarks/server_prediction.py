"""Writing a file with a right and with a wrong `prediction`, over drafts off.

python benchmarks/server_prediction.py DATA

To edit, the file is in the prompt, and the right prediction is that file. To rewrite, it is not:
the right prediction is the model's own answer with every tenth line changed, as an older version
would be. A wrong prediction is another file. The prompt is cached and so is not timed.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

from server_process import serving
from tables import header, row
from workloads import records

from qspec_llm.bench.load import Endpoint

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
OFF = "Drafts off"


def source_file(problems, lines):
    """Whole HumanEval solutions, without their docstrings, until there are this many lines."""
    found = []
    while len(found) < lines:
        problem = next(problems)
        head = f"def {problem['entry_point']}("
        found.append(next(line for line in problem["prompt"].splitlines() if head in line))
        found += [*problem["canonical_solution"].rstrip().splitlines(), ""]
    return "\n".join(found)


def older(text):
    lines = enumerate(text.splitlines())
    return "\n".join("    pass" if number % 10 == 9 else line for number, line in lines)


def ask(endpoint, body):
    start = time.perf_counter()
    with endpoint.open("/v1/chat/completions", body) as response:
        answer = json.load(response)
    speed = answer["usage"]["completion_tokens"] / (time.perf_counter() - start)
    return speed, answer["choices"][0]["message"]["content"]


def compare(endpoint, name, task, right, wrong, max_tokens, rounds):
    """`right` makes the right prediction from the answer."""
    body = {"messages": [{"role": "user", "content": task}], "temperature": 0}
    ask(endpoint, body | {"max_tokens": 1})
    body["max_tokens"] = max_tokens
    speeds = {}
    for _ in range(rounds):
        speed, text = ask(endpoint, body | {"draft": False})
        speeds.setdefault(OFF, []).append(speed)
        for side, prediction in {"none": None, "right": right(text), "wrong": wrong}.items():
            given = prediction and {"type": "content", "content": prediction}
            speed, same = ask(endpoint, body | {"prediction": given})
            assert same == text, f"the answer changed with the {side} prediction"
            speeds.setdefault(side, []).append(speed)
    off = speeds.pop(OFF)
    ratios = (median(a / b for a, b in zip(side, off, strict=True)) for side in speeds.values())
    lines = len(text.splitlines())
    row(name, lines, f"{median(off):.1f} tokens/s", *(f"{ratio:.2f}x" for ratio in ratios))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder that holds humaneval/")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lines", type=int, default=150)
    parser.add_argument("--rewrite-tokens", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()

    problems = iter(records(args.data / "humaneval/HumanEval.jsonl.gz"))
    code, other = source_file(problems, args.lines), source_file(problems, args.lines)
    edit = (
        f"```python\n{code}```\n\nRename the first function to `solve`, and give the whole file "
        "back, with every function and no explanation."
    )
    rewrite = "Write a Python module with a class for bank accounts, one for a bank, and tests."
    with serving(args.model) as (url, _, _):
        endpoint = Endpoint(url)
        header("Task", "Lines written", OFF, "No prediction", "A right one", "A wrong one")
        compare(endpoint, "Edit", edit, lambda _: code, other, 16 * args.lines, args.rounds)
        compare(endpoint, "Rewrite", rewrite, older, other, args.rewrite_tokens, args.rounds)


if __name__ == "__main__":
    main()
