"""Captures, graphs and executables."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from rtcore._native._backend cimport (
    RT_CAPTURE_RELAXED, RT_NOT_SUPPORTED, RT_OK, rt_backend, rt_graph_refusal, rt_graph_visitor,
    rt_status_is_fatal,
)
from rtcore._native._base cimport (
    DeviceCore, Fence, Hold, KeepAlive, Deadline, start_deadline, call_backend, capture_is_open, captures_ended,
    check_caller, hooks, drop, enter, finish, release, hold, in_callback, intercept, intercepting, keep_alive,
    keep_until_called, sleep_or_raise, new, process, pthread_self, stop_keeping, to_index, use,
)
from rtcore._native._memory cimport GraphArena, Temporaries

from rtcore._errors import CaptureError, ClosedError, Error

cdef int LOWEST_HANDLE = 4096
cdef list dropped = []  # open captures whose last owner went in a stream callback


cdef inline Timeline checked_timeline_of(object stream):
    if type(stream) is not hooks.stream and not isinstance(stream, hooks.stream):
        raise TypeError(f"expected a stream, not {type(stream).__name__}")
    if (<Owner>stream).resource is None:
        raise ClosedError("The stream is closed.")
    return <Timeline>(<Owner>stream).resource


@cython.no_gc
cdef class GraphHandle(Resource):

    cdef int take(self) except -1:
        self.owners += 1
        try:
            self.lock.acquire(NULL)
        except BaseException:
            self.drop()
            raise
        return 0

    cdef void give(self) noexcept:
        self.lock.release()
        self.drop()

    cdef int dispose(self) except -1:
        # Destroying a graph waits for no work, so it is not worth waking a thread.
        if capture_is_open() or in_callback():
            return Resource.dispose(self)
        self.destroy_now()
        return 0

    cdef int destroy(self) except -1:
        cdef int status
        if self.borrowed:
            return RT_OK
        with nogil:
            if self.is_executable:
                status = self.device.table.executable_destroy(self.device.native, self.native)
            else:
                status = self.device.table.graph_destroy(self.device.native, self.native)
        return status


cdef GraphHandle wrap_handle(DeviceCore device, void* native, bint is_executable):
    cdef GraphHandle handle = GraphHandle.__new__(GraphHandle)
    handle.device, handle.native, handle.is_executable = device, native, is_executable
    handle.lock = FairLock.__new__(FairLock)
    return handle


cdef int keep_owners(Capture capture, tuple owners) except -1:
    """Holds what rtcore's own objects own, so that closing one of them takes nothing from the graph."""
    for owner in owners:
        if isinstance(owner, Owner):
            if (<Owner>owner).resource is None:
                raise ClosedError(f"keep names a closed {type(owner).__name__}.")
            capture.hold((<Owner>owner).resource)
        if isinstance(owner, Graph):
            keep_owners(capture, tuple((<Graph>owner).holds) + (<Graph>owner).objects)
        elif type(owner) is not Hold:
            capture.objects.append(owner)
    return 0


def adopt(DeviceCore device not None, handle, tuple owners not None):
    """A copy of another library's graph; where the backend cannot copy it, the graph itself, borrowed."""
    cdef Capture contents = Capture()
    cdef Graph graph = <Graph>new(hooks.graph)
    cdef void* clone = NULL
    cdef int status
    handle = to_index(handle, "handle")
    if not LOWEST_HANDLE <= handle < 2**64:
        raise ValueError(f"{handle} is not the handle of a graph")
    cdef void* native = <void*><uintptr_t>handle
    device.check_usable()
    keep_owners(contents, owners)
    with nogil:
        status = device.table.graph_clone(device.native, native, &clone)
    if status != RT_NOT_SUPPORTED:
        device.check(status, "adopt a graph")
    graph.own(wrap_handle(device, native if clone == NULL else clone, False))
    (<GraphHandle>graph.resource).borrowed = clone == NULL
    graph.device, graph.holds, graph.objects = device, list(contents.holds.values()), tuple(contents.objects)
    graph._capture_log = None
    return graph


cdef OpenCapture begin_capture(Timeline timeline, int mode, tuple owners, object temporaries):
    cdef Deadline deadline
    cdef DeviceCore device = timeline.device
    cdef Capture capture = Capture()
    cdef OpenCapture recording = OpenCapture.__new__(OpenCapture)
    cdef int status = RT_OK
    device.check_usable()
    if timeline.fault is not None:
        timeline.raise_fault()
    if not (temporaries is None or isinstance(temporaries, Temporaries)):
        raise TypeError(f"temporaries must be an rt.Temporaries, not {type(temporaries).__name__}")
    cdef GraphArena arena = None if temporaries is None else (<Temporaries>temporaries).open()
    keep_owners(capture, owners)
    recording.graph = <Graph>new(hooks.graph)
    recording.graph.device, recording.graph.recording = device, True
    recording.thread = 0 if mode == RT_CAPTURE_RELAXED else pthread_self()
    timeline.lock_if_open(NULL)
    timeline.owners += 1
    try:
        if timeline.capture is not None:
            raise CaptureError("The stream is capturing already. End that capture first.")
        timeline.fence()  # none can be recorded until the capture ends
        start_deadline(&deadline, None)
        timeline.wait_for_readers()
        while device.synchronizing:  # that wait would invalidate the capture
            sleep_or_raise(&deadline)
            timeline.wait_for_readers()
        if arena is not None:
            arena.serve(capture, timeline)
            capture.temporaries = arena
        capture.add_member(timeline)
        recording.graph._capture_log = begin_log(capture)
        process.captures += 1
        status = -1
        try:
            with nogil:
                status = device.table.capture_begin(device.native, timeline.native, mode)
        finally:
            if status != RT_OK:
                close_capture(capture)
    finally:
        timeline.lock.release()
        timeline.drop()
    device.check(status, "begin a capture")
    recording.capture = capture
    return recording


cdef int end_in_backend(rt_backend* table, void* device, void* stream, void** graph) except? -1 nogil:
    """Tries again if a failure left the capture open, where it would swallow the stream's later work."""
    cdef int active = False, status = table.capture_end(device, stream, graph)
    cdef uint64_t id
    if status == RT_OK or rt_status_is_fatal(status):
        return status
    if table.capture_find(device, stream, &active, &id) == RT_OK and active:
        return table.capture_end(device, stream, graph)
    return status


cdef int close_capture(Capture capture) except -1:
    cdef Timeline member
    capture.ended = True
    capture.temporaries = capture.scratch = None
    end_log(capture)
    members, capture.members = capture.members, []
    for member in members:
        member.capture = None
    process.captures -= 1
    if not process.captures:
        captures_ended()
    for member in members:
        member.drop()
    return 0


@cython.final
@cython.no_gc
cdef class OpenCapture:
    """The right to end a capture. If it is dropped, the capture is abandoned."""

    def __dealloc__(self):
        cdef OpenCapture replacement
        if self.capture is None or self.capture.ended or process.exiting:
            return
        if not in_callback():
            abandon(self)
            return
        replacement = OpenCapture.__new__(OpenCapture)
        replacement.capture, replacement.graph = self.capture, self.graph
        dropped.append(replacement)
        stop_keeping(keep_until_called(DeferredAbandon.__new__(DeferredAbandon)))

    cdef int end(self, void** graph) except -1:
        """Ends the capture with no operation under way on any of its streams, and returns the status."""
        cdef Capture capture = self.capture
        cdef Timeline member, origin
        cdef int status = RT_OK
        cdef list locked = []
        try:
            while len(locked) < len(capture.members):
                member = capture.members[len(locked)]
                member.lock.acquire(NULL)
                locked.append(member)
            if capture.ended:
                raise CaptureError("The capture has ended already.")
            origin = locked[0]
            capture.ended = True
            try:
                with nogil:
                    status = end_in_backend(origin.device.table, origin.device.native, origin.native, graph)
            finally:
                close_capture(capture)
        finally:
            for member in locked:
                member.lock.release()
        return status

    def finish(self):
        if process.observed and intercepting(self):
            return intercept("OpenCapture.finish", self, (), None)
        cdef void* native = NULL
        cdef Capture capture = self.capture
        cdef Graph graph = self.graph
        cdef DeviceCore device = graph.device
        check_caller()
        if self.thread and self.thread != pthread_self():
            raise CaptureError(
                "A capture must end on the thread that began it, unless its mode is 'relaxed'.")
        cdef int status = self.end(&native)
        cdef bint wanted = graph.recording
        error = device.error(status, "end a capture") if status != RT_OK else None
        graph.recording = False
        holds, objects, capture.holds, capture.objects = capture.holds, capture.objects, {}, []
        if error is not None:
            raise error
        graph.own(wrap_handle(device, native, False))
        graph.holds, graph.objects = list(holds.values()), tuple(objects)
        if not wanted:
            graph.close()
        return graph

    def abandon(self) -> None:
        if process.observed and intercepting(self):
            return intercept("OpenCapture.abandon", self, (), None)
        abandon(self)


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


cdef int abandon(OpenCapture recording) except -1:
    cdef void* native = NULL
    cdef GraphHandle handle
    cdef Capture capture = recording.capture
    if capture.ended or process.forked:
        return 0
    # An unjoined or invalidated capture fails to end, which is as good.
    cdef int status = recording.end(&native)
    if status == RT_OK and native != NULL:
        handle = wrap_handle(recording.graph.device, native, False)
        handle.owners = 1
        handle.drop()
    recording.graph.recording = False
    capture.holds, capture.objects = {}, []
    return 0


cdef int add_node(void* found, void* node, int kind, void* function) except -1 with gil:
    (<tuple>found)[0].append((<uintptr_t>node, kind, <uintptr_t>function))
    return RT_OK


cdef int add_edge(void* found, void* source, void* target) except -1 with gil:
    (<tuple>found)[1].append((<uintptr_t>source, <uintptr_t>target))
    return RT_OK


cdef object refusal_error(Graph graph, object error, rt_graph_refusal* refusal):
    reason = None if refusal.reason == NULL else refusal.reason.decode("utf-8", "replace")
    try:
        return graph._refusal(error, <uintptr_t>refusal.node, reason)
    except Error:
        return error  # the graph could not be read either


cdef class Graph(Owner):

    cdef GraphHandle open(self):
        if self.recording:
            raise CaptureError("The graph is still being captured. Use it after the `with` block.")
        if self.resource is None:
            raise ClosedError("The graph is closed, or its capture failed.")
        return <GraphHandle>self.resource

    cdef tuple describe(self, GraphHandle handle):
        found = ([], [])
        cdef rt_graph_visitor visitor = rt_graph_visitor(<void*>found, add_node, add_edge)
        handle.device.check(
            call_backend(handle.device, handle.device.table.graph_visit, handle.native, &visitor),
            "list a graph's nodes",
        )
        return found

    @property
    def handle(self) -> int:
        """On CUDA, the CUgraph."""
        return <uintptr_t>self.open().native

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None and not self.recording

    def close(self) -> None:
        """Lets go of the graph and of what it uses. Its executables stay valid."""
        self.recording = False
        self.disown()
        self.holds = self.objects = None

    def _structure(self) -> tuple:
        """(handle, kind, kernel name or None) for each node, and (source, target) for each edge."""
        cdef Hold held
        cdef GraphHandle handle = self.open()
        holds = self.holds
        handle.device.check_usable()
        handle.take()
        try:
            nodes, edges = self.describe(handle)
        finally:
            handle.give()
        names = {}
        for held in holds:
            if isinstance(held.resource, LoadedModule):
                names.update((<LoadedModule>held.resource).kernel_names)
        return [(node, kind, names.get(function)) for node, kind, function in nodes], edges

    def instantiate(self):
        """An executable, which owns what the graph uses."""
        if process.observed and intercepting(self):
            return intercept("Graph.instantiate", self, (), None)
        cdef Executable executable = <Executable>new(hooks.executable)
        cdef rt_graph_refusal refusal = rt_graph_refusal(NULL, NULL)
        cdef void* native = NULL
        cdef int status
        cdef GraphHandle handle = self.open()
        cdef DeviceCore device = handle.device
        holds, objects = self.holds, self.objects
        device.check_usable()
        handle.take()
        try:
            with nogil:
                status = device.table.graph_instantiate(device.native, handle.native, &native, &refusal)
            error = device.error(status, "instantiate a graph") if status != RT_OK else None
        finally:
            handle.give()
        if error is not None:
            raise refusal_error(self, error, &refusal)
        executable.device, executable._capture_log = device, self._capture_log
        executable.own(wrap_handle(device, native, True))
        executable.adopt_contents(<GraphHandle>executable.resource, holds, objects)
        return executable


cdef inline int launch_executable(Executable executable, Timeline timeline) except -1:
    """The hot path: a graph with no Python objects, whose turn is free."""
    cdef GraphHandle handle = <GraphHandle>executable.resource
    cdef int status
    if (
        handle is None or handle.lock.holder or executable.objects is not None or process.unusual
        or timeline.device is not handle.device or timeline.runs_inline
    ):
        return executable.queue(timeline, True)
    handle.owners += 1
    handle.lock.holder = pthread_self()
    try:
        enter(timeline)
        try:
            if timeline.capture is not None or executable.resource is None:
                executable.open()
                raise launch_in_capture()
            use(timeline, <void*>handle)
            with nogil:
                status = handle.device.table.executable_launch(
                    handle.device.native, timeline.native, handle.native)
        except BaseException:
            timeline.leave()
            raise
        return finish(timeline, status, "launch a graph")
    finally:
        release(handle.lock)
        drop(handle)


cdef object launch_in_capture():
    return CaptureError("An executable cannot be launched or uploaded in a capture. Queue its work instead.")


cdef class Executable(Owner):

    cdef GraphHandle open(self):
        if self.resource is None:
            raise ClosedError("The executable is closed.")
        return <GraphHandle>self.resource

    cdef int adopt_contents(self, GraphHandle handle, list holds, tuple objects) except -1:
        self.holds = [hold((<Hold>held).resource, handle) for held in holds]
        self.objects = objects or None
        self.callbacks = tuple([each for each in objects if type(each) is Callback]) if objects else None
        return 0

    cdef int prepare(self, GraphHandle handle, Timeline timeline) except -1:
        """Orders a launch behind the earlier ones that the backend would not, or not without going deaf."""
        cdef Deadline deadline
        cdef Timeline other
        cdef Fence fence
        cdef int status = RT_OK
        # Executables of one graph share its callbacks, which tell their runs apart only by their order.
        earlier = [(<Callback>callback).latest for callback in self.callbacks or ()][:1]
        if timeline.runs_inline:
            earlier += handle.uses()
        start_deadline(&deadline, None)
        for other, count in filter(None, earlier):
            if timeline.runs_inline or other.runs_inline:
                other.wait(count, &deadline)
            elif other is not timeline and not timeline.capturing():
                fence = other.fence_behind(count)
                timeline.enter()
                if fence is not None and timeline.capture is None:
                    with nogil:
                        status = handle.device.table.stream_wait(
                            handle.device.native, timeline.native, fence.event)
                timeline.finish(status, "launch a graph")
        return 0

    cdef int queue(self, Timeline timeline, bint run) except -1:
        cdef int status = RT_OK
        cdef KeepAlive kept = None
        cdef tuple callbacks = None
        cdef GraphHandle handle = self.open()
        cdef DeviceCore device = handle.device
        if timeline.device is not device:
            raise ValueError(
                f"an executable of {device.label} cannot be queued on a stream of {timeline.device.label}")
        if process.unusual:
            check_caller()
        handle.take()
        try:
            if timeline.runs_inline or self.callbacks:
                self.prepare(handle, timeline)
            timeline.enter()
            try:
                if timeline.capture is not None:
                    raise launch_in_capture()
                if self.resource is None:
                    self.open()
                timeline.use(handle)
                if run and self.objects is not None:
                    # Only a root keeps the cycle collector from clearing these while the launch is queued.
                    kept, callbacks = keep_alive(device, self.objects, 0), self.callbacks
                    timeline.use(kept)
                    if callbacks:
                        timeline.fence()
                    for callback in callbacks:
                        (<Callback>callback).expect_run(timeline)
                with nogil:
                    if run:
                        status = device.table.executable_launch(device.native, timeline.native, handle.native)
                    else:
                        status = device.table.executable_upload(device.native, timeline.native, handle.native)
                if status != RT_OK and callbacks:
                    for callback in callbacks:
                        (<Callback>callback).cancel_run()
            except BaseException:
                timeline.leave()
                raise
            timeline.finish(status, "launch a graph" if run else "upload a graph")
        finally:
            handle.give()
            if kept is not None:
                kept.drop()
        return 0

    @property
    def handle(self) -> int:
        """On CUDA, the CUgraphExec."""
        return <uintptr_t>self.open().native

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None

    def close(self) -> None:
        """Lets go of the executable and of what it uses. Queued launches still run."""
        self.disown()
        self.holds = self.objects = self.callbacks = None

    @cython.binding(False)
    def launch(self, stream) -> None:
        """Queues the graph's work. Launches of one executable never overlap, whatever their streams."""
        if process.observed and intercepting(self):
            return intercept("Executable.launch", self, (stream,), None)
        launch_executable(self, checked_timeline_of(stream))

    def upload(self, stream) -> None:
        """Queues the set-up that the first launch would otherwise pay for."""
        self.queue(checked_timeline_of(stream), False)

    def update(self, graph) -> None:
        """Takes the parameters of a graph of the same shape, for later launches."""
        if process.observed and intercepting(self):
            return intercept("Executable.update", self, (graph,), None)
        cdef rt_graph_refusal refusal = rt_graph_refusal(NULL, NULL)
        cdef int status
        if not isinstance(graph, Graph):
            raise TypeError(f"update takes a graph, not {type(graph).__name__}")
        cdef GraphHandle handle = self.open(), source
        cdef DeviceCore device = handle.device
        device.check_usable()
        handle.take()
        try:
            source = (<Graph>graph).open()
            holds, objects = (<Graph>graph).holds, (<Graph>graph).objects
            if source.device is not device:
                raise ValueError(
                    f"an executable of {device.label} cannot take a graph of {source.device.label}")
            source.take()
            try:
                with nogil:
                    status = device.table.executable_update(
                        device.native, handle.native, source.native, &refusal)
                error = device.error(status, "update an executable") if status != RT_OK else None
            finally:
                source.give()
            # The old contents go once the turn is given back, as their finalizers may want it.
            _replaced = self.holds, self.objects
            if error is None and self.resource is not None:
                self.adopt_contents(handle, holds, objects)
                self._capture_log = graph._capture_log
        finally:
            handle.give()
        if error is not None:
            raise refusal_error(<Graph>graph, error, &refusal)
