import os
import subprocess
import sys

import pytest

import rtcore as rt

COMMANDS = ["info", "bench", "compare", "show", "compile"]


def test_help(rtcore):
    status, out, _ = rtcore("--help")
    assert status == 0
    assert all(word in out for word in [*COMMANDS, "exit status"])
    for command in COMMANDS:
        status, out, _ = rtcore(command, "--help")
        assert (status, out.startswith(f"usage: rtcore {command}"), "--json" in out) == (0, True, True)


def test_version(rtcore, rtcore_process):
    version = rt.versions()["rtcore"]
    assert rtcore_process("--version") == (0, f"rtcore {version}\n", "")
    assert rtcore("--version", "--json").json["rtcore"] == version


@pytest.mark.parametrize(
    "words", [[], ["inof"], ["info", "--verbose\n"], ["compare", "one"], ["bench", "-o"]]
)
def test_bad_usage(rtcore, words):
    assert rtcore(*words).is_error(2, "--help")


def test_json_goes_before_or_after_the_command_and_covers_errors(rtcore):
    before, after = rtcore("--json", "compare", "a", "b"), rtcore("compare", "a", "b", "--json")
    assert before == after
    assert (after.json["error"], after.json["status"]) == ("a: No such file or directory", 2)


def test_a_reader_that_leaves_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "rtcore", "--version"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
