"""Whole models: one training or evaluation step, ours beside the peer's."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from zoo.bench.agreement import compare
from zoo.bench.costs import total_floor_ms, total_flops
from zoo.bench.kernel_profile import profile_kernels
from zoo.bench.machine import DTYPES, load_libraries
from zoo.bench.settings import Settings
from zoo.bench.subjects import Subject, make_subject
from zoo.bench.timing import (
    Mark,
    MemoryMeter,
    benchmarking,
    graphed,
    measure,
    release_memory,
    synchronize,
)
from zoo.bench.turns import Turns
from zoo.bench.workers import Job, Record, attempt
from zoo.bench.workloads import Workload
from zoo.fusion.replay.policy import direct_launches
from zoo.ops import kernels
from zoo.ops.runtime.backend import cuda_math, describe_kernels
from zoo.ops.sgd import SGD

# Small enough that random labels leave the weights, and so the activations, as they were.
LEARNING_RATE = 1e-6

Sides = dict[str, list[str]]
"""The sides to time, by precision."""


class Step:
    """Forward, loss, backward and fused SGD with momentum; in evaluation, the first two."""

    def __init__(self, subject: Subject, side: str, precision: str) -> None:
        self._subject = subject
        self._dtype = DTYPES[precision]
        self._batch = subject.batch()
        model = subject.fresh_model(side)
        kind = SGD if side == "ours" else torch.optim.SGD
        self._optimizer = kind(model.parameters(), LEARNING_RATE, 0.9, fused=True)
        self._model: Any = torch.compile(model, dynamic=False) if subject.compiles(side) else model
        self.marks = [Mark(subject.device) for _ in range(3 if subject.workload.training else 0)]
        """Recorded before forward, before backward and after it."""
        self.loss = torch.zeros(())

    def __call__(self) -> None:
        if not self._subject.workload.training:
            with torch.no_grad():
                self.loss = self._subject.loss(self._model, *self._batch, self._dtype)
            return
        self.marks[0].record()
        loss = self._subject.loss(self._model, *self._batch, self._dtype)
        self.marks[1].record()
        loss.backward()
        self.marks[2].record()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.loss = loss.detach()


def step_jobs(workloads: Sequence[Workload], settings: Settings) -> list[Job]:
    """Up to two jobs a workload, so that the GPU has work while the peers compile.

    The compiled peer takes the eager one along, since they share cuDNN's choices. Those jobs
    take longest, and come first.
    """
    compiling: Sides = {}
    others: Sides = {}
    for precision in settings.precisions:
        sides = settings.sides_for(precision)
        if "compiled" in sides:
            compiling[precision] = [side for side in ("compiled", "eager") if side in sides]
        if rest := [side for side in sides if side not in compiling.get(precision, [])]:
            others[precision] = rest
    return [
        Job(
            partial(_run_plan, workload, plan, settings),
            [_identity(workload, p, side) for p, sides in plan.items() for side in sides],
        )
        for plan in (compiling, others)
        if plan
        for workload in workloads
    ]


def _identity(workload: Workload, precision: str, side: str) -> Record:
    return {
        "name": workload.label,
        "batch": workload.batch,
        "size": workload.size,
        "unit": "tokens" if workload.is_language else "images",
        "precision": precision,
        "side": side,
    }


def _run_plan(
    workload: Workload, plan: Sides, settings: Settings, turns: Turns
) -> Iterator[Record]:
    device = settings.device
    with kernels(settings.kernels), benchmarking(device), direct_launches():
        subject = make_subject(workload, device)
        load_libraries(device)
        ours_in = [precision for precision, sides in plan.items() if "ours" in sides]
        path = {"path": describe_kernels(device)} if ours_in else {}
        for precision, sides in plan.items():
            records = {
                side: _identity(workload, precision, side)
                | _bounds(subject, side, precision, settings)
                | attempt(_warm_up, subject, side, precision, turns)
                for side in sides
            }
            if "ours" in records and "error" not in records["ours"]:
                records["ours"] |= path | attempt(_check, subject, precision, settings, turns)
            with turns.timing():
                for side, record in records.items():
                    if "error" not in record:
                        record |= attempt(_time, subject, side, precision, settings)
                    yield record
                release_memory(device)
        if settings.profile and ours_in:
            found = attempt(_profile, subject, ours_in[0], turns)
            yield _identity(workload, ours_in[0], "profile") | found


def _bounds(subject: Subject, side: str, precision: str, settings: Settings) -> Record:
    costs, training = subject.costs(side), subject.workload.training
    return {
        "flops": total_flops(costs, training),
        "floor_ms": total_floor_ms(costs, training, settings.ceilings, precision),
    }


def _warm_up(subject: Subject, side: str, precision: str, turns: Turns) -> Record:
    """Compile and autotune, on a copy that is then dropped."""
    with turns.tuning_once_compiled() if subject.compiles(side) else turns.tuning():
        started = turns.clock()
        Step(subject, side, precision)()
        synchronize(subject.device)
        seconds = turns.clock() - started
        release_memory(subject.device)
    return {"first_step_s": seconds}


def _check(subject: Subject, precision: str, settings: Settings, turns: Turns) -> Record:
    dtype = DTYPES[precision]
    # TF32 rounds as fp16 does, and cuDNN may give the peer's shapes full fp32 where ours get TF32.
    yardstick = torch.float16 if precision == "fp32" and subject.device.type == "cuda" else dtype
    with turns.tuning():
        # cuDNN files its choices by the TF32 switch too, so no timing inherits these untuned ones.
        with torch.no_grad(), cuda_math(tf32=False, autotune=False):
            truth = subject.logits(False, torch.float32)
            theirs = subject.logits(False, yardstick)
        with torch.set_grad_enabled(subject.workload.training):
            ours = subject.logits(True, dtype)
        verdict = compare([ours], [theirs], [truth], dtype, settings.strict)
        release_memory(subject.device)
    return verdict


def _time(subject: Subject, side: str, precision: str, settings: Settings) -> Record:
    device = subject.device
    meter = MemoryMeter(device)
    step = Step(subject, side, precision)
    step()
    meter.forget_peak()
    work = step if side == "eager" else graphed(step, device)
    timing = measure(work, device, settings.seconds, step.marks)
    record = {"ms": timing.ms, "spread": timing.spread} | meter.read()
    if timing.parts:
        record["forward_ms"], record["backward_ms"] = timing.parts
    return record if step.loss.isfinite() else record | {"warning": "its loss is not finite"}


def _profile(subject: Subject, precision: str, turns: Turns) -> Record:
    with turns.tuning():
        step = Step(subject, "ours", precision)
        step()
        work = graphed(step, subject.device)
        work()
        synchronize(subject.device)
    return profile_kernels(work, subject.device, turns)
