"""The engine's thread and its two adapters, over a back end that has no tensors."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers.fake import continuation, fake_engine
from helpers.support import greedy

from qspec_llm import InputError, QSpecError
from qspec_llm.api import loop_dispatch
from qspec_llm.api.adapters import AsyncEngine, BlockingEngine
from qspec_llm.api.prepare import EngineRequest

SLOTS = 4


@pytest.fixture
def engine():
    return fake_engine(draft="off", max_num_seqs=SLOTS)


@pytest.fixture
def blocking(engine):
    with closing(BlockingEngine(engine)) as adapter:
        yield adapter


def request(number, length, **options):
    return EngineRequest([number, 1, 2], greedy(length, **options))


def assert_idle(adapter):
    stats = adapter.stats()
    assert (stats.running, stats.waiting, stats.kv_tokens_in_use) == (0, 0, 0)


def test_callers_on_many_threads_each_get_their_own_answers_in_order(blocking):
    def call(seed):
        rng = random.Random(seed)
        asked = [
            request(rng.randrange(999), rng.randint(1, 9), n=rng.randint(1, 6))
            for _ in range(rng.randrange(30))
        ]
        results = [result for ready in blocking.in_order(asked) for result in ready]
        for each, result in zip(asked, results, strict=True):
            expected = continuation(each.prompt, each.params.max_tokens)
            assert [output.token_ids for output in result.outputs] == [expected] * each.params.n
        return len(results)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(call, range(16))) > 100
    assert_idle(blocking)


def test_a_lazy_source_is_read_only_a_little_ahead(blocking):
    source = (request(number, 2) for number in range(1000))
    with closing(blocking.as_completed(source)) as events:
        assert next(filter(None, events)).position == 0
    assert next(source).prompt[0] == 2 * SLOTS
    assert_idle(blocking)


def test_a_request_that_the_engine_refuses_ends_only_its_own_call(blocking):
    stream = blocking.stream(request(5, 6))
    tokens = [*next(stream).token_ids]
    with pytest.raises(InputError, match="empty"):
        list(blocking.in_order([request(1, 99), EngineRequest([], greedy())]))
    tokens += [token for delta in stream for token in delta.token_ids]
    assert tokens == continuation([5, 1, 2], 6)
    assert_idle(blocking)


def test_a_stream_that_is_not_read_takes_no_steps(blocking):
    with closing(blocking.stream(request(5, 1000))) as stream:
        next(stream)
    assert blocking.stats().generated_tokens <= 2
    assert_idle(blocking)


def test_closing_fails_the_calls_in_progress_and_ends_the_thread(engine):
    before = set(threading.enumerate())
    adapter = BlockingEngine(engine)
    next(stream := adapter.stream(request(5, 1000)))
    adapter.close()
    assert set(threading.enumerate()) <= before
    for deltas in (stream, adapter.stream(request(5, 1))):
        with pytest.raises(QSpecError, match="closed"):
            list(deltas)


def test_requests_that_are_not_yet_admitted_count_as_waiting(engine, monkeypatch):
    step, seen = engine.step, []

    def watched():
        seen.append(adapter.stats().waiting + adapter.stats().running)
        return step()

    async def run():
        news = asyncio.Queue()
        adapter.submit([request(number, 1, n=2) for number in range(50)], news.put_nowait)
        return [(await news.get()).last for _ in range(100)]

    monkeypatch.setattr(engine, "step", watched)
    with closing(AsyncEngine(engine)) as adapter:
        assert sum(asyncio.run(run())) == 50
    assert seen[0] == 100


def test_the_requests_of_a_closed_loop_are_cancelled(engine):
    async def leave():
        adapter.submit([request(1, 60_000)], lambda news: None)

    async def ask():
        news = asyncio.Queue()
        adapter.submit([request(2, 2)], news.put_nowait)
        return [token for _ in range(2) for token in (await news.get()).delta.token_ids]

    with closing(AsyncEngine(engine)) as adapter:
        asyncio.run(leave())
        assert asyncio.run(ask()) == continuation([2, 1, 2], 2)
        assert_idle(adapter)


def test_a_loop_gets_the_first_delta_at_once_and_the_next_ones_together(engine, monkeypatch):
    """The wait is endless here, so only a first or last delta can wake the loop."""
    step, read, midway, looked = engine.step, *(threading.Event() for _ in range(3))

    def paced():
        made = engine.stats().generated_tokens
        if made == 1:
            assert read.wait(60)
        if made == 5:
            midway.set()
            assert looked.wait(60)
        return step()

    async def run():
        news = asyncio.Queue()
        adapter.submit([request(1, 9)], news.put_nowait)
        events = [await news.get()]
        read.set()
        assert await asyncio.to_thread(midway.wait, 60)
        early = news.qsize()
        looked.set()
        return early, events + [await news.get() for _ in range(8)]

    monkeypatch.setattr(engine, "step", paced)
    monkeypatch.setattr(loop_dispatch, "GATHER_SECONDS", 3600)
    with closing(AsyncEngine(engine)) as adapter:
        early, events = asyncio.run(asyncio.wait_for(run(), 60))
    assert early == 0
    assert [event.delta.token_ids for event in events] == [[t] for t in continuation([1, 1, 2], 9)]


def test_a_long_step_does_not_hold_back_the_deltas_before_it(engine, monkeypatch):
    step, gates = engine.step, {1: threading.Event(), 4: threading.Event()}

    def paced():
        if gate := gates.get(engine.stats().generated_tokens):
            assert gate.wait(60)
        return step()

    async def run():
        news, tokens = asyncio.Queue(), []
        adapter.submit([request(1, 9)], news.put_nowait)
        while len(tokens) < 9:
            tokens += (await news.get()).delta.token_ids
            if gate := gates.get(len(tokens)):
                gate.set()
        return tokens

    monkeypatch.setattr(engine, "step", paced)
    with closing(AsyncEngine(engine)) as adapter:
        assert asyncio.run(run()) == continuation([1, 1, 2], 9)
