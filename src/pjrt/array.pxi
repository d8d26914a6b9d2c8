"""Arrays on a plugin's devices: what they hold, and when they are ready."""

cimport cython

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._base cimport Deadline, new, start_deadline
from rtcore._native._pjrt_abi cimport invoke

from rtcore._errors import ClosedError

cdef type array_class = Array


def configure(type array not None):
    """Names the public subclass of `Array`."""
    global array_class
    array_class = array


@cython.final
@cython.no_gc
cdef class Form:
    """An element type, a shape, and the order of the dimensions in memory. `strides` counts elements."""

    def __cinit__(self, int code, dtype, tuple shape not None, tuple minor_to_major=None):
        row_major = tuple(range(len(shape) - 1, -1, -1))
        self.code, self.dtype, self.shape = code, dtype, shape
        self.minor_to_major = minor_to_major or row_major
        self.row_major = self.minor_to_major == row_major
        self.dims, self.order = shape, self.minor_to_major
        strides, count = [0] * len(shape), 1
        for axis in self.minor_to_major:
            strides[axis] = count
            count *= shape[axis]
        self.strides, self.nbytes = tuple(strides), count * dtype.itemsize

    def __str__(self):
        return f"{self.dtype}{list(self.shape)}"


cdef Array new_array(Device device, Form form, Handle handle, Completion completion):
    cdef Array array = <Array>new(array_class)
    array.handle, array.home, array.form, array.completion = handle, device, form, completion
    return array


@cython.no_gc
cdef class Array:

    def __init__(self, *args, **kwargs):
        raise TypeError("an Array comes from client.upload, client.from_dlpack or an executable")

    cdef Handle open(self):
        if self.handle is None:
            raise ClosedError("The array is closed.")
        check_caller_of(self.home)
        return self.handle

    cdef Handle ready(self, object timeout):
        """Waits. The handle that it gives stays valid even if another thread closes the array."""
        cdef Deadline deadline
        cdef Handle handle = self.open()
        cdef Completion completion = self.completion
        start_deadline(&deadline, timeout)
        if completion is not None:
            completion.wait(&deadline)
            self.completion = None
        return handle

    def synchronize(self, timeout=None):
        """Waits until the contents are ready, and raises if the work that makes them failed."""
        self.ready(timeout)

    def query(self):
        """Whether the contents are ready. Raises if the work that makes them failed."""
        self.open()
        cdef Completion completion = self.completion
        return completion is None or completion.query()

    def close(self):
        """Lets go of the memory. Queued work and DLPack exports that use it stay valid."""
        _freed_last = self.handle, self.completion, self.home  # freeing one lets other threads in
        self.handle = self.completion = self.home = None

    @property
    def closed(self):
        """Whether `close` was called."""
        return self.handle is None

    @property
    def device(self):
        """The device that holds it."""
        self.open()
        return self.home

    @property
    def shape(self):
        """Its dimensions."""
        if self.form is None:
            self.open()
        return self.form.shape

    @property
    def dtype(self):
        """Its element type, as a NumPy dtype."""
        if self.form is None:
            self.open()
        return self.form.dtype

    @property
    def nbytes(self):
        """The size on the device, with any padding."""
        cdef abi.Buffer_OnDeviceSizeInBytes args
        args.buffer = self.open().native
        check(self.home.table, invoke(self.handle.api, &args), args.call)
        return args.on_device_size_in_bytes

    @property
    def _form(self):
        return self.form

    @property
    def _home(self):
        return self.home

    @property
    def _completion(self):
        self.open()
        return self.completion

    def _share(self):
        """The same array, which can be closed separately."""
        cdef Array twin = new_array(self.home, self.form, self.open(), self.completion)
        twin.frozen, twin.origin_start, twin.origin_stop = self.frozen, self.origin_start, self.origin_stop
        return twin

    @property
    def _origin(self):
        return self.origin_start, self.origin_stop
