"""A signal handler's exception always arrives, and leaves nothing behind. A handler can call rtcore."""

import contextlib
import functools
import inspect
import os
import threading

import numpy as np
import pytest
from hardening.interrupts import Interrupter, run_with_handler, some_points
from hardening.specimens import QUICK, Specimens, is_required, parameters_of, public, public_classes

import rtcore as rt
from conformance.support import eventually, isolated
from rtcore import bench, pjrt

MODULES = (rt, bench, pjrt)


class Cases:
    """Each case prepares, yields the call that is interrupted, and then checks its own objects."""

    def __init__(self, dev):
        self.dev, self.stream, self.buffer = dev, dev.stream(), dev.empty(4)
        self.specimens = Specimens(dev)
        self.make = self.specimens.make

    def block(self, manager, body=lambda: None):
        """Its check fails if the stream is left capturing."""

        def call():
            with manager():
                body()

        yield call
        assert not self.stream.capturing, "a capture is open"

    def closing(self, make):
        specimen, entered = make(), []

        def call():
            with specimen:
                entered.append(True)

        yield call
        assert specimen.closed or not entered, "the block did not close it"
        specimen.close()

    def constructor(self, cls):
        if cls in self.specimens._makers:
            yield self.specimens._makers[cls]
        else:
            names = [each.name for each in parameters_of(cls.__name__, cls) if is_required(each)]
            yield functools.partial(
                cls, **{name: self.specimens.argument(cls.__name__, name) for name in names}
            )

    def pipeline(self):
        row = rt.Row(4, "f4")
        layout = {"inputs": {"x": row}, "outputs": {"y": row}, "buckets": (1,)}
        return rt.Pipeline(self.dev, lambda s, n, x, y: s.copy(y, x), **layout)

    def paused(self):
        with self.pipeline() as pipe:
            yield from self.block(pipe.paused)
            pipe.run(x=np.ones((1, 4), "f4"))  # it raises if this thread's pause still holds

    def locked(self):
        buffer = self.dev.empty(4, movable=True)
        yield from self.block(buffer.locked)
        with contextlib.suppress(rt.Error):
            raise AssertionError(f"it is still locked, at {buffer.ptr and 'its address'}")

    def scope(self):
        tracker = self.make(rt.TrackingAllocator)
        yield from self.block(lambda: tracker.scope("key"))
        tracker.free(tracker.allocate(16, 16, None), 16, None)
        assert not tracker.keys(), "the key still holds"

    def fill(self):
        self.stream.fill(self.buffer, 1)

    def work(self):
        """Also drops an event and an executable, which observers refer to weakly."""
        with self.stream.capture() as graph:
            self.fill()
        graph.instantiate().launch(self.stream)
        self.stream.record().synchronize()

    def observed_capture(self, observer):
        with observer:
            yield from self.block(self.stream.capture, self.fill)

    def stacked(self):
        @rt.check_races()
        def call():
            with self.dev, self.stream, self.stream.capture():
                self.fill()

        yield call

    def call(self, function):
        yield function

    def context_managers(self):
        case, trace = functools.partial, functools.partial(rt.trace, os.devnull, timeout=0)
        closing = (rt.Buffer, rt.GraphRunner, rt.Temporaries, pjrt.Array, pjrt.Client, pjrt.Executable)
        return {
            **{name_of(cls): case(self.closing, case(self.make, cls)) for cls in closing},
            "rtcore.Buffer.locked": self.locked,
            "rtcore.Device": case(self.block, lambda: self.dev),
            "rtcore.Pipeline": case(self.closing, self.pipeline),
            "a pause": self.paused,
            "rtcore.Stream": case(self.block, lambda: self.stream),
            "rtcore.Stream.capture": case(self.block, self.stream.capture, self.fill),
            "rtcore.Timer": case(self.block, self.stream.timer),
            "rtcore.TrackingAllocator.scope": self.scope,
            "rtcore.check_kernels": case(self.block, rt.check_kernels, self.work),
            "rtcore.check_races": case(self.block, rt.check_races, self.work),
            "rtcore.trace": case(self.block, trace, self.work),
            "a checked capture": lambda: self.observed_capture(rt.check_races()),
            "a traced capture": lambda: self.observed_capture(trace()),
            "several at once": self.stacked,
        }

    def constructors(self):
        classes = [cls for cls in public_classes(*MODULES) if not issubclass(cls, BaseException)]
        suite, gated = self.make(bench.Suite), QUICK | {"gate": True, "calls": 1}
        lent = self.dev.stream()
        others = {
            "rtcore.Pipeline": self.pipeline,
            "Device.upload": lambda: self.dev.upload(np.ones(4)),
            "Device.wrap": lambda: self.dev.wrap(self.buffer.ptr, 4, "u1", owner=np.ones(4)),
            "Device.wrap_stream": lambda: self.dev.wrap_stream(lent),
            "Device.zeros": lambda: self.dev.zeros(4),
            "from_dlpack": lambda: rt.from_dlpack(self.buffer),
            "bench.measure": lambda: bench.measure(lambda s: s.fill(self.buffer, 1), **gated),
            "bench.Suite.run": lambda: suite.run(table=False, progress=False, calls=1),
        }
        return {
            **{name_of(cls): functools.partial(self.constructor, cls) for cls in classes},
            **{name: functools.partial(self.call, function) for name, function in others.items()},
        }


def name_of(cls):
    return f"{cls.__module__}.{cls.__name__}"


def is_made_from_a_generator(thing):
    return hasattr(thing, "__wrapped__") and inspect.isgeneratorfunction(thing.__wrapped__)


def test_every_public_context_manager_has_a_case(cpu):
    things = {name: thing for module in MODULES for name, thing in public(module).items()}
    found = {name for name, thing in things.items() if hasattr(thing, "__exit__")}
    for cls in public_classes(*MODULES):
        things |= {f"{name_of(cls)}.{name}": getattr(cls, name, None) for name in dir(cls)}
    found |= {name for name, thing in things.items() if is_made_from_a_generator(thing)}
    assert found == {name for name in Cases(cpu).context_managers() if name.startswith("rtcore.")}


def interrupt_each(dev, cases, most):
    os.environ["RTCORE_DEVICE"] = str(dev)
    interrupter = Interrupter(dev)
    for name, case in cases.items():
        if dev.kind == "cpu" or ".pjrt." not in name:
            interrupter.at_each_point(name, case, most)
            interrupter.at_random_moments(name, case, most // 4)
    interrupter.check()
    assert interrupter.interrupts > 10 * len(cases)


@isolated
def test_context_managers(dev):
    interrupt_each(dev, Cases(dev).context_managers(), 100)


@isolated
def test_constructors(dev, tmp_path):
    os.chdir(tmp_path)
    interrupt_each(dev, Cases(dev).constructors(), 32)


@isolated
def test_opening_a_device(_device_kind):
    rt.device_counts()
    for point in range(10_000):
        error, _ = run_with_handler(lambda: rt.device(_device_kind), lambda: 1 / 0, point=point)
        if error is None:
            break
        assert isinstance(error, ZeroDivisionError)
    dev = rt.device(_device_kind)
    assert point > 10 and dev.upload([1, 2]).numpy().tolist() == [1, 2]
    assert not isinstance(dev.pinned_allocator.upstream, rt.PoolAllocator)
    names = [thread.name for thread in threading.enumerate() if thread.is_alive()]
    assert len(set(names)) == len(threading.enumerate())


def reenter_at_each_point(make, use, handle):
    specimen = make()
    _, count = run_with_handler(lambda: use(specimen), None)
    for point in some_points(count, 60, 0):
        specimen = make()
        error, _ = run_with_handler(
            functools.partial(use, specimen), functools.partial(handle, specimen), point=point
        )
        assert error is None or isinstance(error, rt.ClosedError), repr(error)
        specimen.close()


@isolated
def test_a_handler_can_close_a_pipeline_in_any_call(dev):
    make = Cases(dev).pipeline
    for use in (rt.Pipeline.close, rt.Pipeline.stats, lambda pipe: pipe.run(x=np.ones((3, 4), "f4"))):
        reenter_at_each_point(make, use, rt.Pipeline.close)


@isolated
def test_a_handler_can_queue_work_in_the_middle_of_a_tracer_and_a_checker(dev):
    ours, theirs = Cases(dev), Cases(dev)

    def observed(cases):
        with rt.trace(os.devnull, timeout=0), rt.check_races(), cases.stream:
            cases.fill()
            cases.stream.synchronize()

    call, handle = functools.partial(observed, ours), functools.partial(observed, theirs)
    for point in some_points(run_with_handler(call, None)[1], 200, 0):
        assert run_with_handler(call, handle, point=point)[0] is None
        assert not rt._native._base.is_observed() and rt.current_stream() is not ours.stream


@isolated
def test_a_handler_can_use_a_dispatcher_in_any_call():
    def use(dispatcher):
        seen = []
        dispatcher.dispatch_parallel(lambda index, _: seen.append(index), 2)
        dispatcher.sync()
        dispatcher.close()
        eventually(lambda: sorted(seen) == [0, 1])

    def threads():
        return len(os.listdir("/proc/self/task"))

    before = threads()
    reenter_at_each_point(lambda: rt.ThreadDispatcher(2), use, use)
    for point in range(60):
        dispatcher = rt.ThreadDispatcher(2)
        run_with_handler(functools.partial(use, dispatcher), lambda: 1 / 0, point=point)
        use(dispatcher)
    eventually(lambda: threads() <= before)


def test_context_managers_work_as_decorators_and_in_a_stack(dev):
    stream = dev.stream()

    @stream.capture()
    def decorated(value):
        """Its docstring."""
        return value, stream.capturing

    assert (decorated(1), decorated(2), decorated.__doc__) == ((1, True), (2, True), "Its docstring.")
    with contextlib.ExitStack() as stack:
        for manager in (dev, stream, rt.check_races(), stream.capture()):
            graph = stack.enter_context(manager)
    assert graph.nodes == []
    for error in (StopIteration(), RuntimeError(), GeneratorExit()):
        with pytest.raises(type(error)) as caught, stream.capture():
            raise error
        assert caught.value is error and not stream.capturing
    with (manager := stream.capture()), pytest.raises(RuntimeError, match="new one"), manager:
        pass
