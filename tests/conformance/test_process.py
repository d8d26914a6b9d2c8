"""Import, fork and exit."""

import gc
import multiprocessing
import os
import signal
import textwrap
import time
import traceback
import warnings

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.support import PATIENCE, Background, Gate, isolated, kernels, run_python


def in_forked_child(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, which is the point
        child = os.fork()
    if child == 0:
        signal.alarm(PATIENCE)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_import_starts_nothing():
    run_python("""
        import os, sys
        import numpy
        threads = os.listdir("/proc/self/task")
        import rtcore
        assert os.listdir("/proc/self/task") == threads
        assert not [name for name in sys.modules if name.split(".")[0] == "cuda"]
        assert "libcuda" not in open("/proc/self/maps").read()
    """)


def test_the_cpu_device_does_not_touch_cuda():
    run_python("""
        import rtcore as rt
        assert rt.device("cpu").upload([1]).numpy() == 1
        assert "libcuda.so" not in open("/proc/self/maps").read()
    """)


def test_a_child_forked_before_the_first_use_has_the_device(dev):
    fork_before_use(name=str(dev))


@isolated
def fork_before_use(name):
    def use():
        assert rt.device(name).upload([1]).numpy() == 1

    rt.versions()
    rt.error_name(2)
    rt.Compiler(arch="sm_90").compile("__global__ void forked() {}")
    in_forked_child(use)
    use()


@isolated
def test_a_forked_child_refuses_all_use_and_leaves_its_parent_unharmed(dev):
    s, capturing, buffer, pinned = dev.stream(), dev.stream(), dev.zeros(4, "int32"), dev.pinned(4, "int32")
    add, event, ordered = kernels(dev)["add"], s.record(), s.empty(4)
    with s.capture() as graph:
        s.launch(add, 1, 4, buffer, 1)
    executable = graph.instantiate()
    objects = [s, capturing, buffer, pinned, ordered, add, event, graph, executable]

    def child():
        calls_before = simcuda.call_counts() if simcuda.active() else None
        for index, call in enumerate(
            [
                *(each.synchronize for each in (s, event, buffer, dev, dev.default_stream)),
                *(each.query for each in (s, event, buffer)),
                *(rt.device, rt.devices, rt.device_counts, rt.init, dev.stream, dev.event, dev.memory_info),
                *(dev.activate, s.record, s.begin_capture, capturing.end_capture, buffer.numpy),
                *(graph.instantiate, graph.to_dot),
                lambda: rt.device("cpu"),
                lambda: dev.flags,
                lambda: dev.empty(4),
                lambda: dev.pinned(4),
                lambda: dev.upload([1]),
                lambda: s.empty(4),
                lambda: s.copy(pinned, buffer),
                lambda: s.copy(buffer, bytes(16)),
                lambda: s.fill(buffer, 1),
                lambda: s.launch(add, 1, 1, buffer, 1),
                lambda: s.call(int),
                lambda: s.record(event),
                lambda: s.wait(event),
                lambda: event.elapsed_time(event),
                lambda: executable.launch(s),
                lambda: executable.update(graph),
            ]
        ):
            with pytest.raises(rt.DeviceUnavailableError, match=r"fork.*spawn"):
                call()
                pytest.fail(f"call {index} was accepted")
        for each in objects:
            repr(each)
            each.close()
        gc.collect()
        assert calls_before is None or simcuda.call_counts() == calls_before

    with Gate(s):
        executable.launch(s)
        waiter = Background(s.synchronize)  # the child inherits whatever that thread holds
        capturing.begin_capture()
        in_forked_child(child)
        capturing.end_capture()
    waiter.result()
    assert buffer.numpy().tolist() == [1] * 4


def test_a_forked_child_exits_silently(dev):
    run_python(
        """
        import os, sys, threading, warnings
        import rtcore as rt
        warnings.simplefilter("ignore", DeprecationWarning)
        dev = rt.device(sys.argv[1])
        s, buffer, leave = dev.stream(), dev.zeros(4), threading.Event()
        s.call(leave.wait)
        s.fill(buffer, 1)
        with dev, s:
            child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
            leave.set()
            assert buffer.numpy().sum() == 4
        """,
        dev,
    )


def total(name):
    return int(rt.device(name).upload(np.arange(5)).numpy().sum())


@isolated
def test_multiprocessing_works_with_spawn_and_fails_clearly_with_fork(dev):
    warnings.simplefilter("ignore", DeprecationWarning)
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(rt.DeviceUnavailableError):
        pool.apply_async(total, [str(dev)]).get(PATIENCE)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(total, [str(dev)]).get(4 * PATIENCE) == 10


LIVE_OBJECTS = """
import atexit, sys, threading, time
late = []
atexit.register(lambda: [call() for call in late])
import numpy as np
import rtcore as rt
dev = rt.device(sys.argv[1])
s, other, buffer, pinned = dev.stream(), dev.stream(), dev.zeros(1 << 20), dev.pinned(1 << 20)
cycle = [s, buffer, s.empty(64), s.record(), pinned.array]
cycle.append(cycle)

def forever(function):
    started = threading.Event()
    def run():
        while True:
            function()
            started.set()
    threading.Thread(target=run, daemon=True).start()
    started.wait(0.1)
"""
ENDINGS = {
    "queued work": """
        for _ in range(300):
            s.copy(pinned, buffer)
            s.call(time.sleep, 0.001)
            other.fill(dev.empty(1024), 1)
            other.copy(np.empty(1024, "uint8"), buffer[:1024])
    """,
    "a call that never returns, and threads that wait for it": """
        s.call(threading.Event().wait)
        s.fill(buffer, 1)
        s.fill(dev.empty(4), 1)
        for each in (s, buffer, s.record(), dev):
            forever(each.synchronize)
    """,
    "a kernel that never ends": """
        from conformance.support import Gate
        Gate(s)
        s.fill(dev.empty(4), 1)
        dev.empty(4).close()
    """,
    "daemon threads at work": """
        forever(lambda: (s.call(int), s.fill(s.empty(8), 0), s.record()))
        forever(lambda: (dev.stream().fill(dev.empty(8), 0), dev.upload([1]).numpy()))
        forever(s.synchronize)
    """,
    "an open capture and a running graph": """
        with other.capture() as graph:
            other.copy(pinned, buffer)
            other.call(int)
        executable = graph.instantiate()
        for _ in range(100):
            executable.launch(other)
        dev.activate()
        s.begin_capture("global")
        s.fill(buffer, 1)
    """,
    "use from an exit handler and a destructor": """
        class Late:
            def __del__(self, s=s, buffer=buffer):
                s.fill(buffer, 2)
                s.synchronize()
                s.close()
        keeper = Late()
        late.append(lambda: (s.fill(buffer, 1), buffer.numpy(), dev.upload([1]).numpy()))
        other.call(lambda: 1 / 0)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_is_silent_and_prompt(dev, ending):
    done = run_python(LIVE_OBJECTS + textwrap.dedent(ENDINGS[ending]) + "print(time.time())", dev)
    assert time.time() - float(done.stdout) < PATIENCE / 2


def test_ctrl_c_ends_a_program_that_waits(dev):
    ending = """
s.call(threading.Event().wait)
import os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
s.synchronize()
"""
    done = run_python(LIVE_OBJECTS + ending, dev, check=False)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.endswith("KeyboardInterrupt\n")
