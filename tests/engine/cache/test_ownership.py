"""No sequence reads what another wrote, with any pair of families as model and drafter.

Half of the set-ups have a disk cache, through which they pass to another engine now and then.

QSPEC_TEST_SETUPS=10000 runs that many random set-ups in place of a few.
"""

import os
import random
from collections import Counter
from functools import cache

import pytest
from helpers import drafters
from helpers.audit import LabelledEntries, audit
from helpers.fake import fake_engine, finish
from helpers.random_models import FAMILIES, VOCAB, random_fitted_head, random_model
from helpers.support import answers, greedy

from qspec_llm import SamplingParams
from qspec_llm.api.loading import load_model
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine import disk_cache
from qspec_llm.engine.cache.manager import KVCacheManager
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.cache.pool import PrefixHit
from qspec_llm.engine.loop import Engine
from qspec_llm.models import build_program

pytestmark = pytest.mark.usefixtures("scripted_clock")
SETUPS = int(os.environ.get("QSPEC_TEST_SETUPS", 60))
BATCHES = 2
LONGEST = 320
FITTED = "a fitted head"
PUBLISHED = ["eagle3 authors", "eagle3.1", "dflash authors", "dspark authors", "dspark gated"]
THEIR_MODEL = "the published drafters' model"
TOKEN_IDS = min(VOCAB, drafters.VOCAB)
FEW_TOKENS = {int(token): 30.0 for token in drafters.DRAFT_IDS[:2]}
"""With this bias even a random drafter is often right."""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return {name: load_model(str(drafters.save(folder / name, name))) for name in PUBLISHED}


def model_of(family):
    if family != THEIR_MODEL:
        return random_model(family)
    weights = RandomWeights(drafters.VOCAB)
    return ModelAssets(family, drafters.MODEL, weights, None, None, identity=lambda: family)


def open_engine(family, drafter=None, published=(), **options):
    options = EngineOptions(device="cpu", threads=1, draft_model=drafter, **options)
    if drafter in published:
        return audit(Engine.load(model_of(family), options, published[drafter]))
    small = random_fitted_head(family) if drafter == FITTED else drafter and random_model(drafter)
    return audit(Engine.load(model_of(family), options, small))


@cache
def plain_engine(family):
    options = EngineOptions(
        device="cpu", threads=1, draft="off", kv_cache_tokens=1024, enable_prefix_caching=False
    )
    return Engine.load(model_of(family), options)


def run(engine, prompt, params):
    result = engine.add(prompt, params)
    finish(engine)
    return result


def random_request(draw, texts):
    """Goes on from an earlier text, parts from one, or starts a new one."""
    earlier = draw.choice(texts)
    kept = earlier[: draw.choice([len(earlier), draw.randint(0, len(earlier))])]
    prompt = kept[:180] + draw.choices(range(TOKEN_IDS), k=draw.choice([1, 3, 20, 60, 60]))
    params = SamplingParams(
        max_tokens=draw.choice([1, 5, 20, 70, 70]),
        temperature=draw.choice([0, 0, 0.05, 1]),
        seed=draw.getrandbits(60),
        n=draw.choice([1, 1, 3]),
        logprobs=0,
        draft=draw.random() < 0.9,
        logit_bias=FEW_TOKENS if draw.random() < 0.15 else None,
    )
    return prompt, params


def random_engine(draw, family, drafter, published, disk_cache_gb, crowded):
    drafts = ["auto", "a4+lookup", "a8", "lookup", "off"]
    drafts += ["model", "model+lookup"] * 3 if drafter else []
    if build_program(model_of(family).config).head and drafter != FITTED:
        drafts += ["mtp", "mtp+lookup"] * 2
    return open_engine(
        family,
        drafter,
        published,
        draft=draw.choice(drafts),
        spec_tokens=draw.choice([None, 2, 5, 20]),
        kv_cache_tokens=LONGEST if crowded else draw.choice([LONGEST, LONGEST, 400, 1024]),
        max_num_seqs=8 if crowded else draw.choice([1, 2, 8, 8]),
        max_num_batched_tokens=draw.choice([9, 32, 32, 512]),
        disk_cache_gb=disk_cache_gb,
    )


def shut_down(engine):
    """Returns its totals."""
    finish(engine)
    assert not any(pool.entries.in_use for pool in engine.cache.pools)
    stats = engine.stats()
    engine.close()
    return stats


def damage(draw, folder):
    files = sorted(folder.glob("prefixes/*.kv"))
    for path in draw.sample(files, min(draw.choice([0, 0, 1, 3]), len(files))):
        data = path.read_bytes()
        path.write_bytes(draw.choice([b"", data[:-1], data[:99] + b"damage" + data[105:]]))


def run_setup(seed, folder, published):
    draw, totals = random.Random(seed), Counter()
    family, drafter = draw.choice(list(FAMILIES)), draw.choice([None, FITTED, *FAMILIES])
    if draw.random() < 0.2:
        family, drafter = THEIR_MODEL, draw.choice(PUBLISHED)
    disk_cache_gb = draw.choice([None, None, None, 1, 1, 0.0003])  # The last holds a few entries.
    kinds = family, drafter, published, disk_cache_gb, (crowded := draw.random() < 0.25)
    engine = random_engine(draw, *kinds)
    texts, added, pauses = [[]], [], draw.choice([[0, 1, 4], [0, 4, 1000], [1000]])
    for _ in range(8 if crowded else draw.randint(2, 6)):
        if restarts := engine.disk and added and draw.random() < (0.2 if crowded else 0.7):
            totals.update(shut_down(engine))
            damage(draw, folder)
            engine = random_engine(draw, *kinds)
        prompt, params = random_request(draw, texts[1:] if restarts else texts)
        if crowded:  # Short answers would end before the pages ran out.
            params.max_tokens = 70
        added.append((engine.add(prompt, params, cache_salt=draw.choice("aaab")), params))
        if restarts:
            engine.step()
            totals["from disk"] += engine.stats()["cached_tokens"]
        for _ in range(0 if crowded else draw.choice(pauses)):
            engine.step()
        texts.append(prompt + added[-1][0].outputs[0].token_ids)
    totals.update(shut_down(engine))
    for result, params in added:
        expected = run(plain_engine(family), result.prompt_token_ids, params)
        assert answers([result]) == answers([expected]), f"set-up {seed}"
    totals["accepted from published drafters"] = totals["accepted"] * (drafter in published)
    return totals


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_setups_give_the_bits_of_drafts_off(batch, published, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "CacheEntries", LabelledEntries)
    totals = Counter()
    for seed in range(batch, SETUPS, BATCHES):
        monkeypatch.setenv("QSPEC_CACHE", str(folder := tmp_path / str(seed)))
        totals.update(run_setup(seed, folder, published))
    for name in ("preemptions", "cached_tokens", "from disk", "accepted from published drafters"):
        assert totals[name], name


def continued_answer(engine):
    (first,) = run(engine, prompt := list(range(100)), greedy(150)).outputs
    return run(engine, [*prompt, *first.token_ids, 1, 2, 3], greedy(8, logprobs=1, seed=0))


@pytest.mark.parametrize("drafter", ["recurrent", "windows", "some windows"])
def test_a_drafter_never_shortens_the_models_hit(drafter):
    tight = {"max_num_seqs": 1, "max_num_batched_tokens": 32}
    plain = continued_answer(open_engine("some windows", draft="off", **tight))
    drafted = continued_answer(open_engine("some windows", drafter, draft="model", **tight))
    assert answers([drafted]) == answers([plain])
    assert drafted.num_cached_tokens == plain.num_cached_tokens == 240
    assert drafted.outputs[0].drafted


def test_the_check_sees_a_hit_that_one_pool_cannot_serve(monkeypatch):
    engine = open_engine("some windows", draft="off", max_num_seqs=1, max_num_batched_tokens=32)
    run(engine, list(range(100)), greedy(150))
    monkeypatch.setattr(KVCacheManager, "find_prefix", lambda *_: PrefixHit(4, 4))
    monkeypatch.setattr(PagePool, "cached", lambda pool, key: pool.find(key) or 0)
    with pytest.raises(AssertionError, match="another's page"):
        run(engine, list(range(100)), greedy(1))


def test_prefixes_are_shared_only_under_the_same_salt():
    engine, hits = audit(fake_engine(draft="off")), []
    for salt in ("", "a", "b", "a", ""):
        result = engine.add(range(40), greedy(1), cache_salt=salt)
        finish(engine)
        hits.append(result.num_cached_tokens)
    assert hits == [0, 0, 0, 32, 32]


@pytest.mark.parametrize("drafter", [None, "full", "recurrent"])
def test_a_drafter_does_not_change_an_answers_length(drafter):
    engine = open_engine("windows", drafter, kv_cache_tokens=128, max_model_len=300)
    (output,) = run(engine, [1, 2, 3], greedy(None)).outputs
    assert (len(output.token_ids), output.finish_reason) == (297, "length")


def test_an_answer_that_the_cache_stops_short_of_max_model_len_says_so():
    result = run(open_engine("full", kv_cache_tokens=128, max_model_len=300), [1], greedy(None))
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (128, "error")
    assert "KV cache" in result.error and "kv_cache_tokens" in result.error
