cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.vector cimport vector

from rtcore._native._backend cimport rt_executor, rt_function_info
from rtcore._native._base cimport (
    Capture, Deadline, DeviceCore, FairLock, Flag, LockedResource, Owner, StreamCore, Timeline,
)
from rtcore._native._memory cimport AllocatingDevice, Buffer, ElementType, GraphArena, Memory


# ops/arguments.pxi

cdef enum ParameterKind:
    INTEGER, FLOAT32, FLOAT64, FLOAT16, BFLOAT16, SMALL_FLOAT, COMPLEX, POINTER, VECTOR, STRUCT, UNTYPED


@cython.final
cdef class Parameter:
    cdef ParameterKind form
    cdef uint32_t offset
    cdef uint32_t size
    cdef int64_t lowest     # of the integers that the fast path takes
    cdef uint64_t highest
    cdef tuple bounds       # of all of them
    cdef object ctype
    cdef str place          # "kernel 'saxpy', argument 2"
    cdef Parameter lane     # of a vector or a complex number
    cdef ElementType pointee    # the usual dtype of a pointer's buffer, if there is one
    cdef Parameter target   # of a pointer to pointers
    cdef dict fields        # of a struct, by name, once it has been given a dict
    cdef set layouts        # the dtypes and ctypes classes that are known to fit its struct
    cdef uint64_t misalignment_mask  # of an address or an integer
    cdef bint writes

    cdef bint takes_arrays(self) noexcept
    cdef int pack(self, object value, char* into, DeviceCore device) except -1
    cdef int pack_other(self, object value, char* into, DeviceCore device) except -1
    cdef int pack_integer(self, object value, char* into) except -1
    cdef int pack_real(self, object value, char* into) except -1
    cdef int pack_vector(self, object value, char* into) except -1
    cdef int pack_bytes(self, object value, char* into) except -1
    cdef int check_buffer(self, Buffer buffer, DeviceCore device) except -1
    cdef bint points_to(self, ElementType element) except -1
    cdef object misaligned(self)
    cdef object mismatch(self, object value, str hint)
    cdef object out_of_range(self, object value)


# ops/kernel.pxi

cdef class LoadedModule(Memory):
    cdef void* native
    cdef dict kernel_names  # by function handle


cdef class Module(Owner):
    cdef readonly DeviceCore device
    """The device that it belongs to."""
    cdef readonly object _program

    cdef LoadedModule loaded(self)


cdef class Kernel(Owner):
    cdef DeviceCore device
    cdef void* native
    cdef rt_function_info info
    cdef tuple parameters
    cdef uint32_t params_size
    cdef uint32_t hidden, hidden_offset  # Triton's scratch pointers
    cdef bint needs_options
    cdef bint has_block
    cdef uint32_t block[3]  # the one that it requires
    cdef uint32_t shared    # the dynamic shared memory that it requires
    cdef tuple cluster      # the one that it requires, or None
    cdef dict capacities    # how many blocks fit on the device, by their shape
    cdef readonly object _info
    cdef readonly str name
    """Its name in the source."""
    cdef readonly object module
    """The module that it is in."""
    cdef readonly tuple signature
    """The C++ types of its parameters."""

    cdef int check_open(self) except -1
    cdef int describe(self, DeviceCore device, object info, tuple signature) except -1
    cdef uint32_t allow_shared(self, object shared) except? 0


# ops/event.pxi

cdef class DriverHandle(LockedResource):
    pass


cdef class NativeEvent(DriverHandle):
    cdef void* native
    cdef uint32_t flags
    cdef void* polled  # the PolledRecord of `native`, if a task awaits it
    cdef vector[void*] spares
    cdef int readers    # threads that query it, perhaps without the GIL
    cdef Flag captured  # its latest record is in a capture, so readers must leave

    cdef int query(self) except -1
    cdef int poll(self, Deadline* deadline) except -1
    cdef int elapsed_until(self, NativeEvent end, double* milliseconds) except -1
    cdef void mark_captured(self) noexcept


cdef class PolledRecord(Owner):
    cdef void* native


cdef class Event(Owner):
    cdef readonly DeviceCore device
    """The device that it belongs to."""
    cdef readonly bint timing
    """Whether it records a time."""
    cdef readonly bint blocking
    """Whether waits on it sleep from the start."""
    cdef bint exposed
    # Where it was last recorded.
    cdef Timeline recorded_on
    cdef uint64_t recorded_count
    cdef Capture capture

    cdef NativeEvent open(self)
    cdef int check_uncaptured(self) except -1
    cdef bint is_reached(self) except -1
    cdef int wait(self, Deadline* deadline) except -1
    cdef int fail(self, int status, str doing) except -1


cdef Event create_event(DeviceCore device, bint timing, bint blocking)
cdef int record_event(Timeline timeline, Event event) except -1


# ops/callback.pxi and ops/dispatchers.pxi

@cython.final
cdef class Callback:
    cdef PyObject** token  # what the backend is given: it points to this object for as long as that lives
    cdef void* device      # a DeviceCore, which lives for good
    cdef object function
    cdef tuple arguments
    cdef uint64_t calls_per_run
    cdef uint64_t calls_left
    cdef bint runs_once    # it is in no graph
    cdef object runs       # (timeline, count) for each run that is queued
    cdef tuple latest      # the last that was queued
    cdef tuple run         # the one in progress, or the last
    cdef FairLock lock     # of a graph's first callback, once that has been launched

    cdef int expect_run(self, Timeline timeline) except -1
    cdef int cancel_run(self) except -1
    cdef int invoke(self, tuple arguments) except -1


@cython.final
cdef class DispatcherBridge:
    cdef rt_executor executor
    cdef object dispatcher
    cdef Timeline timeline


# ops/capture_log.pxi

@cython.final
cdef class CaptureLog:
    cdef readonly list entries   # (label, node, site, accesses), where a site is (code, line)
    cdef public object accesses  # what the race checker has made of the entries
    cdef object __weakref__


# ops/graph.pxi, ops/executable.pxi and ops/capture.pxi

cdef class GraphHandle(DriverHandle):
    cdef void* native
    cdef bint is_executable
    cdef bint borrowed


cdef class Graph(Owner):
    cdef readonly DeviceCore device
    """The device that it belongs to."""
    cdef bint recording
    cdef readonly CaptureLog _capture_log  # None if another library captured the work
    cdef list holds
    cdef tuple objects
    cdef list variables  # its launches that have an rt.Parameter, or None

    cdef GraphHandle open(self)


cdef class Executable(Owner):
    cdef readonly DeviceCore device
    """The device that it belongs to."""
    cdef list holds
    cdef tuple objects
    cdef tuple callbacks
    cdef readonly CaptureLog _capture_log
    cdef bint owns_log   # it no longer shares that with its graph
    cdef dict variables  # the launches that each rt.Parameter is in, or None
    cdef Owner first_graph  # holds the one that it was instantiated from, whose nodes name those launches

    cdef GraphHandle open(self)
    cdef int adopt_contents(self, GraphHandle handle, list holds, tuple objects) except -1


cdef struct LaunchSteps:
    void* context
    int (*before)(void* context) except? -1 nogil  # any status but RT_OK cancels the launch
    int (*after)(void* context) except -1 nogil    # may be NULL


cdef int launch_executable(Executable executable, object stream) except -1
cdef int queue_executable(Executable executable, Timeline timeline, bint run, LaunchSteps* steps) except -1


@cython.final
cdef class OwnCapture(Capture):
    cdef GraphArena temporaries  # the arena that it shares with other captures
    cdef GraphArena scratch      # an arena of its own
    cdef CaptureLog log
    cdef list variables


@cython.final
cdef class CaptureGuard:
    cdef Capture capture
    cdef readonly Graph graph
    cdef unsigned long thread  # the one that must end it; 0: any

    cdef int end(self, void** graph) except -1


# ops/waits.pxi

cdef int synchronize_stream(StreamCore stream, object timeout) except -1


# _rt.pyx

cdef class Device(AllocatingDevice):
    pass


cdef class Stream(StreamCore):
    cdef readonly int priority
    """The priority that it was granted. A lower number goes first."""
    cdef readonly object dispatcher
    """What runs a CPU stream's work; otherwise None."""
    cdef unsigned int native_flags
    cdef object stream_owner  # of a wrapped stream
    cdef CaptureGuard recording
    cdef object scratch_arenas  # by thread
