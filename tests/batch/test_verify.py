"""`qspec verify`: every file that `generate` writes passes, and none with an edited answer."""

import csv
import json
import shutil
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import tiny
from helpers.commands import invoke, refusal, thinking_model
from helpers.support import PARIS, qspec
from hypothesis import given, settings
from hypothesis import strategies as st

from qspec_llm import LLM, SamplingParams
from qspec_llm.batch import made_with
from qspec_llm.batch import verify as verifying
from qspec_llm.core import arithmetic

RELEASED = Path(__file__).with_name("released")
GOLDEN_MODEL = Path(__file__).parents[1] / "checkpoints" / "v1-hadamard"
SEEDED = ("--max-tokens", 24, "--temperature", 1, "--seed", 5, "--threads", 1)
SCHEMA = {
    "type": "object",
    "properties": {"text": {"enum": ["=1", "b"]}, "size": {"enum": [1, 2.5, None]}},
    "required": ["text", "size"],
    "additionalProperties": False,
    "description": "Long enough to be written only once. " * 15,
}
TOOL = {"name": "wave", "parameters": {"type": "object", "properties": {}}}
RECORDS = [
    {"prompt": "=1+1"},
    {"prompt": "'=1+1"},
    {"prompt": ' Two\r\nlines, "quoted" _x0041_ \u2028 ', "stop": ["e", "a"], "top_k": 9},
    {"prompt": "007", "temperature": 0, "repetition_penalty": 1.5, "min_tokens": 3},
    {"prompt": ""},
    {"id": 7, "messages": PARIS, "seed": 2**63 + 1},
    {"messages": PARIS, "tools": [TOOL], "tool_choice": "required", "max_tokens": 90},
    {"prompt": "Count", "structured_outputs": {"regex": "[0-9]{3}\r\n"}},
]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return list(map(json.loads, path.read_bytes().splitlines()))


def generate(model, output, records, *flags):
    source = write_lines(output.with_name("input.jsonl"), records)
    invoke("generate", model, "-i", source, "-o", output, *flags)
    return output


def verified(model, path, *flags):
    return invoke("verify", model, "-i", path, "--threads", 1, *flags).stderr


def failure(model, path):
    return invoke("verify", model, "-i", path, "--threads", 1, status=1).stderr


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    folder, prompts = tmp_path_factory.mktemp("verify"), ["Once", "The harbour", "def merge("]
    path = generate(tiny_model, folder / "out.jsonl", prompts, *SEEDED)

    def edited(place, **changes):
        """A value of None takes its key out."""
        results = read_lines(path)
        results[place] = {k: v for k, v in (results[place] | changes).items() if v is not None}
        return write_lines(folder / "edited.jsonl", results)

    return SimpleNamespace(path=path, results=read_lines(path), edited=edited)


@pytest.mark.parametrize("name", ["out", "out.csv", "out.tsv.gz", "out.xlsx", "out.parquet"])
def test_every_format_holds_all_that_is_needed(tiny_model, tmp_path, name):
    options = ("--skip-errors", "--precision", "w4a8", "--kv-cache-dtype", "int8")
    report = verified(tiny_model, generate(tiny_model, tmp_path / name, RECORDS, *SEEDED, *options))
    assert "Verified: 7 of 7 answers" in report
    assert "1 record with an error had no answer" in report


@pytest.mark.parametrize("name", ["out.jsonl.gz", "out.csv", "out.xlsx", "out.parquet"])
@pytest.mark.parametrize("kind", ["probabilities", "json"])
def test_added_columns_are_verified_beside_kept_fields(tiny_model, tmp_path, name, kind):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = ("--probabilities", "--choice", "-no", "--choice", "-no way", "--choice", "yes")
    if kind == "json":
        flags = ("--expand-json", "--json-schema", tmp_path / "schema.json")
    records = [{"Prompt": p, "messages": "", "size": 1, "made_with": "wood"} for p in ("A", "B")]
    records[1]["max_tokens"] = 2
    out = generate(tiny_model, tmp_path / name, records, *flags, "--keep-fields")
    assert "Verified: 2 of 2" in verified(tiny_model, out)


def test_reasoning_and_a_context_that_cuts_an_answer(tiny_model, tmp_path):
    model, flags = thinking_model(tiny_model), ("--thinking-token-budget", 5, "--max-model-len", 48)
    out = generate(model, tmp_path / "out", ["Why?"], "--chat", "--min-tokens", 99, *flags)
    (result,) = read_lines(out)
    assert result["reasoning"]
    assert result["prompt_tokens"] + result["completion_tokens"] == 48
    assert "Verified" in verified(model, out)
    for key in ("reasoning", "content"):
        assert f"{key} is 'x'" in failure(model, write_lines(out, [result | {key: "x"}]))


def test_a_text_passes_however_it_was_tokenized(tiny_model, job):
    params = SamplingParams(max_tokens=24, seed=5)
    (answer,) = LLM(tiny_model, threads=1).generate("Once", params)[0].outputs
    assert answer.text == job.results[0]["text"]
    assert tiny.tokenizer().encode(answer.text, add_special_tokens=False) != answer.token_ids
    assert "Verified: 3 of 3" in verified(tiny_model, job.path)


def test_the_stored_answers_are_the_drafts(tiny_model, tmp_path, monkeypatch):
    engines, open_engine = [], verifying.open_engine
    monkeypatch.setattr(
        verifying, "open_engine", lambda *a: engines.append(open_engine(*a)) or engines[0]
    )
    alphabet = "|".join("abcdefghijklmnopqrstuvwxyz0123456789")
    out = generate(
        tiny_model, tmp_path / "out", ["A"], "--regex", f"(({alphabet})~){{60}}", *SEEDED[2:]
    )
    verified(tiny_model, out)
    stats = engines[0].stats()
    assert stats.rounds < stats.generated_tokens / 8


@settings(max_examples=15)
@given(
    st.integers(0, 2), st.integers(0, 200), st.integers(0, 200), st.text(" a\n'\ufffd", max_size=2)
)
def test_any_edit_of_a_text_fails(tiny_model, job, place, start, cut, added):
    text = job.results[place]["text"]
    start %= len(text) + 1
    if (changed := text[:start] + added + text[start + cut :]) == text:
        changed += "."
    report = failure(tiny_model, job.edited(place, text=changed))
    assert f"line {place + 1} (index {place}): token " in report
    assert "Verified" not in report


def test_the_first_record_and_token_that_differ_are_named(tiny_model, tmp_path):
    out = generate(tiny_model, tmp_path / "out", ["A", "B", "C"], "--regex", "~[0-9]~[0-9]~~")
    first, *others = read_lines(out)
    text = others[0]["text"]
    write_lines(out, [first, *(result | {"text": result["text"][:3] + "x~~"} for result in others)])
    assert (
        f"line 2 (index 1): token 4 differs: after {text[:3]!r} the model writes {text[3]!r}, "
        "and the file has 'x~~'"
    ) in failure(tiny_model, out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"finish_reason": "abort"}, "finish_reason is 'abort'"),
        ({"completion_tokens": 99}, "completion_tokens is 99"),
        ({"content": "More"}, "content is 'More' and should be None"),
        ({"prompt": "Another"}, "token 1 differs: at the start"),
        ({"text": "long " * 99_999}, "token 1 differs"),
        ({"text": "\ud800"}, "token 1 differs"),
        ({"error": "blank: line 2", "prompt_tokens": 0}, "has an error and so no answer, but text"),
    ],
    ids=range(7),
)
def test_other_edits_fail_too(tiny_model, job, changes, message):
    assert message in failure(tiny_model, job.edited(1, **changes))


@pytest.mark.parametrize("column", ["text", "p_no"])
def test_an_edited_cell_fails_in_every_table(tiny_model, tmp_path, column):
    flags, value = ("--probabilities", "--choice", "no", "--choice", "yes"), 0.5
    paths = [
        generate(tiny_model, tmp_path / f"o.{k}", ["A"], *flags) for k in ("csv", "xlsx", "parquet")
    ]
    with paths[0].open(newline="") as file:
        header, row = csv.reader(file)
    place = header.index(column)
    with paths[0].open("w", newline="", encoding="utf-8-sig") as file:  # As Excel saves it.
        csv.writer(file, delimiter=";").writerows([header, row])
    assert "Verified" in verified(tiny_model, paths[0])
    paths[0].write_bytes(paths[0].read_bytes().replace(f";{row[place]};".encode(), b";0.5;", 1))
    book = openpyxl.load_workbook(paths[1])
    book.active.cell(2, place + 1, value)
    book.save(paths[1])
    pq.write_table(pq.read_table(paths[2]).set_column(place, column, pa.array([value])), paths[2])
    for path in paths:
        assert "0.5" in failure(tiny_model, path)


def test_answers_with_no_seed_are_counted_and_do_not_pass(tiny_model, tmp_path):
    records = [{"prompt": "A"}, {"prompt": "B", "seed": 1}, {"prompt": "C", "seed": -1}]
    out = generate(tiny_model, tmp_path / "out", records, *SEEDED[:4])
    report = failure(tiny_model, out)
    assert "Not verified: 1 of 3 answers" in report
    assert "2 answers sampled with no seed" in report
    assert "0 of 1" in failure(tiny_model, write_lines(out, read_lines(out)[:1]))


def test_another_fingerprint_is_named_before_any_work(tiny_model, job, monkeypatch):
    monkeypatch.delattr(verifying, "open_engine")
    command = ("verify", tiny_model, "-i", job.path)
    assert "precision" in refusal(*command, "--precision", "w4a8")
    assert "cache" in refusal(*command, "--kv-cache-dtype", "int8")
    other_model = refusal("verify", GOLDEN_MODEL, "-i", job.path)
    assert "line 1: this has another fingerprint" in other_model
    assert "precision" not in other_model
    last = job.results[2]["fingerprint"].removesuffix(str(arithmetic.VERSION)) + "99"
    message = refusal("verify", tiny_model, "-i", job.edited(2, fingerprint=last))
    assert "line 3" in message
    assert "arithmetic" in message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"made_with": None}, "lacks made_with"),
        ({"fingerprint": ""}, "lacks fingerprint"),
        ({"fingerprint": "mine"}, "fingerprint"),
        ({"text": None}, "lacks text"),
        ({"prompt": None}, "lacks its 'prompt'"),
        ({"index": "one"}, "index must be"),
        ({"made_with": "{"}, "no JSON object"),
        ({"made_with": {"temperature": "hot"}}, "temperature"),
        ({"made_with": {"structured_outputs": [1]}}, "cannot be used"),
        ({"made_with": {"n": 2}}, "newer version"),
        ({"made_with": {"precision": "w4a16", "max_model_len": 99}}, "another job"),
        ({"made_with": {"tools": {"same_as": "0"}}}, "from another result"),
    ],
)
def test_what_a_file_lacks_is_named_before_any_work(tiny_model, job, monkeypatch, changes, message):
    monkeypatch.delattr(verifying, "open_engine")
    found = refusal("verify", tiny_model, "-i", job.edited(2, **changes))
    assert "edited.jsonl, line 3: " in found
    assert message in found


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("857ae09-generate.jsonl", "lacks fingerprint and made_with.*0.1.0"),
        ("857ae09-local.csv", "line 2: .*0.1.0"),
        ("8819822-generate.csv", "0.1.0"),
        ("857ae09-run-batch.jsonl", "run-batch"),
        ("prompts.jsonl", "not a result of qspec generate"),
    ],
)
def test_other_files_are_told_apart(name, message):
    with pytest.raises(ValueError, match=message):
        invoke("verify", "no/model", "-i", RELEASED / name)


def test_a_long_setting_is_written_once_even_by_a_resumed_job(tiny_model, tmp_path):
    records = [{"prompt": prompt, "structured_outputs": {"json": SCHEMA}} for prompt in "ABC"]
    generate(tiny_model, tmp_path / "out", records[:1])
    results = read_lines(out := generate(tiny_model, tmp_path / "out", records))
    assert ["Long enough" in str(result) for result in results] == [True, False, False]
    assert "2 of 2" in verified(tiny_model, write_lines(out, [results[2], results[0]]))


def test_a_schema_too_long_for_a_cell_is_refused_before_the_work(tiny_model, tmp_path):
    record = {"prompt": "A", "structured_outputs": {"json": SCHEMA | {"title": "x" * 40_000}}}
    with pytest.raises(ValueError, match="'made_with' in row 2 is too long"):
        generate(tiny_model, tmp_path / "out.xlsx", [record])


def test_a_template_gets_the_date_of_the_job(tiny_model, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model, tmp_path / "dated")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE)
    with monkeypatch.context() as patch:
        patch.setattr(made_with, "datetime", SimpleNamespace(now=lambda: datetime(1999, 2, 3, 4)))
        (result,) = read_lines(out := generate(model, tmp_path / "out", ["A"], "--chat", *SEEDED))
    assert result["made_with"].pop("template_time") == "1999-02-03"
    assert "Verified" in verified(model, out)
    assert "Not verified" in failure(model, write_lines(out, [result]))


@pytest.mark.slow
def test_the_command_reads_a_pipe_and_exits_with_1(tiny_model, job):
    for path, status in ((job.path, 0), (job.edited(0, text="Mine"), 1)):
        assert qspec("verify", tiny_model, "-i", "-", input=path.read_text()).returncode == status
