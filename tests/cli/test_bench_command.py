import os
import sys
from pathlib import Path

import pytest

from rtcore import bench
from rtcore._cli import machine

SUITE = """
import rtcore as rt
from rtcore import bench
from sizes_beside_the_suite import SIZES

print("loading on", rt.device())
suite = bench.Suite("café", max_samples=3, noise=0, max_time=600, warmup=0, gate_timeout=120, min_clock=0)

@suite.case(n=SIZES)
def fill(device, n):
    x = device.zeros(n)
    return bench.Work(lambda stream: stream.fill(x, 7), check=lambda: x.numpy() == EXPECTED, bytes=n)

EXPECTED = 7
if __name__ == "__main__":
    raise SystemExit("not a script")
"""


@pytest.fixture
def suite_file(tmp_path):
    def write(text=SUITE):
        (folder := tmp_path / "my suites").mkdir(exist_ok=True)
        (folder / "sizes_beside_the_suite.py").write_text("SIZES = [8, 64]")
        (folder / "suite é.py").write_text(text, "utf-8-sig", newline="\r\n")
        return folder / "suite é.py"

    return write


def test_this_machines_latencies_and_bandwidth(rtcore, dev, monkeypatch):
    monkeypatch.setattr(machine, "SIZES", [256, 4096])
    outcome = rtcore("bench", "-d", dev, "--max-time", 0, "--min-clock", 0, "--json", "-o", "here.json")
    results = bench.load("here.json")
    assert (outcome.status, outcome.out, results.failures, results.skipped) == (0, results.to_json(), (), ())
    assert {result.name for result in results} == {
        "launch",
        "launch and wait",
        "graph",
        "graph and wait",
        "copy",
    }
    for direction in machine.DIRECTIONS:
        assert results.find("copy", direction=direction, bytes=4096).bytes == 4096


@pytest.mark.usefixtures("without_llvmlite")
def test_without_a_compiler_the_copies_still_run(rtcore, monkeypatch):
    monkeypatch.setattr(machine, "SIZES", [256])
    status, out, _ = rtcore("bench", "-d", "cpu", "--max-time", 0)
    assert status == 0
    assert all(text in out for text in ("skipped: launch [hot]", "pip install llvmlite", "device-to-device"))


def test_a_users_suite(rtcore, dev, suite_file):
    before = sys.path[:], dict(os.environ)
    status, out, err = rtcore("bench", suite_file(), "-d", dev, "-o", "a.json", "-o", "a.csv")
    results = bench.load("a.json")
    assert (status, out, err) == (0, f"loading on {dev}\n{results.table()}\n", "")
    assert [(result.params, len(result.samples_ms)) for result in results] == [({"n": 8}, 3), ({"n": 64}, 3)]
    assert Path("a.csv").read_bytes() == results.to_csv().encode()
    assert (sys.path, dict(os.environ)) == before


def test_a_plot(rtcore, suite_file):
    assert rtcore("bench", suite_file(), "-d", "cpu", "-o", "a.svg").status == 0
    assert "<svg" in Path("a.svg").read_text("utf-8")


def test_json_is_all_that_standard_output_gets(rtcore_process, suite_file):
    noisy = suite_file(SUITE + "import ctypes; ctypes.CDLL(None).puts(b'from C')")
    outcome = rtcore_process("bench", noisy, "-d", "cpu", "--json", "-k", "n=64", "--max-samples", 2)
    assert [len(result["samples_ms"]) for result in outcome.json["results"]] == [2]
    assert sorted(outcome.err.splitlines()) == ["from C", "loading on cpu:0"]


def test_a_terminal_that_knows_only_ascii(rtcore_process, suite_file):
    status, out, _ = rtcore_process("bench", suite_file(), "-d", "cpu", PYTHONIOENCODING="ascii")
    assert (status, r"caf\xe9 on cpu:0" in out) == (0, True)


def test_a_wrong_kernel_fails_the_command(rtcore, suite_file):
    wrong = suite_file(SUITE.replace("EXPECTED = 7", "EXPECTED = 8"))
    status, out, _ = rtcore("bench", wrong, "-d", "cpu", "-o", "a.json")
    assert (status, out.count("FAILED"), len(bench.load("a.json").failures)) == (1, 2, 2)


def test_listing_and_choosing(rtcore, suite_file):
    two = suite_file(SUITE.replace("print(", "str(1) or (") + "other = bench.Suite()")
    assert rtcore("bench", two).is_error(2, "--suite: suite, other")
    assert rtcore("bench", two, "--suite", "other").is_error(2, "no cases")
    assert rtcore("bench", two, "--suite", "suite", "--list").out == "fill n=8 [hot]\nfill n=64 [hot]\n"
    assert rtcore("bench", "--list", "--json", "-k", "launch and").json["labels"] == [
        "launch and wait [host]"
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "defines no suite"),
        ("def (", "SyntaxError"),
        ("\0", "null bytes"),
        ("\n\nimport no_such_module", "suite é.py:3)"),
        ("raise ValueError('two\\nlines')", "ValueError: two lines"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_bad_suite_file(rtcore, suite_file, text, message):
    assert rtcore("bench", suite_file(text)).is_error(2, message)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["absent.py"], 2, "absent.py: No such file"),
        (["."], 2, "Is a directory"),
        (["-o", "absent/a.json"], 2, "there is no folder"),
        (["-o", "a.txt"], 2, "must end in .json"),
        (["-o", ""], 2, "is empty"),
        (["-k", "nothing like it"], 2, "no benchmark's label"),
        (["--max-time", "-1"], 2, "--max-time must be 0 or more"),
        (["--suite", "s"], 2, "FILE"),
        (["-d", "cpu:7"], 3, "There is no cpu:7"),
        (["-d", "?"], 2, "must look like"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(rtcore, monkeypatch, words, status, message):
    monkeypatch.delattr(bench.Suite, "run")
    assert rtcore("bench", *words).is_error(status, message)


def test_one_failed_output_loses_nothing_else(rtcore, suite_file):
    os.mkdir("doomed")
    removes = suite_file(SUITE + "import os; os.rmdir('doomed')")
    status, out, err = rtcore("bench", removes, "-d", "cpu", "-o", "doomed/a.json", "-o", "b.json")
    assert (status, err) == (2, "rtcore: error: doomed/a.json: No such file or directory\n")
    assert bench.load("b.json").table() in out


def test_ctrl_c(rtcore, suite_file):
    interrupts = suite_file(SUITE.replace("x = device.zeros(n)", "raise KeyboardInterrupt"))
    status, _, err = rtcore("bench", interrupts, "-d", "cpu")
    assert (status, err) == (130, "rtcore: interrupted\n")


def test_untimed_work_fails_the_command_and_k_can_be_repeated(rtcore, suite_file):
    idle = suite_file(SUITE + "suite.case('idle', n=[8, 80])(lambda device, n: lambda stream: None)")
    status, out, _ = rtcore("bench", idle, "-d", "cpu", "-k", "idle", "-k", "n=8")
    assert (status, out.count("INVALID (no-work)")) == (1, 1)
