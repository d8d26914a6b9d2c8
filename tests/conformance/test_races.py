"""rt.check_races: what it finds, what orders two streams, and what it says."""

import asyncio
import gc
import inspect
import pickle
import threading
import weakref

import numpy as np
import pytest

import rtcore as rt
from conformance.support import (
    Background,
    Gate,
    eventually,
    kernels,
    let_releases_happen,
    on_thread,
    run_python,
    second_gpu,
)

N = 8


@pytest.fixture(autouse=True)
def checked(dev):
    kernels(dev)
    with rt.check_races():
        yield
    dev.synchronize()


@pytest.fixture
def a(dev):
    return dev.stream()


@pytest.fixture
def b(dev):
    return dev.stream()


@pytest.fixture
def x(dev):
    return dev.zeros(N, "int32")


def races():
    return pytest.raises(rt.RaceError)


def write(stream, buffer):
    stream.launch(kernels(stream.device)["add"], 1, len(buffer), buffer, 1)


def read(stream, buffer):
    target = stream.device.empty(len(buffer), "int32")
    stream.launch(kernels(stream.device)["twice"], 1, len(buffer), buffer, target)


WRITES = {
    "kernel": write,
    "fill": lambda stream, buffer: stream.fill(buffer, 1),
    "copy": lambda stream, buffer: stream.copy(buffer, stream.device.empty(N, "int32")),
}
READS = {
    "const kernel": read,
    "copy from": lambda stream, buffer: stream.copy(stream.device.empty(N, "int32"), buffer),
}


# What is a race


def test_two_accesses_race_unless_both_read(dev, a, b):
    for first, do_first in {**WRITES, **READS}.items():
        for second, do_second in {**WRITES, **READS}.items():
            x = dev.zeros(N, "int32")
            do_first(a, x)
            if first in WRITES or second in WRITES:
                with races():
                    do_second(b, x)
            else:
                do_second(b, x)


def test_a_race_is_found_even_if_the_first_work_happens_to_be_over(a, b, x):
    over = threading.Event()
    write(a, x)
    a.call(over.set)
    assert over.wait(30)
    with races():
        write(b, x)


def test_the_racing_work_is_not_queued_and_can_be_once_it_is_ordered(a, b, x):
    write(a, x)
    with races():
        write(b, x)
    write(a, x)
    assert x.numpy().tolist() == [2] * N
    write(a, x)
    b.wait(a)
    write(b, x)
    assert x.numpy().tolist() == [4] * N


def test_views_race_only_where_they_overlap(a, b, x):
    write(a, x[:4])
    write(b, x[4:])
    b.fill(x[2:2], 0)
    with races():
        b.fill(x.view("uint8", 1, 15), 0)
    with races():
        read(a, x[3:5])


def test_work_that_does_nothing_or_is_refused_is_no_access(dev, a, b, x):
    a.launch(kernels(dev)["add"], (1, 0), N, x, 1)
    with pytest.raises(TypeError):
        a.launch(kernels(dev)["add"], 1, N, x, 1.5)
    with pytest.raises(ValueError, match="sizes"):
        a.copy(x, np.zeros(N + 1, "int32"))
    write(b, x)


def test_a_refused_call_leaves_the_one_before_it_known(a, b, x):
    a.fill(x, 1)
    with pytest.raises(TypeError):
        a.fill(x, "one")
    with races():
        read(b, x)


def test_bad_arguments_get_their_usual_errors(dev, a, x):
    closed, gone = dev.empty(N, "int32"), dev.stream()
    closed.close()
    gone.close()
    for error, call in [
        (TypeError, lambda: a.launch("add", 1, 1)),
        (TypeError, lambda: a.launch(kernels(dev)["add"], "1", 1, x)),
        (TypeError, lambda: a.copy(x, [1] * N)),
        (TypeError, lambda: a.copy(object(), x)),
        (TypeError, lambda: a.fill(None, 0)),
        (TypeError, lambda: a.wait([])),
        (TypeError, lambda: a.call(3)),
        (TypeError, lambda: a.record().elapsed_time([])),
        (rt.ClosedError, lambda: a.fill(closed, 0)),
        (rt.ClosedError, lambda: a.call(print, closed)),
        (rt.ClosedError, lambda: gone.fill(x, 0)),
        (rt.ClosedError, lambda: a.wait(gone)),
        (rt.ClosedError, closed.synchronize),
    ]:
        with pytest.raises(error):
            call()


def test_memory_that_is_shared_on_purpose_is_left_alone_but_can_be_waited_for(dev, a, b, x):
    shared = dev.pinned(N, "int32", semantic="concurrent")
    write(a, x)
    a.fill(shared, 0)
    b.fill(shared[1:], 0)
    b.copy(shared.array, np.zeros(N, "int32"))
    shared.synchronize()
    write(b, x)


def test_host_arrays_race_by_their_bytes(dev, a, b, x):
    host, y = np.zeros((2, N), "int32"), dev.zeros(N, "int32")
    a.copy(host[0], x)
    b.copy(host[1], y)
    with races():
        b.copy(y, host.reshape(-1)[N - 1 : 2 * N - 1])
    with races():
        b.copy(y[: N // 2], host[0, ::2])


def test_a_strided_source_does_not_race_with_the_bytes_that_it_skips(a, b, x):
    host = np.zeros((2, N), "int32")
    a.copy(host[0, 1:], x[1:])
    b.copy(x.device.empty(2, "int32"), host[:, 0])


def test_an_array_at_the_address_of_a_dead_one_is_new_memory(a, b, x):
    for _ in range(20):
        a.copy(np.empty(N, "int32"), x)
        b.copy(np.empty(N, "int32"), x)


def test_a_numpy_view_of_pinned_memory_is_that_memory(dev, a, b, x):
    pinned = dev.pinned(2 * N, "int32")
    write(a, pinned[N:])
    b.copy(x, pinned.array[:N])
    with races():
        b.copy(x, pinned.array[N:])
    b.call(len, pinned)  # no access, but a wait for the buffer waits for it
    pinned.synchronize()
    write(a, x)


def test_wrapped_memory_races_by_its_address(dev, a, b, x):
    whole, half = dev.wrap(x.ptr, N, "int32"), dev.wrap(x.ptr + 16, N // 2, "int32")
    write(a, whole[:4])
    write(b, half)
    with races():
        write(a, whole)
    half.synchronize()
    write(a, whole)
    a.synchronize()


class Foreign:
    """Another library's array."""

    def __init__(self, source):
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)


def test_another_librarys_array_races_even_once_its_work_is_over(cpu):
    a, b, array = cpu.stream(), cpu.stream(), Foreign(np.zeros(N, "int32"))
    a.fill(array, 1)
    eventually(lambda: array.source.all())
    let_releases_happen()
    with races():
        b.fill(array, 2)


def test_an_export_and_an_import_order_the_work_before_them(dev, a, b, x):
    y = dev.zeros(N, "int32")
    write(a, y)
    write(a, x)
    b.fill(Foreign(x), 0)
    write(b, y)


def test_dlpack_orders_rtcores_own_buffers_and_their_copies(a, b, x):
    write(a, x)
    with b:
        write(b, rt.from_dlpack(x))
    assert x.__dlpack__(copy=True) is not None


def test_a_wait_for_a_variable_is_a_wait_for_its_modules_kernels(dev, a, b, x):
    source = """__device__ int count;
        extern "C" __global__ void mark(int* x) { *x = ++count; }"""
    module = dev.compile(source)
    a.launch(module["mark"], 1, 1, x)
    module.variable("count").synchronize()
    write(b, x)


def test_two_kinds_of_device_race_on_pinned_memory(dev, cpu, a):
    pinned, host = dev.pinned(N, "int32"), cpu.stream()
    write(a, pinned)
    with races():
        host.fill(pinned, 0)
    host.wait(a)
    host.fill(pinned, 0)
    with races():
        read(a, pinned)
    host.synchronize()


def test_two_gpus_race_and_one_ones_wait_does_not_cover_the_other(cuda):
    other = second_gpu()
    a, b, x, y = cuda.stream(), other.stream(), cuda.zeros(N), other.zeros(N)
    a.fill(x, 1)
    other.synchronize()
    with races():
        b.copy(y, x)
    b.wait(a)
    b.copy(y, x)
    assert y.numpy().tolist() == [1] * N


@pytest.mark.parametrize("source", ["empty", "scratch", "pool"])
def test_memory_that_is_reused_is_new_memory(dev, a, b, source, monkeypatch):
    if source == "pool":
        monkeypatch.setattr(dev, "allocator", rt.PoolAllocator(dev.allocator, limit=4096, block_size=4096))
    for stream in (a, b) * 10:
        with (stream.scratch if source == "scratch" else stream.empty)(1024, "int32") as buffer:
            stream.fill(buffer, 1)


# What orders two streams


def poll(target):
    eventually(target.query)


def in_a_task(target):
    async def wait():
        await target

    asyncio.run(wait())


def through_a_third(a, b, x):
    third = a.device.stream()
    third.wait(a)
    b.wait(third.record())


def through_the_host_and_a_third(a, b, x):
    third, y = a.device.stream(), a.device.empty(N)
    third.wait(a)
    third.fill(y, 0)
    y.synchronize()


def timed(a, b, x):
    with a.timer() as timer:
        pass
    assert timer.ms >= 0


def failed_callback(a, b, x):
    a.call(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        a.record().synchronize()


def blocking_call(a, b, x):
    with a:
        a.device.zeros(1)


ORDERS = {
    "stream wait": lambda a, b, x: b.wait(a),
    "event wait": lambda a, b, x: b.wait(a.record()),
    "stream synchronize": lambda a, b, x: a.synchronize(),
    "event synchronize": lambda a, b, x: a.record().synchronize(),
    "buffer synchronize": lambda a, b, x: x[:1].synchronize(),
    "device synchronize": lambda a, b, x: a.device.synchronize(),
    "stream query": lambda a, b, x: poll(a),
    "event query": lambda a, b, x: poll(a.record()),
    "buffer query": lambda a, b, x: poll(x),
    "await stream": lambda a, b, x: in_a_task(a),
    "await event": lambda a, b, x: in_a_task(a.record()),
    "await buffer": lambda a, b, x: in_a_task(x),
    "elapsed_time": lambda a, b, x: b.record().elapsed_time(a.record()),
    "numpy": lambda a, b, x: x.numpy(),
    "blocking copy": lambda a, b, x: rt.copy(np.empty(N, "int32"), x),
    "another thread": lambda a, b, x: on_thread(a.synchronize),
    "inline stream": lambda a, b, x: rt.device("cpu").default_stream.wait(a),
    "wrapper": lambda a, b, x: a.device.wrap_stream(a.handle).synchronize(),
    **{f.__name__: f for f in (through_a_third, through_the_host_and_a_third, timed)},
    **{f.__name__: f for f in (failed_callback, blocking_call)},
}


@pytest.mark.parametrize("order", ORDERS)
def test_each_wait_orders_what_came_before_it_and_nothing_later(a, b, x, order):
    write(a, x)
    ORDERS[order](a, b, x)
    write(b, x)
    b.synchronize()
    write(a, x)
    with races():
        write(b, x)


def test_waits_that_do_not_cover_the_access_order_nothing(dev, a, b, x):
    early, again = a.record(), dev.event()
    write(a, x)
    a.record(again)
    b.record(again)
    for event in (early, again, dev.event()):
        b.wait(event)
        event.synchronize()
    a.wait(b)
    b.synchronize()
    dev.zeros(N).synchronize()
    with races():
        write(b, x)


def test_a_wait_that_fails_orders_nothing(a, b, x):
    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(a, 0.001)

    with Gate(a):
        write(a, x)
        assert not (a.query() or x.query() or a.record().query())
        with pytest.raises(TimeoutError):
            a.synchronize(timeout=0)
        asyncio.run(give_up())
        with races():
            write(b, x)


def test_work_queued_during_a_wait_is_not_covered_by_it(a, b, x):
    async def wait_and_queue():
        with Gate(a):
            waiter = asyncio.ensure_future(a)
            await asyncio.sleep(0)
            write(a, x)
        await waiter

    asyncio.run(wait_and_queue())
    with races():
        write(b, x)


def test_inline_work_is_over_when_its_call_returns_but_waits_for_nothing(cpu):
    x, threaded = cpu.zeros(N, "int32"), cpu.stream()
    write(cpu.default_stream, x)
    write(cpu.stream(dispatcher=rt.InlineDispatcher()), x)
    write(threaded, x)
    with races():
        write(cpu.default_stream, x)


def test_the_wrappers_of_a_handle_are_one_stream(dev, a, b, x):
    write(a, x)
    write(dev.wrap_stream(a.handle), x)
    with pytest.raises(rt.RaceError, match="other libraries"):
        write(b, x)


def test_the_legacy_stream_is_ordered_against_blocking_streams_only(cuda):
    from cuda.bindings import driver

    with cuda:
        handle = rt.check(driver.cuStreamCreate(0))
    x, legacy, blocking = cuda.zeros(N), cuda.wrap_stream(0), cuda.wrap_stream(int(handle))
    for stream in (legacy, blocking, legacy):
        stream.fill(x, 1)
    with races():
        cuda.default_stream.fill(x, 2)
    cuda.synchronize()
    blocking.close()
    with cuda:
        rt.check(driver.cuStreamDestroy(handle))


# The error


def test_the_error_shows_both_call_sites_and_the_wait_that_mends_it(dev, x):
    producer, consumer, y = dev.stream(), dev.stream(), dev.empty(4, "int32")
    line = inspect.currentframe().f_lineno
    producer.fill(x, 7)
    with races() as raised:
        consumer.launch(kernels(dev)["twice"], 1, 4, x[4:], y)
    message = str(pickle.loads(pickle.dumps(raised.value)))
    first, second = message.split("\nSecond")
    assert f'"{__file__}", line {line + 1}' in first and "producer.fill(x, 7)" in first
    assert "a fill writes bytes 0 to 32" in first
    assert f'"{__file__}", line {line + 3}' in second
    assert "kernel 'twice' reads bytes 16 to 32 (argument 1, const int*)" in second
    assert "call consumer.wait(producer) before it" in second


# Switching it on, threads and long runs


def test_blocks_nest_and_work_on_every_thread(a, b, x):
    with rt.check_races():
        on_thread(write, a, x)
    with races():
        on_thread(write, b, x)


def test_threads_that_order_their_work_raise_nothing(dev, x):
    lock, latest = threading.Lock(), [dev.event()]

    def work():
        stream, own = dev.stream(), dev.zeros(N, "int32")
        for _ in range(40):
            write(stream, own)
            with lock:
                stream.wait(latest[0])
                write(stream, x)
                latest[0] = stream.record()
            read(stream, own)
        return own.numpy().tolist()

    assert [each.result() for each in [Background(work) for _ in range(4)]] == [[40] * N] * 4
    assert x.numpy().tolist() == [160] * N


def test_it_keeps_no_memory_alive(dev, a, monkeypatch):
    tracker = rt.TrackingAllocator(dev.allocator)
    monkeypatch.setattr(dev, "allocator", tracker)
    buffer, array = dev.empty(N, "int32"), np.zeros(N, "int32")
    alive = weakref.ref(array)
    a.copy(buffer, array)
    del buffer, array
    eventually(lambda: alive() is None and tracker.usage().current_bytes == 0)


def test_a_long_run_takes_bounded_memory(dev, a, monkeypatch):
    from rtcore._observe import ordering

    monkeypatch.setattr(ordering, "MAX_RANGES", 32)
    monkeypatch.setattr(ordering, "MAX_CLOSED_STREAMS", 8)
    rows = dev.empty((1500, 1), "int32")
    for index in range(len(rows)):
        a.fill(rows[index], 0)
        a.fill(a.empty(1), 0)
        if index % 5 == 0:
            dev.stream().fill(dev.empty(1), 0)
    gc.collect()
    kinds = [type(each) for each in gc.get_objects()]
    assert kinds.count(ordering.Queued) < 500 and kinds.count(ordering.VectorClock) < 100
    with races():
        dev.stream().fill(rows[-1], 0)


RACY = """
import rtcore as rt
dev = rt.device()
x, a, b = dev.zeros(8), dev.stream(), dev.stream()
def race():
    a.fill(x, 1)
    try:
        b.fill(x, 2)
    except rt.RaceError:
        return "found"
    finally:
        dev.synchronize()
print(race())
with rt.check_races():
    print(race())
print(race(), rt._native._base.is_observed())
"""


@pytest.mark.parametrize(
    ("value", "expected"), [("1", "found found found True"), ("0", "None found None False")]
)
def test_the_variable_switches_it_on_for_the_whole_process(dev, value, expected):
    done = run_python(RACY, env={"RTCORE_DEVICE": dev, "RTCORE_CHECK_RACES": value})
    assert done.stdout.split() == expected.split()


@rt.check_races()
def test_the_mend_names_a_default_stream_by_its_device(dev):
    side, x = dev.stream(), dev.empty(4)
    side.fill(x, 1)
    with pytest.raises(rt.RaceError, match=r"call dev\.default_stream\.wait\(side\)"):
        dev.default_stream.fill(x, 2)
