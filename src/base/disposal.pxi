"""The threads that release things: each device's disposer, and the reaper that finds finished work."""

cimport cython
from cpython.ref cimport Py_INCREF

from collections import deque

from rtcore._errors import Error

cdef enum:
    # While the disposer works, it asks this often whether another library has begun a capture.
    CAPTURE_CHECK_NS = 1_000_000
    # Each of the reaper's passes takes the GIL from the user's threads, so they are rare.
    REAPER_DELAY_NS = 20_000_000

cdef set deferring = set()  # the timelines that have deferred releases
cdef rt_link* returned_tokens = NULL
cdef list devices = []
cdef Py_ssize_t devices_adopted = 0


@cython.final
cdef class Disposer:
    """Runs a device's releases between captures, and on a thread of its own, as they may wait."""

    cdef int add(self, Resource resource) except -1:
        self.backlog.append(resource)
        self.backlog_bytes += resource.nbytes
        self.added += 1
        self.worker.wake()
        return 0

    cdef int flush(self, Deadline* deadline, double longest) except -1:
        """Waits for the releases so far, but gives up quietly during a capture or when time is up."""
        cdef uint64_t wanted = self.added, started = now_ns()
        look_for_captures(captured)
        while self.done < wanted and not (capture_is_open() or process.exiting or expired(deadline)):
            if now_ns() - started > longest * 1e9:
                break
            sleep_briefly(deadline)
        return 0

    def _work(self):
        cdef Resource resource
        cdef uint64_t asked = 0
        if not self.adopted:
            self.adopted = True
            call_backend(self.device, self.device.table.device_adopt_thread)
        while self.backlog and not process.exiting:
            if capturable and now_ns() - asked > CAPTURE_CHECK_NS:
                look_for_captures(capturable)
                asked = now_ns()
            if capture_is_open() or process.exiting:
                break
            resource = self.backlog.popleft()
            destroy_quietly(resource)
            self.backlog_bytes -= resource.nbytes
            self.done += 1


cdef void destroy_quietly(Resource resource) noexcept:
    """An exception is printed, and does not end the disposer's thread."""
    warn_if_leaked(resource.device, resource.destroy())


cdef void wake_disposers() noexcept:
    cdef DeviceCore device
    for device in devices:
        if device.disposer.backlog:
            device.disposer.worker.wake()


@cython.final
@cython.no_gc
cdef class Token:
    cdef object payload
    cdef rt_link link


cdef void* keep_until_called(object payload) except NULL:
    """Keeps `payload` until `stop_keeping` gets the result, which any thread may do without the GIL."""
    reaper.start()  # a program that uses only PJRT has opened no device
    cdef Token token = Token.__new__(Token)
    token.payload, token.link.owner = payload, <void*>token
    Py_INCREF(token)  # the call may come after the interpreter has gone
    return <void*>token


cdef void stop_keeping(void* token) noexcept nogil:
    if rt_push(&returned_tokens, &(<Token>token).link):
        sem_post(&reaper.semaphore)


cdef void stop_keeping_now(void* token) noexcept:
    release_reference(<PyObject*>token)


cdef list timelines_with_deferred():
    return list(deferring)


def _reap():
    """Releases what finished work held, so that users need not synchronise for that."""
    global devices_adopted
    cdef DeviceCore device
    cdef Timeline timeline
    cdef rt_link* link = rt_take_all(&returned_tokens)
    cdef void* token
    while devices_adopted < len(devices):
        device = devices[devices_adopted]
        devices_adopted += 1
        call_backend(device, device.table.device_adopt_thread)
    while link != NULL:
        token, link = link.owner, link.next
        stop_keeping_now(token)
    for timeline in list(deferring):
        try:
            timeline.check_deferred()
        except Error:
            pass  # tried again on the next pass; a lasting failure also meets the stream's users
        timeline.collect()
    look_for_captures(captured)
    if deferring or captured:
        reaper.wake()


cdef Worker reaper = Worker("rtcore-reaper", _reap, REAPER_DELAY_NS)


cdef int start_threads(DeviceCore device) except -1:
    cdef Disposer disposer = Disposer.__new__(Disposer)
    disposer.device, disposer.backlog = device, deque()
    disposer.worker = Worker(f"rtcore-disposer-{device.label}", disposer._work, 0)
    device.disposer = disposer
    reaper.start()
    disposer.worker.start()
    devices.append(device)
    return 0
