"""How much memory a model and its drafters take for their KV caches."""

from typing import NamedTuple

from qspec_llm.backends import Backend, DeviceBackend
from qspec_llm.core import machine
from qspec_llm.core.errors import ModelError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS, pages_for
from qspec_llm.engine.cache.states import SAVED_STATES
from qspec_llm.engine.cache.windows import EDGE_PAGES, rows_beside

CACHE_SHARE = 0.5
"""The model's cache takes this share of the memory that is free once the weights are loaded."""
DRAFTER_SHARE = 0.25
"""A drafter's cache takes at most this share of the model's room, on top of it."""
POOL_SHARE = 0.5
"""Beside full pages, recurrent states or window pages take at most this share of the room."""
LONG_SEQUENCES = 4
"""Where every layer has a window, full pages cost only their keys. So many can be long."""


class CacheSize(NamedTuple):
    pages: int
    window: int = 0
    window_pages: int = 0
    """This is 0 where windows have no pool of their own."""
    states: int = 0

    @property
    def longest(self) -> int:
        """The most tokens of one sequence that can be cached."""
        pages = self.pages
        if self.window_pages and rows_beside(self.window, self.window_pages) <= 0:
            pages = min(pages, self.window_pages)
        return pages * PAGE_TOKENS

    def bytes_for(self, program: Program) -> int:
        """Returns the memory that it takes once it is full."""
        window_bytes = program.window_bytes_per_token if self.window else 0
        per_page = self.pages * (program.kv_bytes_per_token - window_bytes)
        per_page += self.window_pages * window_bytes
        return PAGE_TOKENS * per_page + self.states * program.state_bytes


def planned_size(program: Program, options: EngineOptions, room: int) -> CacheSize:
    """Returns the cache that a model which is not loaded yet would get in `room` on a CPU."""
    length = options.max_model_len or program.max_positions
    if options.kv_cache_tokens is not None:
        return _size(program, options, length, pages_for(options.kv_cache_tokens), None)
    return _size(program, options, length, options.max_num_seqs * pages_for(length), room)


def size_caches(main: Backend, drafters: list[Backend], options: EngineOptions) -> list[CacheSize]:
    """Sizes the model's cache, then each drafter's.

    The size sets the longest answer, so on a CPU the model's is the same with any drafter.
    """
    length = options.max_model_len or main.program.max_positions
    if options.kv_cache_tokens is not None:
        pages = pages_for(options.kv_cache_tokens)
        return [_size(each, options, length, pages, None) for each in (main, *drafters)]
    room, drafter_room, advice = _room(main, drafters, options.kv_cache_memory_bytes)
    size = _size(main, options, length, options.max_num_seqs * pages_for(length), room)
    needed = pages_for(options.max_model_len or 1) * PAGE_TOKENS
    if size.longest < needed:
        held = main.program.cache_bytes(needed)
        raise ModelError(f"a KV cache of {needed} tokens needs {held >> 20} MiB, and {advice}")
    others = (_size(each, options, length, size.pages, drafter_room) for each in drafters)
    return [size, *(other._replace(pages=max(other.pages, 1)) for other in others)]


def _size(
    owner: Backend | Program, options: EngineOptions, length: int, pages: int, room: int | None
) -> CacheSize:
    """Fits at most `pages` pages, and the states that go with them, into `room` bytes."""
    program, running = owner if isinstance(owner, Program) else owner.program, options.max_num_seqs
    has_pool = program.window < length and not isinstance(owner, DeviceBackend)
    window = program.window if has_pool else 0
    window_bytes = PAGE_TOKENS * program.window_bytes_per_token if window else 0
    page_bytes = PAGE_TOKENS * program.kv_bytes_per_token - window_bytes
    one_window = pages_for(min(length, window + options.max_num_batched_tokens)) + EDGE_PAGES
    # Alone, window pages are the whole prefix cache. Beside full pages, they are few.
    window_pages = (min(running * one_window, pages) if page_bytes else pages) if window else 0
    states = running + SAVED_STATES if program.state_bytes else 0
    if room is not None:
        if states:
            states = max(min(states, int(POOL_SHARE * room) // program.state_bytes), 1)
            room -= states * program.state_bytes
        if window:
            share = POOL_SHARE if page_bytes else 1
            window_pages = max(min(window_pages, int(share * room) // window_bytes), 1)
            room -= window_pages * window_bytes
        if page_bytes:
            pages = min(pages, room // page_bytes)
    if window and not page_bytes:
        pages = window_pages + LONG_SEQUENCES * pages_for(length)
    return CacheSize(pages, window, window_pages, states)


def _room(main: Backend, drafters: list[Backend], given: int | None) -> tuple[int, int, str]:
    """Returns the bytes for the model and for each drafter, and what to say if they are too few."""
    if given is not None:
        why = f"kv_cache_memory_bytes is {given >> 20} MiB"
        return given, int(DRAFTER_SHARE * given), f"{why}; raise that, or lower max_model_len"
    if not isinstance(main, DeviceBackend):
        room = int(CACHE_SHARE * machine.free_memory())
        why = f"half of the free memory is {room >> 20} MiB"
        return room, int(DRAFTER_SHARE * room), f"{why}; lower max_model_len or set kv_cache_tokens"
    # gpu_memory_utilization is a hard limit, so there a drafter's cache comes out of the model's.
    room, why = main.cache_room()
    room -= sum(each.model_bytes for each in drafters if isinstance(each, DeviceBackend))
    own, others = (sum(b.program.kv_bytes_per_token for b in bs) for bs in ([main], drafters))
    lent = int(room * min(others / (own + others), DRAFTER_SHARE))
    advice = f"{why}; lower max_model_len or raise gpu_memory_utilization"
    return room - lent, lent // max(len(drafters), 1), advice
