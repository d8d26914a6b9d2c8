"""The calls that `Pipeline` inherits, and its pauses."""

cimport cython

from rtcore._native._base cimport (
    Deadline, DeviceCore, Hold, Wakeup, check_caller, current_thread_id, expired, now_ns, process,
    sleep_briefly, start_deadline, wait_for_uses,
)
from rtcore._native._memory cimport Buffer, Memory, plan_buffer
from rtcore._native._rt cimport Executable

from rtcore._core.awaiting import expect
from rtcore._errors import ClosedError, Error
from rtcore._native.entering import uninterrupted


@cython.no_gc_clear
cdef class PipelineCore:
    """The compiled part of `Pipeline`. The slots' threads do not refer to it, so it can be collected."""

    cdef Scheduler scheduler
    cdef object kept

    def __del__(self):
        # `kept` may refer back to the pipeline. This comes before the cycle collector clears any of it.
        self.shut()

    def __dealloc__(self):
        # Until it is closed, its threads keep the cycle collector from clearing the scheduler.
        if self.scheduler is not None and not self.scheduler.closed:
            self.scheduler.shut(self.kept)

    cdef int shut(self) except -1:
        kept, self.kept = self.kept, None
        return 0 if self.scheduler is None else self.scheduler.shut(kept)

    cdef inline Scheduler open(self):
        if self.scheduler is None:
            raise ClosedError("The pipeline was never set up.")
        return self.scheduler

    def _set_up(
        self, DeviceCore device not None, Layout layout not None, max_queue, double max_delay, slots, kept,
    ) -> None:
        """Each of `slots` is a stream and its staging."""
        cdef Scheduler scheduler = Scheduler.__new__(Scheduler)
        cdef Slot slot
        if self.scheduler is not None:
            raise TypeError("a pipeline is set up only once")
        scheduler.device, scheduler.layout, scheduler.max_queue = device, layout, max_queue
        scheduler.max_delay = <uint64_t>(max_delay * 1e9)
        scheduler.single_rows, scheduler.whole_batches, scheduler.slots = RequestQueue(), RequestQueue(), []
        scheduler.statistics = Statistics(layout.buckets.size())
        try:
            for stream, staging in slots:
                slot = Slot.__new__(Slot)
                scheduler.slots.append(slot)
                slot.set_up(scheduler, stream, staging)
        except BaseException:
            scheduler.shut(None)
            raise
        self.scheduler, self.kept = scheduler, kept

    def run(self, *, timeout=None, **inputs):
        """Runs a batch of any number of rows, waits, and returns a dict of new arrays.

        After a timeout or Ctrl-C the request is dropped, and the pipeline stays usable.
        """
        cdef Deadline deadline
        cdef Scheduler scheduler = self.open()
        cdef uint64_t arrived = now_ns()
        start_deadline(&deadline, timeout)
        for value in inputs.values():
            if type(value) is not ndarray:
                for buffer in unfinished_buffers(inputs):
                    wait_for_uses((<Buffer>buffer).memory(), &deadline)
                break
        cdef Request request = make_request(scheduler.layout, inputs, False, None)
        request.arrived = arrived
        if timeout is None and scheduler.is_paused_by_this_thread():
            raise Error("This thread has paused the pipeline, so run() would wait for ever.")
        cdef Slot slot = scheduler.find_room(request)
        scheduler.admit(request, slot)
        if slot is not None:
            slot.start(&deadline)
        if not request.done:
            try:
                if not request.wait(&deadline):
                    scheduler.expire(request, deadline.timeout)
            finally:
                scheduler.end(request, None, &scheduler.statistics.counts.cancelled)
        return request.outcome()

    def _submit(self, dict inputs not None, bint single, timeout, Wakeup wakeup not None):
        """Starts or queues a request, which fires `wakeup` when it is done. It never waits for the device."""
        cdef Deadline deadline
        cdef Scheduler scheduler = self.open()
        cdef uint64_t arrived = now_ns()
        start_deadline(&deadline, timeout)
        cdef Request request = make_request(scheduler.layout, inputs, single, None)
        request.arrived = arrived
        cdef Slot slot = scheduler.find_room(request)
        if slot is None or not scheduler.layout.can_hold(request.rows, request.elements):
            request.copy_inputs(len(scheduler.layout.inputs))
            slot = scheduler.find_room(request)  # other threads may have run
        future = wakeup.future
        request.token = wakeup.arm()
        scheduler.admit(request, slot)
        if slot is not None:
            slot.start(NULL)
        elif single and scheduler.held_until:
            scheduler.watch_turns(future, arrived)
        return request

    def _resume(self, Request request not None, future) -> dict:
        """The arrays of a request whose task has been woken, or its error."""
        if request.single:
            self.open().note_resumed(future)
        return request.outcome()

    def _expire(self, Request request not None, double timeout) -> None:
        self.open().expire(request, timeout)

    def _cancel(self, Request request not None) -> None:
        cdef Scheduler scheduler = self.open()
        if not process.forked:
            scheduler.end(request, None, &scheduler.statistics.counts.cancelled)

    def paused(self):
        """For `with` or `async with`: waits for the running batches, and holds the rest in the queue.

        Change the weights inside the block. Its end waits for the work that has been queued on them.
        """
        cdef Pause pause = Pause.__new__(Pause)
        self.open()
        pause.pipeline = self
        return pause

    @property
    def closed(self) -> bool:
        """Whether it refuses new requests."""
        return self.scheduler is None or self.scheduler.closed

    def _shut(self, Wakeup drained not None) -> None:
        """Fires `drained` when every accepted request has finished."""
        cdef Scheduler scheduler = self.open()
        check_caller()
        scheduler.closers.push_back(drained.arm())
        self.shut()

    def _drain(self, timeout) -> None:
        """Shuts, and waits for every accepted request. Then waits for the slots' threads to end."""
        cdef Deadline deadline
        cdef Slot slot
        cdef Scheduler scheduler = self.scheduler
        start_deadline(&deadline, timeout)
        if scheduler is None or process.forked:
            return
        check_caller()
        self.shut()
        if scheduler.queued() and scheduler.is_paused_by_this_thread():
            return  # they run when the pause ends
        for slot in scheduler.slots:
            if slot.is_run_by_this_thread():
                return
        while (scheduler.working() or scheduler.queued()) and not process.exiting:
            if expired(&deadline):
                raise TimeoutError(
                    f"The pipeline's requests did not finish within {deadline.timeout:g} s. They go on, and "
                    "close() can be called again."
                )
            sleep_briefly(&deadline)
        self.shut()  # the last requests may have left the queue during a pause
        start_deadline(&deadline, None)
        for slot in () if process.exiting else scheduler.slots:
            slot.worker.join(&deadline)

    def _snapshot(self) -> tuple:
        """The counts, the batches by bucket, the latest latencies in nanoseconds, and the histograms."""
        cdef Scheduler scheduler = self.open()
        cdef Py_ssize_t in_flight = 0
        for slot in scheduler.slots:
            in_flight += (<Slot>slot).busy
        return scheduler.statistics.snapshot(scheduler.queued(), in_flight)


@cython.final
cdef class Pause:
    """What `Pipeline.paused` returns."""

    cdef PipelineCore pipeline
    cdef unsigned long thread  # 0 outside its block

    def __init__(self):
        raise TypeError("a pause comes from pipe.paused()")

    cdef Scheduler begin(self):
        if self.pipeline is None or self.thread:
            raise RuntimeError("call paused() anew for each `with` block")
        cdef Scheduler scheduler = self.pipeline.open()
        scheduler.check_open()
        for slot in scheduler.slots:
            if (<Slot>slot).is_run_by_this_thread():
                raise Error("A finalizer or signal handler cannot pause a pipeline during a launch.")
        scheduler.pauses.push_back(current_thread_id())
        self.thread = current_thread_id()
        return scheduler

    cdef int end(self) except -1:
        cdef size_t index = 0
        if not self.thread:
            return 0
        cdef Scheduler scheduler = self.pipeline.scheduler
        while scheduler.pauses[index] != self.thread:
            index += 1
        scheduler.pauses.erase(scheduler.pauses.begin() + index)
        self.thread = 0
        return 0 if process.forked or process.exiting else scheduler.settle()

    cdef list shared_memory(self):
        """Buffers for the model's memory that other streams have used, such as weights with a copy queued."""
        cdef Slot slot
        cdef Executable executable
        if not self.thread or process.forked:
            return []
        timelines, held = set(), set()
        for slot in self.pipeline.scheduler.slots:
            timelines.add(slot.timeline)
            for executable in () if slot.stopped else slot.staging.executables:
                held.update([(<Hold>each).resource for each in executable.holds])
        return [
            plan_buffer(0, "uint8").attach(memory, 0) for memory in held
            if isinstance(memory, Memory) and not timelines >= {use[0] for use in (<Memory>memory).uses()}
        ]

    @uninterrupted
    def __enter__(self) -> None:
        cdef Deadline deadline
        start_deadline(&deadline, None)
        cdef Scheduler scheduler = self.begin()
        try:
            while scheduler.working() and not process.exiting:
                sleep_briefly(&deadline)
        except BaseException:
            self.end()
            raise

    def __exit__(self, *exception) -> None:
        try:
            for buffer in self.shared_memory():
                buffer.synchronize()
        finally:
            self.end()

    async def __aenter__(self) -> None:
        wakeup, idle = expect()
        cdef Scheduler scheduler = self.begin()
        try:
            if scheduler.working():
                scheduler.pausers.push_back((<Wakeup>wakeup).arm())
                await idle
        except BaseException:
            self.end()
            raise

    async def __aexit__(self, *exception) -> None:
        try:
            for buffer in self.shared_memory():
                await buffer
        except BaseException:
            self.__exit__()  # even after a cancel, no request may see half of the new weights
            raise
        self.end()
