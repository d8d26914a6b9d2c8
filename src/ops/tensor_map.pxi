"""Descriptors for the tensor memory accelerator. `_core/tensor_map.py` checks what goes into them."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memset

from rtcore._native._backend cimport RT_HAS_TENSOR_MAPS, RT_TENSOR_MAP_BYTES, rt_tensor_map
from rtcore._native._base cimport AddressOwner, DeviceCore, call_backend
from rtcore._native._memory cimport Buffer, align_up

from rtcore._errors import ClosedError


@cython.final
@cython.no_gc
cdef class TensorMap(AddressOwner):
    """A kernel's `CUtensorMap` argument. It owns its buffer, as do the work and graphs that use it."""

    cdef Buffer view
    cdef bytes encoded

    cdef Buffer open(self):
        if self.resource is None:
            raise ClosedError("The tensor map is closed.")
        return self.view

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self.resource is None

    def close(self) -> None:
        """Lets go of the buffer."""
        self.disown()
        self.view = None

    def __bytes__(self):
        self.open()
        return self.encoded

    def __repr__(self):
        return f"<rtcore tensor map{', closed' if self.resource is None else f' of {self.view!r}'}>"


cdef bint is_tensor_map(object ctype) except -1:
    return ctype.size == RT_TENSOR_MAP_BYTES and (ctype.kind == "untyped" or "CUtensorMap" in ctype.name)


def require_tensor_maps(DeviceCore device not None) -> None:
    device.check_usable()
    require_feature(
        device, RT_HAS_TENSOR_MAPS, "tensor memory accelerator", "a GPU of compute capability 9.0")


def encode_tensor_map(Buffer buffer not None, describe):
    """`describe(view)` gives the fields of `rt_tensor_map` but the pointer, once the address is fixed."""
    cdef TensorMap made = TensorMap.__new__(TensorMap)
    cdef rt_tensor_map description
    cdef char[2 * RT_TENSOR_MAP_BYTES] room
    cdef char* encoded = <char*><uintptr_t>align_up(<uintptr_t>room, RT_TENSOR_MAP_BYTES)
    buffer.memory().wait_for_move()
    made.view = buffer.view()
    made.own_address(made.view.memory())
    cdef DeviceCore device = made.view.device
    require_tensor_maps(device)
    memset(&description, 0, sizeof(description))
    description.pointer = made.view.memory().pointer + made.view.offset
    made.view.lock()  # so that a movable buffer gives its address
    try:
        fields = describe(made.view)
    finally:
        made.view.unlock()
    description.data_type, description.rank = fields.data_type, len(fields.extents)
    description.interleave, description.swizzle = fields.interleave, fields.swizzle
    description.l2_promotion, description.fill = fields.l2_promotion, fields.fill
    description.extents, description.strides = padded(fields.extents, 5), padded(fields.strides, 4)
    description.box, description.element_strides = padded(fields.box, 5), padded(fields.element_strides, 5)
    device.check(
        call_backend(device, device.table.tensor_map_encode, &description, encoded), "make a tensor map")
    made.encoded = encoded[:RT_TENSOR_MAP_BYTES]
    return made


cdef list padded(object values, Py_ssize_t length):
    return list(values) + [0] * (length - len(values))
