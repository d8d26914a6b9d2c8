"""Importing rtcore starts nothing, and loads nothing that is slow to load."""

import json

import pytest

from project.support import python

PROBE = """
import json, os, sys
import numpy

def state():
    with open("/proc/self/maps") as maps:
        files = {line.split()[-1].rpartition("/")[2] for line in maps}
    return dict(
        threads=os.listdir("/proc/self/task"), descriptors=os.listdir("/proc/self/fd"),
        modules=list(sys.modules), files=list(files),
    )

before = state()
exec(sys.argv[1])
print(json.dumps({name: sorted(set(now) - set(before[name])) for name, now in state().items()}))
"""


def added_by(statement, **variables):
    result = python("-W", "error", "-c", PROBE, statement, **variables)
    assert result.stderr == ""
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def added():
    return added_by("import rtcore")


def test_import_starts_no_thread_and_opens_no_file(added):
    assert "rtcore._native._rt" in added["modules"]
    assert added["threads"] == added["descriptors"] == []


def test_import_loads_no_cuda_library(added):
    assert not [name for name in added["modules"] if name.partition(".")[0] == "cuda"]
    assert not [name for name in added["files"] if name.startswith(("libcuda", "libnvrtc", "_cuda"))]


@pytest.mark.parametrize(
    "module",
    [
        "asyncio",
        "importlib.metadata",
        "rtcore._compiler",
        "rtcore._native._cpu",
        "rtcore.bench",
        "rtcore.pjrt",
    ],
)
def test_import_leaves_it_for_later(added, module):
    assert module not in added["modules"]


def test_import_writes_nothing(tmp_path):
    added_by("import rtcore", HOME=tmp_path, XDG_CACHE_HOME=tmp_path, RTCORE_CACHE_DIR=tmp_path / "cache")
    assert list(tmp_path.iterdir()) == []


def test_the_cpu_device_does_not_load_the_driver():
    added = added_by("import rtcore; rtcore.device('cpu').zeros(4).numpy()")
    assert "cuda.bindings" not in added["modules"]
    assert not [name for name in added["files"] if name.startswith("libcuda")]
