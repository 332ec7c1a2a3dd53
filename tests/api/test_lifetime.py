"""Closing gives everything back, and a forked child starts with no requests."""

import os
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers.support import PARIS, answers, greedy
from helpers.templates import PLAIN

from qspec_llm import LLM, InputError, QSpecError

ENDLESS, SHORT = greedy(None, ignore_eos=True), greedy(12, ignore_eos=True)


def threads_and_children():
    return set(threading.enumerate()), set(psutil.Process().children())


@pytest.mark.parametrize(
    "bad_call",
    [
        lambda llm: llm.generate([[403]]),
        lambda llm: llm.chat(PARIS, chat_template="{{ raise_exception('no') }}"),
        lambda llm: llm.get_tokenizer().apply_chat_template([]),
    ],
    ids=["engine", "template", "tokenizer"],
)
def test_closing_frees_all_while_a_traceback_holds_the_model(tiny_model, bad_call):
    threads, children = threads_and_children()
    with pytest.raises(InputError) as caught, LLM(tiny_model, kv_cache_tokens=256) as llm:
        backend = weakref.ref(llm._engine.backend)
        llm.chat(PARIS, greedy(2), chat_template=PLAIN)
        llm.get_tokenizer().apply_chat_template(PARIS)
        assert len(threads_and_children()[1] - children) == 2
        bad_call(llm)
    assert caught.tb and backend() is None
    threads_after, children_after = threads_and_children()
    assert threads_after <= threads and children_after <= children


def test_a_call_after_close_says_so(tiny_model):
    llm = LLM(tiny_model, kv_cache_tokens=256)
    begun, unread = llm.stream("a", ENDLESS), llm.stream("a", ENDLESS)
    next(begun)
    llm.close()
    llm.close()
    for call in (
        lambda: llm.generate("a"),
        lambda: llm.chat(PARIS),
        lambda: llm.stream("a"),
        lambda: llm.embed("a"),
        lambda: list(begun),
        lambda: next(unread),
        llm.stats,
        llm.get_tokenizer,
        llm.get_default_sampling_params,
        llm.__enter__,
    ):
        with pytest.raises(QSpecError, match="has been closed"):
            call()


def fork_and_answer(llm, expected, also=lambda: None):
    """The child must start idle, and make no token but those of its own call."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            before = llm.stats()
            assert (before.running, before.waiting, before.kv_tokens_in_use) == (0, 0, 0)
            assert answers(llm.generate([7, 8], SHORT)) == expected
            assert llm.stats().generated_tokens - before.generated_tokens == SHORT.max_tokens
            also()
            llm.close()
            status = 0
        except BaseException:
            traceback.print_exc()  # Leaving by os._exit would hide it.
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_takes_over_no_stream_of_its_parent(tiny_model):
    def cannot_go_on():
        with pytest.raises(QSpecError, match="parent"):
            list(stream)

    with LLM(tiny_model, draft="off", kv_cache_tokens=256) as llm:
        expected = llm.generate([7, 8], SHORT)
        tokens = [*next(stream := llm.stream([7, 8], SHORT)).token_ids]
        fork_and_answer(llm, answers(expected), cannot_go_on)
        tokens += [token for delta in stream for token in delta.token_ids]
    assert tokens == expected[0].outputs[0].token_ids


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_waits_for_the_step_in_progress(tiny_model):
    def keep_busy():
        while not done.is_set():
            assert answers(llm.generate([[7, 8]] * 3, SHORT)) == expected * 3
            started.set()

    started, done = threading.Event(), threading.Event()
    with LLM(tiny_model, threads=1, kv_cache_tokens=256) as llm, ThreadPoolExecutor(1) as pool:
        expected, busy = answers(llm.generate([7, 8], SHORT)), pool.submit(keep_busy)
        try:
            assert started.wait(60)
            for _ in range(3):
                fork_and_answer(llm, expected)
        finally:
            done.set()
        busy.result()
