"""Types, templates, variables and the headers that kernels include."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from conformance.kernels import Kernels

INSTANCES = ("shapes::detail::scale<float, 1>", "shapes::detail::scale<long long, -3>")


@pytest.fixture
def kernels(dev):
    return Kernels.from_file(dev, "language.cu", INSTANCES)


@pytest.fixture
def libraries(dev):
    return Kernels.from_file(dev, "libraries.cu")


def test_templates_in_namespaces(kernels):
    floats, longs = np.arange(4, dtype="float32"), np.arange(4, dtype="int64")
    kernels.run(INSTANCES[0], 1, 4, floats, 0.5)
    kernels.run(INSTANCES[1], 1, 4, longs, 2**40)
    assert_array_equal(floats, np.arange(4) * 0.5 + 1)
    assert_array_equal(longs, np.arange(4) * 2**40 - 3)


def test_structs_and_enums_by_value(kernels):
    fields = {"names": ["tag", "scale", "shift", "ids"], "formats": ["i1", "f8", "2f4", "3i4"]}
    placement = np.array((7, 1.5, (10, 20), (4, 5, 6)), np.dtype({**fields, "itemsize": 48}, align=True))
    out = np.zeros((3, 4))
    kernels.run("shapes::place", 1, 3, True, placement[()], -2, 1, out)
    assert_array_equal(out, [[8, -3, 20, 4], [8, -5, 20, 5], [8, -7, 20, 6]])


def test_vector_parameters(kernels):
    vectors = [("float32", 4), ("uint8", 3), ("float64", 2), ("int16", 2)]
    arguments = [np.arange(1, lanes + 1, dtype=dtype).tobytes() for dtype, lanes in vectors]
    out = np.zeros(5)
    kernels.run("vector_parameters", 1, 1, 65, *arguments, out)
    assert_array_equal(out, [65, 4, 3, 2, 2])


def test_vector_sizes_and_alignments(kernels):
    out = np.zeros(23, "int32")
    kernels.run("vector_layouts", 1, 1, out)
    sizes, alignments = np.divmod(out, 100)
    assert list(sizes) == [1, 2, 3, 4, 4, 6, 8, 8, 12, 16, 4, 8, 12, 16, 16, 8, 16, 24, 16, 24, 32, 32, 12]
    assert list(alignments) == [1, 2, 1, 4, 4, 2, 8, 8, 4, 16, 4, 8, 4, 16, 16, 8, 16, 8, 16, 8, 16, 32, 4]


def test_pointers_of_different_types_may_alias(kernels):
    x, signs = np.arange(1, 129, dtype="float32").reshape(32, 4), np.zeros(32, "int32")
    expected = x[:, ::-1] * [-1, 1, 1, 1]
    kernels.run("punning", 1, 32, x, signs)
    assert_array_equal(x, expected)
    assert_array_equal(signs, 2)


def test_cucomplex(kernels):
    x, y = np.array([1 + 2j, -3j]), np.array([5 - 1j, 2 + 2j])
    expected = (2 - 1j) * x + y.conj()
    kernels.run("complex_fma", 1, 2, np.complex64(2 - 1j).tobytes(), x.view("float64"), y.view("float64"))
    assert_array_equal(y, expected)


def test_device_and_constant_variables(kernels):
    x = np.arange(5, dtype="float32")
    kernels.run("polynomial", 1, 5, x)
    assert_array_equal(x, np.polyval([3, 2, 1], np.arange(5)))

    stream = kernels.dev.default_stream
    stream.copy(kernels.module.variable("coefficients"), np.array([9, 0, 0], "float32"))
    stream.synchronize()
    kernels.run("polynomial", 1, 5, x)
    assert_array_equal(x, 9)
    assert kernels.module.variable("stats::calls").numpy().item() == 110


def test_virtual_calls_lambdas_and_the_device_branch(kernels):
    out = np.zeros(4, "int32")
    kernels.run("objects", 1, 4, out)
    assert list(out) == [7, 9, 7, 9]


def test_the_heap(cpu):
    """The simulated driver has no device heap."""
    out = np.zeros(4, "int32")
    Kernels.from_file(cpu, "language.cu", INSTANCES).run("heap", 1, 4, out)
    assert list(out) == [3, 4, 3, 4]


def test_names_from_the_hosts_c_library_are_free(kernels):
    out = np.zeros(3, "uint64")
    kernels.run("select", 1, 3, out)
    assert list(out) == [0, 2, 4]


def test_cooperative_groups(libraries):
    x, out = np.random.default_rng(2).integers(0, 99, (2, 64), dtype="int32"), np.zeros((16, 8, 5), "int32")
    libraries.run("tiles", 2, 64, x, out)
    for number, (tile, results) in enumerate(zip(x[:, ::-1].reshape(16, 8), out, strict=True)):
        ballot = (tile % 2) @ (1 << np.arange(8))
        before = np.cumsum(tile) - tile
        assert_array_equal(results, [[tile.sum(), part, tile[3], ballot, number % 8] for part in before])


def test_libcudacxx_complex_and_limits(libraries):
    x, y, largest = np.array([1 + 2j, -3j]), np.array([5 - 1j, 2 + 2j]), np.zeros(1, "float32")
    expected = y + (2 - 1j) * np.exp(x)
    libraries.run("complex_axpy", 1, 2, 2 - 1j, x, y, largest)
    assert_allclose(y, expected, rtol=1e-14)
    assert largest[0] == np.finfo("float32").max


@pytest.mark.parametrize("a", [2, 0.5, np.float32(3), np.complex128(1j), True])
def test_a_complex_parameter_takes_any_number(libraries, a):
    y = np.zeros(1, "complex128")
    libraries.run("complex_axpy", 1, 1, a, np.zeros_like(y), y, np.zeros(1, "float32"))
    assert y[0] == a


@pytest.mark.parametrize(("a", "error"), [("1j", TypeError), ((1, 2), TypeError), (1e39j, OverflowError)])
def test_what_a_complex_parameter_refuses(libraries, a, error):
    with pytest.raises(error, match=r"'complex_axpy', argument 1: .*complex<float>"):
        libraries.run("complex_axpy", 1, 1, a, None, None, None)
