"""Who still uses what, and the release of what nobody does.

Each stream counts its operations, and a resource notes the count of its last use on each stream. When
its last owner lets go, its release is deferred until those streams have got that far. All of
this state is guarded by the GIL.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF

from rtcore._native._backend cimport RT_DEINITIALIZED, RT_OK, RT_RELEASES_ARE_SAFE, rt_status_is_fatal

import warnings

cdef extern from *:
    """
    // A chain of objects that each free the next would overflow the stack, so the deep ones are put off.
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


cdef int warn_if_leaked(DeviceCore device, int status) except -1:
    if status != RT_OK and status != RT_DEINITIALIZED:
        error = device.error(status, "release a resource, which is leaked")
        if not rt_status_is_fatal(status):
            warnings.warn(str(error), ResourceWarning, stacklevel=1)
    return 0


cdef inline bint still_matters(Timeline timeline, uint64_t count) noexcept:
    return timeline.completed < count or timeline.errors.unreported


@cython.no_gc
cdef class Resource:
    """Something that queued work can use. It outlives its owners until that work is done."""

    def __dealloc__(self):
        cdef Use use
        for use in self.other_uses:
            Py_XDECREF(use.timeline)

    cdef void note_use(self, Timeline timeline, uint64_t count) noexcept:
        cdef size_t index = 0
        cdef Use use
        cdef Timeline other
        if self.used_on is timeline:
            self.count = max(self.count, count)
            return
        if self.other_uses.size() > FEW_USES:
            if self.other_uses.size() >= self.prune_at:
                self.prune()
            index = self.other_uses.size()
        while index < self.other_uses.size():
            use = self.other_uses[index]
            other = <Timeline>use.timeline
            if other is timeline:
                count = max(count, use.count)
            elif still_matters(other, use.count):
                index += 1
                continue
            self.other_uses[index] = self.other_uses.back()
            self.other_uses.pop_back()
            Py_DECREF(other)
        if self.used_on is not None and still_matters(self.used_on, self.count):
            Py_INCREF(self.used_on)
            self.other_uses.push_back(Use(<PyObject*>self.used_on, self.count))
        self.used_on, self.count = timeline, count

    cdef void prune(self) noexcept:
        """Keeps only the last use on each stream, and none that is finished."""
        cdef size_t index, slot, kept = 0
        cdef Use use
        for index in range(self.other_uses.size()):
            use = self.other_uses[index]
            slot = (<Timeline>use.timeline).prune_slot
            if slot < kept and self.other_uses[slot].timeline == use.timeline:
                self.other_uses[slot].count = max(self.other_uses[slot].count, use.count)
                Py_XDECREF(use.timeline)
            elif still_matters(<Timeline>use.timeline, use.count):
                self.other_uses[kept], (<Timeline>use.timeline).prune_slot = use, kept
                kept += 1
            else:
                Py_XDECREF(use.timeline)
        self.other_uses.resize(kept)
        self.prune_at = 4 * kept

    cdef bint is_idle(self) noexcept:
        """Unlike `pending`, it forgets no use, as one may have an error to report."""
        cdef Use use
        for use in self.other_uses:
            if (<Timeline>use.timeline).completed < use.count:
                return False
        return self.used_on is None or self.used_on.completed >= self.count

    cdef bint pending(self) noexcept:
        """Whether work may still use it; if so, `used_on` and `count` are such a use. Forgets the others."""
        while self.used_on is None or self.used_on.completed >= self.count:
            if self.other_uses.empty():
                return False
            self.used_on = <Timeline>self.other_uses.back().timeline
            self.count = self.other_uses.back().count
            self.other_uses.pop_back()
            Py_DECREF(self.used_on)
        return True

    cdef bint pending_on_one_stream(self) noexcept:
        """Whether `used_on` and `count` are the only use that may be unfinished."""
        cdef Use use
        if not self.pending():
            return False
        for use in self.other_uses:
            if (<Timeline>use.timeline).completed < use.count:
                return False
        return True

    cdef list uses(self):
        """Every (stream, count) that may have touched it, through graphs too."""
        cdef Use use
        if self.other_uses.size() > FEW_USES:
            self.prune()
        cdef vector[Use] others = self.other_uses
        found = []
        for use in others:
            Py_INCREF(<object>use.timeline)
        for use in others:
            found.append((<object>use.timeline, use.count))
            Py_DECREF(<object>use.timeline)
        if self.used_on is not None:
            found.append((self.used_on, self.count))
        if self.executables:
            for executable in list(self.executables.values()):
                found += (<Resource>executable).uses()
        return found

    cdef void note_uses_of(self, Resource other) noexcept:
        cdef Use use
        for use in other.other_uses:
            self.note_use(<Timeline>use.timeline, use.count)
        if other.used_on is not None:
            self.note_use(other.used_on, other.count)

    cdef Resource held_by_capture(self, Capture capture):
        """What a capture that uses this must hold."""
        return self

    cdef void drop_last_owner(self) noexcept:
        self.owners -= 1
        if DEBUG and self.owners:
            fail_invariant("a resource has lost more owners than it had")
        if self.retired:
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
            self.used_on.defer_release(self, self.count)
        else:
            self.dispose()
        return 0

    cdef int dispose(self) except -1:
        """No work uses it any more. By default it goes to the disposer, as destroying may wait."""
        if self.device.traits & RT_RELEASES_ARE_SAFE:
            return warn_if_leaked(self.device, self.destroy())
        return self.device.disposer.add(self)

    cdef int destroy_here_if_safe(self) except -1:
        """A `dispose` for what is quick to destroy."""
        if release_must_wait():
            return self.device.disposer.add(self)
        return warn_if_leaked(self.device, self.destroy())

    cdef int destroy(self) except -1:
        """Gives it back to the backend, and returns the status."""
        return RT_OK


@cython.no_gc
cdef class LockedResource(Resource):
    """One whose handle only one thread at a time may give to the backend."""

    def __cinit__(self):
        self.lock = FairLock.__new__(FairLock)


cdef int wait_for_resource(LockedResource resource) except -1:
    add_owner(resource)
    try:
        return acquire(resource.lock)
    except BaseException:
        drop_owner(resource)
        raise


@cython.no_gc
cdef class Owner:
    """The base of every object that keeps a resource alive."""

    def __init__(self, *arguments, **options):
        raise TypeError(f"{type(self).__name__} objects come from a device, and cannot be made directly")

    def __dealloc__(self):
        if self.resource is not None:
            let_go(self)

    cdef void disown(self) noexcept:
        if self.resource is not None:
            let_go(self)


cdef inline void let_go(Owner owner) noexcept:
    cdef Resource resource = owner.resource
    owner.resource = None
    drop_owner(resource)


@cython.no_gc
cdef class AddressOwner(Owner):
    """An owner that also keeps memory from being moved."""

    def __dealloc__(self):
        if self.resource is not None:
            self.resource.address_owners -= 1

    cdef void disown(self) noexcept:
        if self.resource is not None:
            self.resource.address_owners -= 1
            let_go(self)

    cdef void own_address(self, Resource resource) noexcept:
        resource.address_owners += 1
        own(self, resource)


@cython.final
@cython.no_gc
cdef class Hold(AddressOwner):
    """Owns a resource for a graph or for a while. An executable's hold makes its launches count as uses."""

    def __dealloc__(self):
        if self.executable is not None:
            del self.resource.executables[<uintptr_t><void*>self]
            self.resource.note_uses_of(self.executable)


cdef Hold hold(Resource resource, Resource executable=None):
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
        return self.destroy_here_if_safe()

    cdef int destroy(self) except -1:
        self.payload = None
        return RT_OK


cdef KeepAlive keep_alive(DeviceCore device, object payload):
    """The caller is its one owner, and must drop it."""
    cdef KeepAlive kept = KeepAlive.__new__(KeepAlive)
    kept.device, kept.payload, kept.owners = device, payload, 1
    return kept


cdef void fix_address(Resource resource) noexcept:
    """For an export that has no end: the memory never moves again."""
    resource.address_owners += 1


cdef void release_reference(PyObject* value) noexcept:
    """`Py_XDECREF` for an object that may be the head of a chain of any length."""
    rt_release_reference(value)
