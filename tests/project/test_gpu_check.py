"""scripts/gpu-check keeps its evidence, whatever a test does and however the check itself ends."""

import os
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from project.support import CHECKOUT, python

PRELUDE = """
import atexit, ctypes, os, subprocess, sys, pytest

def deadlock():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)
"""
PLANTED = {
    "hang": """
def test_before(): pass
def test_wrong(): assert 6 * 7 == 41
def test_stuck():
    print("last words")
    deadlock()
def test_after(): pass
@pytest.mark.skip(reason="needs a moon")
def test_skipped(): pass
""",
    "child": """
def test_stuck():
    code = "import time\\ndef in_the_child(): time.sleep(999)\\nin_the_child()"
    subprocess.run([sys.executable, "-c", code], capture_output=True, start_new_session=True)
""",
    "crash": """
def test_before(): pass
def test_wild(): ctypes.string_at(8)
def test_quits(): os._exit(0)
def test_after(): pass
""",
    "fault": """
faulted = False
class DeviceFaultError(Exception): pass
def test_faults():
    global faulted
    faulted = True
    raise DeviceFaultError("illegal address")
def test_after(): assert not faulted
""",
    "unconfirmed": """
@pytest.mark.xfail
def test_guess(): raise AssertionError("CUDA_ERROR_ILLEGAL_ADDRESS")
""",
    "collection": "deadlock()",
    "import": "import no_such_module",
    "exit": "atexit.register(deadlock)\ndef test_fine(): pass",
    "status": "atexit.register(os._exit, 70)\ndef test_fine(): pass",
}
ENDLESS = """
def test_before(): pass
def test_stuck():
    child = subprocess.Popen(["sleep", "999"])
    with open(__file__ + ".pids", "w") as file:
        print(os.getpid(), child.pid, file=file)
    deadlock()
def test_after(): pass
"""


def command(folder, files, *options):
    (folder / "planted").mkdir()
    for name, text in files.items():
        (folder / f"planted/test_{name}.py").write_text(PRELUDE + text)
    check = [CHECKOUT / "scripts/gpu-check", "--installed", "--output", folder / "out"]
    return [*check, "--add-tests", folder / "planted", "--only", "added", *options]


def evidence(folder):
    assert sorted(os.listdir(folder / "out")) == ["logs.tar.gz", "report.md"]
    with tarfile.open(folder / "out/logs.tar.gz") as archive:
        logs = "".join(archive.extractfile(entry).read().decode() for entry in archive)
    return (folder / "out/report.md").read_text().replace(f"{folder}/planted/", ""), logs


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture(scope="module")
def survived(cuda, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu-check")
    python(*command(folder, PLANTED, "--hang-seconds", 4, "--jobs", 4), status=1)
    return evidence(folder)


@pytest.mark.parametrize(
    ("entry", "detail"),
    [
        ("hung: test_hang.py::test_stuck", "in deadlock"),
        ("hung: test_child.py::test_stuck", "in in_the_child"),
        ("hung: test_collection.py::(collection)", "in deadlock"),
        ("hung: test_exit.py::(exit)", "in deadlock"),
        ("crashed: test_crash.py::test_wild", "in test_wild"),
        ("crashed: test_crash.py::test_quits", "status 0"),
        ("crashed: test_status.py::(exit)", "status 70"),
        ("failed: test_hang.py::test_wrong", "41"),
        ("failed: test_import.py::(collection)", "no_such_module"),
        ("failed: test_fault.py::test_faults", "illegal address"),
    ],
)
def test_each_mishap_is_reported_with_its_cause(survived, entry, detail):
    first, *rest = survived[0].partition(f"    {entry}")[2].split("\n")
    end = next(number for number, line in enumerate(rest) if line[4:5].strip())
    assert detail in "\n".join([first, *rest[:end]])


def test_the_tests_before_and_after_a_mishap_count(survived):
    (row,) = (line for line in survived[0].splitlines() if line.startswith("| added"))
    _, _, verdict, tally, *_ = map(str.strip, row.split("|"))
    assert verdict == "FAILED"
    counts = {"7 passed", "4 hung", "3 crashed", "3 failed", "1 skipped", "1 unconfirmed and untrue"}
    assert set(tally.split(", ")) == counts


def test_the_logs_have_the_stacks_and_what_came_before_them(survived):
    for text in ("assert 6 * 7 == 41", "last words", "in deadlock", "in in_the_child", "Segmentation fault"):
        assert text in survived[1]


def test_a_clean_run_passes_and_says_what_it_ran_on(cuda, tmp_path):
    python(*command(tmp_path, {"fine": "def test_fine(): pass"}))
    report, _ = evidence(tmp_path)
    assert "| added | passed | 1 passed |" in report and "Every step passed." in report
    assert ("REHEARSAL" in report) == ("Simulated" in cuda.attributes.name)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_check_that_is_ended_leaves_its_report_and_no_process(cuda, tmp_path, number):
    arguments = command(tmp_path, {"endless": ENDLESS, "later": ""}, "conformance", "--jobs", "1")
    pids, written = tmp_path / "planted/test_endless.py.pids", tmp_path / "out/report.md"
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | {"TMPDIR": str(tmp_path)}) as check:
        try:
            children = eventually(lambda: pids.exists() and pids.read_text().split())
            if number == signal.SIGKILL:
                eventually(lambda: "::test_stuck" in written.read_text())
            check.send_signal(number)
            assert check.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
        finally:
            check.kill()
    eventually(lambda: not any(map(alive, children)))
    report, logs = evidence(tmp_path)
    assert "1 passed" in report and "test_before PASSED" in logs
    assert "not run: test_endless.py: 1, from test_after on" in report
    assert "not run: test_later.py: all of it" in report
    assert "| conformance | NOT RUN" in report
    if number == signal.SIGKILL:
        assert "UNFINISHED" in report and "running: test_endless.py::test_stuck" in report
    else:
        assert f"INTERRUPTED by {number.name}" in report and "in test_stuck" in report


def test_what_there_was_no_time_for_is_reported(tmp_path):
    python(*command(tmp_path, {"endless": ENDLESS}, "--seconds", 1), status=1)
    assert "| added | NOT RUN (out of time) |" in evidence(tmp_path)[0]


def test_a_test_is_stopped_when_the_time_is_up(cuda, tmp_path):
    python(*command(tmp_path, {"endless": ENDLESS}, "--seconds", 8, "--hang-seconds", 999), status=1)
    # On a slow machine the time is up at an earlier step.
    assert "| OUT OF TIME |" in evidence(tmp_path)[0]


def test_without_a_device_nothing_counts_as_passed(tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "SIMCUDA_DEVICES": 0}
    python(*command(tmp_path, {"fine": "def test_fine(): pass"}), status=1, **hidden)
    report, _ = evidence(tmp_path)
    assert "NOTHING RAN" in report and "| added | NOT RUN (devices did not pass) |" in report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--add-tests", "absent.py"], "absent.py does not exist"),
        (["--only", "added"], "needs --add-tests"),
        (["--jobs", "0"], "not a positive whole number"),
        (["--output", __file__], "cannot make the folder"),
    ],
)
def test_bad_options_are_refused(options, message):
    assert message in python(CHECKOUT / "scripts/gpu-check", *options, status=2).stderr
