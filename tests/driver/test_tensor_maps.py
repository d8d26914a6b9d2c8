"""What cuTensorMapEncodeTiled accepts."""

import ctypes

import pytest

from driver.support import raw, status

FLOAT32, INT32 = 7, 3
VALID = {
    "data_type": FLOAT32,
    "offset": 0,
    "extents": (64, 4, 2),
    "strides": (256, 1024),
    "box": (8, 2, 1),
    "steps": (1, 1, 1),
    "interleave": 0,
    "swizzle": 0,
    "fill": 0,
}


@pytest.fixture
def encode(gpu):
    if not gpu.attribute("TENSOR_MAP_ACCESS_SUPPORTED"):
        pytest.skip("needs a GPU with tensor maps")
    data, room = int(gpu.zeros(1024)), ctypes.create_string_buffer(256)
    number, address = ctypes.c_uint, ctypes.c_void_p
    call = raw("cuTensorMapEncodeTiled", 12000, address, number, number, *[address] * 5, *[number] * 4)

    def with_all(data_type, offset, extents, strides, box, steps, interleave, swizzle, fill, misplaced=0):
        arrays = [(ctypes.c_uint64 * 8)(*extents), (ctypes.c_uint64 * 8)(*strides)]
        arrays += [(ctypes.c_uint32 * 8)(*box), (ctypes.c_uint32 * 8)(*steps)]
        result = (ctypes.addressof(room) + 127) // 128 * 128 + misplaced
        modes = interleave, swizzle, 0, fill
        return status(call(result, data_type, len(extents), data + offset, *arrays, *modes))

    return lambda changes: with_all(**VALID | changes)


def test_valid_descriptions(encode):
    for changes in (
        {},
        {"offset": 16, "fill": 1, "steps": (1, 8, 2)},
        {"extents": (64,), "box": (256,)},
        {"box": (32, 256, 1), "swizzle": 3},
        {"extents": (8, 4, 2), "strides": (32, 128), "interleave": 2, "swizzle": 1},
    ):
        assert encode(changes) == "SUCCESS", changes


def test_invalid_descriptions(encode):
    for changes in (
        {"misplaced": 16},
        {"extents": ()},
        {"extents": (4,) * 6},
        {"extents": (64, 4), "interleave": 1},
        {"offset": 8},
        {"offset": 16, "interleave": 2, "swizzle": 1},
        {"extents": (64, 0, 2)},
        {"extents": (64, 4, 2**32 + 1)},
        {"strides": (264, 2048)},
        {"strides": (256, 2**40)},
        {"box": (8, 0, 1)},
        {"box": (8, 257, 1)},
        {"box": (6, 2, 1)},
        {"steps": (1, 0, 1)},
        {"steps": (1, 9, 1)},
        {"box": (16, 2, 1), "swizzle": 1},
        {"data_type": INT32, "fill": 1},
    ):
        assert encode(changes) == "INVALID_VALUE", changes


@pytest.mark.unconfirmed
def test_rules_that_the_driver_may_not_enforce(encode):
    for changes in ({"strides": (128, 1024)}, {"strides": (256, 512)}, {"interleave": 2}):
        assert encode(changes) == "INVALID_VALUE", changes
