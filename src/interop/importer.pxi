"""The foreign arrays of one operation, and its order with their producers' streams.

An operation calls `take` for each array, `wait_for_producers` once, queues its work, and calls `finish` in a
`finally`. So each producer's stream is ordered once, however many of its arrays take part.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uintptr_t

from rtcore._native._base cimport (
    DeviceCore, Operation, StreamCore, Timeline, add_owner, drop_owner, perform, process, timeline_of,
)
from rtcore._native._memory cimport Buffer, ElementType, Memory

from functools import partial

from rtcore._errors import Error
from rtcore._native._base import reraise_interrupt


@cython.final
@cython.no_gc
cdef class ProducerStream:
    cdef DeviceCore device
    cdef void* native
    cdef Rule rule
    cdef bint linked    # the operation's stream waits for it
    cdef list elsewhere  # its buffers, if the operation's stream is another device's


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Importer:

    def __dealloc__(self):
        cdef int index
        for index in range(self.held_count):
            drop_owner(<Memory>self.held[index])
            Py_DECREF(<Memory>self.held[index])

    cdef object take(self, object value, int use):
        """Another library's array becomes a buffer. Anything else stays as it is."""
        cdef Producer producer = producer_of(type(value))
        if producer.never_foreign:
            return value
        if process.observed:
            return perform(Operation(
                "import", "Stream.import", partial(_import_array, self, value, use), stream=self.stream,
                subjects=(owner_of_bytes(value),),
            ))
        return import_any(self, value, producer, use)

    cdef uint64_t take_usual(self, object value, ElementType element, bint writes) except? 0:
        """The address of a tensor that needs no buffer, whose memory is then in `held`. Else 0."""
        cdef DLTensor tensor
        cdef Producer producer = producer_of(type(value))
        cdef DeviceCore device = self.stream.device
        cdef void* native
        if not producer.is_torch or producer.table == NULL or self.held_count == MAX_HELD:
            return 0
        cdef Memory memory = usual_tensor_memory(value, producer, device, element, writes, &tensor)
        if memory is None:
            return 0
        add_owner(memory)
        Py_INCREF(memory)
        self.held[self.held_count] = <PyObject*>memory
        self.held_count += 1
        if writes:
            note_written(self, value)
        if tensor.device_type == DL_CUDA:
            native = current_stream(producer.table, DL_CUDA, device.index)
            if native != timeline_of(self.stream).native:
                producer_stream(self, device, native, JOINS)
        return <uint64_t>tensor.data + tensor.byte_offset

    cdef int wait_for_producers(self) except -1:
        cdef ProducerStream producer
        if self.producers is None:
            return 0
        for producer in self.producers:
            if producer.elsewhere is None:
                producer.linked = follow_producer(timeline_of(self.stream), producer.native, producer.rule)
        return 0

    cdef int finish(self, bint queued) except -1:
        try:
            if self.producers is not None and self.stream is not None:
                if process.observed and names_a_stream(self):
                    run = partial(_make_producers_wait, self)
                    perform(Operation("export", "Stream.export", run, subjects=(self.stream,)))
                else:
                    _make_producers_wait(self)
        finally:
            if queued and self.written is not None:
                torch.increment_versions(self.written)
        return 0

    def operand(self, value, bint written):
        """`take` for one end of a blocking copy, which then calls `note_done`."""
        return self.take(value, FOR_COPY | (WRITES if written else 0))

    def note_done(self) -> None:
        self.finish(True)


cdef Importer new_importer(StreamCore stream):
    """With no stream, each array is made ready on its device's current one."""
    cdef Importer importer = Importer.__new__(Importer)
    importer.stream = stream
    return importer


cdef bint names_a_stream(Importer importer) except -1:
    return any([(<ProducerStream>each).rule != ASSUMED for each in importer.producers])


def _make_producers_wait(Importer importer not None) -> None:
    cdef ProducerStream producer
    cdef Timeline timeline = <Timeline>importer.stream.resource
    for producer in importer.producers:
        if producer.rule == ASSUMED or timeline is None:
            continue
        try:
            if producer.linked:
                link_streams(timeline, timeline.native, producer.native)
            for buffer in producer.elsewhere or ():
                hand_over((<Buffer>buffer).memory(), producer.native)
        except Error as error:
            # A fault, or a capture that began meanwhile. Later calls report either.
            reraise_interrupt(error)


cdef ProducerStream producer_stream(Importer importer, DeviceCore device, void* native, Rule rule):
    cdef ProducerStream producer
    if importer.producers is None:
        importer.producers = []
    for producer in importer.producers:
        if producer.native == native and producer.device is device:
            producer.rule = max(producer.rule, rule)
            return producer
    producer = ProducerStream.__new__(ProducerStream)
    producer.device, producer.native, producer.rule = device, native, rule
    if importer.stream is None or importer.stream.device is not device:
        producer.elsewhere = []
    importer.producers.append(producer)
    return producer


cdef int add_producer(Importer importer, Buffer buffer, void* native, Rule rule, int use) except -1:
    cdef StreamCore stream
    if use & OUTSIDE_STREAM:
        return 0
    cdef ProducerStream producer = producer_stream(importer, buffer.device, native, rule)
    if producer.elsewhere is not None:
        stream = ordering_stream(buffer.device, None)
        follow_producer(stream.timeline(), native, rule)
        note_ready_on(stream, buffer)
        producer.elsewhere.append(buffer)
    return 0


cdef inline int note_written(Importer importer, object tensor) except -1:
    if importer.written is None:
        importer.written = [tensor]
    else:
        importer.written.append(tensor)
    return 0


def _import_array(Importer importer not None, source, int use):
    return import_any(importer, source, producer_of(type(source)), use)


cdef object import_any(Importer importer, object source, Producer producer, int use):
    cdef StreamCore user = importer.stream
    cdef bint tracked = False
    if not producer.is_torch:
        imported = import_by_any_protocol(importer, source, producer, use)
    else:
        tracked = use & (WRITES | FOR_KEEPING) and is_tracked_by_autograd(source)
        if tracked and use & WRITES:
            raise (TypeError if use & FOR_KERNEL else ValueError)(
                "a tensor that requires gradients is read-only while grad mode is on, as autograd cannot "
                "follow the write. Use torch.no_grad(), or a const pointer if a kernel only reads it."
            )
        if producer.table == NULL:
            imported = import_through_dlpack(source, producer, user, use)
            if isinstance(imported, Buffer):
                check_exported(source, producer, <Buffer>imported)
        else:
            imported = import_from_table(importer, source, producer, use)
        if tracked:
            (<Buffer>imported).read_only = True
        if use & WRITES:
            note_written(importer, source)
    if use & FOR_COPY and user is not None and imported is not source and isinstance(imported, Buffer):
        # A host tensor's memory stands for other operations too, and has no stream of its own to wait for.
        if (<Buffer>imported).device is not user.device and not (producer.is_torch and imported._on_host):
            imported.synchronize()
    return imported


cdef object import_from_table(Importer importer, object source, Producer producer, int use):
    cdef DLTensor tensor
    cdef void* native
    if producer.is_torch:
        imported = import_torch_tensor(source, producer, importer.stream, use, &tensor)
    else:
        imported = import_through_table(source, producer.table, importer.stream, use, &tensor)
    if tensor.device_type == DL_CUDA or tensor.device_type == DL_CUDA_MANAGED:
        native = current_stream(producer.table, tensor.device_type, (<Buffer>imported).device.index)
        add_producer(importer, <Buffer>imported, native, JOINS, use)
    return imported


cdef Buffer import_from_interface(
    Importer importer, object source, object interface, Producer producer, int use,
):
    cdef Buffer buffer = import_interface(source, interface, importer.stream)
    handle = interface.get("stream")
    if handle is None:
        add_producer(importer, buffer, <void*><uintptr_t>LEGACY_STREAM, ASSUMED, use)
    else:
        add_producer(importer, buffer, to_stream(handle), JOINS if producer.has_dlpack else NAMED, use)
    return buffer


cdef bint says_more_than_dlpack(object interface) except -1:
    """It names the producer's stream, which can then wait for us. But it has raw bytes for some dtypes."""
    return interface.get("stream") is not None and "V" not in interface["typestr"]


cdef object import_by_any_protocol(Importer importer, object source, Producer producer, int use):
    """Each protocol is tried in turn. If none can carry the array, the first one's error is raised."""
    cdef bint on_gpu = importer.stream is not None and importer.stream.device.kind == "cuda"
    cdef int attempt
    failure = None
    for attempt in range(4):
        try:
            if attempt == 0 and producer.table != NULL:
                return import_from_table(importer, source, producer, use)
            if attempt == 1 and producer.has_dlpack and on_gpu and not producer.is_jax:
                interface = getattr(source, "__cuda_array_interface__", None)
                if interface is not None and says_more_than_dlpack(interface):
                    return import_from_interface(importer, source, interface, producer, use)
            if attempt == 2 and (producer.has_dlpack or use & FOR_KEEPING and hasattr(source, "__dlpack__")):
                if hasattr(source, "__dlpack_device__"):
                    return import_through_dlpack(source, producer, importer.stream, use)
            if attempt == 3:
                interface = getattr(source, "__cuda_array_interface__", None)
                if interface is not None:
                    return import_from_interface(importer, source, interface, producer, use)
        except Error:
            raise  # about a device or a stream, which another protocol would not change
        except Exception as error:
            reraise_interrupt(error)
            if failure is None and attempt != 1:
                failure = error
    if failure is not None:
        try:
            raise failure
        finally:
            failure = None
    if producer.has_dlpack or use & FOR_KEEPING:
        raise TypeError(
            "expected an array with __dlpack__ and __dlpack_device__, or with __cuda_array_interface__, "
            f"not {type(source).__name__}"
        )
    return source


def from_array(source):
    """As a buffer of the user's own, which is ready for the current stream."""
    return import_any(new_importer(None), source, producer_of(type(source)), FOR_KEEPING)
