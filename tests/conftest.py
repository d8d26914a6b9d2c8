import os

import pytest
from hypothesis import HealthCheck, settings

import rtcore as rt

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RTCORE_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        patch.delenv("RTCORE_DEVICE", raising=False)
        yield


def open_device(kind):
    """A missing GPU skips, except in CI, which has the simulator. A broken one fails."""
    if not rt.devices(kind):
        if os.environ.get("CI"):
            pytest.fail(f"no {kind} device: run the tests under scripts/simulate")
        pytest.skip("needs a GPU, or scripts/simulate")
    return rt.device(kind)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def dev(request):
    return open_device(request.param)


@pytest.fixture(scope="session")
def cuda():
    return open_device("cuda")


@pytest.fixture(scope="session")
def cpu():
    return rt.device("cpu")
