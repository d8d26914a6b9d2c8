"""Devices and streams: the entry points of the hot paths. It knows no vendor."""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_GetPointer
from cpython.tuple cimport PyTuple_GET_SIZE
from libc.stdint cimport UINT64_MAX, uint32_t, uint64_t, uintptr_t

from rtcore._native._memory cimport (
    Allocator, Buffer, GraphArena, Memory, ScratchArena, Tags, allocate, backend_allocator, is_foreign_array,
    memory_info, plan_buffer, to_alignment, to_tags,
)
from rtcore._native._backend cimport (
    RT_EXECUTOR_CAPSULE, RT_HOST_DEVICE, RT_NOT_FOUND, RT_NOT_SUPPORTED, RT_OK, RT_SCHEDULE_MASK, rt_executor,
    rt_status_is_fatal, rt_stream_options,
)
from rtcore._native._base cimport (
    Backend, Capture, Disposer, Deadline, start_deadline, borrow_timeline, call_backend, hooks, in_callback,
    intercept, intercepting, new, open_timeline, process, start_threads, timeline_of, to_index,
)

import threading

from rtcore._errors import CaptureError, ClosedError

include "ops/arguments.pxi"
include "ops/kernel.pxi"
include "ops/transfer.pxi"
include "ops/event.pxi"
include "ops/callback.pxi"
include "ops/capture_log.pxi"
include "ops/graph.pxi"
include "ops/wait_points.pxi"

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)

# How long a call waits for earlier releases, whose thread may be held up by work that came later.
cdef double SYNCHRONIZE_FLUSH_SECONDS = 1.0
cdef double MEMORY_INFO_FLUSH_SECONDS = 0.05
cdef int NON_BLOCKING = 1
cdef object ZERO = 0


cdef inline Tags tags_of(object semantic, object key, object subkey):
    return None if semantic is None and key is None and subkey is None else to_tags(semantic, key, subkey)


cdef inline Memory obtain(
    object source, DeviceCore device, uint64_t nbytes, uint64_t alignment, Stream stream, Tags tags,
):
    if source is None or not nbytes:
        return allocate(device, 0, 0, source is not device.memory_source)
    return (<Allocator>source).obtain(device, nbytes, alignment, stream, tags)


cdef inline Capture capture_on(Timeline timeline):
    if timeline.exposed:
        timeline.device.check_usable()
        timeline.lock_if_open(NULL)  # finds out about another library's capture
        timeline.lock.release()
    return timeline.capture


cdef Buffer attach_captured(
    Buffer buffer, Timeline timeline, Capture capture, GraphArena arena, uint64_t alignment, Tags tags,
):
    """Ordinary memory that the graph owns. Memory nodes would limit a graph to one executable."""
    cdef DeviceCore device = timeline.device
    device.check_usable()
    if arena is None or not buffer.size:
        buffer.attach(obtain(device.memory_source, device, buffer.size, alignment, None, tags), 0)
    else:
        buffer.attach(arena.take(timeline, buffer.size, alignment, tags), 0)
    if not capture.ended:
        capture.hold(buffer.resource)
    return buffer


cdef inline Buffer label(Buffer buffer, object semantic, bint movable):
    if semantic is not None:
        (<Memory>buffer.resource).semantic = semantic
    (<Memory>buffer.resource).movable = movable
    return buffer


cdef Allocator check_allocator(DeviceCore device, object allocator, bint pinned):
    device.check_usable()
    if not isinstance(allocator, Allocator):
        raise TypeError(f"expected an rt.Allocator, not {type(allocator).__name__}")
    if (<Allocator>allocator).pinned != pinned:
        raise ValueError(
            "a pinned allocator is a pool or a tracker on top of the device's own pinned allocator"
            if pinned else "this allocator gives pinned host memory; set it as pinned_allocator"
        )
    if (<Allocator>allocator).device is not None:
        (<Allocator>allocator).bind(device)
    return allocator


cdef class Device(DeviceCore):

    def __init__(self, *arguments, **options):
        raise TypeError("devices come from rt.device()")

    def _open(self, Backend backend not None, int index) -> None:
        cdef rt_stream_options options = rt_stream_options(0, False, NULL)
        self.open(backend, index)
        self.internal = open_timeline(self, &options, None)
        (<Timeline>self.internal).owners += 1
        self.memory_source, self.pinned_source = backend_allocator(self, False), backend_allocator(self, True)
        start_threads(self)

    @property
    def allocator(self):
        """Where new buffers get their memory. Each returns it to the allocator that it came from."""
        return self.memory_source

    @allocator.setter
    def allocator(self, allocator) -> None:
        self.memory_source = check_allocator(self, allocator, False)

    @property
    def pinned_allocator(self):
        """Where `pinned` gets its memory: at first a pool."""
        return self.pinned_source

    @pinned_allocator.setter
    def pinned_allocator(self, allocator) -> None:
        self.pinned_source = check_allocator(self, allocator, True)

    @property
    def handle(self) -> int:
        """On CUDA, the CUdevice."""
        return self.info.handle

    @property
    def context(self) -> int:
        """On CUDA, the primary CUcontext."""
        return self.info.context

    @property
    def flags(self) -> int:
        """The context's flags. The low three bits are the schedule, numbered as in CUDA."""
        cdef uint32_t flags = 0
        self.check_usable()
        self.check(call_backend(self, self.table.device_get_flags, &flags), "report its flags")
        return flags

    @property
    def _schedule(self) -> int:
        return self.wait_schedule

    @_schedule.setter
    def _schedule(self, uint32_t schedule) -> None:
        cdef uint32_t flags = self.flags
        flags = flags & ~(<uint32_t>RT_SCHEDULE_MASK) | schedule
        self.check(call_backend(self, self.table.device_set_flags, flags), "set its schedule")
        self.wait_schedule = schedule

    @property
    def _is_host(self) -> bool:
        return self.traits & RT_HOST_DEVICE != 0

    def _describe(self) -> dict:
        return self.info

    def _push(self) -> None:
        self.check_usable()
        cdef int status = call_backend(self, self.table.device_push)
        self.check(RT_OK if status == RT_NOT_SUPPORTED else status, "become current")

    def _pop(self) -> None:
        if process.forked or self.table == NULL:
            return
        cdef int status = call_backend(self, self.table.device_pop)
        if status != RT_NOT_SUPPORTED and not rt_status_is_fatal(status):
            self.check(status, "stop being current")

    def _stream(self, type cls not None, priority, dispatcher, executor, bint runs_inline, bint permanent):
        """`executor` is a native executor's capsule, the thread count of a Python dispatcher, or None."""
        cdef Stream stream = cls.__new__(cls)
        cdef rt_stream_options options = rt_stream_options(
            max(-2**31, min(to_index(priority, "priority"), 2**31 - 1)), runs_inline, NULL)
        if PyCapsule_CheckExact(executor):
            options.executor = <rt_executor*>PyCapsule_GetPointer(executor, RT_EXECUTOR_CAPSULE)
        elif executor is not None:
            executor = DispatcherBridge(dispatcher, executor)
            options.executor = &(<DispatcherBridge>executor).executor
        cdef Timeline timeline = open_timeline(self, &options, executor)
        if type(executor) is DispatcherBridge:
            (<DispatcherBridge>executor).timeline = timeline
        timeline.permanent = permanent
        stream.own(timeline)
        stream.device, stream.priority, stream.dispatcher = self, options.priority, dispatcher
        stream.native_flags = NON_BLOCKING
        return stream

    def _wrap_stream(self, uintptr_t handle, stream_owner):
        cdef Stream stream = <Stream>new(hooks.stream)
        cdef Timeline timeline = None, known
        cdef uint32_t flags = NON_BLOCKING
        self.check_usable()
        cdef int status = call_backend(
            self, self.table.stream_inspect, <void*>handle, &stream.priority, &flags)
        if status != RT_NOT_FOUND and status != RT_NOT_SUPPORTED:
            self.check(status, "wrap a stream")
        # All wrappers of one stream share its bookkeeping.
        for known in tuple(self.timelines):
            if known.native == <void*>handle and known.owners and not (known.retired or known.detached):
                timeline = known
        if timeline is None:
            if status != RT_OK:
                raise ValueError(f"{handle:#x} is not a stream of {self.label}")
            timeline = borrow_timeline(self, <void*>handle, stream_owner)
        stream.own(timeline)
        stream.device, stream.stream_owner, stream.native_flags = self, stream_owner, flags
        timeline.wrappers += 1
        stream.wraps = True
        return stream

    def _load(self, program, bytes image not None):
        return load_module(self, program, image)

    def event(self, *, bint timing=True, bint blocking=False):
        """A new event. Waits on a `blocking` one sleep from the start, whatever the schedule."""
        return create_event(self, timing, blocking)

    def empty(
        self, shape, dtype="uint8", *, alignment=None, semantic=None, key=None, subkey=None,
        bint movable=False,
    ):
        """Uninitialised memory, ready for any stream. The tags are for a tracking allocator."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        cdef Memory memory = obtain(
            self.memory_source, self, buffer.size, to_alignment(alignment), None,
            tags_of(semantic, key, subkey),
        )
        return label(buffer.attach(memory, 0), semantic, movable)

    def pinned(self, shape, dtype="uint8", *, alignment=None, semantic=None, key=None, subkey=None):
        """Uninitialised page-locked host memory, which kernels can also read. `.array` views it."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        cdef Memory memory = obtain(
            self.pinned_source, self, buffer.size, to_alignment(alignment), None,
            tags_of(semantic, key, subkey),
        )
        return label(buffer.attach(memory, 0), semantic, False)

    def memory_info(self) -> tuple:
        """(free, total) in bytes."""
        cdef Deadline deadline
        self.check_usable()
        start_deadline(&deadline, None)
        (<Disposer>self.disposer).flush(&deadline, MEMORY_INFO_FLUSH_SECONDS)
        return memory_info(self)

    def synchronize(self, timeout=None) -> None:
        """Waits for all work queued through rtcore; with no timeout, then for other libraries' work too."""
        if process.observed and intercepting(self):
            return intercept("Device.synchronize", self, (timeout,), None)
        cdef Deadline deadline
        cdef Timeline timeline
        cdef int status
        start_deadline(&deadline, timeout)
        self.check_usable()
        refuse_if_capturing(self)
        waits = [(timeline, timeline.count_for_wait()) for timeline in tuple(self.timelines) if not timeline.destroyed]
        for timeline, count in waits:
            if not timeline.destroyed:
                timeline.wait(count, &deadline)
        if timeout is None:
            refuse_if_capturing(self)
            self.synchronizing += 1
            try:
                with nogil:
                    status = self.table.device_synchronize(self.native)
            finally:
                self.synchronizing -= 1
            self.check(RT_OK if status == RT_NOT_SUPPORTED else status, "finish queued work")
        (<Disposer>self.disposer).flush(&deadline, SYNCHRONIZE_FLUSH_SECONDS)
        for timeline, count in waits:
            timeline.report(count)
        while self.failed_timelines:
            (<Timeline>self.failed_timelines.popleft()).report(UINT64_MAX)


cdef int refuse_if_capturing(DeviceCore device) except -1:
    abandon_dropped()
    for timeline in tuple(device.timelines):
        if (<Timeline>timeline).capturing():
            raise CaptureError(
                f"{device.label} cannot be synchronised while one of its streams is capturing. End the "
                "capture first, or synchronise the other streams one by one."
            )
    return 0


cdef int close_wrapper(Stream stream) except -1:
    """The last wrapper is closing. A waiter or a graph may still own the timeline, but not the stream."""
    cdef Timeline timeline = <Timeline>stream.resource
    stream.wraps = False
    timeline.wrappers -= 1
    if timeline.wrappers or not timeline.borrowed:
        return 0
    if process.unusual and (process.forked or in_callback()) or process.exiting:
        return 0
    timeline.lock.acquire(NULL)
    try:
        return timeline.detach()
    finally:
        timeline.lock.release()


cdef object import_argument(Stream stream, object value):
    return hooks.import_array(value, stream, False) if is_foreign_array(value) else value


cdef class Stream(StreamCore):

    def __dealloc__(self):
        if self.wraps:
            (<Timeline>self.resource).wrappers -= 1

    @property
    def handle(self) -> int:
        """On CUDA, the CUstream. Once it is read, each operation checks for another library's capture."""
        cdef Timeline timeline = timeline_of(self)
        timeline.expose()
        return <uintptr_t>timeline.native

    @property
    def flags(self) -> int:
        """CU_STREAM_NON_BLOCKING, unless it is another library's stream."""
        timeline_of(self)
        return self.native_flags

    @property
    def capturing(self) -> bool:
        """Whether its work is being recorded into a graph, by rtcore or another library."""
        cdef Timeline timeline = timeline_of(self)
        if timeline.exposed:
            timeline.device.check_usable()
        return timeline.capturing()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None

    def _close(self) -> None:
        self.recording = self.stacks = None
        if self.wraps:
            close_wrapper(self)
        self.disown()
        self.stream_owner = None

    def empty(
        self, shape, dtype="uint8", *, alignment=None, semantic=None, key=None, subkey=None,
        bint movable=False,
    ):
        """Uninitialised memory that is allocated and freed in this stream's order."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        cdef uint64_t aligned = 0 if alignment is None else to_alignment(alignment)
        cdef Tags tags = tags_of(semantic, key, subkey)
        cdef Timeline timeline = timeline_of(self)
        cdef Capture capture = capture_on(timeline)
        if capture is None:
            buffer.attach(
                obtain(timeline.device.memory_source, timeline.device, buffer.size, aligned, self, tags), 0)
        else:
            attach_captured(buffer, timeline, capture, capture.temporaries, aligned, tags)
        return label(buffer, semantic, movable)

    def scratch(self, shape, dtype="uint8", *, alignment=None):
        """Workspace for work on this stream, from memory kept for this thread. Use it in a `with` block."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        cdef uint64_t aligned = 0 if alignment is None else to_alignment(alignment)
        cdef Timeline timeline = timeline_of(self)
        cdef Capture capture = capture_on(timeline)
        cdef GraphArena arena
        if capture is not None:
            arena = capture.temporaries or capture.scratch
            if arena is None and not capture.foreign:
                arena = GraphArena.__new__(GraphArena)
                arena.serve(capture, timeline)
                capture.scratch = arena
            attach_captured(buffer, timeline, capture, arena, aligned, to_tags("workspace", None, None))
            return label(buffer, "workspace", False)
        if not buffer.size:
            return self.empty(shape, dtype)
        if self.stacks is None:
            self.stacks = threading.local()
        stacks = self.stacks
        stack = getattr(stacks, "stack", None)
        if stack is None:
            stack = stacks.stack = ScratchArena.__new__(ScratchArena)
        timeline_of(self)
        return buffer.attach((<ScratchArena>stack).take(self, buffer.size, aligned), 0)

    @cython.binding(False)
    def copy(self, dst, src) -> None:
        """Queues a copy between buffers, host arrays or other libraries' arrays of equal size and dtype."""
        if type(dst) is not hooks.buffer and is_foreign_array(dst):
            dst = hooks.import_array(dst, self, True)
        if type(src) is not hooks.buffer and is_foreign_array(src):
            src = hooks.import_array(src, self, True)
        if process.observed and intercepting(self):
            return intercept("Stream.copy", self, (dst, src), None)
        copy(timeline_of(self), dst, src)
        if process.captures:
            add_to_log(self.resource, "Stream.copy", (dst, src))

    def fill(self, buffer, value) -> None:
        """Queues setting every element to `value`, converted to the buffer's dtype."""
        if is_foreign_array(buffer):
            buffer = hooks.import_array(buffer, self, False)
        if process.observed and intercepting(self):
            return intercept("Stream.fill", self, (buffer, value), None)
        fill(timeline_of(self), buffer, value)
        if process.captures:
            add_to_log(self.resource, "Stream.fill", (buffer,))

    def launch(self, kernel, grid, block, *args, shared=0) -> None:
        """Queues a kernel, with its arguments checked against its signature."""
        cdef Py_ssize_t foreign
        if process.observed and intercepting(self):
            args = tuple([import_argument(self, argument) for argument in args])
            return intercept("Stream.launch", self, (kernel, grid, block) + args, {"shared": shared})
        if shared is None:
            raise TypeError("shared must be an integer, not None")
        while True:
            foreign = launch_kernel(
                timeline_of(self), kernel, grid, block, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args),
                None if shared is ZERO else shared,
            )
            if not foreign:
                break
            args = (*args[:foreign - 1], import_argument(self, args[foreign - 1]), *args[foreign:])
        if process.captures:
            add_to_log(self.resource, "Stream.launch", args, kernel, grid)

    def call(self, fn, *args) -> None:
        """Queues `fn(*args)`. It must not call CUDA or rtcore. The next wait raises its exception."""
        if process.observed and intercepting(self):
            return intercept("Stream.call", self, (fn,) + args, None)
        call(timeline_of(self), fn, args)

    def parallel(self, fn, parallelism) -> None:
        """On a CPU stream, queues `fn(index, thread_id)` for each index below `parallelism`."""
        if process.observed and intercepting(self):
            return intercept("Stream.parallel", self, (fn, parallelism), None)
        parallel(timeline_of(self), fn, parallelism)

    def record(self, event=None):
        """Marks this point of the stream with `event`, or with a new event, and returns it."""
        if process.observed and intercepting(self):
            return intercept("Stream.record", self, (event,), None)
        cdef Timeline timeline = timeline_of(self)
        if event is None:
            event = create_event(timeline.device, True, False)
        elif type(event) is not hooks.event and not isinstance(event, Event):
            raise TypeError(f"record takes an event, not {type(event).__name__}")
        record_event(timeline, <Event>event)
        return event

    def wait(self, event_or_stream) -> None:
        """Makes later work on this stream wait for an event, or for all work now on another stream."""
        if process.observed and intercepting(self):
            return intercept("Stream.wait", self, (event_or_stream,), None)
        cdef Timeline other, timeline = timeline_of(self)
        cdef Event event
        if isinstance(event_or_stream, Event):
            event = <Event>event_or_stream
        elif isinstance(event_or_stream, Stream):
            other = (<Stream>event_or_stream).timeline()
            if other is timeline:
                return
            event = create_event(other.device, False, False)
            record_event(other, event)
        else:
            raise TypeError(f"wait takes an event or a stream, not {type(event_or_stream).__name__}")
        wait_for_event(timeline, event)

    def query(self) -> bool:
        """Whether all queued work is done."""
        if process.observed and intercepting(self):
            return intercept("Stream.query", self, (), None)
        cdef Timeline timeline = timeline_of(self)
        cdef bint done = timeline.reached(timeline.count_for_wait())
        timeline.collect()
        timeline.device.check_usable()
        if timeline.fault is not None:
            timeline.raise_fault()
        return done

    def synchronize(self, timeout=None) -> None:
        """Waits for all queued work, and raises the exception of a call that failed."""
        if process.observed and intercepting(self):
            return intercept("Stream.synchronize", self, (timeout,), None)
        cdef Deadline deadline
        cdef Timeline timeline = timeline_of(self)
        start_deadline(&deadline, timeout)
        cdef uint64_t count = timeline.count_for_wait()
        timeline.wait(count, &deadline)
        if timeline.has_unreported_error:
            timeline.report(count)
        if timeline.fault is not None:
            timeline.raise_fault()

    def _begin_capture(self, int mode, tuple keep not None, bint remember, temporaries):
        if process.observed and intercepting(self):
            return intercept("Stream._begin_capture", self, (mode, keep, remember, temporaries), None)
        recording = begin_capture(timeline_of(self), mode, keep, temporaries)
        if remember:
            self.recording = recording
        return recording

    def end_capture(self):
        """Ends the capture that `begin_capture` began on this stream, and returns its graph."""
        cdef Timeline timeline = timeline_of(self)
        cdef OpenCapture recording = self.recording
        if recording is None or recording.capture.ended:
            raise CaptureError(
                "This stream's capture was not begun by its begin_capture(), so it ends where it began."
                if timeline.capturing() else "This stream is not capturing."
            )
        try:
            return recording.finish()
        finally:
            if recording.capture.ended:
                self.recording = None


include "shortcuts.pxi"
