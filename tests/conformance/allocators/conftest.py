import pytest

from conformance.allocators.support import Upstream
from conformance.support import PATIENCE


@pytest.fixture
def base(dev):
    """The device's own allocator, which is put back afterwards."""
    original = dev.allocator
    yield original
    dev.allocator = original
    dev.synchronize(timeout=PATIENCE)


@pytest.fixture
def upstream(base):
    return Upstream(base)
