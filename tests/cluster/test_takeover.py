"""One engine takes up what another began, wherever that one stopped. No Ray is needed."""

import asyncio
import contextlib
import copy
from collections import defaultdict

import pytest

from qspec_llm import SamplingParams, StructuredOutputsParams
from qspec_llm.api.loading import load_model
from qspec_llm.cluster.progress import RequestProgress
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.loop import Engine
from qspec_llm.server.engine_host import EngineHost
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Job
from qspec_llm.server.served import ServedModel

PROMPTS = [list(range(40, 60)), list(range(300, 305))]
SCHEMA = {"type": "array", "items": {"enum": ["grün", 7, None]}, "minItems": 3, "maxItems": 5}
CASES = {
    "unseeded": {"seed": None, "n": 2},
    "penalties": {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.3}
    | {"logit_bias": {70: 6, 71: 6}, "logprobs": 2},
    "schema": {"structured_outputs": StructuredOutputsParams(json=SCHEMA), "max_tokens": 60},
    "regex": {"structured_outputs": StructuredOutputsParams(regex="(é|漢字){2,4}!"), "n": 2},
    "stop strings": {"structured_outputs": StructuredOutputsParams(regex="ab é ab éc ab écd xyz")}
    | {"stop": ["ab écd"], "max_tokens": 40},
    "min_tokens": {"min_tokens": 6, "logit_bias": {1: 100}},
    "stop tokens": {"n": 3, "stop_token_ids": list(range(100, 180))},
    "scored prompt": {"n": 2, "prompt_logprobs": 1, "logprobs": 1, "max_tokens": 3},
    "only the prompt": {"n": 2, "prompt_logprobs": 1, "max_tokens": 0},
}


@pytest.fixture(scope="module")
def engines(tiny_model):
    """They differ in all that may differ, the kernel set too."""
    model = load_model(str(tiny_model))
    first = Engine.load(model, EngineOptions(threads=1, draft="off"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QSPEC_ISA", "portable")
        options = EngineOptions(threads=1, draft="a4", spec_tokens=3, max_num_seqs=2)
        return first, Engine.load(model, options)


def hosting(engine, max_queue=64):
    grammars = ServedModel.of("m", engine).grammars
    return contextlib.closing(EngineHost(engine, grammars, "m", max_queue))


async def updates_of(host, job):
    return [update async for updates in host.generate(job) for update in updates]


def streamed(updates):
    """All that a client is told, by choice, however the tokens were grouped."""
    told = defaultdict(list)
    for update in updates:
        delta, events = update.delta, told[update.index]
        events += [update.prompt_logprobs] if update.prompt_logprobs else []
        scores = delta.logprobs or [None] * len(delta.token_ids)
        events += zip(delta.token_ids, delta.token_texts, scores, strict=True)
        events += [(delta.finish_reason, update.stop_reason)] if delta.finish_reason else []
    return told


def recorded(progress, updates):
    updates = copy.deepcopy(updates)
    for update in updates:
        progress.record(update)
    return updates


@pytest.mark.parametrize("case", CASES)
def test_an_answer_goes_on_unchanged_from_any_point(engines, case):
    job = Job(PROMPTS, SamplingParams(**{"max_tokens": 12, "seed": 3} | CASES[case]))
    start = RequestProgress(job)

    async def run():
        with hosting(engines[0]) as first, hosting(engines[1]) as second:
            whole = await updates_of(first, start.remainder(False))
            cuts = [whole[:cut] for cut in range(len(whole))]
            # A later choice can be ahead of an earlier one.
            cuts += [[u for u in whole if u.index == 1][:cut] for cut in (1, 99)]
            for before in cuts:
                progress = copy.deepcopy(start)
                told = recorded(progress, before)
                told += recorded(progress, await updates_of(second, progress.remainder(True)))
                assert streamed(told) == streamed(whole)
                assert progress.finished
        return whole

    whole = asyncio.run(run())
    assert not engines[1].busy and not engines[1].stats().kv_tokens_in_use
    if case == "stop strings":
        assert "".join(u.delta.text for u in whole if u.index == 0) == "ab é ab éc "


def test_equal_prompts_without_a_seed_get_different_answers(engines):
    async def run():
        job = Job([PROMPTS[0]] * 2, SamplingParams(ignore_eos=True))
        with hosting(engines[0]) as host:
            return streamed(await updates_of(host, RequestProgress(job).remainder(False)))

    told = asyncio.run(run())
    assert told[0] != told[1]


def test_usage_adds_up_over_both_engines(engines):
    progress = RequestProgress(
        Job(PROMPTS[:1], SamplingParams(max_tokens=40, seed=1, ignore_eos=True))
    )

    async def run():
        with hosting(engines[1]) as host:
            await updates_of(host, progress.remainder(False))  # Fills the prefix cache.
            *_, last = recorded(progress, (await updates_of(host, progress.remainder(False)))[:4])
            return last, await updates_of(host, progress.remainder(True))

    last, rest = asyncio.run(run())
    total = recorded(progress, rest)[-1]
    assert last.drafted and rest[-1].drafted
    assert total.drafted == last.drafted + rest[-1].drafted
    assert total.accepted == last.accepted + rest[-1].accepted
    assert total.cached_tokens == last.cached_tokens == 16


def test_a_full_queue_still_takes_a_job_that_has_moved(engines):
    params = SamplingParams(max_tokens=2000, n=2, ignore_eos=True)
    progress = RequestProgress(Job(PROMPTS[:1], SamplingParams(max_tokens=1)))

    async def run():
        with hosting(engines[1], max_queue=0) as host:
            async with contextlib.aclosing(host.generate(Job(PROMPTS[:1], params))) as filling:
                await anext(filling)
                with pytest.raises(ApiError, match="queue is full"):
                    await updates_of(host, progress.remainder(False))
                async with contextlib.aclosing(host.generate(progress.remainder(True))) as moved:
                    assert await anext(moved) == []

    asyncio.run(run())
