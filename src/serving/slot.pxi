"""A pipeline's slot: the call that stages, launches and waits, and when the slot is free again.

A caller that finds a slot free launches on it. A slot that is still busy when that caller must go, and all
requests that had to queue, belong to the slot's thread. So nothing that befalls a caller, such as a cancel, a
signal or the end of its event loop, frees a slot early or holds up anybody else.

The GIL guards this state, and no step that changes it runs Python code.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from rtcore._native._backend cimport RT_NOT_READY, RT_OK, rt_backend
from rtcore._native._base cimport (
    OWNED, Deadline, DeviceCore, Timeline, Worker, call_backend, current_thread_id, now_ns, poll_without_gil,
    process, sleep_ns, start_deadline, timeline_of,
)
from rtcore._native._rt cimport (
    Executable, LaunchSteps, Stream, launch_executable, queue_executable, synchronize_stream,
)

from rtcore._errors import Error

cdef enum:
    # How often a slot's thread looks up from a long wait, to see whether the interpreter is exiting.
    EXIT_CHECK_NS = 100_000_000
    # A slot whose stream cannot be queried this many times running is not counted on any more.
    RETRIES_UNTIL_LOST = 100
    RETRY_NS = 10_000_000


cdef struct Member:
    PyObject* request
    size_t rows


@cython.final
cdef class Slot:
    """A stream, its staging memory and a thread, for one batch at a time."""

    cdef Scheduler scheduler
    cdef Stream stream
    cdef Timeline timeline
    cdef Staging staging
    cdef Worker worker
    cdef unsigned long thread, caller
    cdef bint busy
    cdef bint delegated  # it is its thread's, not a caller's
    cdef bint lost
    cdef bint stopped  # it has retired
    # A free slot's thread sleeps on this lock until the rows that are held back are due.
    cdef PyThread_type_lock alarm
    cdef uint64_t asleep_until

    # The batch
    cdef vector[Member] members, former_members
    cdef uint64_t started
    cdef bint worth_waiting_for  # by rows that could share a batch with its tasks' next
    cdef Deadline* deadline      # of the launch in progress; NULL if that does not wait
    cdef int progress            # the answer to its last query
    cdef uint64_t launch_count
    cdef uint64_t count_before   # the stream's operations before its launch
    cdef bint launched
    cdef bint answered

    def __dealloc__(self):
        if self.alarm != NULL:
            PyThread_free_lock(self.alarm)

    cdef int set_up(self, Scheduler scheduler, Stream stream, Staging staging) except -1:
        self.scheduler, self.stream, self.staging = scheduler, stream, staging
        self.timeline = stream.timeline()
        stream.scratch_arenas = None  # the warm-up's scratch memory; the graphs have their own
        self.alarm = PyThread_allocate_lock()
        if self.alarm == NULL:
            raise MemoryError()
        PyThread_acquire_lock(self.alarm, NOWAIT_LOCK)
        self.worker = Worker(f"rtcore-pipeline-{scheduler.device.label}", self._work, 0)
        return self.worker.start()

    cdef inline int take(self, Request request, uint64_t now) except -1:
        """Adds to the batch as many of the request's rows as fit. At least one must."""
        cdef size_t count = self.staging.room_for(request)
        self.members.emplace_back()
        self.members.back().request, self.members.back().rows = <PyObject*>request, count
        Py_INCREF(request)
        if not request.taken:
            request.started = now
        self.busy, self.started, self.worth_waiting_for = True, now, request.single
        return self.staging.add(request, count)

    cdef inline bint launch(self, Deadline* deadline) except -1:
        """Stages and launches; with `deadline`, also waits for one slice. True if the results are out.

        It lets go of the GIL once, as getting it back can take milliseconds beside a busy thread.
        """
        cdef Staging staging = self.staging
        cdef Executable executable = staging.choose_executable()
        cdef LaunchSteps steps = LaunchSteps(<void*>self, stage_batch, wait_for_batch)
        self.deadline, self.progress = deadline, RT_NOT_READY
        self.launched, self.count_before = True, self.timeline.submitted
        cdef Timeline timeline = timeline_of(self.stream)  # `forward` could have kept and closed it
        self.scheduler.statistics.add_batch(staging.choice, staging.elements, staging.bucket)
        # Observers must see the launch and its wait, and a callback's exception must be reported.
        if process.observed or executable.objects is not None:
            with nogil:
                staging.stage()
            launch_executable(executable, self.stream)
            return False
        queue_executable(executable, timeline, True, &steps)
        timeline.apply_status(self.progress, self.launch_count)
        return self.progress == RT_OK

    cdef inline void answer(self, object error) noexcept:
        """Tells the batch's requests how it went, once."""
        cdef Request request
        cdef Member member
        cdef size_t woken = 0
        if self.answered:
            return
        cdef uint64_t now = now_ns()
        self.answered, self.worth_waiting_for = True, False
        for member in self.members:
            request = <Request>member.request
            request.answered += member.rows
            woken += request.single and not request.done
            if error is not None:
                self.scheduler.end(request, error, &self.scheduler.statistics.counts.failed)
            elif request.answered == request.rows:
                self.scheduler.complete(request, now)
        if (<Request>self.members[0].request).single:
            self.scheduler.note_woken(woken, now, now - self.started)

    cdef inline int advance(self) except -1:
        """Takes the next batch or becomes free. The device has finished, or the slot is lost and closed."""
        cdef Member member
        if self.former_members.empty():
            self.former_members.swap(self.members)
        for member in self.members:
            self.former_members.push_back(member)
        self.members.clear()
        self.staging.clear()
        self.busy = self.launched = self.answered = False
        if self.lost:
            self.delegated = False
            self.retire()
        elif self.scheduler.fill(self):
            self.delegate()
        else:
            self.delegated = False
        self.scheduler.settle()
        while not self.former_members.empty():  # last, as that can run any finalizer
            member = self.former_members.back()
            self.former_members.pop_back()
            Py_XDECREF(member.request)
        return 0

    cdef void delegate(self) noexcept:
        if not self.delegated:
            self.delegated = True
            self.wake_by(0)

    cdef void wake_by(self, uint64_t time) noexcept:
        """Has its thread look at the slot and the queue, at that time or sooner."""
        if not self.asleep_until:
            self.worker.wake()
        elif time < self.asleep_until:
            self.asleep_until = 0
            PyThread_release_lock(self.alarm)

    cdef void retire(self) noexcept:
        self.stopped = True
        if self.worker is not None:
            self.worker.stop()
            self.wake_by(0)
        _resources = self.stream, self.staging
        self.stream = self.timeline = self.staging = None

    cdef inline int start(self, Deadline* deadline) except -1:
        """The part of a batch that its caller does."""
        self.caller = current_thread_id()
        try:
            finished = self.launch(deadline)
        except BaseException as error:
            if not isinstance(error, Exception):  # Ctrl-C, in an observer's Python code
                self.scheduler.end(
                    <Request>self.members[0].request, error, &self.scheduler.statistics.counts.cancelled)
            self.answer(error)
            finished = False
        if not finished:
            self.delegate()
            return 0
        self.answer(None)
        return self.advance()

    cdef bint is_run_by_this_thread(self) noexcept:
        """Whether a finalizer or a signal handler that waited for the slot would wait for itself."""
        if self.busy and not self.delegated and self.caller == current_thread_id():
            return True
        return self.thread == current_thread_id() and self.worker.running

    # The slot's thread

    def _work(self):
        cdef DeviceCore device = self.scheduler.device
        if not self.thread:
            self.thread = current_thread_id()
            call_backend(device, device.table.device_adopt_thread)
        while not process.exiting:
            if self.delegated:
                if not self.run_batch():
                    return
            elif self.scheduler.holds_back() and self.scheduler.free_slot() is self:
                self.sleep_until(self.scheduler.due())
                self.scheduler.settle()
            else:
                return

    cdef void sleep_until(self, uint64_t time) noexcept:
        cdef uint64_t now = now_ns()
        cdef bint woken
        if time <= now:
            return
        time = self.asleep_until = min(time, now + EXIT_CHECK_NS)
        with nogil:
            woken = PyThread_acquire_lock_timed(self.alarm, (time - now) // 1000 + 1, False)
        if not (woken or self.asleep_until):  # the alarm came while it waited for the GIL
            PyThread_acquire_lock(self.alarm, NOWAIT_LOCK)
        self.asleep_until = 0

    cdef bint run_batch(self) except -1:
        """False if the slot is given up."""
        cdef Deadline deadline
        cdef bint finished = False
        start_deadline(&deadline, None)
        try:
            finished = not self.launched and self.launch(&deadline)
        except BaseException as error:
            self.answer(error)
        if not finished:
            if not self.wait_for_device(&deadline):
                return False
            try:
                self.collect()
            except BaseException as error:
                self.answer(error)
        self.answer(None)
        self.advance()
        return True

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
                    self.scheduler.settle()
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
                self.stream = self.scheduler.device.stream(priority=self.stream.priority)
                self.timeline = self.stream.timeline()
        if timeline.errors.call_count > self.count_before:
            raise Error("A call in this batch failed, and another wait on the device raised its exception.")
        if not self.answered:
            with nogil:
                self.staging.copy_out()
        return 0


cdef int stage_batch(void* slot) noexcept nogil:
    (<Slot>slot).launch_count = (<Slot>slot).timeline.current
    (<Slot>slot).staging.stage()
    return RT_OK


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
        (<Slot>slot).staging.copy_out()
    (<Slot>slot).progress = status
    return 0
