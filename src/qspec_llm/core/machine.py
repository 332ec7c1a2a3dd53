"""How many cores and how much memory this process may use.

This is the only Python that knows Linux from other systems. They have no affinity masks and no
control groups, so there the whole machine counts.
"""

import ctypes
import fcntl
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

LINUX = sys.platform == "linux"
ROOT = Path("/")
LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
"""Past memory.high a process is not killed, but is slowed almost to a stop."""
RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
"""Cached files, the model's among them, and their names are given back under pressure."""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGE_BLOCK_BYTES = 128 << 10
"""Both of those options of glibc start at this, and rise by themselves unless they are set."""
REUSED_BLOCK_BYTES = 32 << 20


def usable_cores(root: Path = ROOT) -> int:
    """Counts the physical cores within the affinity mask, capped by any container quota."""
    if LINUX:
        # Two threads on one core share its multipliers, so siblings count once.
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(root / topology.format(c)) or c for c in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for folder in _cgroups(root, "cpu"):
        fields = _read(folder / "cpu.max").split() or [
            _read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            # Rounded down: a throttled worker stalls the whole pass.
            cores = min(cores, int(fields[0]) // int(fields[1]))
    return max(cores, 1)


def free_memory(root: Path = ROOT) -> int:
    """Returns the bytes that can be taken without swapping, or passing a limit of the process's."""
    free = int(psutil.virtual_memory().available)
    # These two count memory that is reserved and never touched, as most of a KV cache is.
    for limit, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if LINUX and (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - getattr(psutil.Process().memory_info(), field))
    for folder in _cgroups(root, "memory"):
        words = _read(folder / "memory.stat").split()
        stat = dict(zip(words[::2], words[1::2], strict=False))
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        # The last is the tightest limit of all ancestors, which a container cannot see itself.
        limits = [*(_read(folder / name) for name in LIMITS), stat.get("hierarchical_memory_limit")]
        numbers = [int(limit) for limit in limits if limit and limit.isdigit()]
        if numbers and used.isdigit():
            # Use counts the child groups. In version 1, only the total_ counters do the same.
            spare = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in RECLAIMABLE)
            free = min(free, min(numbers) - max(int(used) - spare, 0))
    return max(free, 0)


def processor_name(root: Path = ROOT) -> str:
    """Adds the family and model, since a virtual machine's name often leaves out the generation."""
    lines = (line.partition(":") for line in _read(root / "proc/cpuinfo").splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    if not fields.keys() >= {"model name", "cpu family", "model"}:
        return os.uname().machine
    return f"{fields['model name']}, family {fields['cpu family']}, model {fields['model']}"


def address_space_limit(wanted: int) -> int:
    """Returns the RLIMIT_AS for a child process. macOS refuses any that would be of use."""
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    if not LINUX:
        return hard
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)


def return_freed_memory() -> None:
    """glibc keeps what is freed for reuse. Other allocators have no such call."""
    if LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def read_ahead(descriptor: int, offset: int, size: int) -> None:
    """Asks the system to start reading a part of a file, where it has such a call."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)


def bypass_page_cache(descriptor: int) -> None:
    """Is a hint, which some file systems do not take. Transfers must then be in whole blocks."""
    if sys.platform == "linux":
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)


@contextmanager
def reusing_large_blocks() -> Iterator[None]:
    """Lets a load read each matrix into the pages of the last, and then gives them all back.

    Left alone, glibc would let each thread's heap keep twice its largest freed block for good.
    """
    _set_large_block(REUSED_BLOCK_BYTES)
    try:
        yield
    finally:
        _set_large_block(LARGE_BLOCK_BYTES)
        # Freeing a block of this size is what makes a thread's heap shrink.
        bytearray(LARGE_BLOCK_BYTES * 3 // 4)
        return_freed_memory()


def _set_large_block(size: int) -> None:
    if LINUX and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(M_MMAP_THRESHOLD, size)
        set_option(M_TRIM_THRESHOLD, 2 * size)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's control group and its ancestors, in both versions of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines() if LINUX else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
