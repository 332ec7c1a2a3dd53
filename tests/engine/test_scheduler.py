from fake import continuation, fake_engine, finish
from hypothesis import given, settings
from hypothesis import strategies as st
from support import greedy

REQUESTS = st.lists(
    st.tuples(
        st.integers(0, 2),  # Which of three texts the prompt opens.
        st.integers(1, 70),
        st.integers(1, 40),
        st.integers(1, 3),
        st.sampled_from([None, None, 1]),
        st.sampled_from(["add", "step", "cancel"]),
    ),
    min_size=1,
    max_size=12,
)


@settings(max_examples=150)
@given(
    REQUESTS,
    st.sampled_from(["off", "a4", "a8+lookup", "auto"]),
    st.sampled_from([None, 1, 8]),
    st.sampled_from([112, 160, 1024]),
    st.sampled_from([1, 7, 512]),
    st.sampled_from([1, 3, 64]),
    st.booleans(),
)
def test_any_traffic_gets_the_right_answers_and_leaks_nothing(
    requests, draft, k, cache, rows, sequences, prefix_caching
):
    engine = fake_engine(
        draft=draft,
        spec_tokens=k,
        kv_cache_tokens=cache,
        max_num_batched_tokens=rows,
        max_num_seqs=sequences,
        enable_prefix_caching=prefix_caching,
    )
    added = []
    for text, length, count, n, scores, then in requests:
        params = greedy(count, n=n, prompt_logprobs=scores)
        added.append((engine.add(range(100 * text, 100 * text + length), params), params))
        if then != "add":
            engine.step()
            engine.step()
        if then == "cancel":
            engine.cancel(added[len(added) // 2][0])
        assert engine.stats().running <= sequences
    finish(engine)
    for request, params in added:
        wanted = continuation(request.prompt_token_ids, params.max_tokens)
        for output in request.outputs:
            cut = len(output.token_ids) if output.finish_reason == "abort" else None
            assert output.token_ids == wanted[:cut]
        if params.prompt_logprobs and request.outputs[0].token_ids:
            assert len(request.prompt_logprobs) == len(request.prompt_token_ids)
    assert engine.stats().kv_tokens_in_use == 0
    assert engine.backend.largest_pass <= rows


def test_choices_of_one_request_compute_their_prompt_once():
    engine = fake_engine(draft="off")
    engine.add(range(100), greedy(2, n=4))
    finish(engine)
    assert engine.stats().cached_tokens == 3 * 96


def test_a_long_prompt_does_not_hold_up_a_running_answer():
    engine = fake_engine(draft="off", max_num_batched_tokens=32)
    running = engine.add([1], greedy(50))
    engine.step()
    arriving = engine.add(range(300), greedy(1))
    for _ in range(5):
        engine.step()
    assert len(running.outputs[0].token_ids) == 6
    assert not arriving.finished


def test_the_least_recently_used_prefix_is_evicted_first():
    engine = fake_engine(draft="off", kv_cache_tokens=96)
    hits = []
    for first in (0, 100, 0, 200, 0, 100):
        request = engine.add(range(first, first + 33), greedy(1))
        finish(engine)
        hits.append(request.num_cached_tokens)
    assert hits == [0, 0, 32, 0, 32, 16]


def test_drafts_never_cause_a_preemption():
    engine = fake_engine(draft="a4", spec_tokens=8, kv_cache_tokens=64)
    for first in (0, 100):
        engine.add(range(first, first + 10), greedy(23))
    finish(engine)
    assert engine.stats().drafted > 0
    assert engine.stats().preemptions == 0
