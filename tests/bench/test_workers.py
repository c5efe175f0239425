import os
import threading
import time
from functools import partial

import pytest
import torch

from tests.bench.jobs import die_while_timing, take_turns
from zoo.bench.turns import Turns, _try_lock
from zoo.bench.workers import Job, attempt, run_jobs


def test_a_process_that_dies_in_its_turn_stops_no_other():
    jobs = [
        Job(die_while_timing, [{"name": "before"}, {"name": "after"}]),
        Job(partial(take_turns, "steady"), [{"name": "steady"}]),
    ]
    records = list(run_jobs(jobs, processes=2))
    assert {"name": "before"} in records
    assert [r for r in records if "error" in r] == [{"name": "after", "error": "its process died"}]
    steady = [record["process"] for record in records if record["name"] == "steady"]
    assert len(steady) == 3
    assert os.getpid() not in steady


def test_an_exception_fails_only_what_its_job_still_owed():
    def halfway(turns):
        yield {"name": "a", "ms": 1.0}
        raise RuntimeError("broken\nat length")

    jobs = [Job(halfway, [{"name": "a"}, {"name": "b"}]), Job(partial(take_turns, "c"), [])]
    first, second, *rest = run_jobs(jobs, processes=0)
    assert first == {"name": "a", "ms": 1.0}
    assert (second["name"], second["error"]) == ("b", "RuntimeError: broken")
    assert "halfway" in second["traceback"]
    assert len(rest) == 3


def test_running_out_of_memory_is_named():
    assert attempt(torch.empty, 2**58) == {"error": "out of memory"}


@pytest.mark.parametrize("tuners", [1, 2])
def test_timing_is_alone_and_tuners_are_limited(tmp_path, tuners):
    events = []
    ready = threading.Barrier(4)

    def busy(kind):
        events.append((kind, 1))
        time.sleep(0.06)
        events.append((kind, -1))

    def work():
        turns = Turns(tmp_path, tuners)
        with turns.working():
            ready.wait()
            for _ in range(2):
                busy("compiling")
                with turns.tuning():
                    busy("tuning")
                with turns.timing():
                    busy("timing")

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    inside, most = {"compiling": 0, "tuning": 0, "timing": 0}, 0
    for kind, change in events:
        inside[kind] += change
        assert inside["timing"] == 0 or sum(inside.values()) == 1
        most = max(most, inside["tuning"])
    assert (len(events), most) == (48, tuners)
    # Nobody went on to a second round while a first timing still waited.
    assert [kind for kind, _ in events[16:24]] == ["timing"] * 8


def test_compiling_happens_outside_the_turn_and_running_inside(tmp_path):
    def gpu_is_free():
        with (tmp_path / "tuner0").open("a") as file:
            return _try_lock(file)

    seen = {}

    def backend(graph, inputs):
        seen["compiling"] = gpu_is_free()
        return lambda *args: seen.update(running=gpu_is_free()) or graph(*args)

    with Turns(tmp_path).tuning_once_compiled():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen == {"compiling": True, "running": False}
    assert gpu_is_free()
