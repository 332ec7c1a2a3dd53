"""How large a KV cache an engine takes."""

from qspec_llm.backends import Backend, DeviceBackend
from qspec_llm.core import machine
from qspec_llm.core.errors import ModelError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import PAGE_TOKENS, pages_for

CACHE_SHARE = 0.5
"""Of the memory that is free once the weights are loaded."""


def size_cache(main: Backend, small: Backend | None, options: EngineOptions) -> tuple[int, int]:
    """The longest sequence, and the pages in the pool. A draft model has as many pages."""
    length = options.max_model_len or main.program.max_positions
    if options.kv_cache_tokens is not None:
        return length, pages_for(options.kv_cache_tokens)
    if isinstance(main, DeviceBackend):
        (room, why), remedy = main.cache_room(), "raise gpu_memory_utilization"
        if isinstance(small, DeviceBackend):
            room -= small.model_bytes
    else:
        room, remedy = int(CACHE_SHARE * machine.free_memory()), "set kv_cache_tokens"
        why = f"half of the free memory is {room >> 20} MiB"
    backends = [main] if small is None else [main, small]
    page_bytes = PAGE_TOKENS * sum(backend.program.kv_bytes_per_token for backend in backends)
    pages = min(room // page_bytes, options.max_num_seqs * pages_for(length))
    needed = pages_for(options.max_model_len or 1)
    if pages < needed:
        raise ModelError(
            f"a KV cache of {needed * PAGE_TOKENS} tokens needs {needed * page_bytes >> 20} MiB, "
            f"and {why}; lower max_model_len or {remedy}"
        )
    return min(length, pages * PAGE_TOKENS), pages
