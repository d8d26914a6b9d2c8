"""Entries to the hottest calls that parse no arguments. Each calls what the method of its name calls.

Any other form of a call, and so every error in its form, goes to that method.
"""

from cpython.object cimport PyObject, PyTypeObject

from rtcore._native._base cimport hooks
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
    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method
    object PyDescr_NewMethod(PyTypeObject* cls, PyMethodDef* method)
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* keywords)

cdef tuple ONLY_SHARED = ("shared",)
cdef PyMethodDef[4] methods
cdef list kept_texts = []


cdef object call_method(
    object method, object self, PyObject** arguments, Py_ssize_t count, PyObject* keywords,
):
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
    return record(stream, <object>arguments[0])


cdef inline Buffer plan_positionally(PyObject** arguments, Py_ssize_t count):
    return plan_buffer(<object>arguments[0], <object>arguments[1] if count == 2 else "uint8")


cdef object empty_shortcut(Stream stream, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if not 1 <= count <= 2 or keywords != NULL:
        return call_method((<object>Stream).empty, stream, arguments, count, keywords)
    return empty_on(stream, plan_positionally(arguments, count), 0, None)


cdef object device_empty_shortcut(Device device, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    if not 1 <= count <= 2 or keywords != NULL:
        return call_method((<object>Device).empty, device, arguments, count, keywords)
    return give_memory(plan_positionally(arguments, count), device, False, 0, None, None)


cdef int redeclare(type cls, str name) except -1:
    """The interpreter specialises a call of a C method only on the very class that declares it."""
    inherited = getattr(cls, name)
    setattr(cls, name, PyDescr_NewMethod(<PyTypeObject*>cls, (<PyMethodDescrObject*>inherited).d_method))
    return 0


cdef int define(type cls, PyMethodDef* method, str name, void* shortcut, str parameters) except -1:
    cdef bytes spelling = name.encode()
    cdef bytes doc = f"{name}($self, /, {parameters})\n--\n\n{getattr(cls, name).__doc__}".encode()
    kept_texts.extend((spelling, doc))
    method[0] = PyMethodDef(spelling, <PyCFunction>shortcut, METH_FASTCALL | METH_KEYWORDS, doc)
    setattr(cls, name, PyDescr_NewMethod(<PyTypeObject*>cls, method))
    return 0


def install_shortcuts(type device not None) -> None:
    """Puts them on the public classes, once those have been handed down."""
    cdef type stream = hooks.stream
    if not issubclass(device, Device):
        raise TypeError("expected a device class")
    redeclare(stream, "copy")
    redeclare(hooks.event, "elapsed_time")
    redeclare(hooks.executable, "launch")
    layout = "shape, dtype='uint8', *, alignment=None, semantic=None, key=None, subkey=None, movable=False"
    define(stream, &methods[0], "launch", <void*>launch_shortcut, "kernel, grid, block, *args, shared=0")
    define(stream, &methods[1], "record", <void*>record_shortcut, "event=None")
    define(stream, &methods[2], "empty", <void*>empty_shortcut, layout)
    define(device, &methods[3], "empty", <void*>device_empty_shortcut, layout)
