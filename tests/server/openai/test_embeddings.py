"""/v1/embeddings gives what `LLM.embed` gives, alone or beside a chat model."""

import base64

import numpy as np
import openai
import pytest
from helpers.embedding_model import save_embedding_model
from helpers.server import serve
from helpers.support import assert_refused, qspec

from qspec_llm import LLM, PoolingParams

TEXTS = ["The sea", "A river runs to it.", "é"]
OWN = {"extra_body": {"input_is_token_ids": True}}
EMBED = "/v1/embeddings"


@pytest.fixture(scope="module")
def embedding_model(tmp_path_factory):
    return save_embedding_model(tmp_path_factory.mktemp("embedding"))


@pytest.fixture(scope="module")
def llm(embedding_model):
    return LLM(embedding_model)


@pytest.fixture(scope="module")
def both(tiny_model, embedding_model):
    with serve(tiny_model, "--embedding-model", embedding_model) as server:
        yield server


def vectors(results):
    return [result.outputs.embedding for result in results]


def test_floats_base64_ids_and_dimensions(both, embedding_model, llm):
    def embed(input, **options):
        answer = both.client.embeddings.create(model=str(embedding_model), input=input, **options)
        openai.types.CreateEmbeddingResponse.model_validate(answer.to_dict(), strict=True)
        assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
        return [entry.embedding for entry in answer.data], answer.usage.total_tokens

    results = llm.embed(TEXTS)
    ids = [result.prompt_token_ids for result in results]
    expected = vectors(results), sum(map(len, ids))
    assert embed(TEXTS) == embed(TEXTS, encoding_format="float") == embed(ids, **OWN) == expected
    assert embed(TEXTS[0])[0] == embed(ids[0], **OWN)[0] == expected[0][:1]
    assert embed(TEXTS * 50)[0] == expected[0] * 50
    short = vectors(llm.embed(TEXTS, pooling_params=PoolingParams(dimensions=32)))
    assert embed(TEXTS, dimensions=32)[0] == short
    (entry,) = both.send(EMBED, {"input": TEXTS[0], "encoding_format": "base64"})[1]["data"]
    assert np.frombuffer(base64.b64decode(entry["embedding"]), "<f4").tolist() == expected[0][0]


def test_ollamas_route_gives_the_same_vectors(both, embedding_model, llm):
    name, results = str(embedding_model), llm.embed(TEXTS)
    answer = both.ollama.embed(name, TEXTS, truncate=True, options={"num_ctx": 2048})
    assert answer.embeddings == vectors(results)
    assert both.ollama.embeddings(name, TEXTS[0]).embedding == answer.embeddings[0]
    assert answer.prompt_eval_count == sum(len(result.prompt_token_ids) for result in results)
    assert len(both.ollama.embed(f"{name}:latest", "a", dimensions=32).embeddings[0]) == 32
    assert both.ollama.show(both.ollama.list().models[1].model).capabilities == ["embedding"]


def test_each_model_answers_its_own_routes(both, tiny_model, embedding_model):
    names = [model.id for model in both.client.models.list()]
    assert names == [str(tiny_model), str(embedding_model)]
    assert both.client.models.retrieve(names[1]).id == names[1]
    assert both.chat(max_tokens=2).usage.completion_tokens
    with pytest.raises(openai.BadRequestError, match="only for embeddings"):
        both.chat(model=names[1])
    with pytest.raises(openai.NotFoundError, match=names[1]):
        both.client.embeddings.create(model=names[0], input="a")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": ["a", ""]}, "input 1: the text to embed is empty"),
        ({"input": []}, "empty"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": ["a", "~" * 3000]}, "input 1"),
        ({"input": [[5] * 2000] * 151, "input_is_token_ids": True}, "300000 tokens"),
        ({"input": [403], "input_is_token_ids": True}, "402"),
        ({"input": [[57668, 53901]]}, "check_embedding_ctx_length=False"),
        ({"input": [5, 6]}, "input_is_token_ids"),
        ({"embd_normalize": -1}, "embd_normalize is not supported"),
        ({"dimensions": 129}, "128"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"prompt_name": "query"}, "prompt_name"),
        ({"truncate_prompt_tokens": 5}, "not supported"),
    ],
)
def test_a_bad_field_is_named(both, fields, words):
    status, error = both.send(EMBED, {"input": "a"} | fields)
    assert status == 400 and words in error.message


@pytest.mark.slow
def test_a_model_with_no_head_is_served_alone(embedding_model, llm):
    with serve(embedding_model, "--max-num-seqs", 2, "--max-queue", 0) as server:
        data = server.send(EMBED, {"input": TEXTS})[1]["data"]
        assert [entry["embedding"] for entry in data] == vectors(llm.embed(TEXTS))
        with pytest.raises(openai.BadRequestError, match="cannot generate"):
            server.complete()


@pytest.mark.slow
def test_a_chat_model_is_no_embedding_model(tiny_model):
    result = qspec("serve", tiny_model, "--port", 0, "--embedding-model", tiny_model)
    assert_refused(result, "no embedding model")
