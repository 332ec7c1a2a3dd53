"""Opens the prefix cache on disk, and puts it behind the pools of a model and its drafters."""

import errno
from collections.abc import Iterable
from typing import cast

from qspec_llm.backends import Backend, runs_on_gpu
from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.backends.cpu.entries import CacheEntries, EntryKind
from qspec_llm.checkpoint.store.prefixes import PrefixFolder
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.cache.disk import DiskPool, DiskPrefixes
from qspec_llm.engine.cache.disk_writer import DiskWriter
from qspec_llm.engine.cache.manager import KVCacheManager
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.cache.states import StateSlots
from qspec_llm.engine.cache.windows import WindowPages
from qspec_llm.engine.fingerprint import fingerprint_of
from qspec_llm.engine.speculation import draft_model
from qspec_llm.engine.speculation.block import BlockProposer
from qspec_llm.engine.speculation.head import HeadProposer
from qspec_llm.engine.speculation.proposer import Drafter

GIGABYTE = 10**9
WHOLE_PAGE = EntryKind.FULL_PAGE | EntryKind.WINDOW_PAGE
"""Where windows have no pool of their own, one page number serves every layer."""


class DiskCache(DiskWriter):
    def __init__(
        self, options: EngineOptions, model: ModelAssets, drafter: ModelAssets | None
    ) -> None:
        """Refuses what it cannot serve, so make it before the weights are loaded."""
        super().__init__(PrefixFolder(), int((options.disk_cache_gb or 0) * GIGABYTE))
        self._kv_cache_dtype, self._drafter = options.kv_cache_dtype, drafter
        if options.device == "reference" or runs_on_gpu(options.device):
            raise InputError(
                "disk_cache_gb works only with the CPU's kernels; leave it out, or use device cpu"
            )
        for each in filter(None, (model, drafter)):
            if not each.identity():
                raise InputError(
                    f"disk_cache_gb knows a model by its files, and {each.name} has none"
                )
        try:
            self.folder.create()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # The writer reports these.
                raise InputError(
                    f"disk_cache_gb cannot use {self.folder.path} ({error.strerror}); "
                    "set QSPEC_CACHE to a folder of your own, or leave the option out"
                ) from None

    def attach(
        self, fingerprint: str, backend: Backend, cache: KVCacheManager, drafters: Iterable[Drafter]
    ) -> None:
        """A drafter's entries need not be exact, so their names are never those of a model's."""
        self._attach_manager(cache, backend, f"model {fingerprint}")
        assets, self._drafter = self._drafter, None  # It holds files open.
        for drafter in drafters:
            if isinstance(drafter, draft_model.DraftModel):
                assert assets is not None
                precision, dtype = f"w4a{draft_model.BITS}", self._kv_cache_dtype
                own = EngineOptions(device="cpu", precision=precision, kv_cache_dtype=dtype)
                owner = f"draft model {fingerprint_of(assets, own)}"
                self._attach_manager(drafter.cache, drafter.backend, owner)
            elif isinstance(drafter, HeadProposer | BlockProposer):
                # A head's cache is made from the model's hidden states.
                identity = assets.identity() if assets and drafter.option == "model" else "mtp"
                owner, head = f"head {identity} {fingerprint}", drafter.cache
                head.disk = self._pool(head.entries, drafter.backend, WHOLE_PAGE, owner)

    def _attach_manager(self, cache: KVCacheManager, backend: Backend, owner: str) -> None:
        full = EntryKind.FULL_PAGE if cache.size.window_pages else WHOLE_PAGE
        kinds: dict[type, EntryKind] = {
            WindowPages: EntryKind.WINDOW_PAGE,
            StateSlots: EntryKind.STATE,
        }
        pools = {
            pool: self._pool(pool.entries, backend, kinds.get(type(pool), full), owner)
            for pool in cache.pools
        }
        cache.disk = DiskPrefixes(pools)

    def _pool(self, entries: PagePool, backend: Backend, kinds: EntryKind, owner: str) -> DiskPool:
        return DiskPool(self, entries, CacheEntries(cast(CpuBackend, backend), kinds), owner)
