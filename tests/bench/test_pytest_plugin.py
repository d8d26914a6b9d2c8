import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rtcore import bench

TESTS = """
import os, sys, time
import pytest

def test_first_without_the_fixture():
    assert os.environ.get("FLAGS") or "rtcore" not in sys.modules

@pytest.mark.parametrize("n", [1, 2])
def test_sleep(rtcore_bench, n):
    options = dict(device="cpu", clock="host", warmup=0, max_samples=10)
    assert rtcore_bench(lambda stream: time.sleep(0.001), **options).min_ms >= 1
    assert rtcore_bench(lambda stream: None, name="idle", **options).name == "idle"
    if n == 2:
        rtcore_bench(lambda stream: None, **options)
"""


@pytest.fixture
def run(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "python/pytest_rtcore", tmp_path / "pytest_rtcore")
    (tmp_path / "test_it.py").write_text(TESTS)

    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-p", "pytest_rtcore", "-p", "no:cacheprovider", *flags]
        variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "FLAGS": " ".join(flags)}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


def test_rtcore_is_imported_only_for_the_fixture(run):
    status, out = run()
    assert (status, "test_it.py::test_sleep[2] #2" in out) == (0, True), out


def test_saving_and_comparing(run, tmp_path):
    name = "test_it.py::test_sleep[1]"
    bench.Results([bench.Result([1e-3] * 20, name=name)]).save(tmp_path / "old.json")
    status, out = run("--rtcore-save=new.json", "--rtcore-compare=old.json")
    assert (status, "3 passed" in out, "1 slower" in out) == (1, True, True), out
    assert [result.label for result in bench.load(tmp_path / "new.json")][:2] == [
        f"{name} [hot]",
        "idle id=1 [hot]",
    ]
    bench.Results([bench.Result([1e6] * 20, name=name)]).save(tmp_path / "old.json")
    status, out = run("--rtcore-compare=old.json", "--rtcore-threshold=5%", "-p", "xdist.plugin", "-n1")
    assert (status, "1 faster" in out) == (0, True), out


def test_a_missing_baseline_stops_the_session_at_once(run):
    status, out = run("--rtcore-compare=absent.json")
    assert (status, "absent.json" in out, "passed" in out) == (pytest.ExitCode.USAGE_ERROR, True, False)
