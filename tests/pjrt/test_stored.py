"""Version 1 of the container of a serialised executable stays readable."""

import numpy as np
import pytest
from pjrt.support import MATRIX, doubling, layout, ramp

from rtcore import pjrt
from rtcore.pjrt import _stored

# Frozen: a new version of the format gets a sample of its own. No plugin wrote this one's code.
VERSION_1 = (
    b"\x89RTX\r\n\x1a\n\x01\0\0\0\x90\0\0\0"
    b'{"aliases":false,"features":["sse2"],"num_replicas":1,"parameters":[[11,[2,3],[1,0]]],'
    b'"results":[[11,[2,3],[0,1]]],"target":"a stand-in device"}'
    b"stand-in code\0\xff"
) + bytes.fromhex("b1893871cf91452f7ec1a8c6841c8e3d0a453d88979609abe0ab93f21aefa720")


def test_the_sample_is_read_and_written_as_it_was():
    description, code = _stored.unpack(VERSION_1)
    assert (description["parameters"], code) == ([[11, [2, 3], [1, 0]]], b"stand-in code\0\xff")
    assert _stored.pack(description, code) == VERSION_1


def test_the_samples_code_never_reaches_a_plugin(client):
    with pytest.raises(pjrt.PjrtError, match="compiled for a stand-in device, and this is cpu"):
        client.load(VERSION_1)


def test_the_samples_description_still_means_the_same_program(client):
    frozen, _ = _stored.unpack(VERSION_1)
    fresh, code = _stored.unpack(client.compile(doubling(MATRIX, gives=layout([0, 1]))).serialize())
    description = frozen | {name: fresh[name] for name in ("target", "features")}
    assert description == fresh
    (result,) = client.load(_stored.pack(description, code))(client.upload(ramp(2, 3)))
    np.testing.assert_array_equal(result.numpy(), 2 * ramp(2, 3))
