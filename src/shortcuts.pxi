"""Entries to the hottest calls that parse no arguments. Each calls what the method of its name calls.

Any other form of a call, and so every error in its form, goes to that method. The entries go on the
public classes, since the interpreter specialises a call of a C method only on the class that declares it.
"""

from cpython.object cimport PyObject, PyTypeObject

from rtcore._native._base cimport cold_path, hooks
from rtcore._native._memory cimport plan_buffer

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

cdef tuple ONLY_SHARED = ("shared",)
cdef PyMethodDef[8] methods
cdef list kept_texts = []


cdef object call_method(
    object method, object self, PyObject** arguments, Py_ssize_t count, PyObject* keywords,
):
    cold_path()
    return PyObject_Vectorcall(MethodType(method, self), arguments, count, keywords)


cdef object launch_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if count < 3 or (keywords != NULL and <tuple>keywords != ONLY_SHARED):
        return call_method((<object>Stream).launch, stream, arguments, count, keywords)
    launch(
        stream, <object>arguments[0], <object>arguments[1], <object>arguments[2], arguments + 3, count - 3,
        <PyObject*>NULL if keywords == NULL else arguments[count],
    )


cdef object record_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if count != 1 or keywords != NULL:
        return call_method((<object>Stream).record, stream, arguments, count, keywords)
    cdef PyObject* event = arguments[0]  # borrowed, which saves counting a reference
    return record(stream, <object>event)


cdef object copy_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if count != 2 or keywords != NULL:
        return call_method((<object>Stream).copy, stream, arguments, count, keywords)
    copy(stream, <object>arguments[0], <object>arguments[1])


cdef object graph_shortcut(Executable executable, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if count != 1 or keywords != NULL:
        return call_method((<object>Executable).launch, executable, arguments, count, keywords)
    cdef PyObject* stream = arguments[0]
    launch_executable(executable, <object>stream)


cdef object instantiate_shortcut(Graph graph, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if count or keywords != NULL:
        return call_method((<object>Graph).instantiate, graph, arguments, count, keywords)
    return instantiate(graph)


cdef object elapsed_shortcut(Event start, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if count != 1 or keywords != NULL:
        return call_method((<object>Event).elapsed_time, start, arguments, count, keywords)
    cdef PyObject* end = arguments[0]
    return elapsed_time(start, <object>end)


cdef inline Buffer plan_positionally(PyObject** arguments, Py_ssize_t count):
    return plan_buffer(<object>arguments[0], <object>arguments[1] if count == 2 else "uint8")


cdef object empty_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if not 1 <= count <= 2 or keywords != NULL:
        return call_method((<object>Stream).empty, stream, arguments, count, keywords)
    buffer = plan_positionally(arguments, count)
    empty_on(stream, buffer, 0, None)
    return buffer


cdef object device_empty_shortcut(Device device, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if not 1 <= count <= 2 or keywords != NULL:
        return call_method((<object>Device).empty, device, arguments, count, keywords)
    buffer = plan_positionally(arguments, count)
    attach_memory(buffer, device, False, 0, None, None)
    return buffer


cdef int define(type cls, PyMethodDef* method, str name, void* shortcut, str parameters) except -1:
    cdef bytes spelling = name.encode()
    cdef str signature = f"$self, /, {parameters}" if parameters else "$self, /"
    cdef bytes doc = f"{name}({signature})\n--\n\n{getattr(cls, name).__doc__}".encode()
    kept_texts.extend((spelling, doc))
    method[0] = PyMethodDef(spelling, <PyCFunction>shortcut, METH_FASTCALL | METH_KEYWORDS, doc)
    setattr(cls, name, PyDescr_NewMethod(<PyTypeObject*>cls, method))
    return 0


def install_shortcuts(type device not None) -> None:
    """Puts them on the public classes, once those have been handed down."""
    cdef type stream = hooks.stream
    if not issubclass(device, Device):
        raise TypeError("expected a device class")
    layout = "shape, dtype='uint8', *, alignment=None, semantic=None, key=None, subkey=None, movable=False"
    options = "shared=0, cluster=None, cooperative=False, pdl=False"
    define(stream, &methods[0], "launch", <void*>launch_shortcut, f"kernel, grid, block, *args, {options}")
    define(stream, &methods[1], "record", <void*>record_shortcut, "event=None")
    define(stream, &methods[2], "empty", <void*>empty_shortcut, layout)
    define(device, &methods[3], "empty", <void*>device_empty_shortcut, layout)
    define(stream, &methods[4], "copy", <void*>copy_shortcut, "dst, src")
    define(hooks.executable, &methods[5], "launch", <void*>graph_shortcut, "stream")
    define(hooks.event, &methods[6], "elapsed_time", <void*>elapsed_shortcut, "end")
    define(hooks.graph, &methods[7], "instantiate", <void*>instantiate_shortcut, "")
