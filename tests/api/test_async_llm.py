"""`AsyncLLM` gives what `LLM` gives, and a task that leaves frees its slot."""

import asyncio
import inspect
import threading

import pytest
from helpers.support import PARIS, answers, greedy

from qspec_llm import LLM, AsyncLLM, InputError, QSpecError, SamplingParams

OPTIONS = {"draft": "off", "runner": "pooling", "kv_cache_tokens": 4096}
ENDLESS = greedy(None, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with AsyncLLM(tiny_model, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def blocking(tiny_model):
    with LLM(tiny_model, **OPTIONS) as llm:
        yield llm


async def tokens_of(deltas):
    return [token async for delta in deltas for token in delta.token_ids]


def test_both_classes_have_the_same_verbs():
    def verbs(kind):
        public = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
        functions = {name: getattr(member, "fget", member) for name, member in public.items()}
        return {name: list(inspect.signature(each).parameters) for name, each in functions.items()}

    assert verbs(AsyncLLM) == verbs(LLM)


def test_concurrent_calls_give_the_blocking_answers(llm, blocking):
    params, prompts = SamplingParams(seed=4, n=2, logprobs=1), ["a", "the sea", [5, 6]]

    async def run():
        return await asyncio.gather(
            llm.generate(prompts, params),
            llm.chat([PARIS, PARIS * 2], params),
            llm.embed(prompts),
            llm.generate([]),
            *(tokens_of(llm.stream(prompt, greedy())) for prompt in prompts),
        )

    texts, replies, vectors, nothing, *streamed = asyncio.run(run())
    assert answers(texts) == answers(blocking.generate(prompts, params))
    expected = blocking.chat([PARIS, PARIS * 2], params)
    assert [result.outputs for result in replies] == [result.outputs for result in expected]
    assert [v.outputs for v in vectors] == [v.outputs for v in blocking.embed(prompts)]
    assert streamed == [r.outputs[0].token_ids for r in blocking.generate(prompts, greedy())]
    assert nothing == []


async def whole(llm, inside=None):
    await llm.generate(["a", "b"], ENDLESS)


async def read_on(llm, inside=None):
    await tokens_of(llm.stream(PARIS, ENDLESS))


async def break_off(llm, inside):
    async for _ in llm.stream("a", ENDLESS):
        assert inside.wait(60)  # It would otherwise leave before the second step, or in it.
        break


@pytest.mark.parametrize("call", [whole, read_on, break_off])
def test_a_call_that_is_left_takes_no_further_step(llm, monkeypatch, call):
    """The engine is held inside its second step while the caller leaves."""
    step, steps, inside, left = llm._engine.step, [], threading.Event(), threading.Event()

    def held():
        steps.append(llm.stats().running)
        if len(steps) == 2:
            inside.set()
            assert left.wait(60)
        return step()

    async def run():
        task = asyncio.create_task(call(llm, inside))
        assert await asyncio.to_thread(inside.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        for _ in range(3):  # Python closes an abandoned generator in a task of its own.
            await asyncio.sleep(0)
        left.set()
        await llm.generate("c", greedy(1))

    monkeypatch.setattr(llm._engine, "step", held)
    asyncio.run(run())
    assert steps[1] > 0 and steps[2:] == [0]
    assert llm.stats().kv_tokens_in_use == 0


def test_errors_reach_only_their_own_call(llm):
    impossible = greedy(min_tokens=1, stop_token_ids=list(range(403)))

    async def run():
        calls = [llm.generate(""), tokens_of(llm.stream("a", impossible)), llm.generate("a")]
        return await asyncio.gather(*calls, return_exceptions=True)

    empty, failed, (fine,) = asyncio.run(run())
    assert isinstance(empty, InputError) and "empty" in str(empty)
    assert isinstance(failed, QSpecError) and "ruled out" in str(failed)
    assert fine.finished


def test_closing_fails_the_calls_in_progress(tiny_model):
    async def run():
        async with AsyncLLM(tiny_model, **OPTIONS) as llm:
            deltas = llm.stream("a", greedy(None, ignore_eos=True, n=64))
            await anext(deltas)
            preparing = asyncio.create_task(whole(llm))
        for call in (tokens_of(deltas), preparing, llm.chat(PARIS), read_on(llm)):
            with pytest.raises(QSpecError, match="closed"):
                await call

    asyncio.run(run())
