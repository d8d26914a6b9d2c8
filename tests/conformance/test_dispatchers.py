"""Where a CPU stream's work runs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import rtcore as rt
from conformance.support import PATIENCE, Gate, eventually, isolated, kernels, press_ctrl_c_during


class Minimal(rt.Dispatcher):
    def dispatch(self, task):
        task()


class Lazy(rt.Dispatcher):
    """Runs nothing until `sync`, and then backwards."""

    threads = 3

    def __init__(self):
        self.waiting = []

    def dispatch(self, task):
        self.waiting.append(task)

    def dispatch_parallel(self, task, parallelism):
        self.waiting += [lambda index=index: task(index, index % 3) for index in range(parallelism)]

    def sync(self):
        while self.waiting:
            self.waiting.pop()()


class NeverSyncs(rt.Dispatcher):
    def dispatch(self, task):
        threading.Timer(0.001, task).start()


class Counting(rt.ThreadDispatcher):
    dispatched = 0

    def dispatch(self, task):
        self.dispatched += 1
        super().dispatch(task)


DISPATCHERS = {
    "default": lambda: None,
    "one thread": lambda: rt.ThreadDispatcher(1),
    "three threads": lambda: rt.ThreadDispatcher(threads=3),
    "inline": rt.InlineDispatcher,
    "minimal": Minimal,
    "lazy": Lazy,
    "never syncs": NeverSyncs,
    "subclass": lambda: Counting(2),
}


@pytest.fixture(params=DISPATCHERS)
def stream(cpu, request):
    return cpu.stream(dispatcher=DISPATCHERS[request.param]())


def test_the_defaults(cpu):
    assert type(cpu.stream().dispatcher) is rt.ThreadDispatcher
    assert type(cpu.default_stream.dispatcher) is rt.InlineDispatcher
    assert rt.ThreadDispatcher().threads == len(os.sched_getaffinity(0))
    assert rt.InlineDispatcher().threads == 1
    dispatcher = rt.ThreadDispatcher(5)
    assert cpu.stream(dispatcher=dispatcher).dispatcher is dispatcher
    assert "5 thread" in repr(dispatcher)


def test_every_kind_of_work_runs_in_order(cpu, stream):
    first, second, seen = cpu.empty(4096, "int32"), cpu.empty(4096, "int32"), []

    def queue():
        stream.fill(first, 1)
        stream.launch(kernels(cpu)["add"], 64, 64, first, 2)
        stream.parallel(lambda index, _: first.array[index::4].__imul__(5), 4)
        stream.copy(second, first)
        stream.call(lambda: seen.append(set(second.array.tolist())))

    queue()
    with stream.capture() as graph:
        queue()
    graph.instantiate().launch(stream)
    stream.synchronize(timeout=PATIENCE)
    assert seen == [{15}, {15}]


@pytest.mark.parametrize("parallelism", [0, 1, 2, 101])
def test_parallel_calls_each_index_once_with_a_thread_id_of_its_own(stream, parallelism):
    indices, busy = [], [threading.Lock() for _ in range(stream.dispatcher.threads)]

    def body(index, thread_id):
        assert busy[thread_id].acquire(blocking=False)
        os.sched_yield()
        indices.append(index)
        busy[thread_id].release()

    stream.parallel(body, parallelism)
    stream.synchronize(timeout=PATIENCE)
    assert sorted(indices) == list(range(parallelism))


def test_an_exception_in_parallel_is_raised_by_the_next_wait(stream):
    stream.parallel(lambda index, _: 1 / (index - 3), 8)
    with pytest.raises(ZeroDivisionError):
        stream.synchronize(timeout=PATIENCE)
    stream.synchronize()


def test_queuing_inside_parallel_raises(stream):
    stream.parallel(lambda *_: stream.record(), 4)
    with pytest.raises(rt.Error, match="callback"):
        stream.synchronize(timeout=PATIENCE)


@pytest.mark.parametrize("kind", [rt.ThreadDispatcher, Counting])
def test_a_thread_dispatcher_really_runs_indices_at_once(cpu, kind):
    s, together, thread_ids = cpu.stream(dispatcher=kind(3)), threading.Barrier(3), []
    s.parallel(lambda _, thread_id: (together.wait(PATIENCE), thread_ids.append(thread_id)), 3)
    s.synchronize()
    assert sorted(thread_ids) == [0, 1, 2]


def test_streams_that_share_one_thread_do_not_stall_each_other(cpu):
    dispatcher, seen = rt.ThreadDispatcher(1), []
    first, second = cpu.stream(dispatcher=dispatcher), cpu.stream(dispatcher=dispatcher)
    with Gate(first):
        second.parallel(lambda index, _: seen.append(index), 2)
        second.synchronize()
    assert seen == [0, 1]


def test_inline_work_runs_at_once_in_the_caller(cpu):
    for s in (cpu.default_stream, cpu.stream(dispatcher=rt.InlineDispatcher())):
        buffer, threads = cpu.zeros(32, "int32"), []
        s.launch(kernels(cpu)["add"], 1, 32, buffer, 4)
        s.call(lambda threads=threads: threads.append(threading.get_ident()))
        assert (buffer.array.tolist(), threads) == ([4] * 32, [threading.get_ident()])


def test_ctrl_c_in_an_inline_call_is_not_put_off_until_a_wait(cpu):
    s = cpu.stream(dispatcher=rt.InlineDispatcher())
    try:
        press_ctrl_c_during(lambda: s.call(threading.Event().wait, PATIENCE))
    finally:
        try:
            s.synchronize()
        except KeyboardInterrupt:
            pytest.fail("the next wait raised it")


def test_a_subclass_of_the_thread_dispatcher_is_called(cpu):
    s = cpu.stream(dispatcher=Counting())
    s.call(int)
    s.fill(cpu.empty(4), 0)
    s.synchronize()
    assert s.dispatcher.dispatched == 2


@pytest.mark.parametrize("kind", [rt.ThreadDispatcher, Counting])
def test_closing_a_dispatcher_leaves_its_streams_working(cpu, kind):
    dispatcher, seen = kind(2), []
    s = cpu.stream(dispatcher=dispatcher)
    with Gate(s):
        s.parallel(lambda index, _: seen.append(index), 2)
        dispatcher.close()
        dispatcher.close()
    s.synchronize()
    assert sorted(seen) == [0, 1]
    with pytest.raises(rt.ClosedError):
        cpu.stream(dispatcher=dispatcher)


@isolated
def test_threads_end_with_their_streams_and_dispatchers(cpu):
    def threads():
        return len(os.listdir("/proc/self/task"))

    before = threads()
    for _ in range(10):
        cpu.stream(dispatcher=rt.ThreadDispatcher(4)).parallel(max, 16)
    eventually(lambda: threads() <= before)


@pytest.mark.parametrize("method", ["dispatch", "dispatch_parallel", "sync"])
def test_a_dispatcher_that_raises_fails_the_next_wait_and_nothing_hangs(cpu, method):
    def refuse(*_):
        raise OSError("no more threads")

    s = cpu.stream(dispatcher=type("Broken", (Minimal,), {method: refuse})())
    s.parallel(max, 2)
    with pytest.raises(OSError, match="no more threads"):
        s.synchronize(timeout=PATIENCE)


def test_a_task_refuses_to_be_run_twice_late_or_out_of_range(cpu):
    class Careless(Minimal):
        def dispatch_parallel(self, task, parallelism):
            self.task = task
            for arguments in [(parallelism, 0), (-1, 0), (0, 1)]:
                with pytest.raises(ValueError, match="not below"):
                    task(*arguments)
            task(0, 0)
            with pytest.raises(RuntimeError, match="already"):
                task(0, 0)
            task(1, 0)

    s, seen = cpu.stream(dispatcher=Careless()), []
    s.parallel(lambda index, _: seen.append(index), 2)
    s.synchronize()
    with pytest.raises(RuntimeError, match="already"):
        s.dispatcher.task(1, 0)
    assert seen == [0, 1]


def test_a_dispatcher_can_be_an_executor(cpu):
    class Pooled(rt.Dispatcher):
        def dispatch(self, task):
            pool.submit(task)

    with ThreadPoolExecutor(1, "pooled") as pool:
        s, names = cpu.stream(dispatcher=Pooled()), []
        s.call(lambda: names.append(threading.current_thread().name))
        s.synchronize()
    assert names == ["pooled_0"]


def test_bad_dispatchers_and_parallelism_are_refused(cpu):
    for threads, kind in [(0, ValueError), (10**6, ValueError), (1.5, TypeError), (True, TypeError)]:
        with pytest.raises(kind, match="threads"):
            rt.ThreadDispatcher(threads)
        with pytest.raises(kind, match="threads"):
            cpu.stream(dispatcher=type("Odd", (Minimal,), {"threads": threads})())
    for dispatcher in (rt.Dispatcher(), rt.ThreadDispatcher, "inline"):
        with pytest.raises(TypeError, match="dispatch"):
            cpu.stream(dispatcher=dispatcher)
    s = cpu.stream()
    for parallelism, kind in [(-1, ValueError), (2**64, ValueError), (2.0, TypeError), (None, TypeError)]:
        with pytest.raises(kind, match="parallelism"):
            s.parallel(max, parallelism)
    with pytest.raises(TypeError, match="function"):
        s.parallel(None, 1)
    s.synchronize()


def test_a_gpu_has_no_dispatchers(cuda):
    with pytest.raises(rt.UnsupportedError, match="CPU"):
        cuda.stream(dispatcher=rt.InlineDispatcher())
    with pytest.raises(rt.UnsupportedError, match="CPU"):
        cuda.stream().parallel(max, 2)
