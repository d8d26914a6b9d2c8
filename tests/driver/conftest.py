import os

import pytest
from cuda.bindings import driver as cu

from driver.support import Gpu, ok, status


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "unconfirmed: a driver rule that NVIDIA's documentation does not settle"
    )


def no_driver(cause):
    """CI has the simulator, so there this is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs a GPU or scripts/simulate: {cause}")


@pytest.fixture(scope="session")
def device_name():
    try:
        started = status(cu.cuInit(0))
    except (RuntimeError, OSError) as error:
        no_driver(f"no CUDA driver ({str(error).splitlines()[0]})")
    if started in ("NO_DEVICE", "STUB_LIBRARY"):
        no_driver(f"cuInit gives {started}")
    assert started == "SUCCESS"
    # Held for the session, because a context is slow to create.
    ok(cu.cuDevicePrimaryCtxRetain(0))
    yield ok(cu.cuDeviceGetName(256, 0)).split(b"\0")[0].decode()
    ok(cu.cuDevicePrimaryCtxRelease(0))


@pytest.fixture(autouse=True)
def set_unconfirmed_rules_apart(request, device_name):
    """On hardware they end as XPASS (confirmed) or XFAIL (the simulator has guessed wrong)."""
    if request.node.get_closest_marker("unconfirmed") and not device_name.startswith("Simulated"):
        request.applymarker(pytest.mark.xfail(reason="unconfirmed driver rule", strict=False))


@pytest.fixture
def gpu(device_name):
    with Gpu() as first:
        yield first


@pytest.fixture
def two_gpus(device_name):
    if ok(cu.cuDeviceGetCount()) < 2:
        pytest.skip("needs two GPUs")
