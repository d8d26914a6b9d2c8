"""What the CPU device loads: its own programs of each version, and PTX from anywhere."""

from pathlib import Path

import numpy as np
import pytest

import rtcore as rt
from conformance.support import run_python
from rtcore._compiler.host import codegen, machine

SOURCE = 'extern "C" __global__ void k(int* x) { *x = VALUE; }'
# Built by the first release for any x86-64 processor. `reverse` adds the variable `base`, which is 100.
VERSION_1 = Path(__file__).parent / "data/version-1.rtc"

# Translated from PTX for any x86-64 processor. Its `reverse` is the same.
VERSION_2 = Path(__file__).parent / "data/version-2.rtc"


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RTCORE_CACHE_DIR", str(tmp_path / "cache"))


def value_from(module):
    x = module.device.zeros(1, "int32")
    module.device.default_stream.launch(module["k"], 1, 1, x)
    return x.numpy()[0]


def test_running_a_kernel_needs_no_other_program(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PATH", str(tmp_path))
    program = cpu.compiler.compile(SOURCE, name="a; é", options=['-DVALUE=sizeof("`ls`")'])
    assert program.binary.startswith(b"\x7fELF") and value_from(cpu.load(program)) == 5


def test_a_cache_hit_does_not_import_llvm(cpu):
    script = f"""
        import sys, rtcore as rt
        cpu = rt.device("cpu")
        module = cpu.compile({SOURCE!r}, options=["-DVALUE=1"])
        with rt.check_kernels():
            cpu.default_stream.launch(module["k"], 1, 1, cpu.zeros(1, "int32"))
        cpu.load(rt.Compiler("compute_80").compile({SOURCE!r}, options=["-DVALUE=2"]))
        print("llvmlite" in sys.modules)"""
    assert [run_python(script).stdout.strip() for _ in range(2)] == ["True", "False"]


def test_ptx_as_text_as_a_file_and_in_a_program(cpu, tmp_path):
    program = rt.Compiler("compute_90").compile(SOURCE, options=["-DVALUE=7"])
    (tmp_path / "k é.ptx").write_bytes(program.binary[:-1].replace(b"\n", b"\r\n"))
    for source in (program, program.binary, tmp_path / "k é.ptx"):
        assert value_from(cpu.load(source)) == 7


def test_machine_code_for_a_gpu_is_refused(cpu):
    with pytest.raises(rt.UnsupportedError, match="sm_90"):
        cpu.load(rt.Compiler("sm_90").compile(SOURCE, options=["-DVALUE=7"]).binary)


def test_a_program_for_another_processor_is_translated_again(cpu, monkeypatch):
    program = cpu.compiler.compile(SOURCE, options=["-DVALUE=1"])
    compiled, compile_object = [], codegen.compile_object
    monkeypatch.setattr(codegen, "compile_object", lambda text: compiled.append(text) or compile_object(text))
    assert value_from(cpu.load(program)) == 1 and not compiled
    monkeypatch.setattr(machine, "architecture", lambda: "riscv64")
    assert value_from(cpu.load(program)) == 1 and len(compiled) == 1


def test_a_program_of_version_2(cpu):
    module, x = cpu.load(VERSION_2), cpu.upload(np.arange(64, dtype="int32"))
    cpu.default_stream.launch(module["reverse"], 1, 64, x)
    assert x.numpy().tolist() == list(range(163, 99, -1))
    with (
        rt.check_kernels(),
        pytest.raises(rt.KernelError, match=r"sample\.cu:4: .* element 63 of argument 1"),
    ):
        cpu.default_stream.launch(module["reverse"], 1, 64, x[:63])
        cpu.default_stream.synchronize()


def test_a_program_of_version_1(cpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(machine, "architecture", lambda: "riscv64")
        with pytest.raises(rt.UnsupportedError, match=r"this one is riscv64.*Compile it again"):
            cpu.load(VERSION_1)
    if machine.architecture() != "x86_64":
        return
    module, stream = cpu.load(VERSION_1), cpu.stream()
    x, y = cpu.upload(np.arange(64, dtype="int32")), cpu.upload(np.ones(1000, "float32"))
    stream.launch(module["reverse"], 1, 64, x)
    with rt.check_kernels(), pytest.warns(RuntimeWarning, match="version 1 runs unchecked") as caught:
        stream.launch(module["twice"], 8, 128, y, 1000)
    assert caught[0].filename == __file__
    assert x.numpy().tolist() == list(range(163, 99, -1)) and (y.numpy() == 2).all()
    stream.fill(x, -1)
    stream.launch(module["reverse"], 1, 64, x)
    with pytest.raises(rt.DeviceFaultError, match=r"assertion `s\[0\] >= 0` failed"):
        stream.synchronize(timeout=60)
    stream.close()
