"""scripts/simulate as a command."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from simcuda import build

SIMULATE = [sys.executable, build.CHECKOUT / "scripts/simulate"]
VIOLATE = """
import ctypes, os
driver, destroy = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
driver.cuInit(0)
driver.cuGetProcAddress_v2(b"cuEventDestroy", ctypes.byref(destroy), 4000, ctypes.c_uint64(0), None)
ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(destroy.value)(1234)
"""


def simulate(*command, **options):
    return subprocess.run([*SIMULATE, *command], capture_output=True, text=True, timeout=300, **options)


def test_arguments_input_and_status_pass_through_nested_runs_from_anywhere(tmp_path):
    folder = tmp_path / "two words é"
    folder.mkdir()
    script = 'cat; echo "$1|${PWD##*/}|$LD_LIBRARY_PATH"; exit 3'
    result = simulate(*SIMULATE, "sh", "-c", script, "sh", "a $b", cwd=folder, input="in|")
    assert result.stdout == f"in|a $b|two words é|{os.environ['LD_LIBRARY_PATH']}\n"
    assert (result.returncode, result.stderr) == (3, "")


def test_headers_come_from_the_commands_python_and_the_cache_sits_by_the_ptx():
    script = "import os; print(os.environ['SIMCUDA_PTX_STORE'], os.environ['RTCORE_CACHE_DIR'], sep='\\n')"
    result = simulate(sys.executable, "-c", script, env={"PATH": os.defpath})
    store, cache = map(Path, result.stdout.splitlines())
    assert store.parent == cache.parent


def test_missing_command_is_named():
    result = simulate("no-such-command")
    assert result.returncode == 127
    assert "no-such-command" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_command_and_come_back(number):
    # The signal is reset because a background job inherits SIGINT as ignored.
    sleeper = "import signal as s, time; s.signal(s.SIGINT, s.SIG_DFL); print(flush=True); time.sleep(60)"
    with subprocess.Popen([*SIMULATE, sys.executable, "-c", sleeper], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == -number


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        pytest.param([sys.executable, "-c", VIOLATE], 70, id="exit"),
        pytest.param([sys.executable, "-c", VIOLATE + "os._exit(0)"], 70, id="_exit"),
        pytest.param(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", VIOLATE], 70, id="ignored"),
        pytest.param([sys.executable, "-c", VIOLATE + "raise SystemExit(5)"], 5, id="failing anyway"),
        pytest.param([sys.executable, "-c", VIOLATE + "driver.simcuda_take_violations()"], 0, id="taken"),
    ],
)
def test_run_with_a_violation_cannot_succeed(command, expected):
    result = simulate(*command)
    assert result.returncode == expected
    assert "VIOLATION: cuEventDestroy: 0x4d2 is no event handle" in result.stderr


def test_build_is_incremental_and_silent_when_there_is_nothing_to_do(tmp_path, monkeypatch, capsys):
    sources = tmp_path / "my sources"
    (sources / "driver").mkdir(parents=True)
    (sources / "driver/shared.h").write_text("")
    (sources / "driver/a.cpp").write_text('#include "shared.h"\n')
    (sources / "driver/b.cpp").write_text("")
    (sources / "kernels").mkdir()
    (sources / "kernels/c.cpp").write_text("")
    monkeypatch.setattr(build, "SOURCES", sources)

    def report():
        folder = build.build(Path(os.environ["SIMCUDA_HEADERS"]), tmp_path / "my build")
        assert (folder / build.DRIVER).exists()
        return capsys.readouterr().err

    assert "(3 files)" in report()
    assert report() == ""
    (sources / "driver/shared.h").write_text("// changed\n")
    assert "(2 files)" in report()
    (sources / "driver/b.cpp").write_text("not C++")
    with pytest.raises(build.BuildError, match="could not build"):
        report()
