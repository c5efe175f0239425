"""Runs measurements in processes of their own, so that one crash costs only its own results."""

import multiprocessing
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from zoo.bench.turns import Turns
from zoo.data.resources import usable_cores

Record = dict[str, Any]

OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Job:
    measure: Callable[[Turns], Iterator[Record]]
    """Yields records as it goes. It must pickle."""
    promised: Sequence[Record]
    """The fields that identify each record that the job is to yield."""


def attempt(measure: Callable[..., Record], *args: Any) -> Record:
    """Return `measure(*args)`, or a record of why it failed."""
    try:
        return measure(*args)
    except Exception as error:
        failure = _failure(error)
    if failure["error"] == OUT_OF_MEMORY:
        # Only now are its tensors free, and other processes need the room.
        torch.cuda.empty_cache()
    return failure


def _failure(error: Exception) -> Record:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error):
        return {"error": OUT_OF_MEMORY}
    first_line = str(error).strip().partition("\n")[0]
    summary = f"{type(error).__name__}: {first_line}"[:200]
    return {"error": summary, "traceback": "".join(traceback.format_exception(error))}


def run_jobs(jobs: Sequence[Job], processes: int, tuners: int = 1) -> Iterator[Record]:
    """Yield records as they arrive. A promised record that never comes has an `error` field.

    With no `processes`, the jobs run one after another in this one.
    """
    if processes == 0:
        for job in jobs:
            yield from _keeping_promises(job, Turns())
        return
    with TemporaryDirectory(prefix="zoo-bench-") as folder:
        yield from _run_in_processes(deque(jobs), processes, Turns(Path(folder), tuners))


def _run_in_processes(waiting: deque[Job], processes: int, turns: Turns) -> Iterator[Record]:
    context = multiprocessing.get_context("spawn")
    running: dict[Any, list[Record]] = {}
    started = []
    try:
        while waiting or running:
            while waiting and len(running) < processes:
                job = waiting.popleft()
                receiver, sender = context.Pipe(duplex=False)
                started.append(
                    context.Process(target=_work, args=(job, turns, sender, processes > 1))
                )
                started[-1].start()
                sender.close()
                running[receiver] = list(job.promised)
            for pipe in wait(list(running)):
                assert isinstance(pipe, Connection)
                try:
                    record = pipe.recv()
                except EOFError:
                    pipe.close()
                    for promise in running.pop(pipe):
                        yield promise | {"error": "its process died"}
                else:
                    running[pipe] = _still_owed(running[pipe], record)
                    yield record
    finally:
        for process in started:
            if running:
                process.terminate()
            process.join()


def _work(job: Job, turns: Turns, sender: Connection, crowded: bool) -> None:
    # A compiler process that inherited the pipe would hide this one's end from the parent.
    os.set_inheritable(sender.fileno(), False)
    if crowded:
        torch.set_num_threads(1)
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(2, usable_cores() // 3)))
    with sender, turns.working():
        for record in _keeping_promises(job, turns):
            sender.send(record)


def _keeping_promises(job: Job, turns: Turns) -> Iterator[Record]:
    owed = list(job.promised)
    try:
        for record in job.measure(turns):
            owed = _still_owed(owed, record)
            yield record
    except Exception as error:
        for promise in owed:
            yield promise | _failure(error)


def _still_owed(owed: list[Record], record: Record) -> list[Record]:
    return [promise for promise in owed if not promise.items() <= record.items()]
