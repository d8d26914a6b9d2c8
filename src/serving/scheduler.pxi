"""A pipeline's slots: who gets one, the call that stages, launches and waits, and when one is free again.

A caller that finds a slot free launches on it. A slot that is still busy when that caller must go, and all
requests that had to queue, belong to the slot's thread. So nothing that befalls a caller, such as a cancel, a
signal or the end of its event loop, frees a slot early or holds up anybody else.

The GIL guards this state, and no step that changes it runs Python code. A free slot implies empty queues.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from rtcore._native._backend cimport RT_NOT_READY, RT_OK, rt_backend
from rtcore._native._base cimport (
    OWNED, Deadline, DeviceCore, Timeline, Wakeup, Worker, call_backend, check_caller, current_thread_id,
    expired, hooks, now_ns, poll_without_gil, process, sleep_briefly, sleep_ns, start_deadline, timeline_of,
    wake_up,
)
from rtcore._native._memory cimport Buffer
from rtcore._native._rt cimport (
    Executable, LaunchSteps, Stream, launch_executable, queue_executable, synchronize_stream,
)

from rtcore._errors import ClosedError, Error, OverloadedError

cdef enum:
    LATENCY_SAMPLES = 4096
    # How often a slot's thread looks up from a long wait, to see whether the interpreter is exiting.
    EXIT_CHECK_NS = 100_000_000
    # A slot whose stream cannot be queried this many times running is not counted on any more.
    RETRIES_UNTIL_LOST = 100
    RETRY_NS = 10_000_000


cdef struct Move:
    char* target
    const char* source
    size_t nbytes


cdef struct Member:
    PyObject* request
    size_t rows


cdef struct Stage:
    char* start
    size_t row_bytes
    const char* pad
    size_t pad_bytes


cdef struct Counts:
    uint64_t requests, completed, failed, cancelled, timed_out, rejected, rows, padded_rows


cdef inline void move_all(vector[Move]& moves) noexcept nogil:
    cdef size_t index
    for index in range(moves.size()):
        memcpy(moves[index].target, moves[index].source, moves[index].nbytes)


cdef void pad_rows(Stage* stage, size_t first, size_t end) noexcept nogil:
    cdef char* start = stage.start + first * stage.row_bytes
    cdef size_t filled = stage.pad_bytes, total = (end - first) * stage.row_bytes
    memcpy(start, stage.pad, filled)
    while filled < total:
        memcpy(start + filled, start, min(filled, total - filled))
        filled *= 2


cdef class Scheduler


@cython.final
cdef class Slot:
    """A stream, its pinned staging memory and an executable per bucket, for one batch at a time."""

    cdef Scheduler scheduler
    cdef Stream stream
    cdef Timeline timeline
    cdef tuple executables
    cdef tuple staging
    cdef vector[Stage] stages  # the inputs, then the outputs
    cdef size_t input_count
    cdef size_t dirty_rows     # the staged inputs hold padding from this row on
    cdef Worker worker
    cdef unsigned long thread, caller
    cdef bint busy
    cdef bint delegated        # it is its thread's, not a caller's
    cdef bint lost

    # The batch
    cdef vector[Member] members, former_members
    cdef vector[Move] moves_in, moves_out
    cdef size_t rows, bucket
    cdef Deadline* deadline     # of the launch in progress; NULL if that does not wait
    cdef int progress           # the answer to its last query
    cdef uint64_t launch_count
    cdef uint64_t count_before  # the stream's operations before its launch
    cdef bint launched
    cdef bint answered

    cdef int set_up(self, Scheduler scheduler, Stream stream, tuple staging, tuple executables) except -1:
        cdef Field field
        cdef Buffer buffer
        cdef uint64_t start
        self.scheduler, self.stream, self.staging, self.executables = scheduler, stream, staging, executables
        self.timeline, self.input_count = stream.timeline(), len(scheduler.inputs)
        self.dirty_rows = scheduler.largest
        stream.scratch_arenas = None  # the warm-up's scratch memory; the graphs have their own
        for field, buffer in zip(scheduler.inputs + scheduler.outputs, staging, strict=True):
            start = buffer.memory().pointer + buffer.offset
            self.stages.push_back(Stage(<char*>start, field.row_bytes, field.pad, len(field.pad)))
        self.worker = Worker(f"rtcore-pipeline-{scheduler.device.label}", self._work, 0)
        return self.worker.start()

    cdef int take(self, Request request) except -1:
        """Adds to the batch as many of the request's rows as fit."""
        cdef size_t index, size
        cdef size_t count = min(request.rows - request.taken, self.scheduler.largest - <Py_ssize_t>self.rows)
        cdef char* ours
        cdef char* theirs
        self.members.push_back(Member(<PyObject*>request, count))
        Py_INCREF(request)
        for index in range(self.stages.size()):
            size = self.stages[index].row_bytes
            ours = self.stages[index].start + self.rows * size
            theirs = request.arrays[index].data + request.taken * size
            if index < self.input_count:
                self.moves_in.push_back(Move(ours, theirs, count * size))
            else:
                self.moves_out.push_back(Move(theirs, ours, count * size))
        self.busy = True
        self.rows += count
        request.taken += count
        return 0

    cdef void stage(self) noexcept nogil:
        cdef size_t index, bucket = self.bucket
        move_all(self.moves_in)
        if self.rows < min(self.dirty_rows, bucket):
            for index in range(self.input_count):
                pad_rows(&self.stages[index], self.rows, min(self.dirty_rows, bucket))
        if self.dirty_rows <= bucket:
            self.dirty_rows = self.rows

    cdef inline bint launch(self, Deadline* deadline) except -1:
        """Stages and launches; with `deadline`, also waits for one slice. True if the results are out.

        It lets go of the GIL once, as getting it back can take milliseconds beside a busy thread.
        """
        cdef Scheduler scheduler = self.scheduler
        cdef size_t choice = 0
        while scheduler.buckets[choice] < self.rows:
            choice += 1
        cdef Executable executable = <Executable>self.executables[choice]
        cdef LaunchSteps steps = LaunchSteps(<void*>self, stage_batch, wait_for_batch)
        self.bucket, self.deadline, self.progress = scheduler.buckets[choice], deadline, RT_NOT_READY
        self.launched, self.count_before = True, self.timeline.submitted
        cdef Timeline timeline = timeline_of(self.stream)  # `forward` could have kept and closed it
        scheduler.batches[choice] += 1
        scheduler.counts.rows += self.rows
        scheduler.counts.padded_rows += self.bucket - self.rows
        # Observers must see the launch and its wait, and a callback's exception must be reported.
        if process.observed or executable.objects is not None:
            with nogil:
                self.stage()
            launch_executable(executable, self.stream)
            return False
        queue_executable(executable, timeline, True, &steps)
        timeline.apply_status(self.progress, self.launch_count)
        return self.progress == RT_OK

    cdef inline void answer(self, object error) noexcept:
        """Tells the batch's requests how it went, once."""
        cdef Request request
        cdef Member member
        if self.answered:
            return
        self.answered = True
        for member in self.members:
            request = <Request>member.request
            request.answered += member.rows
            if error is not None:
                self.scheduler.end(request, error, &self.scheduler.counts.failed)
            elif request.answered == request.rows:
                self.scheduler.complete(request)

    cdef inline int advance(self) except -1:
        """Takes the next batch or becomes free. The device has finished, or the slot is lost and closed."""
        cdef Member member
        for member in self.members:
            self.former_members.push_back(member)
        self.members.clear()
        self.moves_in.clear()
        self.moves_out.clear()
        self.rows = 0
        self.busy = self.launched = self.answered = False
        if not self.lost:
            self.scheduler.fill(self)
        if self.busy:
            self.delegate()
        else:
            self.delegated = False
            if self.scheduler.closed:
                self.retire()
                self.scheduler.wake_closers()
        while not self.former_members.empty():  # last, as that can run any finalizer
            member = self.former_members.back()
            self.former_members.pop_back()
            Py_XDECREF(member.request)
        return 0

    cdef void delegate(self) noexcept:
        if not self.delegated:
            self.delegated = True
            self.worker.wake()

    cdef void retire(self) noexcept:
        self.worker.stop()
        _resources = self.stream, self.executables, self.staging
        self.stream = self.timeline = self.executables = self.staging = None

    cdef inline int start(self, Deadline* deadline) except -1:
        """The part of a batch that its caller does."""
        self.caller = current_thread_id()
        try:
            finished = self.launch(deadline)
        except BaseException as error:
            if not isinstance(error, Exception):  # Ctrl-C, in an observer's Python code
                self.scheduler.end(<Request>self.members[0].request, error, &self.scheduler.counts.cancelled)
            self.answer(error)
            finished = False
        if not finished:
            self.delegate()
            return 0
        self.answer(None)
        return self.advance()

    # The slot's thread

    def _work(self):
        cdef Deadline deadline
        cdef DeviceCore device = self.scheduler.device
        if not self.thread:
            self.thread = current_thread_id()
            call_backend(device, device.table.device_adopt_thread)
        while self.delegated and not process.exiting:
            start_deadline(&deadline, None)
            finished = False
            try:
                finished = not self.launched and self.launch(&deadline)
            except BaseException as error:
                self.answer(error)
            if not finished:
                if not self.wait_for_device(&deadline):
                    return
                try:
                    self.collect()
                except BaseException as error:
                    self.answer(error)
            self.answer(None)
            self.advance()

    cdef bint wait_for_device(self, Deadline* deadline) except -1:
        """False if the slot is given up with its work unfinished."""
        cdef Timeline timeline = self.timeline
        cdef uint64_t count = timeline.submitted
        cdef int failures = 0
        while not process.exiting:
            deadline.expires, deadline.timeout = now_ns() + EXIT_CHECK_NS, 0
            try:
                timeline.wait(count, deadline)
                self.lost = False
                return True
            except TimeoutError:
                failures, self.lost = 0, False
            except Exception as error:
                self.answer(error)
                if self.scheduler.device.fault is not None:  # nothing runs after a fault
                    self.lost = False
                    return True
                failures += 1
                self.lost = failures >= RETRIES_UNTIL_LOST
                if self.lost:
                    self.scheduler.give_up(error)
                    self.scheduler.wake_closers()
                if self.lost and self.scheduler.closed:  # the executable keeps what its launch uses
                    self.advance()
                    break
                with nogil:
                    sleep_ns(RETRY_NS)
        return False

    cdef int collect(self) except -1:
        """Copies out the results of finished work, or raises what went wrong with it."""
        cdef Timeline timeline = self.timeline
        try:
            if process.observed or timeline.errors.unreported or timeline.errors.fault is not None:
                synchronize_stream(self.stream, None)
        finally:
            if timeline.errors.fault is not None:  # on the CPU that ends only the stream
                self.stream = hooks.new_stream(self.scheduler.device)
                self.timeline = self.stream.timeline()
        if timeline.errors.call_count > self.count_before:
            raise Error("A call in this batch failed, and another wait on the device raised its exception.")
        if not self.answered:
            with nogil:
                move_all(self.moves_out)
        return 0


cdef void stage_batch(void* slot) noexcept nogil:
    (<Slot>slot).launch_count = (<Slot>slot).timeline.current
    (<Slot>slot).stage()


cdef int wait_for_batch(void* slot) except -1 nogil:
    """Waits for one slice, or until another thread wants the stream, and copies out what has finished."""
    cdef rt_backend* table = (<Slot>slot).timeline.device.table
    cdef void* device = (<Slot>slot).timeline.device.native
    cdef void* stream = (<Slot>slot).timeline.native
    if (<Slot>slot).deadline == NULL:
        return 0
    cdef int status = table.stream_query(device, stream, 0)
    if status == RT_NOT_READY:
        status = poll_without_gil(
            (<Slot>slot).timeline.device, table.stream_query, stream, (<Slot>slot).deadline,
            &(<Slot>slot).timeline.lock.contended,
        )
    if status == RT_OK:
        table.device_flush(device, (<Slot>slot).timeline.origin != OWNED)
        move_all((<Slot>slot).moves_out)
    (<Slot>slot).progress = status
    return 0


@cython.final
cdef class Scheduler:
    """The slots, and the requests that wait for one."""

    cdef DeviceCore device
    cdef tuple inputs, outputs
    cdef vector[size_t] buckets  # ascending
    cdef Py_ssize_t largest
    cdef Py_ssize_t max_queue
    cdef list slots
    cdef RequestQueue single_rows, whole_batches
    cdef bint closed
    cdef vector[void*] closers  # the wakeup tokens of tasks that wait for it to drain

    cdef Counts counts
    cdef vector[uint64_t] batches  # by bucket
    cdef vector[uint64_t] latencies

    cdef int check_open(self) except -1:
        self.device.check_usable()
        if self.closed:
            raise ClosedError("The pipeline is closed.")
        if process.exiting:
            raise ClosedError("The interpreter is exiting, and no longer runs a pipeline's requests.")
        return 0

    cdef Slot free_slot(self):
        for slot in self.slots:
            if not (<Slot>slot).busy:
                return <Slot>slot
        return None

    cdef Slot find_room(self, Request request):
        """A free slot, or None if the request needs none or must queue."""
        self.check_open()
        if not request.rows:
            return None
        cdef Slot slot = self.free_slot()
        if slot is None and self.single_rows.length + self.whole_batches.length >= self.max_queue:
            self.counts.rejected += 1
            raise OverloadedError(
                f"The pipeline's slots are busy and its queue is full (max_queue={self.max_queue}). Try "
                "again later, or raise max_queue."
            )
        return slot

    cdef int admit(self, Request request, Slot slot) except -1:
        """`slot` is what `find_room` has just returned. The caller must start it."""
        self.counts.requests += 1
        if not request.rows:
            self.complete(request)
            return 0
        if slot is not None:
            slot.take(request)
        if request.taken < request.rows:
            self.queue_of(request).append(request)
            while request.queued and (slot := self.free_slot()) is not None:
                self.fill(slot)
                slot.delegate()
        return 0

    cdef inline RequestQueue queue_of(self, Request request):
        return self.single_rows if request.single else self.whole_batches

    cdef inline int fill(self, Slot slot) except -1:
        """Gives an empty slot the oldest request, and with a single row all the others that fit."""
        cdef Request request = self.whole_batches.first, single = self.single_rows.first
        if request is not None and (single is None or request.arrived <= single.arrived):
            slot.take(request)
            if request.taken == request.rows:
                self.whole_batches.remove(request)
            return 0
        while self.single_rows.first is not None and <Py_ssize_t>slot.rows < self.largest:
            request = self.single_rows.first
            slot.take(request)
            self.single_rows.remove(request)
        return 0

    cdef inline void end(self, Request request, object error, uint64_t* counter) noexcept:
        """Rows that a slot has taken still run, and their results go nowhere."""
        if request.done:
            return
        if request.queued:
            self.queue_of(request).remove(request)
        counter[0] += 1
        request.finish(error)

    cdef inline void complete(self, Request request) noexcept:
        if not request.done:
            self.latencies[self.counts.completed % LATENCY_SAMPLES] = now_ns() - request.arrived
            self.end(request, None, &self.counts.completed)

    cdef int expire(self, Request request, double timeout) except -1:
        error = TimeoutError(f"The request was not answered within {timeout:g} s, and has been dropped.")
        self.end(request, error, &self.counts.timed_out)
        return 0

    cdef bint working(self) noexcept:
        for slot in self.slots:
            if (<Slot>slot).busy and not (<Slot>slot).lost:
                return True
        return False

    cdef void give_up(self, object error) noexcept:
        """Fails the queued requests if no slot is left that could come free."""
        while not self.working() and self.single_rows.length + self.whole_batches.length:
            queue = self.single_rows if self.single_rows.length else self.whole_batches
            self.end(queue.first, error, &self.counts.failed)

    cdef void wake_closers(self) noexcept:
        while not (self.closers.empty() or self.working()):
            wake_up(self.closers.back(), 0)
            self.closers.pop_back()

    cdef void shut(self) noexcept:
        """Refuses new requests. Each busy slot retires when it runs out of work."""
        self.closed = True
        if process.forked or process.exiting:
            return
        for slot in self.slots:
            if not (<Slot>slot).busy and (<Slot>slot).worker is not None:
                (<Slot>slot).retire()


@cython.no_gc_clear
cdef class PipelineCore:
    """The compiled part of `Pipeline`. The slots' threads do not refer to it, so it can be collected."""

    cdef Scheduler scheduler

    def __dealloc__(self):
        # Until it is closed, its threads keep the cycle collector from clearing it.
        if self.scheduler is not None and not self.scheduler.closed:
            self.scheduler.shut()

    cdef inline Scheduler open(self):
        if self.scheduler is None:
            raise ClosedError("The pipeline was never set up.")
        return self.scheduler

    def _set_up(
        self, DeviceCore device not None, tuple inputs not None, tuple outputs not None, buckets, max_queue,
        slots,
    ) -> None:
        """Each of `slots` is a stream, a pinned buffer per field, and an executable per bucket."""
        cdef Scheduler scheduler = Scheduler.__new__(Scheduler)
        cdef Slot slot
        if self.scheduler is not None:
            raise TypeError("a pipeline is set up only once")
        scheduler.device, scheduler.inputs, scheduler.outputs = device, inputs, outputs
        scheduler.buckets, scheduler.largest, scheduler.max_queue = buckets, buckets[-1], max_queue
        scheduler.single_rows, scheduler.whole_batches, scheduler.slots = RequestQueue(), RequestQueue(), []
        scheduler.batches.resize(len(buckets))
        scheduler.latencies.resize(LATENCY_SAMPLES)
        try:
            for stream, staging, executables in slots:
                slot = Slot.__new__(Slot)
                scheduler.slots.append(slot)
                slot.set_up(scheduler, stream, staging, executables)
        except BaseException:
            scheduler.shut()
            raise
        self.scheduler = scheduler

    def run(self, *, timeout=None, **inputs):
        """Runs a batch of any number of rows, waits, and returns a dict of new arrays.

        After a timeout or Ctrl-C the request is dropped, and the pipeline stays usable.
        """
        cdef Deadline deadline
        cdef Scheduler scheduler = self.open()
        start_deadline(&deadline, timeout)
        cdef Request request = make_request(scheduler.inputs, scheduler.outputs, inputs, False)
        cdef Slot slot = scheduler.find_room(request)
        scheduler.admit(request, slot)
        if slot is not None:
            slot.start(&deadline)
        if not request.done:
            try:
                if not request.wait(&deadline):
                    scheduler.expire(request, deadline.timeout)
            finally:
                scheduler.end(request, None, &scheduler.counts.cancelled)
        return request.outcome()

    def _submit(self, dict inputs not None, bint single, timeout, Wakeup wakeup not None):
        """Starts or queues a request, which fires `wakeup` when it is done. It never waits for the device."""
        cdef Deadline deadline
        cdef Scheduler scheduler = self.open()
        start_deadline(&deadline, timeout)
        cdef Request request = make_request(scheduler.inputs, scheduler.outputs, inputs, single)
        cdef Slot slot = scheduler.find_room(request)
        if slot is None or request.rows > scheduler.largest:
            request.copy_inputs(len(scheduler.inputs))
            slot = scheduler.find_room(request)  # other threads may have run
        request.token = wakeup.arm()
        scheduler.admit(request, slot)
        if slot is not None:
            slot.start(NULL)
        return request

    def _expire(self, Request request not None, double timeout) -> None:
        self.open().expire(request, timeout)

    def _cancel(self, Request request not None) -> None:
        cdef Scheduler scheduler = self.open()
        if not process.forked:
            scheduler.end(request, None, &scheduler.counts.cancelled)

    @property
    def closed(self) -> bool:
        """Whether it refuses new requests."""
        return self.scheduler is None or self.scheduler.closed

    def _shut(self, Wakeup drained not None) -> None:
        """Fires `drained` when every accepted request has finished."""
        cdef Scheduler scheduler = self.open()
        check_caller()
        scheduler.shut()
        scheduler.closers.push_back(drained.arm())
        scheduler.wake_closers()

    def _drain(self, timeout) -> None:
        """Shuts, and waits for every accepted request. Then waits for the slots' threads to end."""
        cdef Deadline deadline
        cdef Slot slot
        cdef Scheduler scheduler = self.scheduler
        start_deadline(&deadline, timeout)
        if scheduler is None or process.forked:
            return
        check_caller()
        scheduler.shut()
        for slot in scheduler.slots:
            launching = slot.busy and not slot.delegated and slot.caller == current_thread_id()
            if launching or (slot.thread == current_thread_id() and slot.worker.running):
                return  # a finalizer or a signal handler, which would wait for itself
        while scheduler.working() and not process.exiting:
            if expired(&deadline):
                raise TimeoutError(
                    f"The pipeline's requests did not finish within {deadline.timeout:g} s. They go on, and "
                    "close() can be called again."
                )
            sleep_briefly(&deadline)
        start_deadline(&deadline, None)
        for slot in () if process.exiting else scheduler.slots:
            slot.worker.join(&deadline)

    def _snapshot(self) -> tuple:
        """The counts, the batches by bucket, and the latest latencies in nanoseconds."""
        cdef Scheduler scheduler = self.open()
        cdef Counts counts = scheduler.counts
        cdef vector[uint64_t] batches = scheduler.batches, latencies = scheduler.latencies
        cdef Py_ssize_t in_flight = 0, queued = scheduler.single_rows.length + scheduler.whole_batches.length
        for slot in scheduler.slots:
            in_flight += (<Slot>slot).busy
        latencies.resize(min(counts.completed, <uint64_t>LATENCY_SAMPLES))
        return {**<dict>counts, "queued": queued, "in_flight": in_flight}, batches, latencies
