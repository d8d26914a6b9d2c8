import os
import sys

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

BUILT_IN = ("cpu", "cuda")
# How a subprocess says that a backend lacks something.
UNSUPPORTED = ("rtcore.UnsupportedError: ", "rtcore has no compiler for", "DLPack has no device type for")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        metavar="KIND",
        help="run only the tests for this kind of device, which may be another package's; repeatable",
    )


def pytest_generate_tests(metafunc):
    markers = metafunc.definition.iter_markers("parametrize")
    if "_device_kind" in metafunc.fixturenames and not any(marker.args[0] == "dev" for marker in markers):
        metafunc.parametrize("_device_kind", metafunc.config.getoption("device") or BUILT_IN, scope="session")


def device_kind(item):
    """The kind of the test's `dev`, if it has one."""
    return item.callspec.params.get("_device_kind") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(config, items):
    if kinds := config.getoption("device"):
        others = {item for item in items if not device_kind(item) and not set(kinds) & set(item.fixturenames)}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]


def pytest_runtest_setup(item):
    if item.path.stem == "test_interop_dlpack" and device_kind(item) not in (None, *BUILT_IN):
        pytest.skip("DLPack has no device type for another package's backend")


def fail_needless_skip(report):
    """In CI, everything that can run without a GPU must."""
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        if "GPU" not in reason:
            report.outcome = "failed"
            report.longrepr = f"{path}:{line}: only a test that needs a GPU may skip in CI. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_needless_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if device_kind(item) in (None, *BUILT_IN):
        return fail_needless_skip(report)
    # Another package's backend may leave the optional slots empty.
    error = call.excinfo.value if report.failed and call.excinfo else None
    if isinstance(error, rt.UnsupportedError) or any(text in str(error) for text in UNSUPPORTED):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], "the backend does not support it")
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RTCORE_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        patch.delenv("RTCORE_DEVICE", raising=False)
        yield


@pytest.fixture
def without_llvmlite(monkeypatch, tmp_path_factory):
    """Nothing can be compiled for the CPU device, and nothing has been."""
    from rtcore._compiler.host import codegen

    monkeypatch.setenv("RTCORE_CACHE_DIR", str(tmp_path_factory.mktemp("empty-cache")))
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    codegen._llvm.cache_clear()


def open_device(kind):
    """A missing GPU skips, except in CI, which has the simulator. A broken one fails."""
    if not rt.devices(kind):
        if kind != "cuda":
            pytest.fail(f"the {kind} backend finds no device")
        if os.environ.get("CI"):
            pytest.fail("no cuda device: run the tests under scripts/simulate")
        pytest.skip("needs a GPU, or scripts/simulate")
    return rt.device(kind)


@pytest.fixture(scope="session")
def dev(_device_kind):
    return open_device(_device_kind)


@pytest.fixture(scope="session")
def cuda():
    return open_device("cuda")


@pytest.fixture(scope="session")
def cpu():
    return rt.device("cpu")
