"""A prefix comes back from disk with the same bits, and only for those who may have it.

QSPEC_WRITE_GOLDEN=1 writes the golden entries again. Do so only for a new `FORMAT_VERSION`, a new
version of the arithmetic or another test model, since each of those gives entries other names.
"""

import fcntl
import os
import resource
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import drafters
from helpers.fake import finish
from helpers.random_models import FAMILIES, random_model
from helpers.support import answers, greedy

from qspec_llm import InputError
from qspec_llm.api.loading import load_model
from qspec_llm.backends.cpu.backend import instruction_sets
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.checkpoint.store.prefixes import PrefixFolder
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine import disk_cache
from qspec_llm.engine.cache import disk_writer
from qspec_llm.engine.loop import Engine

pytestmark = pytest.mark.usefixtures("scripted_clock")
GOLDEN = Path(__file__).parents[2] / "checkpoints/prefixes"
PROMPT = [token * 7 % 90 for token in range(110)]
WHOLE = 96
"""This many of the prompt's tokens are in full pages, and a state is saved after them."""
PARAMS = greedy(12, logprobs=1, ignore_eos=True)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path))
    return tmp_path / "prefixes"


def load(model="full", drafter=None, **options):
    usual = {"device": "cpu", "threads": 1, "kv_cache_tokens": 512, "disk_cache_gb": 1}
    usual |= {"draft": "model", "draft_model": "d"} if drafter else {"draft": "off"}
    model, drafter = (random_model(m) if isinstance(m, str) else m for m in (model, drafter))
    return Engine.load(model, EngineOptions(**usual | options), drafter)


def ask(engine, prompt=PROMPT, params=PARAMS, salt=""):
    result = engine.add(prompt, params, cache_salt=salt)
    finish(engine)
    return result


def once(*models, prompt=PROMPT, params=PARAMS, salt="", **options):
    """Answers in an engine of its own, as after a restart."""
    result = ask(engine := load(*models, **options), prompt, params, salt)
    engine.close()
    return result


def entries(folder):
    """Lists the most recently used first, which for one prompt is the order of its pages."""
    return sorted(folder.glob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("dtype", ["auto", "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_restart_keeps_the_prefix_and_changes_no_bit(family, dtype):
    first, second = (once(family, kv_cache_dtype=dtype) for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, WHOLE)
    assert answers([second]) == answers([first])


@pytest.mark.parametrize("family", ["windows", "some windows"])
def test_windows_that_have_no_pool_of_their_own_are_kept(family):
    model = random_model(family)
    model = replace(model, config=model.config | {"sliding_window": 400})
    first, second = (once(model, max_model_len=200) for _ in range(2))
    assert (second.num_cached_tokens, answers([second])) == (WHOLE, answers([first]))
    assert answers([once(model)]) == answers([first])


def test_of_an_answers_states_only_the_last_is_kept(folder):
    (output,) = once("recurrent", params=greedy(290, ignore_eos=True)).outputs
    sizes = [path.stat().st_size for path in entries(folder)]
    assert sizes.count(max(sizes)) == 2
    turn = [*PROMPT, *output.token_ids, 1]
    result, expected = (once("recurrent", prompt=turn, disk_cache_gb=gb) for gb in (1, None))
    assert (result.num_cached_tokens, answers([result])) == (384, answers([expected]))


def test_a_state_is_saved_where_a_prompt_parts_from_one_on_disk():
    prompts = [PROMPT[:50] + [token] * 40 for token in range(3)]
    assert [once("recurrent", prompt=p).num_cached_tokens for p in prompts] == [0, 0, 48]


def test_only_the_same_fingerprint_and_salt_find_an_entry():
    once(salt="a")
    other_weights = replace(random_model("full"), identity=lambda: "another")
    assert not once(other_weights, salt="a").num_cached_tokens
    for other in ({"salt": "b"}, {"salt": ""}, {"precision": "w4a8"}, {"kv_cache_dtype": "int8"}):
        assert not once(**{"salt": "a"} | other).num_cached_tokens
    assert once("full", "recurrent", salt="a", threads=2).num_cached_tokens == WHOLE


def prefilled_by(engine, drafter):
    """Answers, and returns the first position that the drafter ran and its drafts."""
    starts, run = [], drafter.backend.run

    def recorded(segments, bits):
        starts.extend((segment.start, segment.tail) for segment in segments)
        return run(segments, bits)

    drafter.backend.run = recorded
    result = ask(engine, params=greedy(12, ignore_eos=True, trace_drafts=True))
    engine.close()
    return min(starts), [each.draft_ids for each in result.outputs[0].rounds]


@pytest.mark.parametrize("family", ["full", "some windows", "recurrent"])
def test_a_draft_model_keeps_its_own_entries_whichever_model_it_serves(family):
    found = []
    for precision in ("w4a16", "w4a16", "w4a8"):
        engine = load("full", family, spec_tokens=2, precision=precision)
        found.append(prefilled_by(engine, engine.drafters[0]))
    assert [start for (start, _), _ in found] == [0, WHOLE, WHOLE]
    assert found[0][1] == found[1][1] and any(found[0][1])
    if family != "full":  # What it wrote as a drafter never serves it as a model.
        assert not once(family, precision="w4a8").num_cached_tokens


@pytest.mark.parametrize("kind", ["mtp", "eagle3 authors", "dspark authors"])
def test_a_head_drafts_from_disk_as_it_does_from_memory(kind, tmp_path):
    if kind == "mtp":
        models, options = ["recurrent, with an MTP head"], {"draft": "mtp"}
    else:
        weights = RandomWeights(drafters.VOCAB)
        model = ModelAssets("m", drafters.MODEL, weights, None, None, identity=lambda: "m")
        models, options = [model, load_model(str(drafters.save(tmp_path / "d", kind)))], {}
    ask(first := load(*models, spec_tokens=2, **options))
    from_memory = prefilled_by(first, first.drafters[0])
    second = load(*models, spec_tokens=2, **options)
    assert prefilled_by(second, second.drafters[0]) == from_memory
    assert from_memory[0] == (WHOLE, 0) and any(from_memory[1])  # A gap would make a tail.


@pytest.fixture
def stalled(monkeypatch):
    """The disk takes no entry until this is set."""
    going, touch = threading.Event(), PrefixFolder.touch
    monkeypatch.setattr(PrefixFolder, "touch", lambda *given: going.wait() and touch(*given))
    yield going
    going.set()


@pytest.mark.parametrize(("copied", "kept"), [(1 << 20, WHOLE), (1, 16), (0, 0)])
def test_what_is_evicted_before_it_is_written_is_copied_or_left_out(
    stalled, monkeypatch, copied, kept
):
    monkeypatch.setattr(disk_writer, "MAX_COPIED_BYTES", copied)
    engine, short = load(kv_cache_tokens=128), greedy(2, logprobs=1)
    prompt = PROMPT if kept == WHOLE else PROMPT[:20]
    first = ask(engine, prompt, short)
    ask(engine, [1] * 120, short)  # No answer waits for the disk.
    stalled.set()
    engine.disk.flush()
    again = ask(engine, prompt, short)
    assert (again.num_cached_tokens, answers([again])) == (kept, answers([first]))


def test_a_damaged_entry_ends_the_hit_and_is_written_again(folder):
    first = once()
    whole = (third := entries(folder)[2]).read_bytes()
    third.write_bytes(whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:])
    second = once()
    assert (second.num_cached_tokens, answers([second])) == (32, answers([first]))
    assert third.read_bytes() == whole


def test_a_prefix_is_evicted_from_its_end_and_a_hit_in_memory_is_a_use(folder):
    once()
    limit = 10.5 * entries(folder)[0].stat().st_size / disk_cache.GIGABYTE
    engine = load(disk_cache_gb=limit)
    for prompt in ([1] * 40, PROMPT[:50], [2] * 40, PROMPT[:50], [3] * 40, [4] * 40):
        ask(engine, prompt, greedy(1))
        engine.disk.flush()
    engine.close()
    assert len(entries(folder)) <= 10
    assert once().num_cached_tokens == 48
    assert once(prompt=[5] * 300, disk_cache_gb=limit).outputs
    assert 16 * 8 <= once(prompt=[5] * 300).num_cached_tokens <= 16 * 10


def test_a_hit_in_memory_puts_back_what_was_cleared():
    ask(engine := load())
    engine.disk.flush()
    assert PrefixFolder().clear()
    ask(engine)
    engine.close()
    assert once().num_cached_tokens == WHOLE


def test_a_write_that_fails_half_way_loses_no_answer(folder):
    expected, limits = once(disk_cache_gb=None), resource.getrlimit(resource.RLIMIT_FSIZE)
    warnings, engine = [], load()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_writer.log, "warning", lambda *words: warnings.append(words))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            result = ask(engine)
            engine.disk.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert answers([result]) == answers([expected]) and len(warnings) == 1
    assert [path.name for path in folder.iterdir()] == ["usage"]
    ask(engine)
    engine.close()
    assert once().num_cached_tokens == WHOLE


def test_a_stop_does_not_wait_for_ever_on_another_process(folder, monkeypatch, caplog):
    monkeypatch.setattr(disk_writer, "STALL_SECONDS", 0.02)
    engine = load()
    with (folder / "usage").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        ask(engine)
        engine.close()
    assert "it is stuck" in caplog.text


def test_an_engine_that_is_dropped_finishes_its_writes_and_ends_its_thread():
    before = set(threading.enumerate())
    ask(engine := load())
    (writer,) = set(threading.enumerate()) - before
    del engine
    assert once().num_cached_tokens == WHOLE
    writer.join(10)
    assert not writer.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_writes_its_own_entries():
    ask(engine := load(), [1] * 40)
    if not (child := os.fork()):
        try:
            ask(engine)
            engine.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert ask(engine).num_cached_tokens == WHOLE


def test_it_is_off_by_default_and_refuses_what_it_cannot_do(folder, monkeypatch):
    once(disk_cache_gb=None), once(disk_cache_gb=0)
    assert not folder.exists()
    for options, words in (
        *(({"disk_cache_gb": gb}, "must be a number") for gb in (-1, float("nan"), "9", True)),
        ({"enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"device": "cuda"}, "disk_cache_gb works only with the CPU"),
        ({"device": "reference"}, "disk_cache_gb works only with the CPU"),
    ):
        with pytest.raises(InputError, match=words):
            load(**options)
    with pytest.raises(InputError, match="has none"):
        load(replace(random_model("full"), identity=str))
    folder.touch()
    with pytest.raises(InputError, match=r"cannot use .*prefixes .*QSPEC_CACHE"):
        load()


@pytest.mark.parametrize("family", ["some windows", "recurrent, with an MTP head"])
def test_stored_entries_serve_this_release_on_every_kernel_set(family, folder, monkeypatch):
    """A state follows the vector's width, so the stored one serves only the set that wrote it."""
    asked = {"prompt": PROMPT[:41], "params": greedy(4, logprobs=1, ignore_eos=True)}
    if os.environ.get("QSPEC_WRITE_GOLDEN"):
        monkeypatch.setenv("QSPEC_ISA", "portable")
        once(family, **asked)
        shutil.copytree(folder, GOLDEN, ignore=lambda *_: ["usage"], dirs_exist_ok=True)
    for isa in instruction_sets():
        monkeypatch.setenv("QSPEC_ISA", isa)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(GOLDEN, folder)
        result, expected = (once(family, disk_cache_gb=gb, **asked) for gb in (1, None))
        assert answers([result]) == answers([expected])
        serves = isa == "portable" or family == "some windows"
        assert result.num_cached_tokens == (32 if serves else 0)
