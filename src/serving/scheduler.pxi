"""Which of a pipeline's requests run next, on which slot, and when.

A slot is free beside a waiting request only during a pause, or while single rows are held back for a fuller
batch. With `max_delay` that is for a set time. Without it, rows are held back only for tasks in lockstep:

- A row that arrives within a few turns of the event loop after tasks were woken is taken to be from one of
  them. It waits for the rest of them, and for the tasks of any running batch that would fit in with them.
- The rows are released once the batch is full, all of those have returned, or the turns are over. Any row
  that arrives after the turns releases them too.
- If the loop does not get to that, a free slot's thread launches them when they are `due`.

The GIL guards this state, and no step that changes it runs Python code.
"""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t
from libcpp.vector cimport vector

from rtcore._native._base cimport DeviceCore, current_thread_id, now_ns, process, wake_up

from rtcore._errors import ClosedError, OverloadedError

cdef enum:
    # How many turns of its loop a woken task gets to return. `gather` and `wait_for` together take six.
    RETURN_TURNS = 8
    # A loop that makes no progress for this long is not waited for.
    STALL_NS = 10_000_000


cdef void wake_all(vector[void*]& tokens) noexcept:
    while not tokens.empty():
        wake_up(tokens.back(), 0)
        tokens.pop_back()


@cython.final
cdef class Scheduler:
    """The slots, and the requests that wait for one."""

    cdef DeviceCore device
    cdef Layout layout
    cdef Py_ssize_t max_queue
    cdef uint64_t max_delay
    cdef list slots
    cdef RequestQueue single_rows, whole_batches
    cdef Statistics statistics

    cdef bint closed
    cdef object kept            # the pipeline's `forward` and `keep`, from its closing to its last batch
    cdef vector[void*] closers  # the wakeup tokens of tasks that wait for it to drain
    cdef vector[unsigned long] pauses  # the thread of each
    cdef vector[void*] pausers  # the tokens of tasks that wait for the running batches

    # Tasks in lockstep
    cdef size_t expected        # woken, and yet to return
    cdef uint64_t expected_until
    cdef uint64_t held_until    # 0: nothing is held back for them
    cdef uint64_t batch_ns      # how long the batch that woke them took
    cdef int turns_left
    cdef uint64_t turned_at

    cdef inline int check_open(self) except -1:
        if process.unusual or self.device.fault is not None:
            self.device.check_usable()
        if self.closed:
            raise ClosedError("The pipeline is closed.")
        if process.exiting:
            raise ClosedError("The interpreter is exiting, and no longer runs a pipeline's requests.")
        return 0

    cdef inline Py_ssize_t queued(self) noexcept:
        return self.single_rows.length + self.whole_batches.length

    cdef inline Slot free_slot(self):
        for slot in self.slots:
            if not ((<Slot>slot).busy or (<Slot>slot).stopped):
                return <Slot>slot
        return None

    cdef bint working(self) noexcept:
        for slot in self.slots:
            if (<Slot>slot).busy and not (<Slot>slot).lost:
                return True
        return False

    cdef inline bint is_paused_by_this_thread(self) noexcept:
        for thread in self.pauses:
            if thread == current_thread_id():
                return True
        return False

    # Arrival

    cdef inline Slot find_room(self, Request request):
        """A slot for the caller to launch the request on, or None if it needs none or must queue."""
        self.check_open()
        if not request.rows:
            return None
        cdef Slot slot = self.free_slot() if self.pauses.empty() else None
        if slot is None and self.queued() >= self.max_queue:
            self.statistics.counts.rejected += 1
            state = "The pipeline's slots are busy" if self.pauses.empty() else "The pipeline is paused"
            raise OverloadedError(
                f"{state} and its queue is full (max_queue={self.max_queue}). Try again later, or raise "
                "max_queue."
            )
        if request.single and (self.single_rows.length or self.should_wait(request)):
            return None
        return slot

    cdef inline int admit(self, Request request, Slot slot) except -1:
        """`slot` is what `find_room` has just returned. The caller must start it."""
        self.statistics.counts.requests += 1
        if not request.rows:
            request.started = request.arrived
            self.complete(request, request.arrived)
            return 0
        if request.single and not self.max_delay:
            self.note_arrival(request)
        if slot is not None:
            slot.take(request, request.arrived)
        if request.taken < request.rows:
            self.queue_of(request).append(request)
        return self.dispatch() if self.queued() else 0

    cdef inline RequestQueue queue_of(self, Request request):
        return self.single_rows if request.single else self.whole_batches

    # Holding rows back

    cdef inline bint is_returning(self, Request request) noexcept:
        return self.expected and request.arrived < self.expected_until

    cdef bint should_wait(self, Request request) noexcept:
        """Whether a row that is about to be admitted should wait for others."""
        cdef size_t rows = self.single_rows.length + 1
        cdef size_t elements = self.single_rows.elements + request.elements
        if self.layout.is_full(rows, elements):
            return False
        if self.max_delay or (self.held_until and self.turns_left):
            return True
        return self.is_returning(request) and (self.expected > 1 or self.fits_with_running(rows, elements))

    cdef bint fits_with_running(self, size_t rows, size_t elements) noexcept:
        """Whether there are running batches of single rows, and one batch would hold theirs and these."""
        cdef bint found = False
        for slot in self.slots:
            if (<Slot>slot).worth_waiting_for:
                found = True
                rows += (<Slot>slot).staging.rows
                elements += (<Slot>slot).staging.elements
        return found and self.layout.can_hold(rows, elements)

    cdef void hold(self, uint64_t now, size_t rows, size_t elements) noexcept:
        """A running batch should take about as long as the last did, and is given twice that."""
        self.held_until = now + STALL_NS
        if self.fits_with_running(rows, elements):
            self.held_until += 2 * self.batch_ns

    cdef void note_arrival(self, Request request) noexcept:
        if not self.should_wait(request):
            self.held_until = 0
        elif self.is_returning(request):
            self.hold(
                request.arrived, self.single_rows.length + 1, self.single_rows.elements + request.elements)
        if self.is_returning(request):
            self.expected -= 1
            self.expected_until = request.arrived + STALL_NS

    cdef void note_woken(self, size_t tasks, uint64_t now, uint64_t batch_ns) noexcept:
        self.expected = min(tasks + (self.expected if now < self.expected_until else 0), self.layout.max_rows)
        self.expected_until, self.batch_ns = now + STALL_NS, batch_ns
        if self.turns_left:
            self.turns_left = RETURN_TURNS
        if self.held_until and (self.expected or self.waits_for_running()):
            self.hold(now, self.single_rows.length, self.single_rows.elements)
        else:
            self.held_until = 0

    cdef inline bint waits_for_running(self) noexcept:
        return self.fits_with_running(self.single_rows.length, self.single_rows.elements)

    cdef int note_resumed(self, object future) except -1:
        """A task that a batch woke is running again."""
        if self.max_delay or not (self.held_until or self.expected > 1 or self.waits_for_running()):
            self.expected = 0  # a lone client
            return 0
        cdef uint64_t now = now_ns()
        self.expected_until = now + STALL_NS
        if self.held_until:
            self.held_until = max(self.held_until, now + STALL_NS)
        return self.watch_turns(future, now)

    cdef int watch_turns(self, object future, uint64_t now) except -1:
        cdef bint watching = self.turns_left and now < self.turned_at + STALL_NS
        self.turns_left = RETURN_TURNS
        if not watching:
            self.turned_at, loop = now, future.get_loop()
            loop.call_soon(self._turn, loop)
        return 0

    def _turn(self, loop):
        if process.forked or not self.turns_left:
            return
        self.turns_left, self.turned_at = self.turns_left - 1 if self.expected else 0, now_ns()
        if self.turns_left:
            loop.call_soon(self._turn, loop)
            return
        self.expected = 0
        if self.held_until and not self.waits_for_running():
            self.held_until = 0
            self.dispatch()

    cdef inline bint holds_back(self) noexcept:
        """Whether single rows wait for nothing but their time, if a slot is free."""
        return self.single_rows.length and self.pauses.empty()

    cdef uint64_t due(self) noexcept:
        """When the single rows must be launched, of which there are some. 0: at once."""
        if self.closed or self.layout.is_full(self.single_rows.length, self.single_rows.elements):
            return 0
        return self.single_rows.first.arrived + self.max_delay if self.max_delay else self.held_until

    # Launching

    cdef inline bint fill(self, Slot slot) except -1:
        """Gives an empty slot the oldest request that may run, and with a single row all others that fit."""
        if not self.queued():
            return False
        cdef uint64_t now = now_ns()
        cdef Request request = self.whole_batches.first
        cdef Request single = self.single_rows.first if self.holds_back() and self.due() <= now else None
        # A pause lets a split request finish, or its answer could come from two sets of weights.
        if request is not None and not (self.pauses.empty() or request.taken):
            request = None
        if request is not None and (single is None or request.arrived <= single.arrived):
            slot.take(request, now)
            if request.taken == request.rows:
                self.whole_batches.remove(request)
            return True
        if single is None:
            return False
        if 0 < self.held_until <= now:  # whatever they waited for is slow, so nobody waits for it again
            for other in self.slots:
                (<Slot>other).worth_waiting_for = False
            self.expected = 0
        self.held_until = 0
        while single is not None and slot.staging.room_for(single):
            slot.take(single, now)
            self.single_rows.remove(single)
            single = self.single_rows.first
        return True

    cdef int dispatch(self) except -1:
        """Hands whatever may run to the free slots' threads, and has one of them watch over the rest."""
        cdef Slot slot = self.free_slot()
        while slot is not None and self.fill(slot):
            slot.delegate()
            slot = self.free_slot()
        if slot is not None and self.holds_back():
            slot.wake_by(self.due())
        return 0

    cdef inline int settle(self) except -1:
        """Does all that follows from a slot's coming free, a pause's end or a close."""
        if self.queued():
            self.dispatch()
        if self.closed and not self.queued():
            self.retire_free_slots()
        if (self.pausers.empty() and self.closers.empty()) or self.working():
            return 0
        wake_all(self.pausers)
        if not self.queued():
            wake_all(self.closers)
        return 0

    # Ending

    cdef inline void end(self, Request request, object error, uint64_t* counter) noexcept:
        """Rows that a slot has taken still run, and their results go nowhere."""
        if request.done:
            return
        if request.queued:
            self.queue_of(request).remove(request)
        counter[0] += 1
        request.finish(error)

    cdef inline void complete(self, Request request, uint64_t now) noexcept:
        if not request.done:
            self.statistics.add_latency(request, now)
            self.end(request, None, &self.statistics.counts.completed)

    cdef int expire(self, Request request, double timeout) except -1:
        error = TimeoutError(f"The request was not answered within {timeout:g} s, and has been dropped.")
        self.end(request, error, &self.statistics.counts.timed_out)
        return 0

    cdef void give_up(self, object error) noexcept:
        """Fails the queued requests if no slot is left that could run them."""
        while self.queued() and not self.working() and self.free_slot() is None:
            queue = self.single_rows if self.single_rows.length else self.whole_batches
            self.end(queue.first, error, &self.statistics.counts.failed)

    cdef int shut(self, object kept) except -1:
        """Refuses new requests. The slots retire when they run out of work."""
        self.closed = True
        if kept is not None:
            self.kept = kept
        return 0 if process.forked or process.exiting else self.settle()

    cdef void retire_free_slots(self) noexcept:
        cdef Slot slot
        cdef bint busy = False, lost = False
        for slot in self.slots:
            if not (slot.busy or slot.stopped):
                slot.retire()
        for slot in self.slots:
            busy, lost = busy or slot.busy, lost or slot.lost
        if busy or self.kept is None:
            return
        if lost:  # nobody will learn when its work ends
            Py_INCREF(self.kept)
        self.kept = None
