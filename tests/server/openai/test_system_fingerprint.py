"""Every completion and chunk says which model and arithmetic made it."""

import json

from helpers.commands import invoke

from qspec_llm import LLM


def test_answers_chunks_and_batch_results_have_the_fingerprint(tiny, tiny_model):
    few = {"max_tokens": 3}
    streamed = few | {"stream": True, "stream_options": {"include_usage": True}}
    replies = [tiny.chat(**few), *tiny.chat(**streamed)]
    replies += [tiny.complete(**few), *tiny.complete(**streamed)]
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", **few}}
    result = json.loads(invoke("run-batch", tiny_model, "-i", "-", input=json.dumps(line)).stdout)
    with LLM(tiny_model) as llm:
        assert {reply.system_fingerprint for reply in replies} == {llm.fingerprint}
        assert result["response"]["body"]["system_fingerprint"] == llm.fingerprint
