"""Jobs that need no script: templates, forms of answers, kept fields and tables."""

import csv
import io
import json
import re

import jsonschema
import pytest
from helpers.commands import invoke, refusal, thinking_model
from helpers.costs import assert_linear
from helpers.jobs import Echo, identity
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm import LLM, InputError, SamplingParams, StructuredOutputsParams
from qspec_llm.batch.inputs.prompts import PromptRecord
from qspec_llm.batch.prompt_job import PromptJob, ResultOptions

REVIEWS = [["7", 'Good, "really"\nyes', "-5"], ["8", "=1+1", ""], ["9", "caf\u00e9", "@x"]]
SYSTEM = "Say how the writer feels. " * 4
LABEL = ("--system", SYSTEM, "--template", "Review: {text}", "--choice", "up", "--choice", "down")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, draft="off", threads=1)


@pytest.fixture
def generate(tiny_model):
    return lambda *flags, **how: invoke("generate", tiny_model, "--threads", 1, *flags, **how)


@pytest.fixture
def reviews(tmp_path):
    with (tmp_path / "reviews.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["id", "text", "Note"], *REVIEWS])
    return tmp_path / "reviews.csv"


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def lines(text):
    return list(map(json.loads, text.split("\n")[:-1]))


def save_lines(path, *records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def test_a_table_is_labelled_as_the_python_api_would(generate, llm, reviews, tmp_path):
    result = generate("-i", reviews, "-o", tmp_path / "out.csv", *LABEL, "--keep-fields")
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Review: {text}"}]
        for _, text, _ in REVIEWS
    ]
    form = StructuredOutputsParams(choice=["up", "down"])
    expected = llm.chat(chats, SamplingParams(temperature=0, structured_outputs=form))
    rows = table(tmp_path / "out.csv")
    assert list(rows[0])[:4] == ["id", "input_text", "Note", "text"]
    assert [list(row.values())[:3] for row in rows] == [
        REVIEWS[0],
        ["8", "'=1+1", ""],
        ["9", "caf\u00e9", "'@x"],
    ]
    assert [row["text"] for row in rows] == [answer.outputs[0].text for answer in expected]
    assert [json.loads(row["messages"]) for row in rows] == chats

    prompts = [answer.prompt_token_ids for answer in expected]
    shared = next(at for at, ids in enumerate(zip(*prompts, strict=False)) if len(set(ids)) > 1)
    assert f" {2 * (shared // 16 * 16)} prompt tokens from the cache" in result.stderr


def test_a_piped_table_keeps_its_fields_in_json_lines(generate):
    flags = ("--template", "{review}", "--keep-fields", "--regex", "[ab]{2}")
    (result,) = lines(generate(*flags, input=",review,index\n0,=a,x\n").stdout)
    assert list(result.items())[:5] == [
        ("column 1", "0"),
        ("review", "=a"),
        ("input_index", "x"),
        ("index", 0),
        ("prompt", "=a"),
    ]
    assert re.fullmatch("[ab]{2}", result["text"])


def test_a_records_own_settings_go_before_the_flags(generate, llm, tmp_path):
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    stop = llm.generate("One", SamplingParams(temperature=0))[0].outputs[0].text[2:4]
    owns = [{}, {"max_tokens": 1}, {"temperature": 1, "seed": 3}, {"stop": stop}, {}]
    records = [{"prompt": "One"} | own for own in owns]
    records.append({"prompt": "One", "response_format": form, "max_tokens": 99})
    source = save_lines(tmp_path / "in.jsonl", *records)
    command = ("-i", source, "-o", tmp_path / "out", "--max-tokens", 9)
    generate(*command)
    *texts, shaped = (result["text"] for result in lines((tmp_path / "out").read_text()))
    params = [SamplingParams(**{"temperature": 0, "max_tokens": 9} | own) for own in owns]
    assert texts == [answer.outputs[0].text for answer in llm.generate(["One"] * 5, params)]
    assert len(set(texts)) == 4
    jsonschema.validate(json.loads(shaped), SCHEMA)

    records[1]["max_tokens"] = 3
    save_lines(source, *records)
    with pytest.raises(InputError, match=r"out, line 2: .* other options"):
        generate(*command)


def test_reasoning_and_calls_are_written_beside_the_text(tiny_model, generate, tmp_path):
    flags = ("-i", "-", "--chat", "--max-tokens", 5)
    (plain,) = lines(generate(*flags, input="Hi").stdout)
    assert (plain["content"], "reasoning" in plain) == (plain["text"], False)
    (thought,) = lines(invoke("generate", thinking_model(tiny_model), *flags, input="Hi").stdout)
    assert (thought["content"], thought["reasoning"]) == (None, thought["text"].strip())

    tool = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
    source = save_lines(tmp_path / "in.jsonl", {"text": "Hi", "tools": [tool], "tool_choice": tool})
    first, second = (generate("-i", source).stdout for _ in range(2))
    assert first == second
    (call,) = lines(first)[0]["tool_calls"]
    assert call["function"]["name"] == "f"
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


@pytest.mark.parametrize("form", [("--choice", "up", "--choice", "down"), ("--regex", "up|down")])
def test_reasoning_never_takes_the_place_of_a_label(tiny_model, form):
    command = ("generate", thinking_model(tiny_model), "--chat", "--max-tokens", 9, *form)
    for result in lines(invoke(*command, "-i", "-", input="One\nTwo").stdout):
        assert result["text"] == result["content"] in ("up", "down")
        assert "reasoning" not in result
    assert invoke(*command, "-p", "One").stdout in ("up\n", "down\n")
    with_room = ("--reasoning-effort", "high", "--max-tokens", 40)
    (asked,) = lines(invoke(*command, "-i", "-", *with_room, input="One").stdout)
    assert asked["reasoning"]


def test_bad_records_get_errors_and_the_rest_their_labels(generate, tmp_path):
    rows = ["1,Good,", "2,,", ",,", "3,a,b,c", f"4,{'long ' * 99},", "5,Hot,warm", "6,Bad,"]
    (tmp_path / "in.csv").write_text("\n".join(["id,text,temperature", *rows]))
    flags = ("-i", tmp_path / "in.csv", "--template", "Is {text} good?", "--max-model-len", 48)
    flags += ("--choice", "-up", "--choice", "down", "--chat", "-o", tmp_path / "out.csv")
    with pytest.raises(InputError, match=r"line 5: 4 cells.* With --skip-errors"):
        generate(*flags)
    summary = generate(*flags, "--skip-errors").stderr.splitlines()[-2:]
    results = table(tmp_path / "out.csv")
    assert [(row["id"], row["error"].partition(":")[0], bool(row["text"])) for row in results] == [
        ("1", "", True),
        ("2", "blank", False),
        ("3", "malformed", False),
        ("4", "too long", False),
        ("5", "malformed", False),
        ("6", "", True),
    ]
    downs = sum(row["text"] == "down" for row in results)
    assert summary == [
        f"Labels: -up {2 - downs}, down {downs}",
        "Errors: blank 1, malformed 2, too long 1",
    ]
    whole = (tmp_path / "out.csv").read_bytes()
    (tmp_path / "out.csv").write_bytes(b"".join(whole.splitlines(keepends=True)[:5]))
    assert generate(*flags, "--skip-errors").stderr.splitlines()[-2:] == summary
    assert (tmp_path / "out.csv").read_bytes() == whole


def test_a_broken_line_of_json_is_skipped_and_an_answer_expanded(generate, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = ("--skip-errors", "--json-schema", tmp_path / "schema.json", "--expand-json")
    first, broken, last = lines(generate(*flags, input='{"text": "a"}\n{"te\n{"text": "b"}').stdout)
    assert broken["error"].startswith("malformed: line 2: not valid JSON")
    assert [{"ok": r["ok"]} for r in (first, last)] == [
        json.loads(r["text"]) for r in (first, last)
    ]
    with pytest.raises(InputError, match="no field named"):
        generate(*flags, input='{"title": "a"}')


def test_faults_stop_the_job_before_it_starts(tiny_model, reviews, tmp_path):
    out = tmp_path / "out.csv"
    bad = {"type": "json_schema", "json_schema": {"schema": {"type": "strng"}}}
    source = save_lines(tmp_path / "in.jsonl", {"text": "a"}, {"text": "b", "response_format": bad})
    calls = save_lines(tmp_path / "calls.jsonl", {"text": "a", "tool_choice": {"type": "function"}})
    (tmp_path / "schema.json").write_text('{"type": "strng"}')
    for flags, message in [
        (("-i", source), r".*in\.jsonl, line 2: .*strng"),
        (("-i", reviews, "--template", "{text} {stars}"), r".*reviews\.csv, line 2: .*\{stars\}"),
        (("-i", reviews, "--regex", "("), "the structured output cannot be enforced"),
        (("-i", calls), r".*calls\.jsonl, line 1: .*tool_choice"),
        (("-i", reviews, "--json-schema", tmp_path / "schema.json"), r".*schema\.json: .*strng"),
        (("-i", reviews, "--regex", "a", "--choice", "a"), "give only one"),
        (("-i", reviews, "--choice", "yes,no"), "give --choice once for each"),
    ]:
        assert re.match(message, refusal("generate", tiny_model, "-o", out, *flags))
        assert not out.exists()


def echoed(path, prompts, keep_fields=False, **settings):
    records = [PromptRecord(p, n, fields={"=note": p}) for n, p in enumerate(prompts, 1)]
    job = PromptJob(records, identity(**settings), "avx2", ResultOptions(keep_fields))
    with job.output(path) as file:
        job.take_fingerprint("fp_3f9a0c1e5b7d2a64-w4a16-kv16-r1a2b3c4d-cpu1")
        job.run(Echo(), file, lambda finished: None)
    return path.read_bytes()


TRICKY = ['a,"b"\r\n\u00e9\n', "=\ud800\0"]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl"])
@pytest.mark.parametrize("keep_fields", [False, True])
def test_an_output_that_is_cut_at_any_byte_is_finished_alike(tmp_path, name, keep_fields):
    path = tmp_path / name
    whole = echoed(path, TRICKY, keep_fields)
    for end in range(len(whole) + 1):
        path.write_bytes(whole[:end])
        assert echoed(path, TRICKY, keep_fields) == whole


def test_a_table_that_is_not_this_jobs_is_left_alone(tmp_path):
    path = tmp_path / "out.csv"
    whole = echoed(path, ["a", "b", "c"])
    for held, settings, message in [
        (b"name,age\r\nAda,36", {}, "line 1: these are not the columns"),
        (whole, {"seed": 1}, "line 2: .* other options"),
        (whole.replace(b"1,b,", b"1,x,"), {}, "line 3: .* another prompt"),
        (whole.replace(b"1,b,b", b'1,b,"b'), {}, "line 3: this is not a result"),
        (whole + b"my own note", {}, "line 5: this is not a result"),
    ]:
        path.write_bytes(held)
        with pytest.raises(InputError, match=message):
            echoed(path, ["a", "b", "c"], **settings)
        assert path.read_bytes() == held


@given(st.lists(st.text("=+-@ \t\r\n1a,\"'\uff1d"), min_size=1, max_size=4))
def test_no_cell_is_a_formula_and_no_text_is_lost(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "formulas.csv"
    path.unlink(missing_ok=True)
    header, *rows = csv.reader(io.StringIO(echoed(path, texts, True).decode(), newline=""))
    assert header[0] == "'=note"
    for text, (note, answer, *_) in zip(texts, rows, strict=True):
        assert note == answer in (text, f"'{text}")
        is_number = re.fullmatch("-1+(,1+)?", answer)
        assert is_number or not answer.lstrip().startswith(tuple("=+-@\uff1d"))


@pytest.mark.slow
def test_the_cost_of_a_job_is_linear(generate, tmp_path):
    def run(rows):
        text = "review,seed\n" + "".join(f"Row {n},{n}\n" for n in range(rows))
        (tmp_path / "out.csv").unlink(missing_ok=True)
        flags = ("--template", "{review}", "--keep-fields", "--max-tokens", 1, "--draft", "off")
        for _ in ("answers", "resumes"):
            generate("-o", tmp_path / "out.csv", *flags, input=text)

    assert_linear(run, 30, 300)
