"""A family of kernels runs on a new card only after it has passed its check there."""

import json
import sys
from collections import defaultdict

import pytest
import torch

from zoo import ops
from zoo.errors import UserError
from zoo.ops.checks import all_cases, harness, trial
from zoo.ops.runtime import backend, build, card, families
from zoo.ops.runtime.backend import use_kernels
from zoo.ops.runtime.binding import Kernel
from zoo.ops.runtime.families import BASIC, FAMILIES, Family, failures

CPU = torch.device("cpu")
SHUFFLE, POOL = "channel_shuffle (3, 60, 5, 7) (3,)", "max_pool2d (2, 1, 7, 9) (2,)"
# Stands in for the checking process, without its seconds of imports.
STAND_IN = """
import json, pathlib, sys, time
report, _, *names = sys.argv[1:]
def write(verdicts): pathlib.Path(report).write_text(json.dumps(verdicts))
"""
CRASHING_POOL = """
import ctypes, runpy
from tests.ops.emulator import emulate
from zoo.ops.image import max_pool
from zoo.ops.runtime.families import FAMILIES
from tests.ops.runtime.test_families import TABLE
FAMILIES.update(TABLE)
max_pool.pool = lambda *_: ctypes.string_at(0)
with emulate():
    runpy.run_module("zoo.ops.checks.trial", run_name="__main__")
"""
TABLE = {
    BASIC: Family((SHUFFLE,), passed=(90,)),
    "pool": Family((SHUFFLE, POOL), passed=(90,)),
    "hopper": Family((POOL,), cards=(90,)),
}


@pytest.fixture
def new_card(emulated, monkeypatch, tmp_path):
    """An sm_120 with nothing on record. Call it with the checking process's program."""

    def install(program):
        monkeypatch.setattr(families, "_COMMAND", (sys.executable, "-c", program))
        failures.cache_clear()
        backend._warn_once.cache_clear()

    record = families._record
    with monkeypatch.context() as patches:
        patches.setattr(card, "of", lambda _: card.Card(120, 2, 99 << 10))
        patches.setattr(families, "_record", lambda device: tmp_path / record(device).name)
        patches.setattr(families, "failures", failures)
        for module in (families, backend, trial):
            patches.setattr(module, "FAMILIES", TABLE)
        yield install
    failures.cache_clear()


def test_the_cases_of_the_families_launch_every_source(emulated, monkeypatch):
    cases, launchers = {case.name: case for case in all_cases(large=True)}, defaultdict(set)
    monkeypatch.setattr(Kernel, "_run", lambda kernel, *_: launchers[name].add(kernel._source))
    for name, family in FAMILIES.items():
        for case in [cases[each] for each in family.cases]:
            inputs = harness._draw(case, CPU, torch.bfloat16, "channels_last")
            with backend.on_trial(BASIC, name):
                harness._run(case.function, inputs, "channels_last")
    assert set(build.source_names()) - set().union(*launchers.values()) == {"sgd"}


def test_a_crashing_kernel_costs_only_its_family(new_card):
    new_card(CRASHING_POOL)
    x, state = torch.ones(1), torch.get_rng_state()
    with ops.kernels("auto"), pytest.warns(UserWarning, match="No pool kernels") as warned:
        assert [use_kernels(x, name) for name in (BASIC, "pool", "pool")] == [True, False, False]
    assert len(warned) == 1 and f"{POOL} crashed" in str(warned[0].message)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(UserError, match="pool kernels failed on this GPU"):
        use_kernels(x, "pool")
    assert not use_kernels(x, "hopper")


def test_a_wrong_kernel_fails_and_a_full_card_gives_no_verdict(new_card, monkeypatch, tmp_path):
    report, run = tmp_path / "report", Kernel._run

    def wrong(kernel, dtype, fields):
        run(kernel, dtype, fields)
        if "pool" in kernel._name and "y" in fields:
            fields["y"].mul_(1.01)

    monkeypatch.setattr(Kernel, "_run", wrong)
    trial.main(report, CPU, [BASIC, "pool"])
    verdicts = json.loads(report.read_text())
    assert verdicts[BASIC] is None and "is off by" in verdicts["pool"]

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Kernel, "_run", full)
    with pytest.raises(SystemExit, match="no free memory"):
        trial.main(report, CPU, [BASIC])


def test_a_verdict_is_kept_until_it_is_forgotten_or_the_build_changes(new_card, monkeypatch):
    new_card(STAND_IN + "write({names[0]: 'wrong' if names[0] == 'pool' else None})")
    assert list(failures(CPU)) == ["pool"]
    new_card(STAND_IN + "write(dict.fromkeys(names))")
    assert list(failures(CPU)) == ["pool"]
    families.keep(CPU, {})
    assert not failures(CPU)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    new_card(STAND_IN + "write({names[0]: 'wrong'})")
    assert list(failures(CPU)) == [BASIC]


def test_without_the_basic_family_everything_takes_the_reference(new_card, monkeypatch):
    monkeypatch.setattr(families, "_TIMEOUT_SECONDS", 2)
    new_card(STAND_IN + "write({'basic': 'it hung'}); time.sleep(60)")
    with ops.kernels("auto"), pytest.warns(UserWarning, match="No CUDA kernels.*it hung"):
        assert not use_kernels(torch.ones(1), "pool")
        assert "PyTorch reference" in backend.describe_kernels(CPU)


def test_a_busy_card_is_checked_the_next_time(new_card):
    new_card(STAND_IN + "write({'basic': 'crashed'}); sys.exit('the device is busy')")
    assert "could not be checked on this GPU (the device is busy)" in failures(CPU)[BASIC]
    new_card(STAND_IN + "write(dict.fromkeys(names))")
    assert not failures(CPU)


def test_a_card_that_admits_one_process_is_checked_in_the_doctors_own(new_card):
    new_card(STAND_IN + "sys.exit('the device is busy')")
    assert list(failures(CPU)) == [BASIC, "pool"]
    trial.renew(CPU)
    assert not failures(CPU)


def test_a_card_on_which_a_family_has_passed_checks_only_the_others(new_card):
    new_card(STAND_IN + "write({name: 'checked' for name in names})")
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(card, "of", lambda _: card.Card(90, 2, 227 << 10))
        assert list(failures(CPU)) == ["hopper"]
