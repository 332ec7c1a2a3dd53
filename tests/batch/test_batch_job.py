"""`qspec run-batch`."""

import asyncio
import json

import pytest
from helpers.commands import invoke, refusal
from helpers.embedding_model import save_embedding_model
from helpers.jobs import identity
from helpers.support import PARIS, greedy
from openai.types import Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from qspec_llm import LLM, QSpecError, SamplingParams
from qspec_llm.batch.batch_job import BatchJob
from qspec_llm.batch.inputs.requests import BatchRequest

SETTINGS = {"max_tokens": 6, "temperature": 1, "seed": 4}
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def line(label, url=CHAT, method="POST", **body):
    request = {"custom_id": label, "method": method, "url": url, "body": {"model": "m"} | body}
    return json.dumps(request)


LINES = [
    line("chat", messages=PARIS, n=2, **SETTINGS),
    '{"custom_id": "cut", "body": {',
    line("hot", messages=PARIS, temperature=-1),
    "",
    line("text", COMPLETE, prompt="Once", **SETTINGS),
    line("chat", messages=PARIS),
    line("where", "/v1/images/generations"),
    line("how", method="GET"),
    line("stream", messages=PARIS, stream=True),
    line("who", messages=PARIS, model="another"),
    line(None, messages=PARIS),
    line("embed", "/v1/embeddings", input="Once"),
    line("respond", "/v1/responses", input=PARIS, max_output_tokens=16, temperature=0),
    line("message", "/v1/messages", messages=PARIS, max_tokens=16, temperature=0),
]


@pytest.fixture(scope="module")
def command(tiny_model, tmp_path_factory):
    source = tmp_path_factory.mktemp("batch") / "requests.jsonl"
    source.write_bytes("\r\n".join(LINES).encode("utf-8-sig"))
    return ("run-batch", tiny_model, "-i", source, "--served-model-name", "m", "--threads", 1)


@pytest.fixture(scope="module")
def whole(command):
    return invoke(*command)


def results_in(data):
    return list(map(json.loads, data.splitlines()))


def test_each_line_is_answered_by_its_route(tiny_model, whole):
    results = results_in(whole.stdout.encode())
    chat, text, embed, respond, message = (results[at] for at in (0, 3, -3, -2, -1))
    llm = LLM(tiny_model, draft="off", threads=1)
    (expected,) = llm.chat(PARIS, SamplingParams(n=2, **SETTINGS))
    choices = ChatCompletion.model_validate(chat["response"]["body"], strict=True).choices
    assert [choice.message.content for choice in choices] == [o.text for o in expected.outputs]
    (choice,) = Completion.model_validate(text["response"]["body"], strict=True).choices
    assert choice.text == llm.generate("Once", SamplingParams(**SETTINGS))[0].outputs[0].text
    assert (chat["error"], chat["response"]["status_code"]) == (None, 200)
    assert embed["response"]["status_code"] == 400
    greedy_text = llm.chat(PARIS, greedy(16))[0].outputs[0].text
    assert Response.model_validate(respond["response"]["body"]).output_text == greedy_text
    assert message["response"]["body"]["content"][0]["text"] == greedy_text
    assert {tuple(result) for result in results} == {("id", "custom_id", "response", "error")}
    assert len({result["id"] for result in results}) == len(results)


def test_a_bad_line_gets_an_error_and_the_rest_go_on(whole):
    failed = [result for result in results_in(whole.stdout.encode())[:-3] if result["error"]]
    assert [(r["custom_id"], r["error"]["code"]) for r in failed] == [
        (None, "invalid_json_line"),
        ("hot", "invalid_request_error"),
        ("chat", "duplicate_custom_id"),
        ("where", "invalid_url"),
        ("how", "invalid_method"),
        ("stream", "invalid_request"),
        ("who", "model_not_found"),
        (None, "invalid_custom_id"),
    ]
    hot = failed[1]
    assert hot["error"]["message"].startswith("line 3: temperature")
    assert hot["response"]["status_code"] == 400
    assert ErrorObject.model_validate(hot["response"]["body"]["error"]).param == "temperature"
    assert "requests.jsonl, line 2: not valid JSON" in whole.stderr
    assert "--served-model-name" in whole.stderr


def test_a_batch_resumes_and_spares_what_is_not_its_own(command, whole, tmp_path):
    out, held = tmp_path / "out", b"".join(whole.stdout.encode().splitlines(keepends=True)[:3])
    out.write_bytes(whole.stdout.encode()[: len(held) + 90])
    assert "other options" in refusal(*command, "-o", out, "--precision", "w4a8")
    assert "after 3 of 13" in invoke(*command, "-o", out).stderr
    assert out.read_bytes().startswith(held)
    before, after = results_in(whole.stdout.encode()), results_in(out.read_bytes())
    assert [result["id"] for result in after] == [result["id"] for result in before]
    assert after[3]["response"]["body"]["choices"] == before[3]["response"]["body"]["choices"]
    assert "already holds all 13" in invoke(*command, "-o", out).stderr

    other = ("-i", "-", "-o", out)
    assert "another request than input line 1" in refusal(*command, *other, input=LINES[2])


@pytest.mark.slow
def test_embeddings_come_from_the_second_model(command, tmp_path):
    model = save_embedding_model(tmp_path)
    text = "\n".join([line("embed", "/v1/embeddings", input="Once", model=str(model)), LINES[0]])
    result = invoke(*command, "-i", "-", "--embedding-model", model, input=text)
    embed, chat = results_in(result.stdout.encode())
    (entry,) = CreateEmbeddingResponse.model_validate(embed["response"]["body"]).data
    assert entry.embedding == LLM(model).embed("Once")[0].outputs.embedding
    assert chat["response"]["body"]["object"] == "chat.completion"


def test_lines_are_held_back_kept_in_order_and_left_if_the_engine_is_gone(tmp_path):
    running = []

    async def app(scope, receive, send):
        number = json.loads((await receive())["body"])["n"]
        running.append(running[-1] + 1 if running else 1)
        await asyncio.sleep(0.01 * (number % 3 == 0))
        running.append(running[-1] - 1)
        status, body = (
            (503, {"error": {"message": "gone"}}) if number == 7 else (200, {"n": number})
        )
        await send({"status": status})
        await send({"body": json.dumps(body).encode()})

    job = BatchJob(
        [BatchRequest(n + 1, str(n), CHAT, {"n": n}) for n in range(20)], identity(), "cpu"
    )
    with job.output(tmp_path / "out") as file, pytest.raises(QSpecError, match=r"gone.* line 8"):
        asyncio.run(job.run(app, 3, file, lambda: None))
    results = results_in((tmp_path / "out").read_bytes())
    assert [result["response"]["body"]["n"] for result in results] == list(range(7))
    assert max(running) == 3
