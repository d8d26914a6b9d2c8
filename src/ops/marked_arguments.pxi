"""Wrappers that say how a kernel argument is to be taken."""

cimport cython

cdef enum:
    STRIDED = 1
    UNCHECKED = 2
    VARIABLE = 4  # it is an rt.Parameter's value, in a graph that can change it
    DESCRIBED = 8  # a tensor map holds its address, so the launch has none to fill in


@cython.final
cdef class MarkedArgument:
    cdef object value
    cdef int marks

    def __init__(self):
        raise TypeError("these come from rt.strided() and rt.unchecked()")

    def __repr__(self):
        shown = repr(self.value)
        shown = f"rt.strided({shown})" if self.marks & STRIDED else shown
        return f"rt.unchecked({shown})" if self.marks & UNCHECKED else shown


cdef MarkedArgument mark(object value, int marks):
    cdef MarkedArgument marked = MarkedArgument.__new__(MarkedArgument)
    if type(value) is MarkedArgument:
        value, marks = (<MarkedArgument>value).value, (<MarkedArgument>value).marks | marks
    marked.value, marked.marks = value, marks
    return marked


def strided(x, /):
    """As a kernel argument, the address of a strided array's first element. The kernel knows the strides."""
    return mark(x, STRIDED)


def unchecked(x, /):
    """As a kernel argument, `x` is held and type-checked, but this launch's race checks leave it out."""
    return mark(x, UNCHECKED)


cdef class GraphParameter:
    cdef object initial
    cdef object key  # graphs know it by this, so that they do not keep its first value alive

    def __cinit__(self, value):
        check_is_value(value)
        self.initial, self.key = value, object()

    @property
    def value(self):
        """The value that launches and captures take. Each executable then has its own."""
        return self.initial


cdef int check_is_value(object value) except -1:
    if isinstance((<MarkedArgument>value).value if type(value) is MarkedArgument else value, GraphParameter):
        raise TypeError("a Parameter's value cannot be another Parameter")
    return 0
