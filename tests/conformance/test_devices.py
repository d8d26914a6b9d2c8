"""Finding devices, what they report, and which one is current."""

import asyncio
import copy
import pickle
import re
import threading

import numpy as np
import pytest
from cuda.bindings import driver as cu

import rtcore as rt
import simcuda
from conformance.support import (
    PATIENCE,
    Background,
    Gate,
    isolated,
    kernels,
    needs_simulator,
    on_thread,
    program,
    second_gpu,
)


def current_context():
    return int(rt.check(cu.cuCtxGetCurrent()))


def test_there_is_one_object_for_each_device(dev):
    for spec in (dev.kind, dev.kind.upper(), f"{dev.kind.title()}:0", str(dev), dev):
        assert rt.device(spec) is dev
    assert on_thread(rt.device, dev.kind) is dev
    assert rt.device(dev.kind, allow_missing=True) is dev
    assert (dev.index, str(dev)) == (0, f"{dev.kind}:0")
    assert dev.default_stream is dev.default_stream


def test_the_lists_and_the_counts_agree(dev):
    rt.init()
    counts = rt.device_counts()
    assert counts["cpu"] == 1
    assert "cuda" in counts
    assert [each.index for each in rt.devices(dev.kind.upper())] == list(range(counts[dev.kind]))
    assert len(rt.devices()) == sum(counts.values())
    assert dev in rt.devices()


def test_a_device_that_is_not_there_says_why(dev):
    for spec, cause in [(f"{dev.kind}:99", r"has \d+ "), ("abacus", "no 'abacus' backend.*cpu")]:
        with pytest.raises(rt.DeviceUnavailableError, match=cause):
            rt.device(spec)
        assert rt.device(spec, allow_missing=True) is None


@pytest.mark.parametrize("spec", ["", "cuda:", "cuda:-1", "cuda:x", "cuda:0:1", ":0", "cuda:" + "9" * 5000])
def test_a_malformed_name_is_refused_even_where_a_device_may_be_missing(spec):
    with pytest.raises(ValueError, match="cuda:1"):
        rt.device(spec, allow_missing=True)


def test_a_name_must_be_a_string():
    for call in (rt.device, rt.devices):
        for spec in (0, b"cpu", ["cpu"]):
            with pytest.raises(TypeError, match="string"):
                call(spec)


def test_the_environment_chooses_the_default_but_not_over_a_name(dev, cpu, monkeypatch):
    monkeypatch.setenv("RTCORE_DEVICE", str(dev).upper())
    assert rt.device() is rt.current_device() is dev
    assert rt.current_stream() is dev.default_stream
    assert rt.device("cpu") is cpu
    monkeypatch.setenv("RTCORE_DEVICE", f"{dev.kind}:99")
    with pytest.raises(rt.DeviceUnavailableError):
        rt.device()
    monkeypatch.setenv("RTCORE_DEVICE", "cuda 0")
    with pytest.raises(ValueError, match="RTCORE_DEVICE"):
        rt.device()


def test_the_default_is_the_first_gpu(cuda):
    assert rt.device() is cuda


def test_attributes_are_plausible(dev):
    attributes = dev.attributes
    assert isinstance(attributes.name, str)
    assert attributes.name.strip()
    assert [type(part) for part in attributes.compute_version] == [int, int]
    assert attributes.alignment >= 64
    assert attributes.multiprocessor_count >= 1
    for name in ("max_threads_per_block", "warp_size", "max_shared_memory_per_block", "clock_rate_khz"):
        assert type(getattr(attributes, name)) is int
    assert type(attributes.l2_cache_size) is int
    assert [type(value) for value in (dev.handle, dev.context, dev.flags)] == [int] * 3
    free, total = dev.memory_info()
    assert 0 < free <= total == attributes.total_memory


def test_a_gpu_reports_what_its_driver_does(cuda):
    def ask(name):
        return rt.check(
            cu.cuDeviceGetAttribute(
                getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), cuda.handle
            )
        )

    attributes = cuda.attributes
    assert attributes.name == rt.check(cu.cuDeviceGetName(256, cuda.handle)).split(b"\0")[0].decode()
    assert attributes.compute_version == (ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR"))
    assert attributes.max_shared_memory_per_block == ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    assert attributes.clock_rate_khz == ask("CLOCK_RATE")
    for name in ("max_threads_per_block", "warp_size", "multiprocessor_count", "l2_cache_size"):
        assert getattr(attributes, name) == ask(name.upper())
    assert int(rt.check(cu.cuDevicePrimaryCtxRetain(cuda.handle))) == cuda.context
    rt.check(cu.cuDevicePrimaryCtxRelease(cuda.handle))


def test_the_schedule_is_settable_and_shows_in_the_flags(dev):
    assert dev.schedule == "auto"
    try:
        for schedule, flag in [("spin", 1), ("yield", 2), ("blocking", 4), ("auto", 0)]:
            dev.schedule = schedule
            assert (dev.schedule, dev.flags & 7) == (schedule, flag)
        for schedule, kind in [("busy", ValueError), (1, TypeError), (None, TypeError)]:
            with pytest.raises(kind, match="schedule"):
                dev.schedule = schedule
        assert dev.schedule == "auto"
    finally:
        dev.schedule = "auto"


def test_versions(cuda):
    versions = rt.versions()
    assert list(versions) == ["rtcore", "driver", "runtime", "nvrtc"]
    assert all(re.match(r"\d+\.\d+", version) for version in versions.values())
    number = rt.check(cu.cuDriverGetVersion())
    assert versions["driver"] == f"{number // 1000}.{number % 1000 // 10}"


def test_synchronize_waits_for_every_stream_even_a_closed_one(dev):
    streams, results = [dev.stream(), dev.stream()], dev.pinned((2, 1), "int32")
    results.array[:] = 0
    with Gate(streams[1]) as gate:
        for index, stream in enumerate(streams):
            stream.fill(results[index], index + 1)
            stream.close()
        assert gate.holds_up(dev.synchronize)
    assert results.array.tolist() == [[1], [2]]


def test_synchronize_waits_for_other_libraries_only_with_no_timeout(cuda):
    s = cuda.stream()
    with cuda:
        foreign = rt.check(cu.cuStreamCreate(1))
        flag = cuda.pinned(1, "int32")
        flag.array[0] = 0
        arguments = np.array([flag.ptr], "uint64")
        pointers = np.array([arguments.ctypes.data], "uint64")
        stall = kernels(cuda)["stall"].handle
        cuda.synchronize()
        rt.check(cu.cuLaunchKernel(stall, 1, 1, 1, 1, 1, 1, 0, foreign, pointers.ctypes.data, 0))
        opener = threading.Timer(0.05, flag.array.fill, [1])
        try:
            s.record()
            cuda.synchronize(timeout=PATIENCE)
        finally:
            opener.start()
        cuda.synchronize()
        assert flag.array[0] == 1
        rt.check(cu.cuStreamDestroy(foreign))


# What is current


def test_devices_and_streams_nest(dev, cpu, s):
    with cpu as entered:
        assert entered is cpu
        with s as stream:
            assert stream is s
            assert (rt.current_device(), rt.current_stream()) == (dev, s)
            with dev.default_stream:
                assert rt.current_stream() is dev.default_stream
            with dev:
                assert rt.current_stream() is s
            with pytest.raises(ZeroDivisionError), dev.stream():
                raise ZeroDivisionError
            assert rt.current_stream() is s
        assert (rt.current_device(), rt.current_stream()) == (cpu, cpu.default_stream)
        dev.activate()
        dev.activate()
        dev.deactivate()
        assert rt.current_device() is dev
        dev.deactivate()
        assert rt.current_device() is cpu


def test_deactivating_out_of_order_is_refused_and_changes_nothing(dev, s):
    with pytest.raises(rt.Error, match="innermost"):
        dev.deactivate()
    with dev, s:
        with pytest.raises(rt.Error, match="innermost"):
            dev.deactivate()
        assert rt.current_stream() is s


def test_each_thread_has_its_own_current_stream(dev, s):
    both_inside = threading.Barrier(2)

    def enter(stream):
        with stream:
            both_inside.wait(PATIENCE)
            current = rt.current_stream()
            both_inside.wait(PATIENCE)
        return current

    other = dev.stream()
    thread = Background(enter, other)
    assert (enter(s), thread.result()) == (s, other)


def test_each_task_has_its_own_current_device_and_stream(dev, cpu):
    async def stay_in(device, turns):
        with device, device.stream() as stream:
            for _ in range(turns):
                await asyncio.sleep(0)
                assert (rt.current_device(), rt.current_stream()) == (device, stream)
        return turns

    async def main():
        return await asyncio.gather(stay_in(dev, 2), stay_in(cpu, 4), stay_in(dev, 3))

    assert asyncio.run(main()) == [2, 4, 3]


def test_with_a_stream_neither_waits_nor_closes(dev, s):
    with Gate(s), s:
        pass
    assert not s.closed


def test_with_a_device_makes_its_context_current_and_with_a_stream_does_not(cuda):
    s = cuda.stream()

    def contexts():
        with s:
            seen = [current_context()]
        with cuda:
            seen.append(current_context())
        return [*seen, current_context()]

    assert on_thread(contexts) == [0, cuda.context, 0]


def test_a_thread_with_no_context_keeps_rtcores(cuda):
    assert on_thread(lambda: (current_context(), cuda.stream(), current_context())[::2]) == (0, cuda.context)


@needs_simulator
@pytest.mark.parametrize("refusal", ["INVALID_CONTEXT", "CONTEXT_IS_DESTROYED", "INVALID_HANDLE"])
def test_elapsed_time_gets_the_context_if_the_driver_asks_for_it(cuda, refusal):
    s = cuda.stream()
    start, end = s.record(), s.record()
    expected = start.elapsed_time(end)
    with simcuda.fail_call("cuEventElapsedTime", refusal):
        assert on_thread(lambda: (start.elapsed_time(end), current_context())) == (expected, cuda.context)
    refused_twice = simcuda.fail_call("cuEventElapsedTime", "INVALID_CONTEXT", times=2)
    with refused_twice, pytest.raises(rt.Error, match="INVALID_CONTEXT"):
        start.elapsed_time(end)


def every_operation(dev):
    s, other, event, buffer = dev.stream(), dev.stream(), dev.event(), dev.zeros(32, "int32")
    spare, pinned = dev.empty(32, "int32"), dev.pinned(32, "int32")
    module, add = dev.load(program(dev)), kernels(dev)["add"]
    with other.capture() as graph:
        other.launch(add, 1, 32, buffer, 1)
    executable, start, doomed = graph.instantiate(), s.record(), [s.empty(8), dev.event()]
    return buffer, [
        lambda: s.launch(add, 1, 32, buffer, 1),
        lambda: executable.upload(s),
        lambda: executable.launch(s),
        lambda: executable.update(graph),
        lambda: s.copy(pinned, buffer),
        lambda: s.copy(np.empty(32, "int32"), buffer),
        lambda: s.fill(spare, 1),
        lambda: s.fill(spare.view("int64"), 1),
        lambda: s.call(int),
        lambda: s.record(event),
        lambda: other.wait(event),
        lambda: other.wait(s),
        lambda: s.empty(8),
        lambda: start.elapsed_time(event),
        lambda: (other.begin_capture("relaxed"), other.end_capture()),
        lambda: dev.empty(8),
        lambda: dev.pinned(8),
        lambda: dev.zeros(8),
        lambda: dev.upload([1]),
        lambda: dev.load(program(dev)),
        lambda: dev.stream(priority=-1),
        lambda: dev.flags,
        lambda: module["twice"],
        *(graph.instantiate, graph.to_dot, dev.event, dev.memory_info, doomed.clear, buffer.numpy),
        *(target.query for target in (s, event, buffer)),
        *(target.synchronize for target in (s, event, buffer, dev)),
    ]


def test_every_operation_works_as_the_first_call_on_a_thread(dev):
    buffer, operations = every_operation(dev)
    for operation in operations:
        on_thread(operation)
    assert buffer.numpy().tolist() == [2] * 32


def test_every_operation_leaves_another_librarys_context_as_it_was(cuda):
    def run():
        buffer, operations = every_operation(cuda)
        foreign = rt.check(cu.cuCtxCreate(None, 0, cuda.handle))
        for operation in operations:
            operation()
            assert current_context() == int(foreign)
        with cuda:
            assert current_context() == cuda.context
        assert int(rt.check(cu.cuCtxPopCurrent())) == int(foreign)
        assert current_context() == cuda.context
        rt.check(cu.cuCtxDestroy(foreign))
        return buffer.numpy().tolist()

    assert on_thread(run) == [2] * 32


def test_every_operation_works_while_another_gpu_is_current(cuda):
    buffer, operations = every_operation(cuda)
    with second_gpu() as other:
        for operation in operations:
            operation()
            assert current_context() == other.context
    assert buffer.numpy().tolist() == [2] * 32


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_threads_that_race_to_open_a_device_get_one_object(kind, request):
    request.getfixturevalue(kind)
    race_to_open(kind=kind)


@isolated
def race_to_open(kind):
    together = threading.Barrier(4)
    threads = [Background(lambda: (together.wait(), rt.device(kind))[1]) for _ in range(4)]
    assert len({thread.result() for thread in threads}) == 1


# Every object


def one_of_each(dev):
    s = dev.stream()
    return [s, s.record(), dev.empty((2, 3), "float32"), dev.pinned(3), s.empty(3)]


def graph_and_executable(dev):
    s = dev.stream()
    with s.capture() as graph:
        pass
    return [graph, graph.instantiate()]


@pytest.mark.parametrize("make", [one_of_each, graph_and_executable])
def test_objects_describe_themselves_close_twice_and_all_but_buffers_refuse_to_be_copied(dev, make):
    for each in make(dev):
        assert each.device is dev
        assert type(each).__name__ in repr(each)
        assert str(dev) in repr(each)
        assert "closed" not in repr(each)
        copies = () if isinstance(each, rt.Buffer) else (copy.copy, pickle.dumps)
        for duplicate in (*copies, lambda each: type(each)()):
            with pytest.raises(TypeError):
                duplicate(each)
        each.close()
        each.close()
        assert "closed" in repr(each)


def test_reprs_say_what_matters(dev, s):
    assert "float32[2, 3]" in repr(dev.empty((2, 3), "float32"))
    assert "pinned" in repr(dev.pinned(1))
    assert dev.attributes.name in repr(dev)
    assert "default" in repr(dev.default_stream)
    assert str(dev) in repr(s.timer())


def test_a_device_and_its_default_stream_have_no_close(dev):
    assert not hasattr(dev, "close")
    assert not hasattr(dev.default_stream, "close")


def test_all_lists_exactly_the_public_names():
    # Since the package has a plugin, pytest rewrites its assertions, and adds names such as "@pytest_ar".
    public = {name for name in dir(rt) if not name.startswith(("_", "@"))} - {"bench", "pjrt"}
    assert public == set(rt.__all__)
    assert all(getattr(rt, name).__doc__ for name in rt.__all__)
