"""The cores, memory and open files that this process may use. In a container, that is less than there is."""

import contextlib
import ctypes
import itertools
import os
import platform
import resource
import signal
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
PR_SET_PDEATHSIG = 1
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # the system call's numbers, since older glibc has no function for it
SCHED_ATTR = struct.Struct("=IIQiIQQQ")  # size, policy, flags, niceness, priority, runtime, deadline, period
LONG_SLICE_NS = 8_000_000  # any that is longer than the default of up to 3 ms will do


def usable_cores() -> int:
    # Two threads on one core share its multipliers, and gain nothing.
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            # Threads beyond the quota get the whole server frozen for the rest of each period.
            limits.append(max(1, int(int(quota[0]) / int(quota[1]) + 0.5)))
    return min(limits)


def available_bytes() -> int:
    limits = [psutil.virtual_memory().available]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(max(0, address_space - psutil.Process().memory_info().vms))
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Not its current use: that counts cached files, which give way.
            statistics = dict(itertools.pairwise(_words(group / "memory.stat")))
            used = int(statistics.get("anon") or statistics.get("total_rss") or 0)
            limits.append(max(0, int(limit[0]) - used))
    return min(limits)


def raise_open_file_limit() -> None:
    """Every open request holds a connection, and the usual limit is 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (10240 if most == resource.RLIM_INFINITY else most, most))


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def give_way_to_wakers() -> None:
    """Lets others that wake take a core from this thread and its future ones at once, and not at the next tick.

    From Linux 6.12 on, the shorter time slice goes first. That changes nobody's share of the cores.
    """
    if sys.platform == "linux" and (number := SCHED_SETATTR.get(platform.machine())):
        niceness = os.getpriority(os.PRIO_PROCESS, 0)
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # any other is the operator's choice
            attributes = SCHED_ATTR.pack(SCHED_ATTR.size, os.SCHED_OTHER, 0, niceness, 0, LONG_SLICE_NS, 0, 0)
            ctypes.CDLL(None).syscall(number, 0, attributes, 0)


def make_nicer(thread: threading.Thread, niceness: int) -> None:
    """Makes a thread so much nicer than this one, on Linux. That can't be undone."""
    if sys.platform == "linux" and thread.native_id:
        with contextlib.suppress(OSError):  # it has just ended
            os.setpriority(os.PRIO_PROCESS, thread.native_id, os.getpriority(os.PRIO_PROCESS, 0) + niceness)


def release_freed_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use. After a load, that can be hundreds of MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroups(controller: str) -> Iterator[Path]:
    """Our cgroup and those above it, any of which may set a limit. Version 1 has a tree for each controller."""
    for entry in _words(OWN_CGROUPS):
        controllers, found, path = entry.partition(":")[2].partition(":/")
        if found and (not controllers or controller in controllers.split(",")):
            tree = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            yield from (tree / group for group in (Path(path), *Path(path).parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
