"""Python that runs in stream order: `call` and `parallel`."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t

from rtcore._native._backend cimport RT_HOST_DEVICE, RT_OK
from rtcore._native._base cimport (
    DeviceCore, KeepAlive, Operation, StreamCore, Timeline, begin_operation, drop_owner, empty_operation,
    end_operation, enter_callback, held_bytes, keep_arrays, leave_callback, process, to_index, use,
)
from rtcore._native._memory cimport Buffer

import threading
from collections import deque
from functools import partial
from operator import index as to_int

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

    def __dealloc__(self):
        if self.token == NULL:
            return
        # After a device's fault all work counts as done, but the driver may still be about to make the call.
        self.token[0] = NULL
        if (<DeviceCore>self.device).fault is None:
            PyMem_Free(self.token)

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
                if (<Timeline>self.run[0]).errors.fault is None:  # a stream that faulted skipped its run
                    break
        self.calls_left -= 1
        timeline, count = self.run
        enter_callback()
        try:
            self.function(*arguments)
        except BaseException as error:
            (<Timeline>timeline).errors.add_call_error(error, count)
        finally:
            leave_callback()
        if self.runs_once and self.arguments:
            # The operation keeps these too, and can let go of them during a capture.
            self.arguments = tuple([each for each in self.arguments if not is_host_array(each)])
        return 0


cdef bint is_host_array(object value) noexcept:
    return type(value) in (ndarray, bytes, bytearray, memoryview)


cdef int invoke_if_alive(void* token, tuple arguments) except -1:
    """It keeps the callback meanwhile, since a fault elsewhere on the device releases all queued work."""
    cdef PyObject* target = (<PyObject**>token)[0]
    if target == NULL:
        return 0
    cdef Callback callback = <Callback>target
    if callback.runs is None:  # the cycle collector has cleared it
        return 0
    if arguments is None:
        arguments = callback.arguments
    callback.invoke(arguments)
    enter_callback()  # if these are the last references, what they free must not call the driver from here
    callback = arguments = None
    leave_callback()
    return 0


cdef void run_call(void* token) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            invoke_if_alive(token, None)
    guard.returned = True


cdef void run_index(void* token, uint64_t index, uint32_t thread_id) noexcept nogil:
    cdef rt_exit_guard guard
    if not process.exiting:
        with gil:
            invoke_if_alive(token, (index, thread_id))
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
    callback.device, callback.token = <void*>device, <PyObject**>PyMem_Malloc(sizeof(PyObject*))
    if callback.token == NULL:
        raise MemoryError()
    callback.token[0] = <PyObject*>callback
    callback.function, callback.arguments, callback.runs = function, arguments, deque()
    callback.calls_per_run, callback.run = max(parallelism, <uint64_t>1), (timeline, 0)
    buffers = [argument for argument in arguments if isinstance(argument, Buffer)]
    # A buffer counts one byte: an allocation then waits for it, and weights do not stall later calls.
    arrays = [each for each in arguments if is_host_array(each)]
    cdef KeepAlive kept = keep_arrays(device, arrays, sum([held_bytes(each) for each in arrays]), callback)
    kept.nbytes += len(buffers)
    try:
        begin_operation(timeline)
        try:
            for buffer in buffers:
                memory = (<Buffer>buffer).memory()
                use(timeline, <void*>memory)
            if timeline.capture is None:
                # A callback may block for long, and a wait for an earlier buffer should not include it.
                timeline.fence()
                use(timeline, <void*>kept)
                callback.expect_run(timeline)
                callback.runs_once = True
            else:
                timeline.capture.objects.append(callback)
            with nogil:
                if parallelism:
                    status = device.table.parallel(
                        device.native, timeline.native, run_index, callback.token, parallelism)
                else:
                    status = device.table.call(device.native, timeline.native, run_call, callback.token)
        finally:
            end_operation(timeline, status, "queue a call")
    finally:
        drop_owner(kept)
    return 0


cdef int call(StreamCore stream, object function, tuple arguments) except -1:
    if wants_record(stream):
        return perform_work(describe_call(stream, function, arguments))
    return queue_call(stream.timeline(), function, arguments)


cdef Operation describe_call(StreamCore stream, object function, tuple arguments):
    return Operation(
        "work", "Stream.call", lambda: queue_call(stream.timeline(), function, arguments),
        stream=stream, label=name_of(function), node="host",
        accesses=[describe_access(each, None, "") for each in arguments if isinstance(each, Buffer)],
    )


cdef int parallel(StreamCore stream, object function, object parallelism) except -1:
    if wants_record(stream):
        return perform_work(describe_parallel(stream, function, parallelism))
    return queue_parallel(stream.timeline(), function, parallelism)


cdef Operation describe_parallel(StreamCore stream, object function, object parallelism):
    return Operation(
        "work", "Stream.parallel", lambda: queue_parallel(stream.timeline(), function, parallelism),
        stream=stream, label=name_of(function), node="host",
        details=lambda: {"parallelism": to_int(parallelism)},
    )


cdef str name_of(object function):
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", None)
    return str(name) if isinstance(name, str) else type(function).__qualname__


cdef int queue_call(Timeline timeline, object function, tuple arguments) except -1:
    if not callable(function):
        raise TypeError(f"call takes a function, not {type(function).__name__}")
    return queue_callback(timeline, function, arguments, 0)


cdef int queue_parallel(Timeline timeline, object function, object parallelism) except -1:
    if not timeline.device.traits & RT_HOST_DEVICE:
        raise UnsupportedError(f"parallel() needs a CPU stream. On {timeline.device.label}, launch a kernel.")
    if not callable(function):
        raise TypeError(f"parallel takes a function, not {type(function).__name__}")
    parallelism = to_index(parallelism, "parallelism")
    if not 0 <= parallelism <= MAX_PARALLELISM:
        raise ValueError(f"parallelism must be 0 to {MAX_PARALLELISM}, not {parallelism}")
    if parallelism == 0:
        return empty_operation(timeline)
    return queue_callback(timeline, function, (), parallelism)
