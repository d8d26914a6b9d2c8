"""The usual forms of the hottest calls, as methods that the interpreter calls with no parsing.

Each hands any other form, and so every error in its form, to the general method of the same name.
"""

from cpython.object cimport PyObject, PyTypeObject

from rtcore._native._memory cimport Allocator, Buffer, DeviceAllocator, Memory, allocate_ordered, plan_buffer
from rtcore._native._backend cimport RT_OK, RT_PYTHON_ERROR
from rtcore._native._base cimport Timeline, hooks, drop, finish, release, is_clear, process

from types import MethodType

cdef extern from "Python.h":
    enum:
        METH_FASTCALL, METH_KEYWORDS
    ctypedef void* PyCFunction
    ctypedef struct PyMethodDef:
        const char* ml_name
        PyCFunction ml_meth
        int ml_flags
        const char* ml_doc
    object PyDescr_NewMethod(PyTypeObject* cls, PyMethodDef* method)
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* keywords)

ctypedef int (*RecordSlot)(void*, void*, void*) noexcept nogil

cdef enum:
    # A turn names its holder only to catch re-entry, which a call that runs no Python cannot have.
    SOME_THREAD = 1

cdef tuple ONLY_SHARED = ("shared",)
cdef PyMethodDef[4] methods
cdef list kept_texts = []


cdef object in_general(str name, object self, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    general = getattr(Stream if isinstance(self, Stream) else Device, name)
    return PyObject_Vectorcall(MethodType(general, self), arguments, count, keywords)


cdef object launch_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef PyObject* shared = <PyObject*>None
    cdef bint usual = count >= 3 and stream.resource is not None and not process.observed
    if keywords != NULL:
        usual = usual and <tuple>keywords == ONLY_SHARED and arguments[count] != shared
        shared = arguments[count] if usual else shared
    if usual and (<Timeline>stream.resource).capture is None:
        timeline = stream.resource
        if not launch_kernel(
            <Timeline>timeline, <object>arguments[0], <object>arguments[1], <object>arguments[2],
            arguments + 3, count - 3, <object>shared,
        ):
            return None
    return in_general("launch", stream, arguments, count, keywords)


cdef inline bint record_again(Timeline timeline, Event event) except -1:
    """Records an event where it was last recorded, if nothing else is going on."""
    if event.recorded_on is not timeline or event.capture is not None or not is_clear(timeline):
        return False
    cdef NativeEvent handle = <NativeEvent>event.resource
    if handle is None or handle.lock.holder or handle.polled != NULL:
        return False
    cdef RecordSlot slot = <RecordSlot>timeline.device.table.event_record
    cdef void* device = timeline.device.native
    cdef int status
    handle.owners += 1
    timeline.submitted += 1
    event.recorded_count = timeline.current = timeline.submitted
    handle.lock.holder = timeline.lock.holder = SOME_THREAD
    with nogil:
        status = slot(device, timeline.native, handle.native)
    release(handle.lock)
    if status == RT_OK and handle.owners > 1 and not timeline.runs_inline:
        handle.owners -= 1
        timeline.current = 0
        release(timeline.lock)
        return True
    if status == RT_PYTHON_ERROR:
        timeline.leave()
        drop(handle)
        return -1
    try:
        finish(timeline, status, "record an event")
    finally:
        drop(handle)
    return True


cdef object record_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if count != 1 or keywords != NULL or stream.resource is None or process.observed:
        return in_general("record", stream, arguments, count, keywords)
    if <void*>arguments[0].ob_type != <void*>hooks.event:
        return in_general("record", stream, arguments, count, keywords)
    cdef Timeline timeline = <Timeline>stream.resource
    if not record_again(timeline, <Event>arguments[0]):
        record_event(timeline, <Event>arguments[0])
    return <object>arguments[0]


cdef object empty_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef Buffer buffer
    cdef Memory memory
    cdef Timeline timeline
    if 1 <= count <= 2 and keywords == NULL:
        buffer = plan_buffer(<object>arguments[0], <object>arguments[1] if count == 2 else "uint8")
        timeline = <Timeline>stream.resource
        if buffer.size and timeline is not None and timeline.capture is None and not timeline.exposed:
            source = timeline.device.memory_source
            if type(source) is DeviceAllocator:
                memory = allocate_ordered(timeline, buffer.size, 0)
            else:
                memory = (<Allocator>source).obtain(timeline.device, buffer.size, 0, stream, None)
            memory.owners += 1
            buffer.resource, buffer.device = memory, memory.device
            return buffer
    return in_general("empty", stream, arguments, count, keywords)


cdef object device_empty_shortcut(Device device, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef Buffer buffer
    cdef Memory memory
    if 1 <= count <= 2 and keywords == NULL:
        buffer = plan_buffer(<object>arguments[0], <object>arguments[1] if count == 2 else "uint8")
        source = device.memory_source
        if buffer.size and source is not None:
            memory = (<Allocator>source).obtain(device, buffer.size, 0, None, None)
            memory.owners += 1
            buffer.resource, buffer.device = memory, memory.device
            return buffer
    return in_general("empty", device, arguments, count, keywords)


cdef int define(type cls, PyMethodDef* method, str name, void* shortcut, str parameters) except -1:
    cdef bytes spelling = name.encode()
    cdef bytes doc = f"{name}($self, /, {parameters})\n--\n\n{getattr(cls, name).__doc__}".encode()
    kept_texts.extend((spelling, doc))
    method[0] = PyMethodDef(spelling, <PyCFunction>shortcut, METH_FASTCALL | METH_KEYWORDS, doc)
    setattr(cls, name, PyDescr_NewMethod(<PyTypeObject*>cls, method))
    return 0


def install(type stream not None, type device not None) -> None:
    """Puts the shortcuts on the public classes."""
    if not (issubclass(stream, Stream) and issubclass(device, Device)):
        raise TypeError("expected a stream class and a device class")
    layout = "shape, dtype='uint8', *, alignment=None, semantic=None, key=None, subkey=None, movable=False"
    define(stream, &methods[0], "launch", <void*>launch_shortcut, "kernel, grid, block, *args, shared=0")
    define(stream, &methods[1], "record", <void*>record_shortcut, "event=None")
    define(stream, &methods[2], "empty", <void*>empty_shortcut, layout)
    define(device, &methods[3], "empty", <void*>device_empty_shortcut, layout)
