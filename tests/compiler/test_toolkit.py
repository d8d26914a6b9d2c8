"""Which folders of CUDA headers are used, when the wheels have only some of them."""

import pytest
from cuda import pathfinder

import rtcore as rt
from rtcore._compiler import toolkit

RUNTIME, CRT, CCCL = "cuda_fp16.h", "crt/host_defines.h", "cccl/cuda/std/version"


def install(root, *headers, version=13000):
    for header in ("cuda.h", *headers):
        path = root / "include" / header
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#define CUDA_VERSION {version}\n" if header == "cuda.h" else "")
    return [str(root / "include"), str(root / "include/cccl")]


def forget():
    toolkit.include_dirs.cache_clear()
    toolkit._system_include_dirs.cache_clear()


@pytest.fixture(autouse=True)
def only_what_the_test_installs(tmp_path, monkeypatch):
    def from_wheel(relative):
        path = tmp_path / "wheel" / relative
        return str(path) if path.exists() else None

    folders = {"cudart": "include", "cccl": "include/cccl"}
    monkeypatch.setattr(pathfinder, "find_nvidia_header_directory", lambda name: from_wheel(folders[name]))
    monkeypatch.setattr(toolkit, "_from_wheel", from_wheel)
    monkeypatch.setattr(toolkit, "_USUAL_TOOLKITS", (f"{tmp_path}/usual*",))
    monkeypatch.setenv("PATH", f"{tmp_path}/compiler/bin")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(name, str(tmp_path / name))
    forget()
    yield
    forget()


def test_complete_wheels_need_no_toolkit(tmp_path):
    wheel = install(tmp_path / "wheel", RUNTIME, CRT, CCCL)
    before = toolkit.identity()
    install(tmp_path / "usual", RUNTIME, CRT, CCCL)
    forget()
    assert (list(toolkit.include_dirs()), toolkit.identity()) == (wheel, before)


@pytest.mark.parametrize("place", ["CUDA_HOME", "CUDA_PATH", "compiler", "usual"])
def test_a_toolkit_supplies_what_the_wheels_lack(tmp_path, place):
    wheel = install(tmp_path / "wheel", RUNTIME)
    before = toolkit.identity()
    system = install(tmp_path / place, RUNTIME, CRT, CCCL)
    (tmp_path / "compiler/bin").mkdir(parents=True)
    (tmp_path / "compiler/bin/nvcc").touch(0o755)
    forget()
    assert list(toolkit.include_dirs()) == [wheel[0], *system]
    assert toolkit.identity() != before


def test_a_toolkit_of_another_major_version_is_passed_over(tmp_path):
    install(tmp_path / "CUDA_HOME", RUNTIME, CRT, CCCL, version=12080)
    assert toolkit.include_dirs() == ()
    system = install(tmp_path / "usual", RUNTIME, CRT, CCCL)
    forget()
    assert list(toolkit.include_dirs()) == system


def test_a_wheels_header_finds_its_crt_part_in_the_toolkit(tmp_path):
    install(tmp_path / "wheel", RUNTIME)
    install(tmp_path / "usual", RUNTIME, CRT, CCCL)
    (tmp_path / "wheel/include/outer.h").write_text('#include "crt/inner.h"\n')
    for name in ("first", "the_second"):  # the cache must notice the change
        (tmp_path / "usual/include/crt/inner.h").write_text(f"#define NAME {name}\n")
        program = rt.Compiler("sm_90").compile("#include <outer.h>\n__global__ void NAME() {}")
        assert program.kernels == (name,)
