"""Executables: launching, uploading and updating them."""

from libc.stdint cimport uintptr_t

from rtcore._native._backend cimport RT_OK, rt_backend, rt_graph_refusal
from rtcore._native._base cimport (
    Deadline, DeviceCore, FairLock, Fence, Hold, KeepAlive, Operation, Owner, StreamCore, Timeline, acquire,
    begin_operation, check_caller, checked_timeline, cold_path, drop_owner, end_operation, hold, hooks,
    keep_alive, lock_resource, order_after, perform, process, release, start_deadline, unlock_resource, use,
)

from rtcore._errors import CaptureError, ClosedError


cdef class Executable(Owner):

    cdef GraphHandle open(self):
        if self.resource is None:
            raise ClosedError("The executable is closed.")
        return <GraphHandle>self.resource

    cdef int adopt_contents(self, GraphHandle handle, list holds, tuple objects) except -1:
        self.holds = [hold((<Hold>held).resource, handle) for held in holds]
        if objects:
            self.objects = objects
            self.callbacks = tuple([each for each in objects if type(each) is Callback]) or None
        else:
            self.objects = self.callbacks = None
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
        self.holds = self.objects = self.callbacks = self.variables = self.first_graph = None

    def launch(self, stream) -> None:
        """Queues the graph's work. Launches of one executable never overlap, whatever their streams."""
        launch_executable(self, stream)

    def upload(self, stream) -> None:
        """Queues the set-up that the first launch would otherwise pay for."""
        if process.observed:
            perform(describe_upload(self, stream))
        else:
            queue_executable(self, target_timeline(stream), False, NULL)

    def update(self, graph) -> None:
        """Takes the parameters of a graph of the same shape, for later launches."""
        if process.observed:
            perform(describe_update(self, graph))
        else:
            update(self, graph)

    def set(self, parameter, value) -> None:
        """Gives an `rt.Parameter` of its captured launches another value, for later launches."""
        set_parameter(self, parameter, value)


cdef inline Timeline target_timeline(object stream):
    if type(stream) is hooks.stream and (<StreamCore>stream).resource is not None:
        return <Timeline>(<StreamCore>stream).resource
    cold_path()
    return checked_timeline(stream, "expected a stream")


cdef inline int launch_executable(Executable executable, object stream) except -1:
    if process.observed:
        cold_path()
        perform(describe_graph_launch(executable, stream))
        return 0
    return queue_executable(executable, target_timeline(stream), True, NULL)


cdef Operation describe_graph_launch(Executable executable, object stream):
    return Operation(
        "graph", "Executable.launch",
        lambda: queue_executable(executable, target_timeline(stream), True, NULL),
        stream=stream, subjects=(executable,), label="graph",
    )


cdef Operation describe_upload(Executable executable, object stream):
    return Operation(
        "upload", "Executable.upload",
        lambda: queue_executable(executable, target_timeline(stream), False, NULL),
        stream=stream, subjects=(executable,), label="upload",
    )


cdef Operation describe_update(Executable executable, object graph):
    return Operation(
        "update", "Executable.update", lambda: update(executable, graph), subjects=(executable, graph))


cdef inline int queue_executable(
    Executable executable, Timeline timeline, bint run, LaunchSteps* steps,
) except -1:
    """Launches it, or with `run` false uploads it. Any `steps` run round that, without the GIL."""
    cdef int status = RT_OK
    cdef KeepAlive kept = None
    cdef FairLock callbacks_lock = None
    cdef rt_backend* table = timeline.device.table
    cdef GraphHandle handle = <GraphHandle>executable.resource
    if handle is None or handle.device is not timeline.device or process.unusual:
        cold_path()
        check_launchable(executable, timeline)
    lock_resource(handle)
    try:
        if timeline.runs_inline or executable.callbacks is not None:
            cold_path()
            callbacks_lock = lock_callbacks(executable)
            order_behind_earlier_launches(executable, handle, timeline)
        begin_operation(timeline)
        try:
            if timeline.capture is not None or executable.resource is None:
                executable.open()
                raise CaptureError(
                    "An executable cannot be launched or uploaded in a capture. Queue its work instead.")
            use(timeline, <void*>handle)
            if executable.objects is not None and run:
                cold_path()
                # Only a root keeps the cycle collector from clearing these while the launch is queued.
                kept = keep_alive(handle.device, (executable.objects, executable.callbacks or ()))
                expect_callbacks(kept, timeline)
            with nogil:
                if steps != NULL:
                    status = steps.before(steps.context)
                if status == RT_OK:
                    status = (table.executable_launch if run else table.executable_upload)(
                        handle.device.native, timeline.native, handle.native)
                if steps != NULL and steps.after != NULL and status == RT_OK:
                    steps.after(steps.context)
            if status != RT_OK and kept is not None:
                for callback in kept.payload[1]:
                    (<Callback>callback).cancel_run()
        finally:
            end_operation(timeline, status, "launch a graph" if run else "upload a graph")
    finally:
        if callbacks_lock is not None:
            release(callbacks_lock)
        unlock_resource(handle)
        if kept is not None:
            drop_owner(kept)
    return 0


cdef int check_launchable(Executable executable, Timeline timeline) except -1:
    cdef DeviceCore device = executable.open().device
    if timeline.device is not device:
        raise ValueError(
            f"an executable of {device.label} cannot be queued on a stream of {timeline.device.label}")
    return check_caller()


cdef FairLock lock_callbacks(Executable executable):
    """Executables of one graph share its callbacks, so their launches must be queued one at a time."""
    if executable.callbacks is None:
        return None
    cdef Callback first = <Callback>executable.callbacks[0]
    if first.lock is None:
        first.lock = FairLock.__new__(FairLock)
    acquire(first.lock)
    return first.lock


cdef int expect_callbacks(KeepAlive kept, Timeline timeline) except -1:
    use(timeline, <void*>kept)
    if kept.payload[1]:
        timeline.fence()
    for callback in kept.payload[1]:
        (<Callback>callback).expect_run(timeline)
    return 0


cdef int order_behind_earlier_launches(
    Executable executable, GraphHandle handle, Timeline timeline,
) except -1:
    """For those that the backend would not order, or only with a wait that ignores Ctrl-C."""
    cdef Deadline deadline
    cdef Timeline other
    cdef Fence fence
    cdef int status = RT_OK
    # Shared callbacks tell their runs apart only by their order.
    earlier = [(<Callback>callback).latest for callback in executable.callbacks or ()][:1]
    if timeline.runs_inline:
        earlier += handle.uses()
    start_deadline(&deadline, None)
    for other, count in filter(None, earlier):
        if timeline.runs_inline or other.runs_inline:
            other.wait(count, &deadline)
        elif other is not timeline and not timeline.capturing():
            fence = other.fence_behind(count)
            begin_operation(timeline)
            try:
                if timeline.capture is None:
                    status = order_after(timeline, fence)
            finally:
                end_operation(timeline, status, "launch a graph")
    return 0


cdef int update(Executable executable, object graph) except -1:
    cdef rt_graph_refusal refusal = rt_graph_refusal(NULL, NULL)
    cdef int status
    if not isinstance(graph, Graph):
        raise TypeError(f"update takes a graph, not {type(graph).__name__}")
    cdef GraphHandle handle = executable.open(), source
    cdef DeviceCore device = handle.device
    device.check_usable()
    own_nodes = pair_nodes(executable, <Graph>graph)
    lock_resource(handle)
    try:
        source = (<Graph>graph).open()
        holds, objects, variables = (<Graph>graph).holds, (<Graph>graph).objects, (<Graph>graph).variables
        if source.device is not device:
            raise ValueError(
                f"an executable of {device.label} cannot take a graph of {source.device.label}")
        lock_resource(source)
        try:
            with nogil:
                status = device.table.executable_update(
                    device.native, handle.native, source.native, &refusal)
            error = device.error(status, "update an executable") if status != RT_OK else None
        finally:
            unlock_resource(source)
        # The old contents go once the lock is released, as their finalizers may want it.
        _replaced = executable.holds, executable.objects, executable.variables
        if error is None and executable.resource is not None:
            executable.adopt_contents(handle, holds, objects)
            executable._capture_log, executable.owns_log = (<Graph>graph)._capture_log, False
            adopt_variables(executable, variables, holds, own_nodes)
    finally:
        unlock_resource(handle)
    if error is not None:
        raise refusal_error(<Graph>graph, error, &refusal)
    return 0
