"""What a debug build asserts of every timeline."""

from libc.stdint cimport UINT64_MAX

cdef extern from "Python.h":
    void fail_invariant "Py_FatalError"(const char* message)


cdef void check_invariants(Timeline timeline) noexcept:
    """A debug build calls this after each operation, query and change of phase."""
    cdef StreamErrors errors = timeline.errors
    cdef uint64_t latest = 0
    if timeline.current and not (timeline.lock.holder and timeline.current <= timeline.submitted):
        fail_invariant("an operation is being queued without the lock or a count")
    if timeline.completed > timeline.submitted and timeline.completed != UINT64_MAX:
        fail_invariant("more operations are done than were queued")
    if max(timeline.query_count, timeline.last_free) > timeline.submitted:
        fail_invariant("a query or a free has a count that was never given out")
    for fence in timeline.fences:
        if not latest <= (<Fence>fence).count <= timeline.submitted:
            fail_invariant("the fences are out of order")
        latest = (<Fence>fence).count
    if timeline.deferred.empty() and (timeline.deferred_bytes or timeline in deferring):
        fail_invariant("no release is deferred, but one is counted")
    if timeline.phase == DETACHED and not timeline.is_fenced(timeline.submitted):
        fail_invariant("a detached stream has work that no fence covers")
    if timeline.phase >= DETACHED and (timeline.current or timeline in capturable):
        fail_invariant("a handle that was given up is still in use")
    if in_own_capture(timeline) and not timeline.owners:
        fail_invariant("a capture does not own its stream")
    if timeline.capture is not None and timeline.capture.foreign and timeline.origin == OWNED:
        fail_invariant("another library captures a stream that it cannot know")
    if (errors.fault is not None) != (timeline.slow_reasons & FAULTED != 0):
        fail_invariant("a fault does not stop the next operation")
    if errors.unreported != (
        errors.call_error is not None or (errors.fault is not None and not errors.fault_reported)
    ):
        fail_invariant("an error's report is lost")
    if min(timeline.readers, timeline.writers, timeline.wrappers, timeline.owners) < 0:
        fail_invariant("a count of users is negative")
