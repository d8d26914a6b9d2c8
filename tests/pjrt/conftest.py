import shutil
from pathlib import Path

import pytest
from pjrt.support import LONG, Relay, build_library, custom_call, folder_of, tensor

from rtcore import pjrt

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def plugin():
    folder_of("xla_plugins.xla_cpu_pjrt")
    return pjrt.Plugin("cpu")


@pytest.fixture(scope="session")
def client(plugin):
    return pjrt.Client("cpu", cpu_device_count=4)


@pytest.fixture(scope="session")
def handlers(tmp_path_factory):
    return build_library(
        HERE / "handlers.c", tmp_path_factory.mktemp("handlers"), folder_of("jaxlib") / "include"
    )


@pytest.fixture(scope="session")
def gated(client, handlers):
    """Doubles a float32[LONG] once the gate is open."""
    client.register_custom_call("gated_copy", handlers)
    return client.compile(custom_call("gated_copy", tensor([LONG])))


@pytest.fixture(scope="session")
def relay_library(plugin, tmp_path_factory):
    return build_library(HERE / "relay.c", tmp_path_factory.mktemp("relay"), plugin.path.parent / "include")


@pytest.fixture
def relay(plugin, relay_library, tmp_path):
    """Makes a relay with counts of its own."""
    return lambda **options: Relay(shutil.copy(relay_library, tmp_path / "relay.so"), plugin.path, **options)
