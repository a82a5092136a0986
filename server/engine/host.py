"""The cores and memory that this process may use. In a container, that is less than the machine has."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    # Two threads on one core share its multipliers, and gain nothing.
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups():
        quota = _words(group / "cpu.max")
        if quota and quota[0] != "max":
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def available_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(0, address_space - psutil.Process().memory_info().vms))
    for group in _cgroups():
        limit, statistics = _words(group / "memory.max"), _words(group / "memory.stat")
        if limit and limit[0] != "max":
            # Not memory.current: that counts cached files, which give way.
            used = int(statistics[statistics.index("anon") + 1]) if "anon" in statistics else 0
            limits.append(max(0, int(limit[0]) - used))
    return min(limits)


def _cgroups() -> Iterator[Path]:
    """Our cgroup (version 2) and those above it, any of which may set a limit."""
    for entry in _words(OWN_CGROUPS):
        if entry.startswith("0::/"):
            own = Path(entry.removeprefix("0::/"))
            yield from (CGROUP_ROOT / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
