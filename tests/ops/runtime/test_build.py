import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys

import pytest
import torch

from zoo import ops
from zoo.errors import UserError
from zoo.ops.runtime import backend, build, card, families, toolkit

needs_nvcc = pytest.mark.usefixtures("compilers")
# Each takes minutes. The last is newer than any toolkit, and gets PTX.
OTHER_CARDS = [
    pytest.param(each, marks=pytest.mark.slow) for each in (75, 80, 86, 89, 100, 120, 990)
]


@needs_nvcc
@pytest.mark.parametrize("architecture", [90, *OTHER_CARDS])
def test_every_kernel_compiles_and_loads(architecture):
    if architecture == 90 and torch.cuda.is_available() and 90 not in build.gpu_architectures():
        pytest.skip("a machine with a GPU builds for that")
    libraries = build.build([architecture])
    assert list(libraries) == build.source_names()
    for path in libraries.values():
        assert ctypes.CDLL(str(path)).zoo_probe


def test_every_kernel_waits_for_the_one_before():
    headers = "".join(header.read_text() for header in build.SOURCES.glob("*.cuh"))
    for source in build.SOURCES.glob("*.cu*"):
        text = source.read_text()
        helpers = re.findall(r"(\w+)\([^()]*\) \{\n  await_inputs\(\);", headers + text)
        for kernel in re.findall(r"__global__.*?\n\}", text, re.DOTALL):
            calls = re.findall(r"^  (\w+)[<(]", kernel, re.MULTILINE)
            either = re.search(r"(?s)if \(!(\S+)\) await_inputs.*if \(\1[^;]*await_inputs", kernel)
            assert either or {"await_inputs", *helpers}.intersection(calls), kernel[:200]


@pytest.fixture
def tiny_sources(tmp_path, monkeypatch):
    """One small source, and an empty cache, under awkward names."""
    sources = tmp_path / "the sources é"
    sources.mkdir()
    (sources / "tiny.cu").write_text('#include "value.cuh"\nextern "C" int value() { return V; }\n')
    (sources / "value.cuh").write_text("#define V 1\n")
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path / "the cache"))
    return sources


@needs_nvcc
def test_the_cache_follows_the_headers_and_needs_no_compiler(tiny_sources, monkeypatch):
    assert ctypes.CDLL(str(build.build([90])["tiny"])).value() == 1
    (tiny_sources / "value.cuh").write_text("#define V 2\n")
    second = build.build([90])
    assert ctypes.CDLL(str(second["tiny"])).value() == 2
    monkeypatch.setattr(build, "find_compiler", lambda: None)
    assert build.build([90]) == second
    with pytest.raises(build.BuildError, match="nvcc was not found"):
        build.build([80])


@needs_nvcc
@pytest.mark.parametrize(
    ("owner", "fact", "other"),
    [
        (platform, "machine", "riscv64"),
        (platform, "libc_ver", ("glibc", "2.17")),
        (toolkit.Compiler, "version", "12.3.52"),
    ],
    ids=["processor", "C library", "toolkit"],
)
def test_machines_that_share_a_cache_do_not_collide(owner, fact, other, tiny_sources, monkeypatch):
    here = build.library_paths([90])["tiny"]
    here.parent.mkdir()
    here.touch()
    monkeypatch.setattr(owner, fact, lambda *_: other)
    assert not build.library_paths([90])["tiny"].exists()


@needs_nvcc
def test_a_killed_build_blocks_nothing_and_ninja_need_not_be_on_the_path(tiny_sources, monkeypatch):
    build.cache_folder().mkdir()
    hold = "import filelock, os, sys\nwith filelock.FileLock(sys.argv[1]): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", hold, build.cache_folder() / "build.lock"])
    programs = toolkit.find_compiler().nvcc, shutil.which("g++")
    tools = {os.path.dirname(path) for path in programs}
    monkeypatch.setenv("PATH", os.pathsep.join(tools))
    assert build.build([90])["tiny"].exists()


@needs_nvcc
def test_a_compiler_error_points_to_the_log(tiny_sources):
    (tiny_sources / "value.cuh").write_text("#error broken on purpose\n")
    with pytest.raises(build.BuildError, match=r"build\.log"):
        build.build([90])
    assert "broken on purpose" in (build.cache_folder() / "build.log").read_text()


@needs_nvcc
def test_a_missing_host_compiler_is_named(tiny_sources, monkeypatch):
    compiler = toolkit.find_compiler()
    monkeypatch.setattr(build, "find_compiler", lambda: compiler)
    monkeypatch.setenv("PATH", str(tiny_sources))
    monkeypatch.delenv("NVCC_CCBIN", raising=False)
    with pytest.raises(build.BuildError, match=r"g\+\+ was not found"):
        build.build([90])


@needs_nvcc
def test_a_build_counts_its_sources_and_a_cached_one_is_silent(tiny_sources, capsys):
    build.build([90])
    assert "1/1 sources" in capsys.readouterr().err
    build.build([90])
    assert not capsys.readouterr().err


@needs_nvcc
def test_the_c_library_declares_no_rsqrt_beside_cudas(tiny_sources):
    guard = "#if __GLIBC_USE(IEC_60559_FUNCS_EXT)\n#error\n#endif\n"
    (tiny_sources / "value.cuh").write_text(f"#include <cmath>\n{guard}#define V 1\n")
    assert build.build([90])["tiny"].exists()


@pytest.mark.parametrize(
    ("cards", "known", "expected"),
    [
        ([75, 90], [75, 80, 90], ["75,code=sm_75", "90,code=sm_90"]),
        ([86, 100, 120], [75, 80, 86, 89, 90], ["86,code=sm_86", "90,code=compute_90"]),
        ([110], [90, 100, 101, 120], ["100,code=compute_100"]),
    ],
)
def test_a_card_that_the_toolkit_lacks_gets_ptx(cards, known, expected, tiny_sources):
    assert build.targets("tiny", cards, known) == [f"-gencode=arch=compute_{e}" for e in expected]


def test_a_source_with_hoppers_own_instructions_gets_their_target(tiny_sources):
    (tiny_sources / "tiny.cu").write_text('#include "warpgroup.cuh"\n')
    flags = build.targets("tiny", [80, 90, 100], [80, 90])
    assert [flag.split("code=")[-1] for flag in flags] == ["sm_80", "sm_90a", "compute_90"]


def test_an_old_display_card_leaves_the_kernels_on_for_the_others(monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 6), (6, 1)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GT 1030")
    monkeypatch.setattr(backend, "_build_problem", lambda: None)
    monkeypatch.setattr(card, "of", lambda _: card.Card(86, 2, 99 << 10))
    monkeypatch.setattr(families, "failures", lambda _: {})
    backend._card_problem.cache_clear()
    request.addfinalizer(backend._card_problem.cache_clear)
    assert build.gpu_architectures() == [86]
    assert backend.describe_kernels("cuda:0") == "Kernels: CUDA"
    with pytest.warns(UserWarning, match=r"GPU 1 \(GT 1030\) is older"):
        assert "PyTorch reference" in backend.describe_kernels("cuda:1")


def test_another_system_is_told_that_the_build_needs_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(build.BuildError, match="only on Linux"):
        build.libraries.__wrapped__()


def test_with_no_compiler_auto_warns_once_and_cuda_refuses(monkeypatch):
    monkeypatch.setattr(backend, "KERNEL_DEVICE", "cpu")
    monkeypatch.setattr(backend, "_build_problem", lambda: "nvcc was not found.")
    backend._warn_once.cache_clear()
    x = torch.arange(4.0).view(1, 1, 2, 2)
    with pytest.warns(UserWarning, match="nvcc was not found") as warned:
        assert [ops.max_pool2d(x, 2).item(), ops.avg_pool2d(x, 2).item()] == [3, 1.5]
    assert len(warned) == 1
    assert "not available" in backend.describe_kernels("cpu")
    with ops.kernels("cuda"), pytest.raises(UserError, match="nvcc was not found"):
        ops.max_pool2d(x, 2)


def test_kernels_cuda_refuses_a_cpu_tensor():
    with ops.kernels("cuda"), pytest.raises(UserError, match="device 'cpu'"):
        ops.max_pool2d(torch.zeros(1, 1, 2, 2), 2)


def test_a_mistyped_mode_names_the_nearest():
    with pytest.raises(UserError, match="Did you mean reference"), ops.kernels("referense"):
        pass
