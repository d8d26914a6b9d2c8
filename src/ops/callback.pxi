"""Python that runs in stream order: `call`, `parallel`, and dispatchers written in Python."""

cimport cython
from libc.stdint cimport uint32_t

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK, rt_task
from rtcore._native._memory cimport Buffer
from rtcore._native._base cimport (
    MAX_DEFERRED_BYTES, DeviceCore, KeepAlive, enter_callback, held_bytes, keep_arrays, leave_callback, process,
    to_index,
)

import threading
from collections import deque

from numpy import ndarray

from rtcore._errors import ClosedError, UnsupportedError

cdef extern from "<unistd.h>" nogil:
    """
    // Before 3.14, a thread that wants the GIL while the interpreter exits is unwound, which a driver's
    // thread would not survive. This stops the unwinding here, and leaves the thread asleep.
    struct rt_exit_guard {
        bool returned = false;
        ~rt_exit_guard() { while (!returned) pause(); }
    };
    """
    cppclass rt_exit_guard:
        bint returned

cdef uint64_t MAX_PARALLELISM = 1 << 31


@cython.final
cdef class Callback:
    """A function to run on a stream. In a graph it runs many times, and on any stream."""

    cdef int expect_run(self, Timeline timeline) except -1:
        self.latest = (timeline, timeline.current)
        self.runs.append(self.latest)
        return 0

    cdef int cancel_run(self) except -1:
        if self.runs:
            self.runs.pop()
        return 0

    cdef int invoke(self, tuple arguments) except -1:
        if not self.calls_left:
            self.calls_left = self.calls_per_run
            while self.runs:
                self.run = self.runs.popleft()
                if (<Timeline>self.run[0]).fault is None:  # a stream that faulted skipped its run
                    break
        self.calls_left -= 1
        timeline, count = self.run
        enter_callback()
        try:
            self.function(*arguments)
        except BaseException as error:
            (<Timeline>timeline).fail_call(error, count)
        finally:
            leave_callback()
        if self.runs_once and self.arguments:
            # The operation keeps these too, and can let go of them during a capture.
            self.arguments = tuple([each for each in self.arguments if not is_host_array(each)])
        return 0


cdef bint is_host_array(object value) noexcept:
    return type(value) in (ndarray, bytes, bytearray, memoryview)


cdef void run_call(void* callback) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            (<Callback>callback).invoke((<Callback>callback).arguments)
    guard.returned = True


cdef void run_index(void* callback, uint64_t index, uint32_t thread_id) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            (<Callback>callback).invoke((index, thread_id))
    guard.returned = True


cdef int queue_callback(Timeline timeline, object function, tuple arguments, uint64_t parallelism) except -1:
    """`parallelism` is zero for a plain call."""
    cdef DeviceCore device = timeline.device
    cdef int status = RT_OK
    cdef Callback callback = Callback.__new__(Callback)
    if process.exiting and threading.current_thread() is threading.main_thread():
        raise ClosedError("The interpreter is exiting, and no longer runs stream callbacks.")
    if not device.traits & RT_HOST_DEVICE:
        process.gil_hazards += 1  # for good, as a graph can run it again at any time
    callback.function, callback.arguments, callback.runs = function, arguments, deque()
    callback.calls_per_run, callback.run = max(parallelism, <uint64_t>1), (timeline, 0)
    buffers = [argument for argument in arguments if isinstance(argument, Buffer)]
    # A buffer counts one byte: an allocation then waits for it, and weights do not stall later calls.
    arrays = [each for each in arguments if is_host_array(each)]
    cdef KeepAlive kept = keep_arrays(device, arrays, sum([held_bytes(each) for each in arrays]), callback)
    kept.nbytes += len(buffers)
    try:
        timeline.enter()
        try:
            for buffer in buffers:
                timeline.use((<Buffer>buffer).memory())
            if timeline.capture is None:
                # A callback may block for long, and a wait for an earlier buffer should not include it.
                timeline.fence()
                timeline.use(kept)
                callback.expect_run(timeline)
                callback.runs_once = True
            else:
                timeline.capture.objects.append(callback)
            with nogil:
                if parallelism:
                    status = device.table.parallel(
                        device.native, timeline.native, run_index, <void*>callback, parallelism)
                else:
                    status = device.table.call(device.native, timeline.native, run_call, <void*>callback)
        except BaseException:
            timeline.leave()
            raise
        timeline.finish(status, "queue a call")
    finally:
        kept.drop()
    if timeline.deferred_bytes > MAX_DEFERRED_BYTES:  # its own fences keep the usual trigger from firing
        timeline.checkpoint = 0
    return 0


cdef int call(Timeline timeline, object function, tuple arguments) except -1:
    if not callable(function):
        raise TypeError(f"call takes a function, not {type(function).__name__}")
    return queue_callback(timeline, function, arguments, 0)


cdef int parallel(Timeline timeline, object function, object parallelism) except -1:
    if not timeline.device.traits & RT_HOST_DEVICE:
        raise UnsupportedError(f"parallel() needs a CPU stream. On {timeline.device.label}, launch a kernel.")
    if not callable(function):
        raise TypeError(f"parallel takes a function, not {type(function).__name__}")
    parallelism = to_index(parallelism, "parallelism")
    if not 0 <= parallelism <= MAX_PARALLELISM:
        raise ValueError(f"parallelism must be 0 to {MAX_PARALLELISM}, not {parallelism}")
    if parallelism == 0:
        timeline.enter()
        return timeline.finish(RT_OK, "")
    return queue_callback(timeline, function, (), parallelism)


@cython.final
cdef class Task:
    """A stream's work as a dispatcher sees it. It is safe to call wrongly, twice or too late."""

    cdef rt_task task
    cdef void* argument
    cdef uint32_t threads
    cdef bytearray claimed
    cdef uint64_t unclaimed, running
    cdef object finished  # a lock, released when nothing is left to claim or running

    def __call__(self, index=0, thread_id=0):
        index, thread_id = to_index(index, "index"), to_index(thread_id, "thread_id")
        if self.claimed is None or not 0 <= index < len(self.claimed):
            raise ValueError(f"index {index} is not below the task's parallelism")
        if not 0 <= thread_id < self.threads:
            raise ValueError(f"thread_id {thread_id} is not below the dispatcher's {self.threads} threads")
        cdef uint64_t part = index
        cdef uint32_t thread = thread_id
        if self.claimed[part] or not self.unclaimed:
            raise RuntimeError("this task has run already, or was cancelled when its dispatcher failed")
        if process.exiting:
            return
        self.claimed[part] = 1
        self.unclaimed -= 1
        self.running += 1
        with nogil:
            self.task(self.argument, part, thread)
        self.running -= 1
        if not (self.running or self.unclaimed):
            self.finished.release()


cdef int dispatch(
    DispatcherBridge bridge, rt_task body, void* argument, uint64_t count, bint spread,
) except -1:
    cdef Task task = Task.__new__(Task)
    task.task, task.argument, task.threads = body, argument, bridge.executor.threads
    task.claimed, task.unclaimed, task.finished = bytearray(count), count, threading.Lock()
    task.finished.acquire()
    enter_callback()
    try:
        if spread:
            bridge.dispatcher.dispatch_parallel(task, count)
        else:
            bridge.dispatcher.dispatch(task)
        bridge.dispatcher.sync()
    except BaseException as error:
        bridge.timeline.fail_call(error, 0)
        task.unclaimed = 0
    finally:
        leave_callback()
    # `argument` dies when this returns, so not even Ctrl-C may cut the wait short.
    while task.running or task.unclaimed:
        try:
            task.finished.acquire()
        except BaseException as error:
            bridge.timeline.fail_call(error, 0)
            task.unclaimed = 0
    return 0


cdef void dispatch_one(void* bridge, rt_task body, void* argument) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            dispatch(<DispatcherBridge>bridge, body, argument, 1, False)
    guard.returned = True


cdef void dispatch_many(void* bridge, rt_task body, void* argument, uint64_t count) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            dispatch(<DispatcherBridge>bridge, body, argument, count, True)
    guard.returned = True


@cython.final
cdef class DispatcherBridge:
    """Shows a Python dispatcher to the backend as an executor."""

    def __cinit__(self, dispatcher, uint32_t threads):
        self.dispatcher = dispatcher
        self.executor = rt_executor(<void*>self, threads, dispatch_one, dispatch_many)
