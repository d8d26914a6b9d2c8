"""The protocols that another library's array offers, and importing it through each."""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport uintptr_t

from rtcore._native._base cimport DeviceCore, StreamCore
from rtcore._native._memory cimport Buffer

from numpy import generic, ndarray

from rtcore._native._base import reraise_interrupt, stream_on

cdef enum:
    MAX_PRODUCERS = 256
    NO_ORDERING = -1

cdef tuple VERSION = (1, 1)
cdef tuple NEVER_FOREIGN = (Buffer, ndarray, generic, bytes, bytearray, memoryview, int, float, type(None))
cdef dict producers = {}  # by type
cdef object last_type = None
cdef Producer last_producer = None


@cython.final
cdef class Producer:
    """What a type of array offers."""

    cdef ExchangeTable* table
    cdef bint never_foreign  # NumPy's arrays are among these, as they are host arrays instead
    cdef bint has_dlpack
    cdef bint is_torch
    cdef bint is_jax
    cdef object is_neg, untyped_storage  # a tensor's methods, looked up once


cdef ExchangeTable* find_table(object cls) except? NULL:
    for base in cls.__mro__:
        capsule = vars(base).get("__dlpack_c_exchange_api__")
        if capsule is not None:
            break
        if "__dlpack__" in vars(base):
            return NULL  # a subclass that exports in its own way
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef ExchangeTable* table = <ExchangeTable*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    while table != NULL and table.major > 1:
        table = table.older
    return table if table != NULL and table.major == 1 else NULL


cdef inline Producer producer_of(object cls):
    return last_producer if cls is last_type else find_producer(cls)


cdef Producer find_producer(object cls):
    global last_type, last_producer
    cdef Producer producer = <Producer>producers.get(cls)
    if producer is None:
        producer = Producer.__new__(Producer)
        producer.table, producer.is_torch = find_table(cls), is_tensor_type(cls)
        producer.never_foreign = issubclass(cls, NEVER_FOREIGN)
        producer.has_dlpack = hasattr(cls, "__dlpack__")
        producer.is_jax = str(cls.__module__).partition(".")[0] in ("jax", "jaxlib")
        if producer.is_torch:
            producer.is_neg, producer.untyped_storage = cls.is_neg, cls.untyped_storage
            if producer.table != NULL and producer.table.describe == NULL:
                producer.table = NULL
        if len(producers) >= MAX_PRODUCERS:
            producers.clear()
        producers[cls] = producer
    _replaced = last_type, last_producer  # a finalizer must not run between the two assignments
    last_type, last_producer = cls, producer
    return producer


cdef bint is_tensor_with_table(object value) except -1:
    cdef Producer producer = producer_of(type(value))
    return producer.is_torch and producer.table != NULL


cdef void* current_stream(ExchangeTable* table, int device_type, int device_id) except NULL:
    cdef void* stream = NULL
    table.current_stream(device_type, device_id, &stream)
    return <void*><uintptr_t>LEGACY_STREAM if stream == NULL else stream


cdef object import_through_table(
    object source, ExchangeTable* table, StreamCore user, int use, DLTensor* tensor,
):
    """It leaves the DLPack device in `tensor`."""
    cdef ImportedTensor owner = ImportedTensor.__new__(ImportedTensor)
    table.export_(<void*>source, &owner.versioned)
    if owner.versioned == NULL:
        raise BufferError(f"the DLPack table of {type(source).__name__} gave no tensor")
    check_version(owner.versioned)
    tensor[0] = owner.versioned.tensor
    imported = import_tensor(tensor, owner, owner.versioned.flags & DL_READ_ONLY, user, None, use)
    if isinstance(imported, Buffer):
        discount_if_seen(<Buffer>imported, source)
    return imported


cpdef tuple to_pair(value, name):
    try:
        first, second = value
        return int(first), int(second)
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise TypeError(f"{name} must be a pair of integers, not {value!r:.80}") from None


cdef StreamCore ordering_stream(DeviceCore device, StreamCore user):
    return user if user is not None and user.device is device else stream_on(device)


cdef object call_dlpack(object source, object stream):
    try:
        if stream is None:
            return source.__dlpack__(max_version=VERSION)
        return source.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError as error:  # a producer from before DLPack 1.0
        reraise_interrupt(error)
        return source.__dlpack__() if stream is None else source.__dlpack__(stream=stream)


cdef object import_through_dlpack(object source, Producer producer, StreamCore user, int use):
    """The producer itself makes our stream wait."""
    cdef DeviceCore device = None
    cdef StreamCore stream = None
    cdef int device_type = DL_CPU
    handle, exporter = None, plain_tensor(source, producer) if producer.is_torch else source
    # A kernel on the CPU can use nothing but host memory, so the producer is spared the question.
    if not (use & FOR_KERNEL and runs_on_host(user)):
        device_type, device_id = to_pair(exporter.__dlpack_device__(), "__dlpack_device__()")
        device = device_for(device_type, device_id, user)
    if device_type == DL_CUDA or device_type == DL_CUDA_MANAGED:
        stream = None if use & OUTSIDE_STREAM else ordering_stream(device, user)
        if stream is not None and not stream.timeline().capturing():
            # The wait of a producer that is capturing pulls the stream into its capture.
            stream.timeline().share()
            handle = <uintptr_t>stream.timeline().native
        elif not producer.is_jax:  # which, given no stream, waits on the host
            handle = NO_ORDERING  # a wait for work outside would invalidate the capture
    if device_type == DL_CPU:
        capsule = call_dlpack(exporter, handle)
    else:
        # A producer orders the stream in the thread's context, and PyTorch's refuses other devices' arrays.
        device._push()
        try:
            capsule = call_dlpack(exporter, handle)
        finally:
            device._pop()
    imported = import_capsule(capsule, user, device if device_type == DL_CUDA_HOST else None, use)
    if isinstance(imported, Buffer):
        discount_if_seen(<Buffer>imported, source)
        if producer.is_jax:  # its arrays are immutable, but it sends the capsule that cannot say so
            (<Buffer>imported).read_only = True
        if stream is not None and (stream is not user or use & FOR_KEEPING):
            note_ready_on(stream, <Buffer>imported)
    return imported
