"""Who still uses what, and the release of what nobody does.

Each stream counts its operations, and a resource notes the count of its last use on each stream. When
its last owner lets go, it is parked on a stream that has not got that far, and released later. All of
this state is guarded by the GIL.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF

from rtcore._native._backend cimport RT_DEINITIALIZED, RT_OK, RT_RELEASES_ARE_SAFE, rt_status_is_fatal

import warnings
from collections import deque

from rtcore._errors import Error

cdef extern from *:
    """
    // A chain of objects that each free the next would overflow the stack, so deep ones wait their turn.
    static void rt_release_reference(PyObject* value) {
        static thread_local int depth = 0;
        static thread_local std::vector<PyObject*> waiting;
        if (depth >= 16) return waiting.push_back(value);
        ++depth;
        Py_XDECREF(value);
        while (depth == 1 && !waiting.empty()) {
            value = waiting.back();
            waiting.pop_back();
            Py_XDECREF(value);
        }
        --depth;
    }
    """
    void rt_release_reference(PyObject* value)

cdef enum:
    # Up to this many earlier uses are searched each time that the stream changes.
    FEW_USES = 8
    # While the disposer works, it asks this often whether another library has begun a capture.
    CAPTURE_CHECK_NS = 1_000_000
    # Parking this much makes the stream's next operation record a fence.
    FENCE_BYTES = 16 << 20
    # Each of the reaper's passes takes the GIL from the user's threads, so they are rare.
    REAPER_DELAY_NS = 20_000_000

cdef set watched = set()
cdef set capturable = set()  # streams that other libraries know
cdef set captured = set()    # those of them that were capturing when last asked
cdef rt_link* returned_tokens = NULL
cdef list devices = []
cdef Py_ssize_t devices_adopted = 0


cdef int warn_if_leaked(DeviceCore device, int status) except -1:
    if status != RT_OK and status != RT_DEINITIALIZED:
        error = device.error(status, "release a resource, which is leaked")
        if not rt_status_is_fatal(status):
            warnings.warn(str(error), ResourceWarning, stacklevel=1)
    return 0


@cython.no_gc
cdef class Resource:
    """Something that queued work can use. It outlives its owners until that work is done."""

    def __dealloc__(self):
        cdef Use use
        for use in self.other_uses:
            Py_XDECREF(use.progress)

    cdef void note_use(self, Progress progress, uint64_t count) noexcept:
        cdef size_t index = 0
        cdef Use use
        cdef Progress other
        if self.progress is progress:
            self.count = max(self.count, count)
            return
        if self.other_uses.size() > FEW_USES:
            if self.other_uses.size() >= self.prune_at:
                self.prune()
            index = self.other_uses.size()
        while index < self.other_uses.size():
            use = self.other_uses[index]
            other = <Progress>use.progress
            if other is progress:
                count = max(count, use.count)
            elif other.completed < use.count or other.has_unreported_error:
                index += 1
                continue
            self.other_uses[index] = self.other_uses.back()
            self.other_uses.pop_back()
            Py_DECREF(other)
        if self.progress is not None and (self.progress.completed < self.count or self.progress.has_unreported_error):
            Py_INCREF(self.progress)
            self.other_uses.push_back(Use(<PyObject*>self.progress, self.count))
        self.progress, self.count = progress, count

    cdef void prune(self) noexcept:
        """Keeps only the last use on each stream, and none that is finished."""
        cdef size_t index, place, kept = 0
        cdef Use use
        for index in range(self.other_uses.size()):
            use = self.other_uses[index]
            place = (<Progress>use.progress).place
            if place < kept and self.other_uses[place].progress == use.progress:
                self.other_uses[place].count = max(self.other_uses[place].count, use.count)
                Py_XDECREF(use.progress)
            elif (<Progress>use.progress).completed < use.count or (<Progress>use.progress).has_unreported_error:
                self.other_uses[kept], (<Progress>use.progress).place = use, kept
                kept += 1
            else:
                Py_XDECREF(use.progress)
        self.other_uses.resize(kept)
        self.prune_at = 4 * kept

    cdef bint is_idle(self) noexcept:
        """Unlike `pending`, it forgets no use, as one may have an error to report."""
        cdef Use use
        for use in self.other_uses:
            if (<Progress>use.progress).completed < use.count:
                return False
        return self.progress is None or self.progress.completed >= self.count

    cdef bint pending(self) noexcept:
        """Whether work may still use it; if so, `progress` and `count` are such a use. Forgets the others."""
        while self.progress is None or self.progress.completed >= self.count:
            if self.other_uses.empty():
                return False
            self.progress, self.count = <Progress>self.other_uses.back().progress, self.other_uses.back().count
            self.other_uses.pop_back()
            Py_DECREF(self.progress)
        return True

    cdef bint pending_on_one_stream(self) noexcept:
        """Whether `progress` and `count` are the only use that may be unfinished."""
        cdef Use use
        if not self.pending():
            return False
        for use in self.other_uses:
            if (<Progress>use.progress).completed < use.count:
                return False
        return True

    cdef list uses(self):
        """Every (stream, count) that may have touched it, through graphs too."""
        cdef Use use
        if self.other_uses.size() > FEW_USES:
            self.prune()
        cdef vector[Use] earlier = self.other_uses
        found = []
        for use in earlier:
            Py_INCREF(<object>use.progress)
        for use in earlier:
            found.append((<object>use.progress, use.count))
            Py_DECREF(<object>use.progress)
        if self.progress is not None:
            found.append((self.progress, self.count))
        if self.executables:
            for executable in tuple(self.executables.values()):
                found += (<Resource>executable).uses()
        return found

    cdef void note_uses_of(self, Resource other) noexcept:
        cdef Use use
        for use in other.other_uses:
            self.note_use(<Progress>use.progress, use.count)
        if other.progress is not None:
            self.note_use(other.progress, other.count)

    cdef Resource held_by_capture(self, object capture):
        """What a capture that uses this must hold."""
        return self

    cdef void drop(self) noexcept:
        self.owners -= 1
        if self.owners or self.retired:
            return
        self.retired = True
        if process.forked or process.exiting:
            Py_INCREF(self)
        else:
            self.retire()

    cdef int retire(self) except -1:
        """The last owner has let go."""
        return self.dispose_when_idle()

    cdef int dispose_when_idle(self) except -1:
        if self.owners:
            self.retired = False
        elif self.pending():
            self.progress.defer_release(self, self.count)
        else:
            self.dispose()
        return 0

    cdef int dispose(self) except -1:
        """No work uses it any more: releases it on a thread where that is safe."""
        if self.device.traits & RT_RELEASES_ARE_SAFE:
            self.destroy_now()
        else:
            (<Disposer>self.device.disposer).add(self)
        return 0

    cdef void destroy_now(self) noexcept:
        warn_if_leaked(self.device, self.destroy())

    cdef int destroy(self) except -1:
        """Gives it back to the backend, and returns the status."""
        return RT_OK


@cython.no_gc
cdef class Progress(Resource):
    """How far a stream is known to have got, and the resources that wait for it to get further."""

    cdef int defer_release(self, Resource resource, uint64_t count) except -1:
        if self.deferred.empty():
            watched.add(self)
            reaper.wake()
        Py_INCREF(resource)
        # The queue yields its greatest key first.
        self.deferred.push(pair[uint64_t, uintptr_t](~count, <uintptr_t><PyObject*>resource))
        self.deferred_bytes += resource.nbytes
        self.unfenced_bytes += resource.nbytes
        if self.unfenced_bytes >= FENCE_BYTES:
            self.checkpoint = 0
        return 0

    cdef int collect(self) except -1:
        """Lets go of what finished work held. That can run any finalizer, so hold no turn."""
        cdef Resource resource
        while not self.deferred.empty() and ~self.deferred.top().first <= self.completed:
            resource = <Resource><PyObject*>self.deferred.top().second
            self.deferred.pop()
            Py_DECREF(resource)
            self.deferred_bytes -= resource.nbytes
            if self.deferred.empty():
                watched.discard(self)
            resource.dispose_when_idle()
            resource = None  # its death can let other threads in, so must not come between a top and a pop
        return 0

    cdef int poll(self) except -1:
        """Finds out, without waiting, how far the stream has got."""
        return 0

    cdef int look_for_capture(self) except -1:
        """Finds out whether another library is capturing it, and tells `note_foreign_capture`."""
        return 0


@cython.no_gc
cdef class Owner:
    """The base of every object that keeps a resource alive."""

    def __init__(self, *arguments, **options):
        raise TypeError(f"{type(self).__name__} objects come from a device, and cannot be made directly")

    def __dealloc__(self):
        cdef Resource resource = self.resource
        if resource is not None:
            self.resource = None
            resource.drop()

    cdef void own(self, Resource resource) noexcept:
        resource.owners += 1
        self.resource = resource

    cdef void disown(self) noexcept:
        cdef Resource resource = self.resource
        if resource is not None:
            self.resource = None
            resource.drop()


@cython.no_gc
cdef class AddressOwner(Owner):
    """An owner that also keeps memory from being moved."""

    def __dealloc__(self):
        if self.resource is not None:
            self.resource.address_owners -= 1

    cdef void own_address(self, Resource resource) noexcept:
        resource.address_owners += 1
        self.own(resource)


@cython.final
@cython.no_gc
cdef class Hold(AddressOwner):
    """A graph's claim on a resource. Through it, an executable's launches count as uses at no cost."""

    def __dealloc__(self):
        if self.executable is not None:
            del self.resource.executables[<uintptr_t><void*>self]
            self.resource.note_uses_of(self.executable)


cdef Hold hold(Resource resource, Resource executable):
    cdef Hold held = Hold.__new__(Hold)
    held.own_address(resource)
    if executable is not None:
        if resource.executables is None:
            resource.executables = {}
        resource.executables[<uintptr_t><void*>held] = executable
        held.executable = executable
    return held


@cython.no_gc
cdef class KeepAlive(Resource):
    """A Python object that queued work needs. The cycle collector cannot see in, so cannot clear it."""

    cdef int dispose(self) except -1:
        # Another library's destructor might make a call that breaks a capture.
        if capture_is_open():
            return (<Disposer>self.device.disposer).add(self)
        return self.destroy()

    cdef int destroy(self) except -1:
        self.payload = None
        return RT_OK


cdef KeepAlive keep_alive(DeviceCore device, object payload, uint64_t nbytes):
    """The caller is its one owner, and must drop it."""
    cdef KeepAlive kept = KeepAlive.__new__(KeepAlive)
    kept.device, kept.payload, kept.nbytes, kept.owners = device, payload, nbytes, 1
    return kept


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
            resource.destroy_now()
            self.backlog_bytes -= resource.nbytes
            self.done += 1


cdef int look_for_captures(set streams) except -1:
    for stream in tuple(streams) if streams else ():
        (<Progress>stream).look_for_capture()
    return 0


cdef int watch_for_captures(Progress stream, bint wanted) except -1:
    """Says whether the disposer should ask this stream before it releases anything."""
    if wanted:
        capturable.add(stream)
    else:
        capturable.discard(stream)
    return 0


cdef int note_foreign_capture(Progress stream, bint active) except -1:
    """Nothing announces the end of such a capture, so the stream is kept and the reaper goes on asking."""
    if active and stream not in captured:
        captured.add(stream)
        stream.owners += 1
        process.foreign_captures += 1
        reaper.wake()
    elif not active and process.foreign_captures and stream in captured:
        captured.remove(stream)
        process.foreign_captures -= 1
        captures_ended()
        stream.drop()
    return 0


cdef void captures_ended() noexcept:
    cdef DeviceCore device
    for device in devices:
        if (<Disposer>device.disposer).backlog:
            (<Disposer>device.disposer).worker.wake()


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
    rt_release_reference(<PyObject*>token)


cdef void release_reference(PyObject* value) noexcept:
    """`Py_XDECREF` for an object that may be the head of a chain of any length."""
    rt_release_reference(value)


cdef list timelines_with_deferred():
    return list(watched)


def _reap():
    """Releases what finished work held, so that users need not synchronise for that."""
    global devices_adopted
    cdef DeviceCore device
    cdef Progress progress
    cdef rt_link* link = rt_take_all(&returned_tokens)
    cdef void* token
    while devices_adopted < len(devices):
        device = devices[devices_adopted]
        devices_adopted += 1
        call_backend(device, device.table.device_adopt_thread)
    while link != NULL:
        token, link = link.owner, link.next
        stop_keeping_now(token)
    for progress in tuple(watched):
        try:
            progress.poll()
        except Error:
            pass  # tried again on the next pass; a lasting failure also meets the stream's users
        progress.collect()
    look_for_captures(captured)
    if watched or captured:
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
