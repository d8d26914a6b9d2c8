"""The only way up: the public classes and the few functions that the Python layer hands down."""

cimport cython
from cpython.number cimport PyIndex_Check, PyNumber_Index
from cpython.object cimport PyTypeObject

cdef extern from *:
    """
    #define rt_new_instance(cls, arguments) (cls)->tp_new((cls), (arguments), NULL)
    """
    object rt_new_instance(PyTypeObject* cls, tuple arguments)


@cython.final
cdef class Hooks:
    pass


cdef Hooks hooks = Hooks()


def configure(
    *, buffer, stream, event, graph, executable, module, kernel, translate, explain_graph_error,
    largest_holders, open_device, current_device, new_stream,
) -> None:
    hooks.buffer, hooks.stream, hooks.event, hooks.graph = buffer, stream, event, graph
    hooks.executable, hooks.module, hooks.kernel = executable, module, kernel
    hooks.translate, hooks.explain_graph_error = translate, explain_graph_error
    hooks.largest_holders, hooks.open_device = largest_holders, open_device
    hooks.current_device, hooks.new_stream = current_device, new_stream


cdef object new(type cls):
    return rt_new_instance(<PyTypeObject*>cls, ())


cdef object to_index(object value, str what):
    if type(value) is int:
        return value
    if isinstance(value, bool) or not PyIndex_Check(value):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    return PyNumber_Index(value)
