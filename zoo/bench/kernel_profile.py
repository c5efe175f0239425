"""Which kernels a step launches, and how long each takes."""

import re
from collections import defaultdict

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from zoo.bench.timing import Work, synchronize
from zoo.bench.turns import Turns
from zoo.bench.workers import Record

_CALLS = 3
_NAME_LENGTH = 120


def profile_kernels(work: Work, device: torch.device, turns: Turns) -> Record:
    """Profile `work`. A CPU has operators in place of kernels.

    The profiler slows every later launch of this process, so it comes after all the timings.
    """
    on_gpu = device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as profiler, turns.timing():
        for _ in range(_CALLS):
            work()
        synchronize(device)
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    if on_gpu:
        events = [event for event in events if event.device_type == DeviceType.CUDA]
    # The last call is the warmest.
    events = events[len(events) - round(len(events) / _CALLS) :]
    launches, times = [], defaultdict(list)
    origin = busy_until = events[0].time_range.start
    for event in events:
        start, end = event.time_range.start, event.time_range.end
        # A kernel may start early and wait for the one before it. That time is not its own.
        own = max(0, end - max(start, busy_until)) if on_gpu else event.self_cpu_time_total
        busy_until = max(busy_until, end)
        name = _short_name(event.name)
        times[name].append(own)
        spans = {"start_us": start - origin, "us": end - start, "own_us": own}
        launches.append({key: round(us, 1) for key, us in spans.items()} | {"kernel": name})
    kernels = [{"kernel": k, "calls": len(us), "ms": sum(us) / 1e3} for k, us in times.items()]
    return {"kernels": sorted(kernels, key=lambda kernel: -kernel["ms"]), "launches": launches}


def _short_name(name: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|at::native::", "", name)
    return re.sub(r"\([^()]*\)$", "", name)[:_NAME_LENGTH]
