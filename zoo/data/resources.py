"""How much of the machine the input pipeline takes when it is not told."""

import os
from pathlib import Path

import torch

CACHE_SHARE = 0.3
_MAX_WORKERS = 16


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def default_workers(device: torch.device, local_ranks: int) -> int:
    """Beside a GPU, the cores but two. On a CPU the model needs them, and is far slower anyway."""
    cores = usable_cores() // local_ranks
    return min(cores // 4 if device.type == "cpu" else max(cores - 2, 1), _MAX_WORKERS)


def default_cache_bytes(device: torch.device, local_ranks: int) -> int:
    """`CACHE_SHARE` of the memory that is free where the cache will live."""
    if device.type == "cuda":
        return int(CACHE_SHARE * torch.cuda.mem_get_info(device)[0])
    return int(CACHE_SHARE * _free_host_memory() / local_ranks)


def _free_host_memory() -> int:
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
        free = 1024 * int(fields["MemAvailable"].split()[0])
    except (OSError, KeyError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    # A container's limit is not in /proc/meminfo.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            free = min(free, int(Path(limit).read_text()))
        except (OSError, ValueError):
            continue
    return free
