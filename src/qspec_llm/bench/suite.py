"""What `qspec bench` runs: a race for each batch size and prompt length."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from qspec_llm.api.draft_choice import with_draft_model
from qspec_llm.api.engines import choose_drafter
from qspec_llm.api.loading import load_model, random_model
from qspec_llm.backends import DeviceBackend
from qspec_llm.backends.cpu.backend import read_bandwidth
from qspec_llm.bench.race import prefill, race
from qspec_llm.bench.table import BenchReport, BenchRow, peak_memory, summarize
from qspec_llm.bench.timed_engine import TimedEngine
from qspec_llm.chat.turns import Chat
from qspec_llm.core import machine
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.prompts import Prompt, as_messages
from qspec_llm.core.rows import PAGE_TOKENS
from qspec_llm.engine.loop import Engine
from qspec_llm.models import build_program
from qspec_llm.quantize.pipeline import builtin_text

CHARACTERS_PER_TOKEN = 4
DEFAULT_DRAFTS = ["off", "a4", "auto"]
MODEL_DRAFTS = ["off", "lookup", "model", "auto"]


@dataclass(frozen=True)
class BenchPlan:
    drafts: list[str] | None
    spec_tokens: list[int | None]
    precisions: list[str]
    batches: list[int]
    contexts: list[int]
    repeats: int
    params: SamplingParams
    prompts: list[Prompt] | None


def run(model: str, options: EngineOptions, plan: BenchPlan, random_weights: bool) -> BenchReport:
    rows, notes, bandwidth = [], [], 0.0
    for precision in plan.precisions:
        chosen = replace(options, precision=precision)
        engine = load(model, chosen, max(plan.batches), random_weights)
        backend, bandwidth = engine.backend.name, bandwidth or _read_bandwidth(engine)
        for context, batch in itertools.product(plan.contexts, plan.batches):
            rows += _rows(engine, plan, context, batch, bandwidth)
        del engine  # Its weights go before the next precision's are loaded.
    if random_weights:
        notes.append("The weights are random, so acceptance and speed-ups mean nothing.")
    elif plan.prompts is None:
        notes.append(
            "The prompts are cut from a short built-in text and the answers are not let end, "
            "which flatters n-gram lookup; use --prompts for figures on your own work."
        )
    if any(row.draft != "off" and not row.fixed_k for row in rows):
        notes.append(
            "Where k is not a bare number, the planner chose it in each round by the clock, and "
            "'mean k' is what it ran. The paper's method is --draft off,a4 --spec-tokens 3."
        )
    precisions = ",".join(plan.precisions)
    return BenchReport(model, backend, precisions, bandwidth, peak_memory(), rows, notes)


def _read_bandwidth(engine: Engine) -> float:
    if isinstance(engine.backend, DeviceBackend):
        return engine.backend.read_bandwidth()
    return read_bandwidth(engine.options.threads or machine.usable_cores())


def _rows(
    loaded: Engine, plan: BenchPlan, context: int, batch: int, bandwidth: float
) -> list[BenchRow]:
    """Races new engines, so that every planner starts cold."""
    drafts = plan.drafts or (MODEL_DRAFTS if loaded.options.draft_model else DEFAULT_DRAFTS)
    engines = [
        TimedEngine(loaded, draft=draft, spec_tokens=k)
        for draft in drafts
        for k in ([None] if draft == "off" else plan.spec_tokens)
    ]
    source, speeds, races = _prompts(loaded, plan, context), [], []
    for _ in range(plan.repeats):
        if len(prompts := list(itertools.islice(source, batch))) < batch:
            break
        _check_room(engines, prompts, plan.params)
        loaded.reset_prefix_cache()
        speeds.append(prefill(engines[0], prompts))
        races.append(race(engines, prompts, plan.params))
    if not races:
        raise InputError(f"a batch of {batch} needs at least that many prompts")
    return summarize(engines, races, speeds, bandwidth)


def load(model: str, options: EngineOptions, batch: int, random_weights: bool = False) -> Engine:
    """Loads the model and its drafter, for the engines of a race to share."""
    if options.disk_cache_gb:
        raise InputError("a hit from disk would spoil the timings; leave out --disk-cache-gb")
    if not random_weights:
        assets = load_model(options.model_ref(model))
        options, drafter = choose_drafter(assets, options)
    elif options.lora:
        raise InputError("--lora cannot be combined with --random-weights")
    else:
        options = with_draft_model(assets := random_model(options.model_ref(model)), options)
        drafter = random_model(options.draft_model) if options.draft_model else None
    # Without a drafter, every engine decodes from one prefill. With one, a prefix hit would give an
    # engine another's prefill of a draft model, and keep the prompt's hidden states from a head.
    shares = drafter is None and build_program(assets.config).head is None
    slots = max(options.max_num_seqs, batch)
    options = replace(options, enable_prefix_caching=shares, max_num_seqs=slots)
    return Engine.load(assets, options, drafter)


def server_prompts(given: list[Prompt] | None, length: int, count: int) -> list[str]:
    """A server's tokenizer is not at hand, so `length` is met only roughly."""
    if given is not None:
        return ["\n\n".join(str(m["content"]) for m in as_messages(prompt)) for prompt in given]
    stretches = _stretches(list(map(ord, builtin_text())), length * CHARACTERS_PER_TOKEN)
    return ["".join(map(chr, stretch)) for stretch in itertools.islice(stretches, count)]


def encoded(engine: Engine, prompts: Iterable[Prompt]) -> Iterator[list[int]]:
    """Puts each prompt in the model's chat template, if it has one."""
    tokenizer = engine.tokenizer
    assert tokenizer is not None
    chat, plain = Chat(tokenizer), tokenizer.assets.chat_template is None
    for p in prompts:
        yield tokenizer.encode(p) if plain and isinstance(p, str) else chat.encode(as_messages(p))


def _prompts(engine: Engine, plan: BenchPlan, length: int) -> Iterator[list[int]]:
    tokenizer = engine.tokenizer
    if plan.prompts is None and length >= engine.max_model_len:
        raise InputError(
            f"a context of {length} does not fit max_model_len ({engine.max_model_len})"
        )
    if tokenizer is None:
        generator, vocab = random.Random(0), range(engine.backend.program.vocab)
        return (generator.choices(vocab, k=length) for _ in itertools.count())
    if plan.prompts is None:
        # A paragraph at a time, since the whole may be past the tokenizer's limit for a prompt.
        lines = builtin_text().splitlines(keepends=True)
        ids = [i for line in lines for i in tokenizer.encode(line, add_special_tokens=False)]
        return _stretches(ids, length)
    return encoded(engine, plan.prompts)


def _stretches(items: list[int], length: int) -> Iterator[list[int]]:
    """Each starts at another place. A text that runs out starts again."""
    for first in itertools.count(0, length + 1):
        yield [items[(first + i) % len(items)] for i in range(length)]


def _check_room(
    engines: list[TimedEngine], prompts: list[list[int]], params: SamplingParams
) -> None:
    engine, answer = engines[0], (params.max_tokens or 0) + 2 * PAGE_TOKENS
    copies = 1 if engine.options.enable_prefix_caching else len(engines)
    needed = sum(copies * len(prompt) + len(engines) * answer for prompt in prompts)
    if needed > engine.kv_cache_tokens:
        raise InputError(
            f"this batch needs a KV cache of {needed} tokens, and it holds "
            f"{engine.kv_cache_tokens}; raise --kv-cache-tokens, or use a smaller batch"
        )
