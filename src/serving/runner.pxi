"""The compiled part of `GraphRunner`, and its steps.

Steps take the staging memory in turn. A step gives it up only once the stream has passed the step, so no
cancel, timeout or error frees it early. All steps share the device buffers, as the stream orders them.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from rtcore._native._backend cimport RT_FAULT_ENDS_DEVICE
from rtcore._native._base cimport (
    FENCE_FIRST, OWNED, Deadline, DeviceCore, FairLock, Fence, KeepAlive, Operation, Timeline, acquire,
    call_backend, check_caller, check_deadline, drop_owner, keep_alive, perform, process, query_stream,
    raise_if_faulted, release, report, start_deadline, take_lazy_fence, timeline_of, wait_for_uses,
)
from rtcore._native._memory cimport Buffer
from rtcore._native._rt cimport Callback, Executable, LaunchSteps, Stream, launch_executable, queue_executable

import copy
from collections import deque

import numpy as np

from rtcore._core.awaiting import wait_for
from rtcore._errors import CaptureError, ClosedError, DeviceFaultError
from rtcore._native._rt import WaitPoint

cdef enum:
    # More than this is staged without the GIL.
    LARGE_BYTES = 64 << 10

cdef object append_to_deque = deque.append  # looking it up would be a fortieth of a submit


cdef inline Fence launch_behind_fence(Executable executable, Timeline timeline):
    """Records the stream's lazy fence and launches, letting go of the GIL once for both. Gives the fence."""
    cdef Fence fence = take_lazy_fence(timeline) if executable.objects is None else None
    if fence is None:
        queue_executable(executable, timeline, True, NULL)
        return None
    cdef LaunchSteps steps = LaunchSteps(<void*>fence, record_fence, NULL)
    queue_executable(executable, timeline, True, &steps)
    if timeline.is_fenced(fence.count):  # other threads may have run
        return None
    append_to_deque(timeline.fences, fence)
    return fence


cdef int record_fence(void* fence) except? -1 nogil:
    return (<Fence>fence).timeline.device.table.event_record(
        (<Fence>fence).timeline.device.native, (<Fence>fence).timeline.native, (<Fence>fence).event)


cdef int wait_for_listed_buffers(dict inputs, Deadline* deadline) except -1:
    """The host reads the pinned buffers in a list, and would otherwise wait for them with no limit."""
    for name, value in inputs.items():
        if isinstance(value, (list, tuple)):
            for buffer in unfinished_buffers({name: value}):
                wait_for_uses((<Buffer>buffer).memory(), deadline)
    return 0


@cython.final
cdef class RecordedCall:
    """Stands for a callback's function, and notes each launch that it fails. A stream notes only one."""

    cdef object function
    cdef void* callback  # which owns this object
    cdef dict failures

    def __call__(self, *arguments):
        try:
            self.function(*arguments)
        except BaseException as error:
            self.failures.setdefault((<Callback>self.callback).run[1], error)
            raise


@cython.final
cdef class RunnerSlot:
    """Staging memory, and the step that is using it."""

    cdef Staging staging
    cdef Request request       # None if it is free
    cdef Fence fence           # behind the step, if known: it saves a search
    cdef bint wanted           # somebody can still ask for the results
    cdef uint64_t count_before, count  # the stream's operations before the step, and with it
    cdef uint64_t fault_mark   # the stream's `fault_count` when the step was queued


@cython.final
cdef class QuietWaitPoint:
    """A wait point that leaves the stream's errors for the steps to sort out."""

    cdef object inner

    def __cinit__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def report(self) -> None:
        pass


@cython.no_gc_clear
cdef class RunnerCore:
    cdef Stream _stream
    cdef Timeline timeline
    cdef Layout layout
    cdef list slots
    cdef Py_ssize_t turn       # the next slot, whose step is the oldest
    cdef tuple resident        # the device buffers: the inputs, then the outputs
    cdef tuple bare            # executables with no copies, for steps with buffers among their inputs
    cdef dict failures         # callbacks' exceptions, by the count of their launch
    cdef object kept
    cdef FairLock lock         # for a submit, and for a copy from `resident`
    cdef uint64_t submits
    cdef uint64_t last_count
    cdef bint is_open

    def __del__(self):
        # `kept` may refer back to the runner. This comes before the cycle collector clears any of it.
        self.shut()

    def _set_up(
        self, Stream stream not None, Layout layout not None, stagings, tuple resident not None,
        tuple bare not None, kept,
    ) -> None:
        cdef RunnerSlot slot
        if self.slots is not None:
            raise TypeError("a runner is set up only once")
        self._stream, self.timeline, self.layout = stream, stream.timeline(), layout
        self.resident, self.bare, self.kept = resident, bare, kept
        self.slots, self.failures, self.lock = [], {}, FairLock.__new__(FairLock)
        self.record_calls(bare)
        for staging in stagings:
            slot = RunnerSlot.__new__(RunnerSlot)
            slot.staging = staging
            self.record_calls(slot.staging.executables)
            self.slots.append(slot)
        self.is_open = True

    cdef int record_calls(self, tuple executables) except -1:
        cdef Executable executable
        cdef Callback callback
        cdef RecordedCall call
        for executable in executables:
            for callback in executable.callbacks or ():
                call = RecordedCall.__new__(RecordedCall)
                call.function, call.callback = callback.function, <void*>callback
                call.failures, callback.function = self.failures, call
        return 0

    cdef inline int check_open(self) except -1:
        if not self.is_open:
            raise ClosedError("The runner is closed.")
        cdef Timeline timeline = timeline_of(self._stream)
        if process.unusual or timeline.device.fault is not None:
            timeline.device.check_usable()
        if (timeline.capture is not None or timeline.origin != OWNED) and timeline.capturing():
            raise CaptureError("A runner cannot be used while its stream is capturing.")
        return 0

    # Queuing

    def submit(self, *, timeout=None, **inputs):
        """Queues one step on the stream, and returns it. Past `ahead` unfinished steps it waits first.

        Host arrays are read before it returns. Buffers and device tensors are read in the stream's order.
        """
        cdef Deadline deadline
        start_deadline(&deadline, timeout)
        self.check_open()
        if timeout is not None:
            wait_for_listed_buffers(inputs, &deadline)
        cdef Request request = make_request(self.layout, inputs, False, self._stream)
        if not 0 < <size_t>request.rows <= self.layout.largest:
            raise ValueError(f"a step takes 1 to {self.layout.largest} rows, not {request.rows}")
        cdef Step step = Step.__new__(Step)
        cdef RunnerSlot slot = self.lock_free_slot(&deadline)
        try:
            self.queue(slot, request)
            step.runner, step.slot, step.request = self, slot, request
            step.number, step.count = self.submits, slot.count
        except BaseException:
            slot.wanted = False
            raise
        finally:
            self.unlock()
            request.drop_inputs(len(self.layout.inputs))
        return step

    cdef inline RunnerSlot lock_free_slot(self, Deadline* deadline):
        """It waits without the lock, so that others can time out, close the runner or take a result."""
        cdef RunnerSlot slot
        while True:
            if not self.lock.holder:
                acquire(self.lock)
            else:
                while not self.lock.try_acquire(deadline):
                    check_deadline(deadline)
            slot = <RunnerSlot>self.slots[self.turn]
            if slot.request is None and self.is_open:
                return slot
            self.unlock()
            if slot.request is not None and self.is_open:
                self.ask_if_idle(slot)
                self.wait(slot, deadline, "GraphRunner.submit")
            self.check_open()

    cdef inline int ask_if_idle(self, RunnerSlot slot) except -1:
        """If the device has caught up, one query frees each slot and saves the last step's fence.

        Where a fault ends only the stream, this query would blame it on steps that had finished.
        """
        cdef Timeline timeline = self.timeline
        if timeline.slow_reasons == FENCE_FIRST and timeline.completed < slot.count and not process.observed:
            if timeline.device.traits & RT_FAULT_ENDS_DEVICE:
                query_stream(timeline, False)
        return 0

    cdef inline int unlock(self) except -1:
        release(self.lock)
        return 0 if self.is_open else self.shut()

    cdef inline int queue(self, RunnerSlot slot, Request request) except -1:
        cdef Timeline timeline = self.timeline
        cdef Staging staging = slot.staging
        cdef RunnerSlot previous = <RunnerSlot>self.slots[self.turn - 1]
        cdef Fence fence = None
        staging.clear()
        staging.add(request, request.rows)
        cdef Executable executable = staging.choose_executable()
        if staging.bytes_in < LARGE_BYTES:
            staging.stage()
        else:
            with nogil:
                staging.stage()
        self.submits += 1
        timeline.next_fence_at += 1  # a step has its own fence and limit, so needs no throttling
        slot.count_before, slot.fault_mark = timeline.submitted, timeline.errors.fault_count
        slot.wanted = True  # another thread may end the step before `submit` returns
        try:
            if request.importer is not None:
                self.queue_with_copies(staging, request)
            elif process.observed or timeline.origin != OWNED:
                launch_executable(executable, self._stream)
            else:
                fence = launch_behind_fence(executable, timeline_of(self._stream))
        finally:  # even after an error, some of the work may use the staging memory
            slot.request = request
            slot.count = self.last_count = timeline.submitted
            self.turn = self.turn + 1 if self.turn + 1 < len(self.slots) else 0
            timeline.fence_lazily()  # so that a wait for this step never includes later work
        if fence is not None and previous.request is not None and previous.count == fence.count:
            previous.fence = fence
        return 0

    cdef int queue_with_copies(self, Staging staging, Request request) except -1:
        """The same as a slot's graph does, but buffers go straight to their place on the device."""
        cdef Py_ssize_t index, rows = request.rows, bucket = staging.bucket
        cdef Field field
        stream = self._stream
        try:
            request.importer.wait_for_producers()
            for index, field in enumerate(self.layout.inputs):
                target = self.resident[index]
                if request.arrays[index].data != NULL:
                    stream.copy(target[:bucket], staging.buffers[index][:bucket])
                    continue
                stream.copy(target[:rows], <object>request.arrays[index].owner)
                if rows < bucket:
                    stream.fill(target[rows:bucket], np.frombuffer(field.pad, field.dtype).reshape(()))
        finally:
            request.importer.finish(False)
        launch_executable(self.bare[staging.choice], stream)
        for index in range(len(self.layout.inputs), len(self.resident)):
            stream.copy(staging.buffers[index][:rows], self.resident[index][:rows])
        return 0

    cdef object copy_output(self, Step step, Py_ssize_t index):
        self.check_open()
        acquire(self.lock)
        try:
            self.check_open()
            if step.number != self.submits:
                raise ClosedError(
                    "A later step has replaced this one's results on the device. Ask for them before the "
                    "next submit, or use the host result."
                )
            source = self.resident[len(self.layout.inputs) + index][:step.request.rows]
            target = self._stream.empty(source.shape, source.dtype)
            self._stream.copy(target, source)
            return target
        finally:
            self.unlock()

    # Waiting

    cdef inline int wait(self, RunnerSlot slot, Deadline* deadline, str name) except -1:
        """Waits for the step that is in the slot now, and ends it."""
        cdef uint64_t count = slot.count
        cdef Fence fence = slot.fence
        cdef DeviceCore device = self.timeline.device
        if process.observed:
            perform(self.describe_wait(slot, deadline[0], name))
            return self.end_steps(count)
        cdef bint usual = not process.unusual and device.fault is None
        if usual and fence is not None and self.timeline.completed < count:
            self.timeline.apply_status(call_backend(device, device.table.event_query, fence.event, 0), count)
        self.wait_until(count, deadline)
        return self.end_steps(count)

    cdef inline int wait_until(self, uint64_t count, Deadline* deadline) except -1:
        if process.unusual:
            check_caller()
        return self.timeline.wait(count, deadline)

    cdef Operation describe_wait(self, RunnerSlot slot, Deadline deadline, str name):
        cdef uint64_t count = slot.count
        return Operation(
            "wait", name, lambda: self.wait_until(count, &deadline), subjects=(slot.staging.buffers[-1],))

    def _await_slot(self, RunnerSlot slot not None, str name):
        """`wait` for a task."""
        timeline, count = self.timeline, slot.count
        self.timeline.device.check_usable()
        yield from wait_for(
            name, slot.staging.buffers[-1], lambda _: [QuietWaitPoint(WaitPoint(timeline, count, None))])
        cdef Deadline deadline
        start_deadline(&deadline, None)
        self.wait_until(count, &deadline)  # at once, with all that follows any wait
        self.end_steps(count)

    def _await_room(self):
        cdef RunnerSlot slot
        while True:
            self.check_open()
            slot = <RunnerSlot>self.slots[self.turn]
            if slot.request is None:
                return
            yield from self._await_slot(slot, "await GraphRunner.ready")

    cdef inline int end_steps(self, uint64_t count) except -1:
        """Takes the results of the steps among the first `count` operations, which are done."""
        cdef RunnerSlot slot
        cdef Request request
        for slot in self.slots:
            request = slot.request
            if request is None or slot.count > count:
                continue
            error = None
            if self.failures or self.timeline.errors.fault_count != slot.fault_mark:
                error = self.error_of(slot)
            results = self.take_results(slot) if slot.wanted and error is None else None
            if slot.request is not request:  # another thread has been here meanwhile
                continue
            if error is not None:
                self.fail(slot, error)
            request.results, request.done, slot.request, slot.fence = results, True, None, None
            if not self.is_open and not self.lock.holder:
                slot.staging = None
        return 0

    cdef inline dict take_results(self, RunnerSlot slot):
        cdef Staging staging = slot.staging
        cdef Request request = slot.request
        cdef Field field
        cdef size_t index = len(self.layout.inputs)
        results = {}
        if staging is None or request is None:  # another thread has been here meanwhile
            return results
        for field in self.layout.outputs:
            results[field.name] = array = field.allocate(request.rows, False)
            memcpy(fields_of(array).data, staging.stages[index].start, request.rows * field.row_bytes)
            index += 1
        return results

    cdef object error_of(self, RunnerSlot slot):
        errors = self.timeline.errors
        if errors.fault_count != slot.fault_mark and errors.fault_count <= slot.count:
            return errors.fault or DeviceFaultError("A fault on its stream has dropped this step.")
        for count, error in dict(self.failures).items():
            if slot.count_before < count <= slot.count:
                return error
        return None

    cdef int fail(self, RunnerSlot slot, object error) except -1:
        """A step that is still wanted takes its callback's exception over from the stream."""
        errors = self.timeline.errors
        slot.request.error = error
        if slot.wanted and errors.call_error is error:
            errors.call_error, slot.request.owes_error = None, True
            errors.unreported = errors.fault is not None and not errors.fault_reported
        for count in range(slot.count_before + 1, slot.count + 1):
            self.failures.pop(count, None)
        return 0

    # Closing

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return not self.is_open

    def close(self) -> None:
        """Lets go of the graphs and their memory. Queued steps still run, and give their host results."""
        self.shut()

    cdef int shut(self) except -1:
        cdef RunnerSlot slot
        cdef KeepAlive kept
        self.is_open = False
        if self.slots is None or self.lock.holder:  # its holder comes back here
            return 0
        if self.kept is not None and self.timeline.completed < self.last_count:
            kept = keep_alive(self.timeline.device, self.kept)
            kept.note_use(self.timeline, self.last_count)
            drop_owner(kept)
        self.kept = self.resident = self.bare = self._stream = None
        for slot in self.slots:
            if slot.request is None or not slot.wanted:  # a queued launch keeps what it uses
                slot.request = slot.staging = slot.fence = None
            else:
                slot.staging.executables = None
        return 0


@cython.final
@cython.no_gc_clear
@cython.freelist(8)
cdef class Step:
    """One `submit` of a `GraphRunner`. Await it, or call `result`."""

    cdef RunnerCore runner
    cdef RunnerSlot slot
    cdef Request request
    cdef uint64_t number, count

    def __init__(self):
        raise TypeError("a step comes from runner.submit()")

    def __dealloc__(self):
        if self.request is None:
            return
        if not self.request.done:
            self.slot.wanted = False
        elif self.request.owes_error:  # nobody has seen it, so the stream's next wait raises it
            self.runner.timeline.errors.add_call_error(self.request.error, self.count)

    cdef inline Request open(self):
        if self.request is None:
            raise ClosedError("The step was never submitted.")
        return self.request

    def result(self, timeout=None) -> dict:
        """Waits for the step, and gives its outputs as a dict of NumPy arrays."""
        cdef Deadline deadline
        start_deadline(&deadline, timeout)
        if not self.open().done:
            self.runner.wait(self.slot, &deadline, "Step.result")
        return self.outcome()

    def __await__(self):
        if not self.open().done:
            yield from self.runner._await_slot(self.slot, "await Step")
        return self.outcome()

    cdef inline dict outcome(self):
        cdef Timeline timeline = self.runner.timeline
        error = self.request.error
        if error is None:
            if timeline.errors.unreported:  # earlier work on the stream, which this step may have needed
                report(timeline, self.count)
            return self.request.results
        self.request.owes_error = False
        if error is timeline.errors.fault:
            raise_if_faulted(timeline)
        try:
            raise copy.copy(error) if isinstance(error, DeviceFaultError) else error
        finally:
            error = None

    @property
    def device(self):
        """`step.device[name]` copies an output to a new buffer. Ask before the next submit."""
        cdef DeviceOutputs outputs = DeviceOutputs.__new__(DeviceOutputs)
        self.open()
        outputs.step = self
        return outputs

    def __repr__(self) -> str:
        if self.request is None:
            return "<rtcore step, not submitted>"
        return f"<rtcore step {self.number} on {self.runner.timeline.device}, {self.request.rows} rows>"


@cython.final
cdef class DeviceOutputs:
    """A step's outputs as buffers, by name."""

    cdef Step step

    def __init__(self):
        raise TypeError("this object comes from step.device")

    def keys(self) -> list:
        return [] if self.step is None else [(<Field>field).name for field in self.step.runner.layout.outputs]

    def __iter__(self):
        return iter(self.keys())

    def __len__(self):
        return len(self.keys())

    def __getitem__(self, name):
        names = self.keys()
        if name not in names:
            raise KeyError(f"there is no output {name!r}; this runner gives {', '.join(map(repr, names))}")
        return self.step.runner.copy_output(self.step, names.index(name))
