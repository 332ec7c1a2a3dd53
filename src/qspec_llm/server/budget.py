"""Works out, before a model is loaded, how much of a server's memory budget it may take.

The size of its KV cache sets its longest answer, so that depends on the model and the budget, and
never on what else is loaded.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from qspec_llm.api.ready import ReadyModel
from qspec_llm.backends import runs_on_gpu
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS, pages_for
from qspec_llm.engine.cache.size import DRAFTER_SHARE, planned_size
from qspec_llm.server.catalog import Footprint

FREE_SHARE = 0.9
"""The budget is this share of the memory that is free at the start, unless it is given."""
CACHE_SHARE = 0.25
"""A KV cache takes at most this share of what its model leaves, so that others fit beside it."""
CONTEXTS = 2
"""A KV cache has room for so many contexts. Windows or recurrent states may take half of it."""
SMALL_CACHE_BYTES = 1 << 30
"""Where contexts are short, it gets this much, for more requests at once and their prefixes."""
LEAST_CONTEXT = 4096
"""A cache outgrows its share to hold this, or else --max-model-len."""
TOKENIZER_FACTOR = 32
"""A tokenizer and the grammars' views of it take about this many times the size of its file."""


class Allowance(NamedTuple):
    options: EngineOptions
    """These hold the engine to its footprint."""
    footprint: Footprint
    """For a model that does not fit, this is the least that would."""
    max_model_len: int
    cached_tokens: int


def allowance(
    models: Sequence[ReadyModel], program: Program, options: EngineOptions, budget: int
) -> Allowance:
    """`models` are the one that `program` runs, and then its drafter if it has one."""
    main, *drafters = models
    weights = main.weight_bytes(options.planes) + sum(each.weight_bytes() for each in drafters)
    weights += TOKENIZER_FACTOR * len(main.assets.text.tokenizer_json) if main.assets.text else 0
    with_drafts = 1 + DRAFTER_SHARE * options.draft_spec.allows("model", "mtp")
    length = options.max_model_len or program.max_positions
    least = pages_for(options.max_model_len or min(length, LEAST_CONTEXT)) * PAGE_TOKENS
    left = int(max(budget - weights, 0) / with_drafts)
    usual = min(CACHE_SHARE * left, max(CONTEXTS * program.cache_bytes(length), SMALL_CACHE_BYTES))
    room = options.kv_cache_memory_bytes
    room = room or min(int(max(usual, CONTEXTS * program.cache_bytes(least))), left)
    size = planned_size(program, options, room)
    cache, longest = size.bytes_for(program), size.longest
    if not (options.kv_cache_tokens or options.kv_cache_memory_bytes):
        if longest < least:
            cache, longest = max(program.cache_bytes(least), left + PAGE_TOKENS), least
        options = replace(options, kv_cache_memory_bytes=max(room, 1))
    footprint = Footprint(weights, weights + int(with_drafts * cache), runs_on_gpu(options.device))
    max_model_len = length if options.kv_cache_tokens else min(length, longest)
    return Allowance(options, footprint, max_model_len, longest)
