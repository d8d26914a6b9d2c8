import pytest

import rtcore as rt
import simcuda
from rtcore._core import backends


def backend_of(outcome, kind):
    return next(backend for backend in outcome.json["backends"] if backend["kind"] == kind)


@pytest.fixture(autouse=True)
def _only_the_built_in_backends(monkeypatch):
    monkeypatch.setattr(backends, "kinds", lambda: ["cpu", "cuda"])


def test_devices_and_versions(rtcore, dev):
    outcome = rtcore("info", "--json", "--require", dev)
    found = backend_of(outcome, dev.kind)
    assert (outcome.status, found["state"], found["devices"][0]["name"]) == (0, "ready", dev.attributes.name)
    assert rt.versions().items() <= outcome.json["versions"].items()
    status, out, err = rtcore("info")
    assert (status, err) == (0, "")
    assert all(text in out for text in (str(dev), dev.attributes.name, rt.versions()["nvrtc"]))


def test_the_cache(rtcore, tmp_path, monkeypatch):
    monkeypatch.setenv("RTCORE_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.setenv("RTCORE_CACHE_SIZE", "2M")
    assert "0 program(s), 0 bytes of 2 MiB" in rtcore("info").out
    assert not (tmp_path / "my cache").exists()
    rt.Compiler("sm_90").compile("__global__ void k() {}")
    cache = rtcore("info", "--json").json["cache"]
    (entry,) = (tmp_path / "my cache").rglob("*.rtc")
    assert (cache["folder"], cache["programs"], cache["bytes"]) == (
        str(entry.parent),
        1,
        entry.stat().st_size,
    )
    monkeypatch.setenv("RTCORE_CACHE_DIR", str(entry))
    assert "Not a directory. Set RTCORE_CACHE_DIR" in rtcore("info").out


def test_a_missing_compiler(rtcore, monkeypatch):
    assert rtcore("info", "--json").json["host_compiler"]["command"]
    for name in ("PATH", "CXX", "NVCC_CCBIN"):
        monkeypatch.setenv(name, "no-such-compiler")
    assert "Install g++" in rtcore("info").out


def test_a_missing_driver(rtcore, monkeypatch):
    def absent():
        raise OSError("libcuda.so.1: cannot open shared object file: No such file or directory")

    monkeypatch.setattr(backends, "_started", {})
    monkeypatch.setattr(backends, "driver_version", absent)
    status, out, _ = rtcore("info")
    assert status == 0
    assert "missing: no NVIDIA driver is installed" in out
    assert "install driver 580 or later" in out


def test_a_hidden_gpu(rtcore_process, cuda):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "SIMCUDA_INIT": "no-device"}
    outcome = rtcore_process("info", "--json", **hidden)
    found = backend_of(outcome, "cuda")
    assert (outcome.status, found["state"]) == (0, "missing")
    assert "CUDA_VISIBLE_DEVICES" in found["advice"]
    assert rtcore_process("info", "--require", "cuda", **hidden).is_error(3, "finds no device")


def test_a_broken_driver(rtcore_process, cuda):
    if not simcuda.active():
        pytest.skip("a real GPU's driver cannot be broken on request")
    status, out, err = rtcore_process("info", SIMCUDA_INIT="driver-mismatch")
    assert (status, err) == (3, "")
    assert all(text in out for text in ("cpu:0", "broken", "SYSTEM_DRIVER_MISMATCH", "Repair or upgrade"))


def test_a_bad_device_name(rtcore):
    assert rtcore("info", "--require", "gpu 0").is_error(2, "must look like")
