"""Which driver calls the CUDA backend uses for strided copies, fills and batches, and its built-in kernel."""

import itertools
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rtcore as rt
import simcuda
from conformance.support import Gate, isolated, needs_simulator, replay, run_test

pytestmark = needs_simulator

VALUES = np.arange(6 * 7 * 8 * 9, dtype="int32").reshape(6, 7, 8, 9)


def work_calls(work):
    with simcuda.counting_calls() as calls:
        work()
    kinds = ("cuMemcpy", "cuMemset", "cuLaunchKernel", "cuModuleLoad")
    return Counter({name: count for name, count in calls.items() if name.startswith(kinds)})


def transposed(array):
    return array[0, 0].transpose(1, 0)


def copy_out(s, view):
    """Copies a view of VALUES to a new buffer. Gives the calls that it took, and a check of the result."""
    source, target = view(s.device.upload(VALUES)), s.device.empty(view(VALUES).shape, "int32")
    return lambda: s.copy(target, source), lambda: assert_array_equal(target.numpy(), view(VALUES))


@pytest.fixture
def s(cuda):
    """A stream of a GPU that has loaded the built-in kernel."""
    stream = cuda.stream()
    copy_out(stream, transposed)[0]()
    return stream


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda a: a[..., 3], {"cuMemcpy3DAsync": 1}),
        (lambda a: a[..., 2:6], {"cuMemcpy3DAsync": 1}),
        (lambda a: a[:, :, 1:4, 2:6], {"cuMemcpy3DAsync": 1}),
        (lambda a: a[:2, :5, 1:4, 2:6], {"cuMemcpy3DAsync": 2}),
        (lambda a: a[:, :5, 1:6, 2:6], {"cuLaunchKernel": 1}),
        (transposed, {"cuLaunchKernel": 1}),
        (lambda a: a.transpose(3, 1, 0, 2), {"cuLaunchKernel": 1}),
    ],
)
def test_a_copy_takes_the_drivers_call_where_it_fits_and_otherwise_the_kernel(s, view, expected):
    copy, check = copy_out(s, view)
    assert work_calls(copy) == expected
    check()


@pytest.mark.parametrize(
    ("dtype", "view", "expected"),
    [
        ("uint8", lambda a: a[..., 2:6], {"cuMemsetD2D8Async": 1}),
        ("float16", lambda a: a[..., 3], {"cuMemsetD2D16Async": 1}),
        ("float32", lambda a: a[:3, :, 1:4], {"cuMemsetD2D32Async": 1}),
        ("float64", lambda a: a[..., 3], {"cuMemsetD2D32Async": 2}),
        ("float64", lambda a: a[..., 2:6], {"cuLaunchKernel": 1}),
        ("complex128", lambda a: a[::2, ::2, ::3, ::2], {"cuLaunchKernel": 1}),
    ],
)
def test_so_does_a_fill(s, dtype, view, expected):
    values = VALUES.astype(dtype)
    buffer, value = s.device.upload(values), np.array(77.1).astype(dtype)[()]
    assert work_calls(lambda: s.fill(view(buffer), value)) == expected
    view(values)[...] = value
    assert_array_equal(buffer.numpy(), values)


def test_rows_further_apart_than_the_largest_pitch(s):
    rows = s.device.empty((2, 2**31 + 16), "uint8")[:, :3]
    assert work_calls(lambda: s.fill(rows, 7)) == {"cuMemsetD2D8Async": 2}
    assert rows.numpy().tolist() == [[7] * 3] * 2


@isolated
def test_the_kernel_is_not_loaded_behind_its_streams_work_but_is_in_a_capture(cuda):
    s = cuda.stream()
    copy, check = copy_out(s, transposed)
    with Gate(s):
        assert work_calls(copy) == {"cuMemcpy3DAsync": 8}
    check()
    (copy, check), other = copy_out(s, transposed), cuda.empty(VALUES.shape, "float64")[..., 2:6]
    with s.capture("global") as graph:
        assert work_calls(copy) == {"cuModuleLoadData": 1, "cuLaunchKernel": 1}
        s.fill(other, 0.1)
    assert [node.kind for node in graph.nodes] == ["memcpy", "memset"]
    replay(graph, s)
    check()


@isolated
def test_without_the_kernel_the_drivers_calls_do_the_work(cuda):
    s = cuda.stream()
    copy, check = copy_out(s, transposed)
    # A shortage may pass, so it is tried again. A missing compiler is not.
    for status in ("OUT_OF_MEMORY", "JIT_COMPILATION_DISABLED"):
        s.synchronize()
        with simcuda.fail_call("cuModuleLoadData", status):
            assert work_calls(copy) == {"cuModuleLoadData": 1, "cuMemcpy3DAsync": 8}
    check()
    assert work_calls(copy) == {"cuMemcpy3DAsync": 8}


def copy_views_everywhere():
    streams = [dev.stream() for dev in rt.devices("cuda")]
    makers = [make for s in streams for make in (s.empty, s.device.empty)] + [streams[0].device.pinned]
    values, views = VALUES[0, :3, :5, :6].copy(), [lambda a: a[:, 1:4, 2:5], lambda a: a[0].transpose(1, 0)]
    for s, to, start, view, captured in itertools.product(streams, makers, makers, views, (False, True)):
        values += 1
        source, target = start(values.shape, "int32"), to((*view(values).shape, 2), "int32")[..., 0]
        for each in streams:
            each.synchronize()
        s.copy(source, values)
        if captured:
            with s.capture("global") as graph:
                s.copy(target, view(source))
            replay(graph, s)
        else:
            s.copy(target, view(source))
        s.synchronize()
        assert_array_equal(target.numpy(), view(values))


@pytest.mark.parametrize("peers", [0, 2])
def test_strided_copies_between_gpus(peers):
    run_test(copy_views_everywhere, {}, env={"SIMCUDA_PEERS": peers, "SIMCUDA_LOST_PEER_WRITES": 1})


def test_a_batch_is_one_call_unless_the_driver_cannot_take_it(cuda):
    source, s = cuda.upload(VALUES), cuda.stream()

    def reverse(stream, around):
        target = cuda.zeros(VALUES.shape, "int32")
        with around as context:
            calls = work_calls(lambda: stream.copy_many([(target[i], source[5 - i]) for i in range(6)]))
        if isinstance(context, rt.Graph):
            replay(context, stream)
        assert_array_equal(target.numpy(), VALUES[::-1])
        return calls

    assert reverse(s, cuda) == {"cuMemcpyBatchAsync": 1}
    assert reverse(s, s.capture()) == reverse(cuda.wrap_stream(1), cuda) == {"cuMemcpyAsync": 6}
    refusal = simcuda.fail_call("cuMemcpyBatchAsync", "NOT_SUPPORTED")
    assert reverse(s, refusal) == {"cuMemcpyBatchAsync": 1, "cuMemcpyAsync": 6}
