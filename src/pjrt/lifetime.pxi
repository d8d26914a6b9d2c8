"""Who releases what: the plugin's handles, and the Python objects that its threads are using."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF
from libcpp cimport bool as boolean
from libcpp.atomic cimport atomic
from posix.unistd cimport getpid

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._base cimport (
    Worker, capture_is_open, process, release_must_wait, rt_link, rt_push, rt_take_all, sem_post, sem_t,
)
from rtcore._native._pjrt_abi cimport invoke


cdef extern from "Python.h":
    int Py_AtExit(void (*)() noexcept nogil)

cdef extern from "pjrt_exit.h" namespace "pjrt" nogil:
    atomic[long] work_in_flight
    int working_process
    void guard_exit() noexcept

cdef enum:
    # Releases are gathered, since each visit takes the GIL from a thread that is serving requests.
    COLLECTOR_DELAY_NS = 10_000_000

cdef rt_link* returned = NULL
cdef atomic[boolean] woken
cdef list postponed = []


def _release_pending():
    woken.store(False)
    collect()
    if capture_is_open() and postponed:
        wake()
    else:
        del postponed[:]


cdef Worker collector = Worker("rtcore-pjrt-release", _release_pending, COLLECTOR_DELAY_NS)
cdef sem_t* semaphore = &collector.semaphore


cdef int note_client_started() except -1:
    global working_process
    if not working_process:
        working_process = getpid()
        Py_AtExit(guard_exit)
    return collector.start()


cdef void begin_work() noexcept nogil:
    """Until `end_work`, some thread is inside the plugin, which must not be torn down under it at exit."""
    work_in_flight.fetch_add(1)


cdef void end_work() noexcept nogil:
    work_in_flight.fetch_sub(1)


cdef void wake() noexcept nogil:
    if not woken.exchange(True):
        sem_post(semaphore)


cdef void* keep_for_plugin(object kept) except NULL:
    """Keeps an object alive until `release_later`."""
    cdef rt_link* token = <rt_link*>PyMem_Malloc(sizeof(rt_link))
    if token == NULL:
        raise MemoryError()
    Py_INCREF(kept)
    token.owner = <void*>kept
    return token


cdef void release_later(void* token) noexcept nogil:
    """For any thread. The object goes at the next `collect`, so a plugin's thread never takes the GIL."""
    rt_push(&returned, <rt_link*>token)
    wake()


cdef void collect() noexcept:
    cdef rt_link* following
    cdef rt_link* token = rt_take_all(&returned)
    while token != NULL:
        following = token.next
        Py_DECREF(<object>token.owner)
        PyMem_Free(token)
        token = following


cdef void destroy(const Api* api, Kind kind, void* native) noexcept:
    """Errors are dropped: the handle is gone either way, and a fault is reported by the work it spoils."""
    cdef abi.Buffer_Destroy buffer
    cdef abi.Buffer_DecreaseExternalReferenceCount reference
    cdef abi.LoadedExecutable_Destroy executable
    cdef abi.Executable_Destroy description
    cdef abi.Client_Destroy client
    if kind == BUFFER:
        buffer.buffer = native
        discard(api, invoke(api, &buffer))
    elif kind == EXTERNAL_REFERENCE:
        reference.buffer = native
        discard(api, invoke(api, &reference))
    elif kind == EXECUTABLE_DESCRIPTION:
        description.executable = native
        discard(api, invoke(api, &description))
    elif kind == EXECUTABLE:
        executable.executable = native
        with nogil:
            discard(api, invoke(api, &executable))
    else:
        client.client = native
        with nogil:
            discard(api, invoke(api, &client))


cdef Handle own_client(const Api* api, void* native):
    cdef Handle handle = Handle.__new__(Handle)
    handle.api, handle.kind, handle.native = api, CLIENT, native
    return handle


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class Handle:
    """Owns one of the plugin's handles, and keeps alive the one that it was made from."""

    cdef Handle child(self, Kind kind, void* native):
        cdef Handle handle = Handle.__new__(Handle)
        handle.api, handle.kind, handle.native, handle.parent = self.api, kind, native, self
        return handle

    def __dealloc__(self):
        cdef Handle replacement
        if self.native == NULL or process.forked or process.exiting:
            return
        # A GPU plugin's release calls CUDA, which could break a capture and is forbidden in a callback.
        if release_must_wait():
            replacement = Handle.__new__(Handle)
            replacement.api, replacement.kind = self.api, self.kind
            replacement.native, replacement.parent = self.native, self.parent
            postponed.append(replacement)
            wake()
        else:
            destroy(self.api, self.kind, self.native)
            collect()
