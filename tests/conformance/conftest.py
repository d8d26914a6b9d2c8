import pytest

from conformance.support import PATIENCE


@pytest.fixture
def s(dev):
    """A new stream, which the test must leave usable and with no error that nobody was told of."""
    stream = dev.stream()
    yield stream
    if not stream.closed:
        stream.synchronize(timeout=PATIENCE)
        stream.close()
