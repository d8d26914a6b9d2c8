"""Machines with no driver, a broken driver or no GPU, and backends from outside."""

import ctypes
import os
import subprocess
import warnings
from pathlib import Path

import pytest

import rtcore as rt
import simcuda
from conformance.support import isolated, needs_simulator, run_test


def assert_falls_back(cause):
    with pytest.raises(rt.DeviceUnavailableError, match=cause):
        rt.device("cuda")
    assert rt.device("cuda", allow_missing=True) is None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rt.init()
        assert (rt.device_counts()["cuda"], rt.devices("cuda")) == (0, [])
        assert rt.device() is rt.device() is rt.current_device() is rt.device("cpu")
    (warning,) = caught
    assert cause in str(warning.message)
    assert warning.filename == __file__
    assert rt.device().upload([1]).numpy() == 1
    os.environ["RTCORE_DEVICE"] = "cuda"
    with pytest.raises(rt.DeviceUnavailableError, match=cause):
        rt.device()


def assert_never_falls_back(cause):
    for call in (rt.device, rt.device, rt.current_device, lambda: rt.device("cuda")):
        with pytest.raises(rt.DeviceUnavailableError, match=cause):
            call()
    assert rt.device(allow_missing=True) is None
    assert rt.device("cpu").upload([1]).numpy() == 1
    assert rt.versions()["rtcore"]


def assert_backend_is_broken(cause):
    assert_never_falls_back(cause)
    with pytest.raises(rt.DeviceUnavailableError, match=cause):
        rt.init()
    with pytest.warns(RuntimeWarning, match=cause):
        assert rt.device_counts()["cuda"] == 0


def assert_no_driver():
    assert_falls_back("no NVIDIA driver")
    assert rt.versions()["driver"] is None
    assert rt.versions()["nvrtc"] is not None
    assert rt.error_name(2) == "CUDA_ERROR_OUT_OF_MEMORY"


def test_with_no_driver_the_default_is_the_cpu_with_one_warning():
    without_simulator = {"LD_LIBRARY_PATH": None, "SIMCUDA_LIBRARY": None}
    before = (
        "import ctypes\ntry: ctypes.CDLL('libcuda.so.1')\nexcept OSError: pass\nelse: exit('has a driver')"
    )
    done = run_test(assert_no_driver, {}, env=without_simulator, before=before, check=False)
    if done.stderr == "has a driver\n":
        pytest.skip("needs a machine with no GPU driver")
    assert (done.returncode, done.stderr) == (0, "")


def test_with_no_gpu_the_default_is_the_cpu_with_one_warning(cuda):
    env = {"SIMCUDA_INIT": "no-device"} if simcuda.active() else {"CUDA_VISIBLE_DEVICES": ""}
    run_test(assert_falls_back, {"cause": "finds no device"}, env=env)


@needs_simulator
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"SIMCUDA_INIT": "stub-library"}, "CUDA_ERROR_STUB_LIBRARY"),
        ({"SIMCUDA_INIT": "driver-mismatch"}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"SIMCUDA_DRIVER_VERSION": "12040"}, r"12\.4.*13\.0"),
    ],
    ids=["stub", "mismatch", "old"],
)
def test_a_driver_that_does_not_work_never_falls_back(env, cause):
    run_test(assert_backend_is_broken, {"cause": cause}, env=env)


@pytest.mark.parametrize("flaw", ["truncated", "without symbols"])
def test_a_driver_library_that_is_damaged_never_falls_back(tmp_path, flaw):
    library = tmp_path / "libcuda.so.1"
    if flaw == "truncated":
        library.write_bytes(b"\x7fELF")
    else:
        subprocess.run(
            [os.environ.get("CXX", "c++"), "-shared", "-xc++", os.devnull, "-o", library], check=True
        )
    env = {"LD_LIBRARY_PATH": tmp_path, "SIMCUDA_LIBRARY": None}
    run_test(assert_backend_is_broken, {"cause": r"libcuda\.so\.1"}, env=env)


@needs_simulator
@isolated
def test_a_gpu_that_is_busy_never_falls_back_and_can_be_tried_again():
    with simcuda.fail_call("cuDevicePrimaryCtxRetain", "DEVICE_UNAVAILABLE", times=None):
        assert_never_falls_back("exclusive")
    assert rt.device().kind == "cuda"


def cpu_table():
    from rtcore._native import _cpu

    return _cpu.backend()


def assert_works(kind):
    dev = rt.device(kind.upper())
    assert (dev.kind, rt.device_counts()[kind], rt.devices(kind)) == (kind, 1, [dev])
    assert dev is not rt.device("cpu")
    s, buffer = dev.stream(), dev.empty(3)
    s.fill(buffer, 2)
    assert rt.device("cpu").upload(buffer).numpy().tolist() == [2] * 3


@isolated
def test_a_registered_backend_is_loaded_once_at_its_first_use():
    loads = []
    rt.register_backend("Twin", lambda: loads.append(1) or cpu_table())
    rt.device("cpu")
    assert loads == []
    assert_works("twin")
    assert loads == [1]
    for kind in ("twin", "cpu", "CUDA"):
        with pytest.raises(ValueError, match="already"):
            rt.register_backend(kind, cpu_table)


def assert_entry_points_are_found():
    assert rt.device("twin").kind == "twin"
    with pytest.raises(rt.DeviceUnavailableError, match="no_such_module"):
        rt.device("torn")
    with pytest.warns(RuntimeWarning, match="torn"):
        assert_works("twin")


def test_a_backend_is_found_through_its_entry_point(tmp_path):
    folder = Path(tmp_path, "twin-1.0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: twin\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(
        "[rtcore.backends]\ntwin = conformance.test_backends:cpu_table\ntorn = no_such_module:load\n"
    )
    run_test(assert_entry_points_are_found, {}, before=f"import sys; sys.path.append({str(tmp_path)!r})")


@isolated
def test_a_loader_that_fails_or_gives_a_bad_table_is_a_clear_error():
    name, new_capsule = b"rtcore.backend", ctypes.pythonapi.PyCapsule_New
    new_capsule.restype, new_capsule.argtypes = ctypes.py_object, [ctypes.c_void_p] * 3
    # The size, the ABI and the traits, with no slots.
    future, bare = (ctypes.c_uint32 * 4)(16, 99), (ctypes.c_uint32 * 4)(16, 1)
    for kind, loader, cause in [
        ("raises", lambda: 1 / 0, "ZeroDivisionError"),
        ("nothing", lambda: None, "NoneType, not a capsule"),
        ("future", lambda: new_capsule(future, name, None), "ABI 99"),
        ("bare", lambda: new_capsule(bare, name, None), "NOT_SUPPORTED"),
    ]:
        rt.register_backend(kind, loader)
        with pytest.raises(rt.DeviceUnavailableError, match=cause):
            rt.device(kind)
        assert rt.device(kind, allow_missing=True) is None


def test_bad_registrations_are_refused():
    for kind, loader, error in [
        (1, int, TypeError),
        ("a:0", int, ValueError),
        ("", int, ValueError),
        ("a", 1, TypeError),
    ]:
        with pytest.raises(error, match=r"kind|loader"):
            rt.register_backend(kind, loader)
    assert "a" not in rt.device_counts()
