"""How many cores and how much memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores within the affinity mask, capped by any container quota."""
    if hasattr(os, "sched_getaffinity"):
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
    """Bytes that can be taken without swapping or passing a container's limit."""
    free = int(psutil.virtual_memory().available)
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        used = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            words = _read(folder / "memory.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Cached files, the model's among them, are given back under pressure.
            files = sum(int(stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            free = min(free, int(limit) - int(used) + files)
    return max(free, 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in both versions of the hierarchy."""
    for line in _read(root / "proc/self/cgroup").splitlines():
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
