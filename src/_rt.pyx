"""Devices and streams, which are the entry points of the hot paths. It knows no vendor.

The operations are compiled into this extension, so that a hot path is one function.
"""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_GetPointer
from libc.stdint cimport uint32_t, uintptr_t

from rtcore._native._backend cimport (
    RT_EXECUTOR_CAPSULE, RT_NOT_FOUND, RT_NOT_SUPPORTED, RT_OK, RT_SCHEDULE_MASK, rt_executor,
    rt_stream_options,
)
from rtcore._native._base cimport (
    OPEN, Backend, Deadline, StreamCore, Timeline, borrow_timeline, call_backend, hooks, new, open_timeline,
    own, start_deadline, timeline_of, to_index,
)
from rtcore._native._memory cimport AllocatingDevice, Buffer, memory_info, plan_buffer, to_alignment

import threading

from rtcore._errors import CaptureError

include "ops/accesses.pxi"
include "ops/capture_log.pxi"
include "ops/allocating.pxi"
include "ops/arguments.pxi"
include "ops/structs.pxi"
include "ops/marked_arguments.pxi"
include "ops/pointer_table.pxi"
include "ops/tensor_map.pxi"
include "ops/kernel.pxi"
include "ops/launch_shape.pxi"
include "ops/launch.pxi"
include "ops/prepared_launch.pxi"
include "ops/runs.pxi"
include "ops/operand.pxi"
include "ops/copy.pxi"
include "ops/copy_batch.pxi"
include "ops/fill.pxi"
include "ops/callback.pxi"
include "ops/dispatchers.pxi"
include "ops/event.pxi"
include "ops/graph.pxi"
include "ops/capture.pxi"
include "ops/executable.pxi"
include "ops/graph_parameters.pxi"
include "ops/waits.pxi"
include "ops/wait_points.pxi"

# How long it waits for earlier releases, whose thread may be held up by work that came later.
cdef double MEMORY_INFO_FLUSH_SECONDS = 0.05
cdef int NON_BLOCKING = 1


cdef class Device(AllocatingDevice):

    def __init__(self, *arguments, **options):
        raise TypeError("devices come from rt.device()")

    def _open(self, Backend backend not None, int index) -> None:
        self.open(backend, index)
        self.set_up_allocators()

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

    def _describe(self) -> dict:
        return self.info

    def _stream(self, type cls not None, priority, dispatcher, executor, bint runs_inline, bint is_default):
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
        timeline.is_default = is_default
        own(stream, timeline)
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
        for known in list(self.timelines):
            if known.native == <void*>handle and known.owners and known.phase == OPEN:
                timeline = known
        if timeline is None:
            if status != RT_OK:
                raise ValueError(f"{handle:#x} is not a stream of {self.label}")
            timeline = borrow_timeline(self, <void*>handle, stream_owner)
        stream.wrap(timeline)
        stream.device, stream.stream_owner, stream.native_flags = self, stream_owner, flags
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
        attach_memory(buffer, self, False, to_alignment(alignment), None, tags_of(semantic, key, subkey))
        return label(buffer, semantic, movable)

    def pinned(self, shape, dtype="uint8", *, alignment=None, semantic=None, key=None, subkey=None):
        """Uninitialised page-locked host memory, which kernels can also read. `.array` views it."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        attach_memory(buffer, self, True, to_alignment(alignment), None, tags_of(semantic, key, subkey))
        return label(buffer, semantic, False)

    def memory_info(self) -> tuple:
        """(free, total) in bytes."""
        cdef Deadline deadline
        self.check_usable()
        start_deadline(&deadline, None)
        self.disposer.flush(&deadline, MEMORY_INFO_FLUSH_SECONDS)
        return memory_info(self)

    def synchronize(self, timeout=None) -> None:
        """Waits for all work queued through rtcore; with no timeout, then for other libraries' work too."""
        synchronize_device(self, timeout)


cdef class Stream(StreamCore):
    """The public class gets quicker entries to the hottest methods from shortcuts.pxi."""

    @property
    def handle(self) -> int:
        """On CUDA, the CUstream. Once it is read, each operation checks for another library's capture."""
        cdef Timeline timeline = timeline_of(self)
        timeline.share()
        return <uintptr_t>timeline.native

    @property
    def flags(self) -> int:
        """CU_STREAM_NON_BLOCKING, unless it is another library's stream."""
        timeline_of(self)
        return self.native_flags

    def _close(self) -> None:
        self.recording = self.scratch_arenas = None
        self.unwrap()
        self.disown()
        self.stream_owner = None

    def empty(
        self, shape, dtype="uint8", *, alignment=None, semantic=None, key=None, subkey=None,
        bint movable=False,
    ):
        """Uninitialised memory that is allocated and freed in this stream's order."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        empty_on(self, buffer, to_alignment(alignment), tags_of(semantic, key, subkey))
        return label(buffer, semantic, movable)

    def scratch(self, shape, dtype="uint8", *, alignment=None):
        """Workspace for work on this stream, from memory kept for this thread. Use it in a `with` block."""
        cdef Buffer buffer = plan_buffer(shape, dtype)
        if self.scratch_arenas is None:
            self.scratch_arenas = threading.local()
        arenas = self.scratch_arenas
        return scratch_on(self, arenas, buffer, to_alignment(alignment))

    def copy(self, dst, src) -> None:
        """Queues a copy between buffers, host arrays or other libraries' arrays of equal size and dtype."""
        copy(self, dst, src)

    def fill(self, buffer, value) -> None:
        """Queues setting every element to `value`, converted to the buffer's dtype."""
        fill(self, buffer, value)

    def copy_many(self, pairs) -> None:
        """Queues a copy for each `(dst, src)`, as one operation. They have no order among themselves."""
        copy_many(self, pairs)

    def copy_rows(self, dst, dst_rows, src, src_rows, *, axis=0) -> None:
        """As `copy_many`, from index `src_rows[i]` of `src` to index `dst_rows[i]` of `dst`, along `axis`."""
        copy_rows(self, dst, dst_rows, src, src_rows, axis)

    def launch(
        self, kernel, grid, block, *args, shared=0, cluster=None, cooperative=False, pdl=False,
    ) -> None:
        """Queues a kernel, with its arguments checked against its signature."""
        cdef PyObject** arguments = PySequence_Fast_ITEMS(args)
        if cluster is None and cooperative is False and pdl is False:
            # `launch_shortcut` makes this same call, without building `args`.
            launch(self, kernel, grid, block, arguments, len(args), <PyObject*>shared)
        else:
            launch_prepared(
                self, kernel, grid, block, arguments, len(args), <PyObject*>shared, cluster, cooperative, pdl)

    def call(self, fn, *args) -> None:
        """Queues `fn(*args)`. It must not call CUDA or rtcore. The next wait raises its exception."""
        call(self, fn, args)

    def parallel(self, fn, parallelism) -> None:
        """On a CPU stream, queues `fn(index, thread_id)` for each index below `parallelism`."""
        parallel(self, fn, parallelism)

    def record(self, event=None):
        """Marks this point of the stream with `event`, or with a new event, and returns it."""
        return record(self, event)

    def wait(self, event_or_stream) -> None:
        """Makes later work on this stream wait for an event, or for all work now on another stream."""
        wait(self, event_or_stream)

    def query(self) -> bool:
        """Whether all queued work is done."""
        return stream_is_done(self)

    def synchronize(self, timeout=None) -> None:
        """Waits for all queued work, and raises the exception of a call that failed."""
        synchronize_stream(self, timeout)

    def _begin_capture(self, int mode, tuple keep not None, bint remember, temporaries):
        recording = begin_capture(self, mode, keep, temporaries)
        if remember:
            self.recording = recording
        return recording

    def end_capture(self):
        """Ends the capture that `begin_capture` began on this stream, and returns its graph."""
        cdef Timeline timeline = timeline_of(self)
        cdef CaptureGuard recording = self.recording
        if recording is None or recording.capture.ended:
            raise CaptureError(
                "This stream's capture was not begun by its begin_capture(), so it ends where it began."
                if timeline.capturing() else "This stream is not capturing."
            )
        try:
            return end_capture(recording)
        finally:
            if recording.capture.ended and self.recording is recording:
                self.recording = None


include "shortcuts.pxi"
