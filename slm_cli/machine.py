"""What this computer offers, found without importing torch."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cpus() -> int:
    """The cores that this process may keep busy, given its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def usable_memory() -> int:
    """Bytes of main memory, given the container's limit."""
    import psutil

    total: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
