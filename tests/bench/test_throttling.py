"""Throttled samples, against a stand-in for NVML."""

import ctypes
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rtcore as rt
from rtcore import bench
from rtcore.bench import _clocks

IDLE, LOCKED, POWER_CAP, SLOWDOWN, SOFTWARE_HEAT, HARDWARE_HEAT, POWER_BRAKE = 1, 2, 4, 8, 0x20, 0x40, 0x80


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    subprocess.run(
        [*compiler, "-shared", "-fPIC", Path(__file__).with_name("nvml.cpp"), "-o", library], check=True
    )
    return library


class StandIn:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)

    def __getitem__(self, name):
        return (ctypes.c_ulonglong if name == "reasons" else ctypes.c_int).in_dll(self.library, name)

    def set(self, **values):
        for name, value in values.items():
            self[name].value = value


@pytest.fixture
def nvml(built, tmp_path, monkeypatch):
    monkeypatch.setattr(_clocks, "LIBRARY", shutil.copy(built, str(tmp_path / "fresh.so")))
    stand_in = StandIn(_clocks.LIBRARY)
    yield stand_in
    assert stand_in["users"].value == 0


@pytest.fixture
def watched(brief):
    return brief | {"min_clock": 0.9}


def normal(device):
    return device.attributes.clock_rate_khz // 1000


def throttling(nvml, samples, **state):
    """A reset that puts the GPU in `state` for those samples, counted from 0."""
    resets = iter(range(-2, 1000))
    return lambda: nvml.set(**(state if next(resets) in samples else {"reasons": 0, "megahertz": 2000}))


@pytest.mark.parametrize(
    ("reasons", "megahertz", "dropped"),
    [
        (0, 2000, 0),
        (IDLE, 300, 0),
        (LOCKED, 500, 0),
        (POWER_CAP, 950, 0),  # for a normal clock of 1,000
        (POWER_CAP, 850, 2),
        (SOFTWARE_HEAT | IDLE, 850, 2),
        (SLOWDOWN, 2000, 2),
        (HARDWARE_HEAT, 2000, 2),
        (POWER_BRAKE, 2000, 2),
    ],
)
def test_throttled_samples_are_dropped_and_counted(cuda, nvml, watched, reasons, megahertz, dropped):
    reset = throttling(nvml, {1, 2}, reasons=reasons, megahertz=megahertz * normal(cuda) // 1000)
    result = bench.measure(rt.Stream.record, device=cuda, reset=reset, **watched)
    assert (result.throttled, len(result.samples_ms), result.notes) == (dropped, 4, ())
    assert ("dropped as throttled" in str(result)) == bool(dropped)


def test_it_is_the_throttled_sample_that_goes(cuda, nvml, watched, monkeypatch):
    times = iter([1.0, 99.0, 2.0, 3.0, 4.0])

    def take(self):
        time = next(times)
        nvml.set(reasons=SLOWDOWN if time == 99 else 0)  # it begins during the sample
        return time

    monkeypatch.setattr("rtcore.bench._sampler.Sampler._time_batch", take)
    result = bench.measure(rt.Stream.record, device=cuda, reset=lambda: nvml.set(reasons=0), **watched)
    assert (result.samples_ms, result.throttled) == ((1, 2, 3, 4), 1)


def test_a_gpu_that_never_recovers_gives_no_time(cuda, nvml, watched):
    nvml.set(reasons=POWER_CAP, megahertz=normal(cuda) * 6 // 10)
    with pytest.raises(bench.ThrottledError, match="min_clock"):
        bench.measure(rt.Stream.record, device=cuda, **watched | {"max_time": 0.02})
    assert bench.measure(rt.Stream.record, device=cuda, **watched | {"min_clock": 0.5}).throttled == 0
    assert bench.measure(rt.Stream.record, device=cuda, **watched | {"min_clock": 0}).throttled is None
    assert bench.measure(rt.Stream.record, device=cuda, mode="host", **watched).throttled is None


def test_a_card_that_holds_its_base_clock_is_not_throttled(cuda, nvml, watched):
    nvml.set(reasons=POWER_CAP, megahertz=normal(cuda) // 2, base_megahertz=normal(cuda) // 3)
    assert bench.measure(rt.Stream.record, device=cuda, **watched).throttled == 0


def test_each_gpu_is_found_by_its_place_on_the_bus(cuda, nvml, watched):
    ids = set()
    for device in rt.devices("cuda"):
        bench.measure(rt.Stream.record, device=device, **watched)
        ids.add(ctypes.string_at(nvml.library.bus_id).decode())
    assert len(ids) == len(rt.devices("cuda"))
    assert all(re.fullmatch(r"[0-9A-Fa-f]+:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d", id) for id in ids)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("absent", "NVML could not be loaded"),
        ("foreign", "has no nvmlInit_v2"),
        ("init", "nvmlInit_v2 failed: Driver Not Loaded"),
        ("query", "Not Supported"),
        ("later", "Not Supported"),
    ],
)
def test_without_nvml_the_result_says_that_it_is_unchecked(cuda, nvml, watched, monkeypatch, fault, cause):
    if fault in ("absent", "foreign"):
        monkeypatch.setattr(_clocks, "LIBRARY", "libabsent.so.1" if fault == "absent" else "libm.so.6")
    nvml.set(init_status=9 * (fault == "init"), query_status=3 * (fault == "query"))
    reset = throttling(nvml, {2} if fault == "later" else {}, query_status=3)
    result = bench.measure(rt.Stream.record, device=cuda, reset=reset, **watched)
    assert (result.throttled, len(result.samples_ms)) == (None, 4)
    assert re.search(f"Throttling was not checked: .*{cause}", str(result))


def test_the_cpu_asks_nothing_of_nvml(cpu, nvml, watched):
    nvml.set(reasons=SLOWDOWN)
    result = bench.measure(rt.Stream.record, device=cpu, **watched)
    assert (result.throttled, result.notes) == (None, ())


def test_the_library_is_found_by_the_drivers_name_for_it(cuda, built):
    search_path = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(built.parent)]))
    command = [sys.executable, "-m", "rtcore", "info", "--json"]
    info = json.loads(subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": search_path}))
    (backend,) = (backend for backend in info["backends"] if backend["kind"] == "cuda")
    assert backend["devices"][0]["clock"]["top_mhz"] > 0
