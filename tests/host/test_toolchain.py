"""Finding and running the host compiler."""

import tempfile

import pytest

import rtcore as rt
from rtcore._compiler.host import machine, toolchain

SOURCE = "__global__ void k(int* x) { *x = VALUE; }"


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RTCORE_CACHE_DIR", str(tmp_path / "cache"))


def value_from(module):
    x = module.device.zeros(1, "int32")
    module.device.default_stream.launch(module["k"], 1, 1, x)
    return x.numpy()[0]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return str(path)


def test_with_no_compiler_the_error_says_what_to_install_and_programs_still_load(cpu, tmp_path, monkeypatch):
    program = cpu.compiler.compile(SOURCE, options=["-DVALUE=1"])
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rt.CompileError, match=r"none is on the PATH.*apt install g\+\+"):
        cpu.compile(SOURCE, options=["-DVALUE=2"])
    assert value_from(cpu.load(program)) == 1


@pytest.mark.parametrize("setting", ["no-such-compiler", "g++; touch marker", "'unclosed"])
def test_cxx_that_is_no_program(cpu, monkeypatch, setting):
    monkeypatch.setenv("CXX", setting)
    with pytest.raises(rt.CompileError, match=r"CXX is .* not a program.*Install"):
        cpu.compile(SOURCE)


@pytest.mark.parametrize(
    ("body", "message"), [("exit 3", "status 3"), ("echo no licence; exit 1", "no licence")]
)
def test_a_broken_compiler(cpu, tmp_path, monkeypatch, body, message):
    monkeypatch.setenv("CXX", script(tmp_path / "broken", body))
    with pytest.raises(rt.CompileError, match=message):
        cpu.compile(SOURCE, options=["-DVALUE=1"])


def test_another_compiler_misses_the_cache_and_odd_paths_and_options_stay_text(cpu, tmp_path, monkeypatch):
    folder = tmp_path / "mes outils é $(touch marker)"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    arguments = {"name": "a; touch marker", "options": ['-DVALUE=sizeof("`touch marker`")']}
    assert value_from(cpu.compile(SOURCE, **arguments)) == 15

    calls = tmp_path / "calls"
    monkeypatch.setenv("CXX", script(folder / "c++", f'echo >> {calls}; exec {toolchain.command()[0]} "$@"'))
    assert value_from(cpu.compile(SOURCE, **arguments)) == 15
    calls.unlink()
    assert value_from(cpu.compile(SOURCE, **arguments)) == 15
    assert not calls.exists()
    assert [path.name for path in folder.iterdir()] == ["c++"] and not (tmp_path / "marker").exists()


def test_a_temporary_folder_that_cannot_be_written(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(rt.CompileError, match="TMPDIR"):
        cpu.compile(SOURCE, options=["-DVALUE=1"])


def test_a_program_for_another_processor(cpu, monkeypatch):
    program = cpu.compiler.compile(SOURCE, options=["-DVALUE=1"])
    lacking = min(machine.features())
    monkeypatch.setattr(
        machine, "features", lambda: frozenset(program._target["features"].split()) - {lacking}
    )
    with pytest.raises(rt.UnsupportedError, match=f"with {lacking}, which this one lacks"):
        cpu.load(program)
    monkeypatch.setattr(machine, "architecture", lambda: "riscv64")
    with pytest.raises(rt.UnsupportedError, match="this one is riscv64"):
        cpu.load(program)
