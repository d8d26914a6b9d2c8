cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.vector cimport vector

from rtcore._native._memory cimport Buffer, ElementType, Memory
from rtcore._native._base cimport Capture, DeviceCore, Owner, Deadline, Resource, StreamCore, Timeline, FairLock
from rtcore._native._backend cimport rt_executor, rt_function_info


# ops/arguments.pxi

cdef enum Form:
    INTEGER, FLOAT32, FLOAT64, FLOAT16, BFLOAT16, SMALL_FLOAT, COMPLEX, POINTER, VECTOR, STRUCT, UNTYPED


@cython.final
cdef class Parameter:
    cdef Form form
    cdef uint32_t offset
    cdef uint32_t size
    cdef int64_t lowest     # of the integers that the fast path takes
    cdef uint64_t highest
    cdef tuple bounds       # of all of them
    cdef object ctype
    cdef str place          # "kernel 'saxpy', argument 2"
    cdef Parameter lane     # of a vector or a complex number
    cdef ElementType pointee    # the usual dtype of a pointer's buffer, if there is one
    cdef uint64_t misalignment_mask
    cdef bint writes

    cdef int pack(self, object value, char* into, DeviceCore device) except -1
    cdef int pack_other(self, object value, char* into, DeviceCore device) except -1
    cdef int pack_integer(self, object value, char* into) except -1
    cdef int pack_real(self, object value, char* into) except -1
    cdef int pack_vector(self, object value, char* into) except -1
    cdef int pack_bytes(self, object value, char* into) except -1
    cdef int check_buffer(self, Buffer buffer, DeviceCore device) except -1
    cdef bint points_to(self, ElementType element) except -1
    cdef object mismatch(self, object value, str hint)
    cdef object out_of_range(self, object value)


cdef tuple plan_parameters(str kernel_name, object ctypes)


# ops/kernel.pxi

cdef class LoadedModule(Memory):
    cdef void* native
    cdef dict kernel_names  # by function handle


cdef class Module(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef readonly object _program

    cdef LoadedModule loaded(self)


cdef class Kernel(Owner):
    cdef DeviceCore device
    cdef void* native
    cdef rt_function_info info
    cdef tuple parameters
    cdef uint32_t params_size
    cdef readonly str name
    """Its name in the source."""
    cdef readonly object module
    """The module that it is in."""
    cdef readonly tuple signature
    """The C++ types of its parameters."""

    cdef int check_open(self) except -1
    cdef uint32_t allow_shared(self, object shared) except? 0


cdef Module load_module(DeviceCore device, object program, bytes image)
cdef int launch_kernel(
    Timeline timeline, object kernel, object grid, object block, PyObject** arguments, Py_ssize_t count,
    object shared,
) except -1


# ops/transfer.pxi

cdef int copy(Timeline timeline, object target, object source) except -1
cdef int fill(Timeline timeline, object target, object value) except -1


# ops/event.pxi

cdef class NativeEvent(Resource):
    cdef void* native
    cdef FairLock lock  # keeps what the front knows of its capture in step with the backend
    cdef uint32_t flags
    cdef void* polled  # the PolledRecord of `native`, if a task awaits it
    cdef vector[void*] spares

    cdef int query(self) except -1
    cdef int elapsed_until(self, NativeEvent end, double* milliseconds) except -1
    cdef int switch_to_spare(self) except -1


cdef class PolledRecord(Owner):
    cdef void* native


cdef class Event(Owner):
    cdef readonly object device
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
cdef PolledRecord poll_record(Event event)
cdef int record_event(Timeline timeline, Event event) except -1
cdef int wait_for_event(Timeline timeline, Event event) except -1


# ops/callback.pxi

@cython.final
cdef class Callback:
    cdef object function
    cdef tuple arguments
    cdef uint64_t calls_per_run
    cdef uint64_t calls_left
    cdef bint runs_once    # it is in no graph
    cdef object runs       # (timeline, count) for each run that is queued
    cdef tuple latest      # the last that was queued
    cdef tuple run         # the one in progress, or the last

    cdef int expect_run(self, Timeline timeline) except -1
    cdef int cancel_run(self) except -1
    cdef int invoke(self, tuple arguments) except -1


@cython.final
cdef class DispatcherBridge:
    cdef rt_executor executor
    cdef object dispatcher
    cdef Timeline timeline


cdef int call(Timeline timeline, object function, tuple arguments) except -1
cdef int parallel(Timeline timeline, object function, object parallelism) except -1


# ops/graph.pxi

cdef class GraphHandle(Resource):
    cdef void* native
    cdef bint is_executable
    cdef bint borrowed
    cdef FairLock lock  # a driver's graph objects are not thread-safe

    cdef int take(self) except -1
    cdef void give(self) noexcept


cdef class Graph(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef bint recording
    cdef list holds
    cdef tuple objects

    cdef GraphHandle open(self)
    cdef tuple describe(self, GraphHandle handle)


cdef class Executable(Owner):
    cdef readonly object device
    """The device that it belongs to."""
    cdef list holds
    cdef tuple objects
    cdef tuple callbacks

    cdef GraphHandle open(self)
    cdef int adopt_contents(self, GraphHandle handle, list holds, tuple objects) except -1
    cdef int prepare(self, GraphHandle handle, Timeline timeline) except -1
    cdef int queue(self, Timeline timeline, bint run) except -1


@cython.final
cdef class OpenCapture:
    cdef Capture capture
    cdef readonly Graph graph
    cdef unsigned long thread  # the one that must end it; 0: any

    cdef int end(self, void** graph) except -1


cdef OpenCapture begin_capture(Timeline timeline, int mode, tuple keep, object temporaries)
cdef int abandon_dropped() except -1


# _rt.pyx

cdef class Device(DeviceCore):
    pass


cdef class Stream(StreamCore):
    cdef readonly object device
    """The device that it belongs to."""
    cdef readonly int priority
    """The priority that it was granted. A lower number goes first."""
    cdef readonly object dispatcher
    """What runs a CPU stream's work; otherwise None."""
    cdef unsigned int native_flags
    cdef bint wraps     # it counts among its timeline's wrappers
    cdef object stream_owner  # of a wrapped stream
    cdef object recording
    cdef object stacks  # of scratch, by thread
