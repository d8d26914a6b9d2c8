"""Beginning and ending rtcore's own captures."""

cimport cython

from rtcore._native._backend cimport (
    RT_CAPTURE_RELAXED, RT_OK, RT_PYTHON_ERROR, rt_backend, rt_status_is_fatal,
)
from rtcore._native._base cimport (
    BORROWED, Capture, DeviceCore, Operation, StreamCore, Timeline, acquire, add_owner, check_caller,
    current_thread_id, drop_owner, hooks, in_callback, keep_until_called, new, own, perform, process,
    raise_if_faulted, release, stop_keeping,
)
from rtcore._native._memory cimport GraphArena, Temporaries

from rtcore._errors import CaptureError

cdef enum:
    CAPTURE_WRONG_THREAD = 908

cdef list dropped = []  # open captures whose last owner went in a stream callback


@cython.final
@cython.no_gc
cdef class OwnCapture(Capture):

    cdef int close(self) except -1:
        self.temporaries = self.scratch = self.log = None
        return Capture.close(self)


cdef CaptureGuard begin_capture(StreamCore stream, int mode, tuple owners, object temporaries):
    cdef list begun = []
    if not process.observed:
        return open_capture(stream.timeline(), mode, owners, temporaries)

    def run():
        begun.append(open_capture(stream.timeline(), mode, owners, temporaries))
        return begun[0]

    try:
        return perform(Operation("begin-capture", "Stream.begin_capture", run, stream=stream))
    except BaseException:
        # A signal handler can raise anywhere in an observer, and that must leave no capture open.
        if begun:
            abandon(begun[0])
        raise


cdef CaptureGuard open_capture(Timeline timeline, int mode, tuple owners, object temporaries):
    cdef DeviceCore device = timeline.device
    cdef OwnCapture capture = OwnCapture()
    cdef CaptureGuard recording = CaptureGuard.__new__(CaptureGuard)
    cdef int status
    device.check_usable()
    raise_if_faulted(timeline)
    if not (temporaries is None or isinstance(temporaries, Temporaries)):
        raise TypeError(f"temporaries must be an rt.Temporaries, not {type(temporaries).__name__}")
    cdef GraphArena arena = None if temporaries is None else (<Temporaries>temporaries).open()
    keep_owners(capture, owners)
    recording.graph = <Graph>new(hooks.graph)
    recording.graph.device, recording.graph.recording = device, True
    recording.thread = 0 if mode == RT_CAPTURE_RELAXED else current_thread_id()
    recording.graph._capture_log = capture.log = CaptureLog.__new__(CaptureLog)
    capture.log.entries = []
    add_owner(timeline)
    try:
        timeline.lock_if_open()
        try:
            status = begin_in_backend(capture, timeline, arena, mode)
        finally:
            release(timeline.lock)
    finally:
        drop_owner(timeline)
    device.check(status, "begin a capture")
    recording.capture = capture
    return recording


cdef int begin_in_backend(OwnCapture capture, Timeline timeline, GraphArena arena, int mode) except -1:
    """The caller has locked the stream. Returns the status."""
    cdef int status = RT_PYTHON_ERROR
    if timeline.capture is not None:
        raise CaptureError("The stream is capturing already. End that capture first.")
    timeline.fence()  # none can be recorded until the capture ends
    capture.open(timeline)
    try:
        if arena is not None:
            arena.serve(capture, timeline)
            capture.temporaries = arena
        with nogil:
            status = timeline.device.table.capture_begin(timeline.device.native, timeline.native, mode)
    finally:
        if status != RT_OK:
            capture.close()
    return status


cdef bint is_open_in_backend(rt_backend* table, void* device, void* stream) except -1 nogil:
    cdef int active = False
    cdef uint64_t id
    return table.capture_find(device, stream, &active, &id) == RT_OK and active != 0


cdef int end_in_backend(rt_backend* table, void* device, void* stream, void** graph) except? -1 nogil:
    """Tries again if a failure left the capture open, where it would swallow the stream's later work."""
    cdef int status = table.capture_end(device, stream, graph)
    if status == RT_OK or rt_status_is_fatal(status) or not is_open_in_backend(table, device, stream):
        return status
    return table.capture_end(device, stream, graph)


@cython.final
@cython.no_gc
cdef class CaptureGuard:
    """The right to end a capture. If it is dropped, the capture is abandoned."""

    def __dealloc__(self):
        cdef CaptureGuard replacement
        if self.capture is None or self.capture.ended or process.exiting:
            return
        if not in_callback():
            abandon(self)
            return
        replacement = CaptureGuard.__new__(CaptureGuard)
        replacement.capture, replacement.graph = self.capture, self.graph
        dropped.append(replacement)
        stop_keeping(keep_until_called(DeferredAbandon.__new__(DeferredAbandon)))

    cdef int end(self, void** graph) except -1:
        """Ends the capture with no operation under way on any of its streams, and returns the status."""
        cdef Capture capture = self.capture
        cdef Timeline member, origin
        cdef int status = RT_OK
        cdef bint is_stuck
        cdef list locked = []
        try:
            while len(locked) < len(capture.members):
                member = capture.members[len(locked)]
                acquire(member.lock)
                locked.append(member)
            if capture.ended:
                raise CaptureError("The capture has ended already.")
            origin = locked[0]
            capture.ended = True
            try:
                with nogil:
                    status = end_in_backend(origin.device.table, origin.device.native, origin.native, graph)
                    is_stuck = status == CAPTURE_WRONG_THREAD and is_open_in_backend(
                        origin.device.table, origin.device.native, origin.native)
                if is_stuck and origin.origin != BORROWED:
                    origin.detach_in_capture()
            finally:
                capture.close()
        finally:
            for member in locked:
                release(member.lock)
        return status

    def finish(self):
        return end_capture(self)

    def abandon(self) -> None:
        abandon(self)


cdef Graph end_capture(CaptureGuard recording):
    if not process.observed:
        return finish_capture(recording)
    return perform(Operation(
        "end-capture", "Stream.end_capture", lambda: finish_capture(recording), subjects=(recording,)))


cdef Graph finish_capture(CaptureGuard recording):
    cdef void* native = NULL
    cdef Capture capture = recording.capture
    cdef Graph graph = recording.graph
    cdef DeviceCore device = graph.device
    check_caller()
    if recording.thread and recording.thread != current_thread_id():
        raise CaptureError(
            "A capture must end on the thread that began it, unless its mode is 'relaxed'.")
    cdef int status = recording.end(&native)
    cdef bint wanted = graph.recording
    error = device.error(status, "end a capture") if status != RT_OK else None
    graph.recording = False
    holds, objects, capture.holds, capture.objects = capture.holds, capture.objects, {}, []
    variables, (<OwnCapture>capture).variables = (<OwnCapture>capture).variables, None
    if error is not None:
        raise error
    graph.variables = variables
    own(graph, wrap_handle(device, native, False))
    graph.holds, graph.objects = list(holds.values()), tuple(objects)
    if not wanted:
        graph.close()
    return graph


@cython.final
@cython.no_gc
cdef class DeferredAbandon:
    """Dies on the reaper's thread, which may call the backend where a stream callback may not."""

    def __dealloc__(self):
        abandon_dropped()


cdef int abandon_dropped() except -1:
    while dropped:
        abandon(dropped.pop())
    return 0


cdef int abandon(CaptureGuard recording) except -1:
    cdef void* native = NULL
    cdef GraphHandle handle
    cdef Capture capture = recording.capture
    if capture.ended or process.forked:
        return 0
    # An unjoined or invalidated capture fails to end, which is as good.
    cdef int status = recording.end(&native)
    if status == RT_OK and native != NULL:
        handle = wrap_handle(recording.graph.device, native, False)
        add_owner(handle)
        drop_owner(handle)
    recording.graph.recording = False
    capture.holds, capture.objects, (<OwnCapture>capture).variables = {}, [], None
    return 0
