"""Typed views of memory."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo, PyObject_GetBuffer
from cpython.object cimport PyObject, PyTypeObject, traverseproc, visitproc

from rtcore._native._base cimport (
    AddressOwner, Deadline, Operation, Owner, hooks, in_callback, new, own, perform, process, read_small_int,
    start_deadline, to_index, uses_done, wait_for_uses,
)

import threading

import numpy as np

from rtcore._errors import ClosedError, Error

cdef extern from "Python.h":
    void PyObject_GC_Track(void* target)
    void PyObject_GC_UnTrack(void* target)

cdef enum:
    MAX_DIMENSIONS = 32

cdef uint64_t MAX_BYTES = (<uint64_t>1 << 63) - 1
cdef object ndarray = np.ndarray
cdef object latest_export = threading.local()


cdef tuple to_extents(object shape):
    if not isinstance(shape, (tuple, list)):
        try:
            return (to_index(shape, "shape"),)
        except TypeError:
            raise TypeError(
                f"shape must be an integer or a tuple of integers, not {type(shape).__name__}") from None
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a buffer has at most {<int>MAX_DIMENSIONS} dimensions, not {len(shape)}")
    return tuple([to_index(extent, "each extent of a shape") for extent in shape])


cdef tuple infer_extent(tuple extents, uint64_t count):
    """Replaces one -1 with what makes `count` elements."""
    if extents.count(-1) != 1:
        return extents
    known = 1
    for extent in extents:
        known *= 1 if extent == -1 else extent
    if known <= 0 or count % known:
        raise ValueError(f"{count} elements do not fill shape {extents}")
    return tuple([count // known if extent == -1 else extent for extent in extents])


@cython.final
@cython.no_gc
cdef class Export(AddressOwner):
    """Owns memory for another library, apart from the buffer, which may be closed first."""

    def __getbuffer__(self, Py_buffer* view, int flags):
        if self.resource is None or not (<Memory>self.resource).on_host:
            raise BufferError("this object exports nothing")
        cdef uint64_t start = (<Memory>self.resource).pointer + self.offset
        PyBuffer_FillInfo(view, self, <void*>start, self.size, self.read_only, flags)


cdef Memory memory_behind(object array):
    """The rtcore memory that a NumPy array views, or None."""
    while True:
        if isinstance(array, ndarray):
            array = array.base
        elif type(array) is memoryview:
            array = array.obj
        else:
            return <Memory>(<Export>array).resource if type(array) is Export else None


@cython.no_gc
cdef class Buffer(Owner):

    cdef Memory memory(self):
        if self.resource is None:
            raise ClosedError("The buffer is closed.")
        return <Memory>self.resource

    cdef Export export(self):
        cdef Export export = Export.__new__(Export)
        self.memory().wait_for_move()
        export.own_address(self.memory())
        export.offset, export.size, export.read_only = self.offset, span_of(self), self.read_only
        return export

    cdef int lay_out_extents(self, object shape) except -1:
        cdef ElementType element = self.element
        extents = to_extents(shape)
        size = reach = <object>element.size
        for extent in extents:
            if extent < 0:
                raise ValueError(f"shape {extents} has a negative extent")
            size, reach = size * extent, reach * (extent or 1)
        if reach > MAX_BYTES:
            raise OverflowError(f"shape {extents} of {element.dtype} does not fit in 2**63 bytes")
        self.extents, self.size = extents, size
        return 0

    cdef int set_strides(self, tuple strides) except -1:
        """Follows `lay_out`. The strides are in bytes."""
        shape = self.shape
        if not self.size or is_contiguous(shape, strides, self.element.size):
            return 0
        item = <object>self.element.size
        strides = tuple([item if extent == 1 else stride for extent, stride in zip(shape, strides)])
        if min(strides) < 0:
            raise ValueError(
                f"a buffer cannot have negative strides, and this array's are {strides}. Make a contiguous "
                "copy first."
            )
        if any([stride % self.element.alignment for stride in strides]):
            raise ValueError(f"strides {strides} are not aligned for {self.element.dtype}")
        span = item + sum([(extent - 1) * stride for extent, stride in zip(shape, strides)])
        if span > MAX_BYTES:
            raise OverflowError(f"shape {shape} with strides {strides} does not fit in 2**63 bytes")
        self.byte_strides, self.span = strides, span
        return 0

    cdef Buffer attach(self, Memory memory, uint64_t offset):
        own(self, memory)
        self.device, self.offset = memory.device, offset
        if memory.in_cycles:
            PyObject_GC_Track(<void*>self)
        return self

    cdef Buffer part(self, object shape, ElementType element, uint64_t offset):
        cdef Buffer view = new_buffer()
        lay_out(view, shape, element)
        if view.size > self.size - offset:
            raise ValueError(
                f"a view of {view.size} bytes at offset {offset} does not fit in a buffer of "
                f"{self.size} bytes"
            )
        view.read_only = self.read_only
        return view.attach(self.memory(), self.offset + offset)

    cdef Buffer strided_part(self, tuple shape, tuple strides, ElementType element, uint64_t offset):
        """The caller knows that it lies inside this buffer."""
        cdef Buffer view = new_buffer()
        lay_out(view, shape, element)
        view.set_strides(strides)
        view.read_only = self.read_only
        return view.attach(self.memory(), self.offset + (offset if view.size else 0))

    @property
    def ptr(self) -> int:
        """The address of the first byte. A movable buffer has one only while it is locked."""
        cdef Memory memory = self.memory()
        if memory.movable and not memory.locks:
            raise Error("A movable buffer has no fixed address. Read .ptr inside `with buf.locked():`.")
        return memory.pointer + self.offset

    @property
    def movable(self) -> bool:
        """Whether a pool's `compact` may move it."""
        return self.memory().movable

    @property
    def readonly(self) -> bool:
        """Whether work may only read it."""
        return self.read_only

    def lock(self) -> None:
        """Keeps the memory where it is until `unlock`. Calls nest, and views share the lock."""
        self.memory().wait_for_move()
        cdef Memory memory = self.memory()
        memory.locks += 1

    def unlock(self) -> None:
        """Undoes one `lock`."""
        cdef Memory memory = self.memory()
        if not memory.locks:
            raise Error("The buffer is not locked: each unlock() needs a lock() before it.")
        memory.locks -= 1

    @property
    def nbytes(self) -> int:
        """The size of its elements together, in bytes."""
        return self.size

    @property
    def shape(self) -> tuple:
        """Its extents, in C order."""
        if self.extents is None:
            return (self.size // self.element.size if self.size else 0,)
        return self.extents

    @property
    def strides(self) -> tuple:
        """The bytes from one element to the next, along each axis."""
        item = 1 if self.element is None else self.element.size
        return self.byte_strides or contiguous_strides(self.shape, item)

    @property
    def contiguous(self) -> bool:
        """Whether its elements lie in C order, with no gaps."""
        return self.byte_strides is None

    @property
    def dtype(self):
        """The NumPy dtype of its elements."""
        return None if self.element is None else self.element.dtype

    @property
    def semantic(self):
        """What the memory is for, as given when it was allocated."""
        return self.memory().semantic

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None

    @property
    def _pinned(self) -> bool:
        return self.memory().pinned

    @property
    def array(self):
        """A NumPy view of pinned or CPU memory. Reading it waits for nothing."""
        if not self.memory().on_host:
            raise AttributeError("device memory has no host view; numpy() copies it, and pinned() has one")
        export = self.export() if self.size else None
        return ndarray(self.shape, self.element.dtype, export, 0, self.byte_strides)

    @property
    def _on_host(self) -> bool:
        return self.memory().on_host

    def _settled_array(self):
        """`array`, after the queued work. A stream callback is in its stream's order already."""
        if not in_callback():
            self.synchronize()
        return self.array

    def __getbuffer__(self, Py_buffer* view, int flags):
        latest_export.failure = None
        if not self.memory().on_host:
            raise BufferError("device memory has no host view; numpy() copies it, and pinned() has one")
        try:
            array = self._settled_array()
        except BaseException as error:
            latest_export.failure = id(self), error
            raise
        try:
            PyObject_GetBuffer(array, view, flags)
        except ValueError as error:
            raise BufferError(f"{self.dtype} memory cannot be exported that way: {error}") from None

    def _raise_export_failure(self) -> None:
        """NumPy drops an error of the buffer protocol, Ctrl-C too, and then calls `__array__`."""
        failure = vars(latest_export).pop("failure", None)
        if failure is not None and failure[0] == id(self):
            raise failure[1]

    def __len__(self):
        shape = self.shape
        if not shape:
            raise TypeError("a buffer with no dimensions has no length")
        return shape[0]

    def __bool__(self):
        return True

    def __getitem__(self, key):
        self.memory()
        shape = self.shape
        if shape and self.byte_strides is None:
            # Rows of a contiguous buffer need no strides.
            rows = shape[0]
            row_bytes = self.size // rows if rows else 0
            if type(key) is int:
                return self.part(shape[1:], self.element, to_position(key, rows, 0) * row_bytes)
            if type(key) is slice and key.step is None:
                start, stop, _ = key.indices(rows)
                return self.part((max(stop - start, 0),) + shape[1:], self.element, start * row_bytes)
        shape, strides, offset = apply_index(shape, self.strides, key)
        return self.strided_part(shape, strides, self.element, offset)

    def transpose(self, *axes):
        """A view with its axes in this order, or else reversed."""
        shape, strides = self.shape, self.strides
        self.memory()
        order = to_permutation(axes, len(shape))
        return self.strided_part(
            tuple([shape[axis] for axis in order]), tuple([strides[axis] for axis in order]), self.element, 0)

    def view(self, dtype=None, shape=None, offset=0):
        """The same memory from `offset` bytes on. With no shape, or a -1 in it, the view runs to the end."""
        start = self.memory().pointer + self.offset
        cdef ElementType element = self.element if dtype is None else to_element(dtype)
        offset = to_index(offset, "offset")
        if not 0 <= offset <= self.size:
            raise ValueError(f"offset {offset} is outside a buffer of {self.size} bytes")
        if (start + offset) % element.alignment:
            raise ValueError(
                f"offset {offset} would misalign {element.dtype}, which needs "
                f"{element.alignment}-byte alignment"
            )
        if self.byte_strides is not None:
            if shape is not None or offset or element.size != self.element.size:
                raise ValueError(
                    "a view that is not contiguous can only be given another dtype of the same size. Take "
                    "the view() first and index afterwards, or copy it."
                )
            return self.strided_part(self.shape, self.byte_strides, element, 0)
        rest = self.size - offset
        if shape is None and offset == 0 and element.size == self.element.size:
            return self.part(self.shape, element, 0)
        extents = (-1,) if shape is None else to_extents(shape)
        if -1 in extents and rest % element.size:
            raise ValueError(f"{rest} bytes are not a whole number of {element.dtype} elements")
        return self.part(infer_extent(extents, rest // element.size), element, offset)

    def query(self) -> bool:
        """Whether all work queued on this buffer's memory is done."""
        return perform(describe_query(self)) if process.observed else uses_done(self.memory())

    def synchronize(self, timeout=None) -> None:
        """Waits for the work queued on this buffer's memory, on every stream."""
        if process.observed:
            perform(describe_synchronize(self, timeout))
        else:
            synchronize(self, timeout)

    def close(self) -> None:
        """Lets go of the memory, which is freed once no view, graph or queued work uses it."""
        self.disown()


cdef Operation describe_query(Buffer buffer):
    return Operation("wait", "Buffer.query", lambda: uses_done(buffer.memory()), subjects=(buffer,))


cdef int synchronize(Buffer buffer, object timeout) except -1:
    cdef Deadline deadline
    start_deadline(&deadline, timeout)
    return wait_for_uses(buffer.memory(), &deadline)


cdef Operation describe_synchronize(Buffer buffer, object timeout):
    return Operation("wait", "Buffer.synchronize", lambda: synchronize(buffer, timeout), subjects=(buffer,))


cdef int traverse_buffer(PyObject* buffer, visitproc visit, void* argument) noexcept:
    return visit(<PyObject*>(<Buffer>buffer).resource, argument)


(<PyTypeObject*>Buffer).tp_traverse = <traverseproc>traverse_buffer


cdef inline Buffer new_buffer():
    """It is kept out of the cycle collector's passes, unless it gets memory that can be in a cycle."""
    buffer = new(hooks.buffer)
    PyObject_GC_UnTrack(<void*>buffer)
    return <Buffer>buffer


cdef inline int lay_out(Buffer buffer, object shape, ElementType element) except -1:
    cdef long long count = 0
    buffer.element = element
    if not (read_small_int(shape, &count) and count >= 0):
        return buffer.lay_out_extents(shape)
    buffer.size = count * element.size
    return 0


cdef Buffer plan_buffer(object shape, object dtype):
    """A buffer with its layout checked, to be attached to memory."""
    cdef Buffer buffer = new_buffer()
    lay_out(buffer, shape, BYTE if dtype is DEFAULT_DTYPE else to_element(dtype))
    return buffer


cdef Buffer plan_flat_buffer(uint64_t nbytes, ElementType element):
    cdef Buffer buffer = new_buffer()
    buffer.size, buffer.element = nbytes, element
    return buffer
