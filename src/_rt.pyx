"""Devices and streams: the entry points of the hot paths. It knows no vendor."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_GetPointer
from cpython.tuple cimport PyTuple_GET_SIZE
from libc.stdint cimport UINT64_MAX, uint32_t, uint64_t, uintptr_t

from rtcore cimport _callback, _kernel, _transfer
from rtcore._backend cimport (
    RT_EXECUTOR_CAPSULE, RT_HOST_DEVICE, RT_NOT_SUPPORTED, RT_OK, RT_SCHEDULE_MASK, rt_executor,
    rt_status_is_fatal, rt_stream_options,
)
from rtcore._buffer cimport Buffer, plan_buffer
from rtcore._callback cimport DispatcherBridge
from rtcore._device cimport Backend, to_index
from rtcore._event cimport Event, create_event, record, wait_for_event
from rtcore._graph cimport Recording, begin_capture
from rtcore._lifetime cimport Disposer, start_threads
from rtcore._memory cimport Memory, allocate, allocate_ordered, memory_info, to_alignment
from rtcore._process cimport process
from rtcore._timeline cimport open_timeline
from rtcore._waiting cimport Patience, begin_wait

from rtcore._errors import CaptureError, ClosedError

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object sequence)

# How long a call waits for earlier releases, whose thread may be held up by work that came later.
cdef double SYNCHRONIZE_FLUSH_SECONDS = 1.0
cdef double MEMORY_INFO_FLUSH_SECONDS = 0.05
cdef int NON_BLOCKING = 1
cdef object ZERO = 0


cdef inline Buffer label(Buffer buffer, object semantic):
    if semantic is not None:
        if not isinstance(semantic, str):
            raise TypeError(f"semantic must be a string, not {type(semantic).__name__}")
        (<Memory>buffer.resource).semantic = semantic
    return buffer


cdef class Device(DeviceCore):

    def __init__(self, *arguments, **options):
        raise TypeError("devices come from rt.device()")

    def _open(self, Backend backend not None, int index) -> None:
        cdef rt_stream_options options = rt_stream_options(0, False, NULL)
        self.open(backend, index)
        self.service = open_timeline(self, &options, None)
        (<Timeline>self.service).owners += 1
        start_threads(self)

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
        self.check(self.table.device_get_flags(self.native, &flags), "report its flags")
        return flags

    @property
    def _schedule(self) -> int:
        return self.wait_schedule

    @_schedule.setter
    def _schedule(self, uint32_t schedule) -> None:
        cdef uint32_t flags = self.flags
        flags = flags & ~(<uint32_t>RT_SCHEDULE_MASK) | schedule
        self.check(self.table.device_set_flags(self.native, flags), "set its schedule")
        self.wait_schedule = schedule

    @property
    def _is_host(self) -> bool:
        return self.traits & RT_HOST_DEVICE != 0

    def _describe(self) -> dict:
        return self.info

    def _push(self) -> None:
        self.check_usable()
        cdef int status = self.table.device_push(self.native)
        self.check(RT_OK if status == RT_NOT_SUPPORTED else status, "become current")

    def _pop(self) -> None:
        if process.forked or self.table == NULL:
            return
        cdef int status = self.table.device_pop(self.native)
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
        return stream

    def _load(self, program, bytes image not None):
        return _kernel.load_module(self, program, image)

    def event(self, *, bint timing=True, bint blocking=False):
        """A new event. Waits on a `blocking` one sleep from the start, whatever the schedule."""
        return create_event(self, timing, blocking)

    def empty(self, shape, dtype="uint8", *, alignment=None, semantic=None):
        """Uninitialised memory, ready for any stream."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        return label(buffer.attach(allocate(self, buffer.size, to_alignment(alignment), False), 0), semantic)

    def pinned(self, shape, dtype="uint8"):
        """Uninitialised page-locked host memory, which kernels can also read. `.array` views it."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        return buffer.attach(allocate(self, buffer.size, 0, True), 0)

    def memory_info(self) -> tuple:
        """(free, total) in bytes."""
        cdef Patience patience
        self.check_usable()
        begin_wait(&patience, None)
        (<Disposer>self.disposer).flush(&patience, MEMORY_INFO_FLUSH_SECONDS)
        return memory_info(self)

    def synchronize(self, timeout=None) -> None:
        """Waits for all work queued through rtcore; with no timeout, then for other libraries' work too."""
        cdef Patience patience
        cdef Timeline timeline
        cdef int status
        begin_wait(&patience, timeout)
        self.check_usable()
        refuse_if_capturing(self)
        waits = [(timeline, timeline.everything()) for timeline in tuple(self.timelines) if not timeline.gone]
        for timeline, count in waits:
            if not timeline.gone:
                timeline.wait(count, &patience)
        if timeout is None:
            refuse_if_capturing(self)
            self.synchronizing += 1
            try:
                with nogil:
                    status = self.table.device_synchronize(self.native)
            finally:
                self.synchronizing -= 1
            self.check(RT_OK if status == RT_NOT_SUPPORTED else status, "finish queued work")
        (<Disposer>self.disposer).flush(&patience, SYNCHRONIZE_FLUSH_SECONDS)
        for timeline, count in waits:
            timeline.report(count)
        while self.orphans:
            (<Timeline>self.orphans.popleft()).report(UINT64_MAX)


cdef int refuse_if_capturing(DeviceCore device) except -1:
    for timeline in tuple(device.timelines):
        if (<Timeline>timeline).capturing():
            raise CaptureError(
                f"{device.label} cannot be synchronised while one of its streams is capturing. End the "
                "capture first, or synchronise the other streams one by one."
            )
    return 0


cdef class Stream(Owner):

    cdef Timeline timeline(self):
        if self.resource is None:
            raise ClosedError("The stream is closed.")
        return <Timeline>self.resource

    @property
    def handle(self) -> int:
        """On CUDA, the CUstream. Once it is read, each operation checks for another library's capture."""
        cdef Timeline timeline = self.timeline()
        timeline.exposed = True
        return <uintptr_t>timeline.native

    @property
    def flags(self) -> int:
        """Always CU_STREAM_NON_BLOCKING."""
        self.timeline()
        return NON_BLOCKING

    @property
    def capturing(self) -> bool:
        cdef Timeline timeline = self.timeline()
        if timeline.exposed:
            timeline.device.check_usable()
        return timeline.capturing()

    @property
    def closed(self) -> bool:
        return self.resource is None

    def _close(self) -> None:
        self.recording = None
        self.disown()

    def empty(self, shape, dtype="uint8", *, alignment=None, semantic=None):
        """Uninitialised memory that is allocated and freed in this stream's order."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        cdef uint64_t aligned = 0 if alignment is None else to_alignment(alignment)
        return label(buffer.attach(allocate_ordered(self.timeline(), buffer.size, aligned), 0), semantic)

    def copy(self, dst, src) -> None:
        """Queues a copy between buffers or host arrays of equal size and dtype."""
        _transfer.copy(self.timeline(), dst, src)

    def fill(self, buffer, value) -> None:
        """Queues setting every element to `value`, converted to the buffer's dtype."""
        _transfer.fill(self.timeline(), buffer, value)

    def launch(self, kernel, grid, block, *args, shared=0) -> None:
        """Queues a kernel, with its arguments checked against its signature."""
        if shared is None:
            raise TypeError("shared must be an integer, not None")
        _kernel.launch(
            self.timeline(), kernel, grid, block, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args),
            None if shared is ZERO else shared,
        )

    def call(self, fn, *args) -> None:
        """Queues `fn(*args)`. It must not call CUDA or rtcore; the stream's next wait raises its exception."""
        _callback.call(self.timeline(), fn, args)

    def parallel(self, fn, parallelism) -> None:
        """On a CPU stream, queues `fn(index, thread_id)` for each index below `parallelism`."""
        _callback.parallel(self.timeline(), fn, parallelism)

    def record(self, event=None):
        """Marks this point of the stream with `event`, or with a new event, and returns it."""
        cdef Timeline timeline = self.timeline()
        if event is None:
            event = create_event(timeline.device, True, False)
        elif not isinstance(event, Event):
            raise TypeError(f"record takes an event, not {type(event).__name__}")
        record(timeline, <Event>event)
        return event

    def wait(self, event_or_stream) -> None:
        """Makes later work on this stream wait for an event, or for all work now on another stream."""
        cdef Timeline other, timeline = self.timeline()
        cdef Event event
        if isinstance(event_or_stream, Event):
            event = <Event>event_or_stream
        elif isinstance(event_or_stream, Stream):
            other = (<Stream>event_or_stream).timeline()
            if other is timeline:
                return
            event = create_event(other.device, False, False)
            record(other, event)
        else:
            raise TypeError(f"wait takes an event or a stream, not {type(event_or_stream).__name__}")
        wait_for_event(timeline, event)

    def query(self) -> bool:
        """Whether all queued work is done."""
        cdef Timeline timeline = self.timeline()
        cdef bint done = timeline.reached(timeline.everything())
        timeline.collect()
        timeline.device.check_usable()
        if timeline.fault is not None:
            timeline.raise_fault()
        return done

    def synchronize(self, timeout=None) -> None:
        """Waits for all queued work, and raises the exception of a call that failed."""
        cdef Patience patience
        cdef Timeline timeline = self.timeline()
        begin_wait(&patience, timeout)
        cdef uint64_t count = timeline.everything()
        timeline.wait(count, &patience)
        if timeline.troubled:
            timeline.report(count)
        if timeline.fault is not None:
            timeline.raise_fault()

    def _begin_capture(self, int mode, tuple keep not None, bint remember):
        recording = begin_capture(self.timeline(), mode, keep)
        if remember:
            self.recording = recording
        return recording

    def end_capture(self):
        """Ends the capture that `begin_capture` began on this stream, and returns its graph."""
        cdef Timeline timeline = self.timeline()
        cdef Recording recording = self.recording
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
