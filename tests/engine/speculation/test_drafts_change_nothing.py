"""Promise 2: tokens and log-probabilities are the same bits whatever else is going on."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from helpers.support import COUNT, EAGER_TO_END, PARIS, answers, greedy

from qspec_llm import LLM, SamplingParams
from qspec_llm.quantize.pipeline import builtin_text

pytestmark = pytest.mark.usefixtures("scripted_clock")
DRAFTS = ["a4", "a8", "sparse", "lookup", "a8+sparse", "a4+sparse+lookup", "auto"]
PLANE_DRAFTS = ["w4", "w4+a8+lookup", "w4+a4+sparse", "a4", "auto"]


def mixed_prompts(count):
    lines = [line for line in builtin_text().splitlines() if len(line) > 50]
    return [line[: 20 + 7 * i] for i, line in enumerate(lines[:count])]


def mixed_params(count, max_tokens):
    kinds = [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 0, "repetition_penalty": 1.2, "presence_penalty": 0.5},
        {"temperature": 1.0, "top_k": 20, "min_p": 0.02, "frequency_penalty": 0.3},
    ]
    return [
        SamplingParams(max_tokens=max_tokens, seed=i, logprobs=2, **kinds[i % 4])
        for i in range(count)
    ]


def assert_some_were_rejected(llm):
    assert 0 < llm.stats().accepted < llm.stats().drafted


@pytest.fixture(scope="module")
def twenty(smol_off):
    work = mixed_prompts(20), mixed_params(20, 128)
    return work, answers(smol_off.generate(*work))


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 3, 8])
def test_the_papers_draft_on_twenty_prompts(smol, twenty, k):
    work, expected = twenty
    llm = smol(draft="a4", spec_tokens=k)
    assert answers(llm.generate(*work)) == expected
    assert_some_were_rejected(llm)


@pytest.mark.slow
@pytest.mark.parametrize("draft", ["off", "a8+lookup"])
def test_the_head_in_two_stages_gives_the_tokens_of_the_whole_head(smol, twenty, draft):
    """Log-probabilities take the whole head. One sequence without them seldom does."""
    (prompts, params), expected = twenty
    llm = smol(draft=draft, spec_tokens=2, max_num_seqs=1)
    found = answers(llm.generate(prompts[:8], [replace(p, logprobs=None) for p in params[:8]]))
    assert [answer[0][0] for answer in found] == [answer[0][0] for answer in expected[:8]]


@pytest.fixture(scope="module")
def long_and_short(smol_off):
    # One context well past the smallest sparse budget, one that grows past it, one within it.
    prompts = [builtin_text()[:2400], builtin_text()[:1150], COUNT]
    # Hot, so that even the closest drafts are sometimes wrong.
    params = [SamplingParams(max_tokens=40, temperature=1.5, seed=1, n=6, logprobs=1)]
    params += [greedy(40, logprobs=1)] * 2
    return (prompts, params), answers(smol_off.generate(prompts, params))


@pytest.mark.slow
@pytest.mark.parametrize("draft", DRAFTS)
def test_every_draft_on_the_real_model(smol, long_and_short, draft):
    work, expected = long_and_short
    llm = smol(draft=draft, spec_tokens=None if draft == "auto" else 4)
    for _ in ("cold", "from the prefix cache, with no scores yet"):
        assert answers(llm.generate(*work)) == expected
    if draft == "a8":  # It is wrong about once in a hundred tokens, so here it may never be.
        assert llm.stats().accepted > 0
    else:
        assert_some_were_rejected(llm)
    assert llm.stats().cached_tokens > 0


@pytest.mark.parametrize(
    ("draft", "precision", "cache"),
    [
        *product(DRAFTS, ["w4a16", "w4a8", "w4a4"], ["auto"]),
        *product(PLANE_DRAFTS, ["w8a16", "w8a8"], ["auto"]),
        *product(["a4+sparse+lookup", "auto"], ["w4a16"], ["int8"]),
        ("w4+sparse", "w8a8", "int8"),
    ],
)
def test_every_draft_under_pressure_on_a_random_model(tiny_model, draft, precision, cache):
    both = {"precision": precision, "kv_cache_dtype": cache}
    prompts = [builtin_text()[i * 100 : i * 300 + 30] for i in range(6)]
    params = [*mixed_params(5, 90), SamplingParams(max_tokens=90, seed=3, n=3, ignore_eos=True)]
    alone = LLM(tiny_model, draft="off", threads=1, max_num_seqs=1, **both)
    crowded = LLM(
        tiny_model,
        draft=draft,
        threads=3,
        max_num_batched_tokens=29,
        kv_cache_tokens=800,
        **both,
    )
    assert answers(crowded.generate(prompts, params)) == answers(alone.generate(prompts, params))
    assert crowded.stats().preemptions > 0
    assert crowded.stats().drafted > 0


def test_the_reference_device_keeps_the_promise_too(tiny_model):
    work = mixed_prompts(3), mixed_params(3, 12)
    alone = LLM(tiny_model, device="reference", draft="off", max_num_seqs=1, kv_cache_tokens=256)
    llm = LLM(
        tiny_model, device="reference", draft="a4", max_num_batched_tokens=7, kv_cache_tokens=256
    )
    assert answers(llm.generate(*work)) == answers(alone.generate(*work))
    assert_some_were_rejected(llm)


@pytest.mark.slow
def test_a_run_of_drafts_stops_at_any_end(smol, smol_off):
    ends = [greedy(n, logprobs=0) for n in range(1, 13)]
    ends += [
        greedy(stop="8, 9"),
        greedy(stop_token_ids=[smol_off.generate("9", greedy(1))[0].prompt_token_ids[0]]),
    ]
    counted = answers(smol_off.generate([COUNT] * len(ends), ends))
    paris = answers(smol_off.chat(PARIS, greedy(logit_bias=EAGER_TO_END)))
    assert [counted[i][0][2] for i in (11, 12, 13)] == ["length", "stop", "stop"]
    assert paris[0][0][2] == "stop"
    for k in range(1, 9):
        llm = smol(draft="a4", spec_tokens=k)
        results = llm.generate([COUNT] * len(ends), ends) + llm.chat(
            PARIS, greedy(logit_bias=EAGER_TO_END)
        )
        assert answers(results) == counted + paris
        outputs = [result.outputs[0] for result in results]
        assert (
            0
            < llm.stats().accepted
            == sum(len(o.sources) - o.sources.count("verifier") for o in outputs)
        )


def test_settings_hold_at_drafted_positions(smol, smol_off):
    settings = [
        greedy(24, frequency_penalty=2),
        greedy(24, logprobs=5),
        greedy(24, logit_bias={28: -100}),
        greedy(24, min_tokens=9, stop_token_ids=[28]),
    ]
    llm = smol(draft="a4+lookup", spec_tokens=4)
    results = answers(llm.generate([COUNT] * 4, settings))
    assert results == answers(smol_off.generate([COUNT] * 4, settings))
    assert len({result[0][1] for result in results}) >= 3
    assert llm.stats().accepted > 0


@pytest.mark.slow
def test_drafts_leave_the_distribution_alone(smol, smol_off):
    prompt = smol_off.generate("My favourite", greedy(1))[0].prompt_token_ids
    expected, paths = {}, {(): 1.0}
    for _ in range(3):
        results = smol_off.generate([[*prompt, *path] for path in paths], greedy(1, logprobs=4))
        expected = {}
        for (path, chance), result in zip(paths.items(), results, strict=True):
            weights = {t: np.exp(e.logprob) for t, e in result.outputs[0].logprobs[0].items()}
            expected |= {(*path, t): chance * w / sum(weights.values()) for t, w in weights.items()}
        paths = expected
    llm = smol(draft="a4", spec_tokens=2)
    params = [SamplingParams(max_tokens=4, top_k=4, seed=s, ignore_eos=True) for s in range(1000)]
    seen = [tuple(r.outputs[0].token_ids[:3]) for r in llm.generate([prompt] * 1000, params)]
    assert set(seen) <= set(expected)
    assert_some_were_rejected(llm)
    statistic = sum((seen.count(p) - 1000 * c) ** 2 / (1000 * c) for p, c in expected.items())
    assert statistic < 103.4  # Chi-squared, 63 degrees, p = 0.001.


def test_a_seed_gives_the_same_answer_in_any_company(smol, smol_off):
    seeded, story = SamplingParams(seed=7, max_tokens=24), "Once upon a time"
    (alone,) = answers(smol_off.generate(story, seeded))
    llm = smol(draft="a4")
    among = answers(llm.generate([story] * 3, [SamplingParams(), seeded, SamplingParams()]))
    four, again = answers(llm.generate([story] * 2, SamplingParams(seed=7, max_tokens=24, n=4)))
    assert among[1] == alone
    assert among[0] != among[2]
    assert four == again
    assert four[0] == alone[0]
    assert len({text for _, text, _, _ in four}) == 4
