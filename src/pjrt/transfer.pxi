"""Moving and sharing an array's contents: with the host, with another device, with foreign memory."""

from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from rtcore._native cimport _pjrt_abi as abi
from rtcore._native._pjrt_abi cimport invoke
from rtcore._native._base cimport Deadline, start_deadline

import numpy as np

cdef extern from "Python.h":
    int PyObject_GetBuffer(object, Py_buffer*, int) except -1
    void PyBuffer_Release(Py_buffer*)
    int PyBUF_ANY_CONTIGUOUS

cdef enum:
    # Up to here, copying host memory at once is quicker than a visit to the plugin's thread.
    DIRECT_COPY_BYTES = 256 * 1024


cdef void* start_of(object host, size_t nbytes) except NULL:
    """Valid while the NumPy array lives. No format is asked for, since bfloat16 has none."""
    cdef Py_buffer view
    PyObject_GetBuffer(host, &view, PyBUF_ANY_CONTIGUOUS)
    cdef void* start = view.buf
    cdef size_t size = view.len
    PyBuffer_Release(&view)
    if size != nbytes:
        raise ValueError(f"the host array has {size} bytes, not {nbytes}")
    return start


cdef void lay_out(abi.Buffer_MemoryLayout* layout, Form form) noexcept:
    layout.type = abi.Buffer_MemoryLayout_Type_Tiled
    layout.tiled.minor_to_major, layout.tiled.minor_to_major_size = form.order.data(), form.order.size()


cdef Array adopt_buffer(Device device, Form form, void* native, const char* call, Handle source):
    cdef abi.Buffer_ReadyEvent args
    cdef Handle handle = device.client.child(BUFFER, native)
    args.buffer = native
    check(device.table, invoke(handle.api, &args), args.call)
    return new_array(device, form, handle, watch(device.table, &args.event, 1, call, (handle, source)))


cdef Handle pin(Table table, Handle buffer, void** address):
    """Gives a buffer's address, which holds for as long as the result lives."""
    cdef abi.Buffer_IncreaseExternalReferenceCount reference
    cdef abi.Buffer_OpaqueDeviceMemoryDataPointer pointer
    reference.buffer = pointer.buffer = buffer.native
    check(table, invoke(table.api, &reference), reference.call)
    cdef Handle pinned = buffer.child(EXTERNAL_REFERENCE, buffer.native)
    check(table, invoke(table.api, &pointer), pointer.call)
    address[0] = pointer.device_memory_ptr
    return pinned


def upload(Device device not None, Form form not None, host):
    """`host` is a NumPy array in C order. It has been read when this returns."""
    cdef abi.Client_BufferFromHostBuffer args
    cdef void* error
    check_caller_of(device)
    args.client, args.device = device.client.native, device.native
    args.data, args.type = start_of(host, form.nbytes), form.code
    args.dims, args.num_dims = form.dims.data(), form.dims.size()
    args.host_buffer_semantics = abi.HostBufferSemantics_kImmutableOnlyDuringCall
    with nogil:
        error = invoke(device.table.api, &args)
    check(device.table, error, args.call)
    if args.done_with_host_buffer != NULL:
        watch(device.table, &args.done_with_host_buffer, 1, args.call, host)
    return adopt_buffer(device, form, args.buffer, args.call, None)


def copy_to(Array array not None, Device device not None):
    """For another device of the same client."""
    cdef abi.Buffer_CopyToDevice args
    cdef Handle source = array.open()
    cdef void* error
    args.buffer, args.dst_device = source.native, device.native
    with nogil:
        error = invoke(source.api, &args)
    check(device.table, error, args.call)
    return adopt_buffer(device, array.form, args.dst_buffer, args.call, source)


cdef void on_view_deleted(void* address, void* token) noexcept nogil:
    release_later(token)


def view(Device device not None, Form form not None, uintptr_t address, owner, bint readonly):
    """An array in `owner`'s memory. The plugin says when it, and all work that reads it, are gone."""
    cdef abi.Device_DefaultMemory memory
    cdef abi.Client_CreateViewOfDeviceBuffer args
    cdef abi.Buffer_MemoryLayout layout
    cdef void* error
    check_caller_of(device)
    memory.device = device.native
    check(device.table, invoke(device.table.api, &memory), memory.call)
    lay_out(&layout, form)
    args.client, args.device, args.memory = device.client.native, device.native, memory.memory
    args.device_buffer_ptr, args.element_type, args.layout = <void*>address, form.code, &layout
    args.dims, args.num_dims = form.dims.data(), form.dims.size()
    # A plugin that refuses may or may not call back, so it is given a list that can be emptied instead.
    box = [owner]
    args.on_delete_callback, args.on_delete_callback_arg = on_view_deleted, keep_for_plugin(box)
    with nogil:
        error = invoke(device.table.api, &args)
    if error != NULL:
        box.clear()
        collect()
    check(device.table, error, args.call)
    cdef Array array = adopt_buffer(device, form, args.buffer, args.call, None)
    array.frozen, array.origin_start, array.origin_stop = readonly, address, address + form.nbytes
    return array


def start_download(Array array not None):
    """Waits for the array. Gives a NumPy array in its layout, and what to wait for before reading that."""
    cdef abi.Buffer_ToHostBuffer args
    cdef abi.Buffer_MemoryLayout layout
    cdef void* error
    cdef void* address
    cdef Device device = array.home
    cdef Form form = array.form
    cdef Handle handle = array.ready(None)
    # The CPU plugin writes the device's layout whichever is asked for, so that is the one to ask for.
    if form.row_major:
        host = np.empty(form.shape, form.dtype)
        args.dst = start_of(host, form.nbytes)
    else:
        axes = form.minor_to_major[::-1]
        host = np.empty([form.shape[axis] for axis in axes], form.dtype)
        args.dst = start_of(host, form.nbytes)
        host = host.transpose(np.argsort(axes))
    if form.nbytes == 0:
        return host, None
    if device.on_host and form.nbytes <= DIRECT_COPY_BYTES:
        _pinned = pin(device.table, handle, &address)
        memcpy(args.dst, address, form.nbytes)
        return host, None
    lay_out(&layout, form)
    args.src, args.host_layout, args.dst_size = handle.native, &layout, form.nbytes
    with nogil:
        error = invoke(handle.api, &args)
    check(device.table, error, args.call)
    return host, watch(device.table, &args.event, 1, args.call, (host, handle))


def finish_download(Completion completion not None):
    cdef Deadline deadline
    start_deadline(&deadline, None)
    completion.wait(&deadline)
