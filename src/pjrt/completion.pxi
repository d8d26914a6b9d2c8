"""Waiting for a plugin's events, with the waits and wakeups that streams use."""

cimport cython

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._backend cimport RT_NOT_READY, RT_OK, RT_QUERIES_CAN_SLEEP, RT_SCHEDULE_AUTO
from rtcore._native._base cimport Deadline, DeviceCore, Wakeup, check_deadline, poll, process, wake_up
from rtcore._native._pjrt_abi cimport invoke

# All that `poll` asks of a device is how to idle.
cdef DeviceCore idling = DeviceCore.__new__(DeviceCore)
idling.traits, idling.wait_schedule = RT_QUERIES_CAN_SLEEP, RT_SCHEDULE_AUTO


cdef int query_outcome(void* device, void* target, uint64_t pause) except? -1 nogil:
    cdef Outcome* outcome = <Outcome*>target
    return RT_OK if outcome.done() or (pause and outcome.sleep(pause)) else RT_NOT_READY


cdef void on_ready(void* error, void* target) noexcept nogil:
    cdef Outcome* outcome = <Outcome*>target
    if not outcome.end_part(error, wake_up):
        discard(outcome.api, error)
    cdef void* token = outcome.leave()
    if token != NULL:
        release_later(token)
        end_work()


cdef void destroy_event(Table table, void* event) noexcept:
    cdef abi.Event_Destroy args
    args.event = event
    discard(table.api, invoke(table.api, &args))


@cython.final
@cython.no_gc
cdef class Completion:
    """Work that had not ended, or had failed, when it was queued."""

    def __cinit__(self, Table table not None, size_t parts):
        self.table, self.outcome = table, new Outcome(table.api, parts)

    def __dealloc__(self):
        if self.outcome != NULL and not (process.forked or process.exiting):
            discard(self.table.api, self.outcome.error())
            del self.outcome

    cdef void release_inputs(self) noexcept:
        """Once the work has ended, lets go of what it used."""
        if self.outcome.all_ended():
            for event in self.events:
                destroy_event(self.table, event)
            self.events.clear()
            self.kept = None

    cdef int wait_ignoring_errors(self, Deadline* deadline) except -1:
        """Waits, whether the work succeeds or not."""
        while poll(idling, query_outcome, self.outcome, deadline, NULL) == RT_NOT_READY:
            check_deadline(deadline)
        return 0

    cdef int wait(self, Deadline* deadline) except -1:
        self.wait_ignoring_errors(deadline)
        self.query()
        return 0

    cdef bint query(self) except -1:
        if not self.outcome.done():
            return False
        self.release_inputs()
        if self.outcome.error() != NULL:
            raise self.table.exception(self.outcome.error(), self.call)
        return True

    def ended(self):
        """Raises if the work failed."""
        return self.query()

    def fire_at_end(self, Wakeup wakeup not None):
        cdef void* token = wakeup.arm()
        if not self.outcome.subscribe(token):
            wake_up(token, 0)


@cython.final
@cython.no_gc
cdef class Watcher:
    """Lent to the plugin, so that work is settled even if nobody waits for it."""

    cdef Completion completion

    def __dealloc__(self):
        if not (process.forked or process.exiting):
            self.completion.release_inputs()


cdef bint has_succeeded(Table table, void* event) noexcept:
    cdef abi.Event_IsReady state
    cdef abi.Event_Error status
    state.event = status.event = event
    cdef void* error = invoke(table.api, &state)
    if error == NULL and state.is_ready:
        error = invoke(table.api, &status)
    if error != NULL:
        discard(table.api, error)
    return error == NULL and state.is_ready


cdef Completion watch(Table table, void** events, size_t count, const char* call, object kept):
    """Takes over events, and holds `kept` until all are ready. None: the work has succeeded already."""
    cdef abi.Event_OnReady request
    cdef void* error
    while count and has_succeeded(table, events[count - 1]):
        count -= 1
        destroy_event(table, events[count])
    if count == 0:
        return None
    cdef Completion completion = Completion.__new__(Completion, table, count)
    cdef Watcher watcher = Watcher.__new__(Watcher)
    completion.events.assign(events, events + count)
    completion.call, completion.kept, watcher.completion = call, kept, completion
    completion.outcome.token = keep_for_plugin(watcher)
    begin_work()
    request.callback, request.user_arg = on_ready, completion.outcome
    for event in completion.events:
        request.event = event
        error = invoke(table.api, &request)
        if error != NULL:
            on_ready(error, completion.outcome)
    return completion
