"""Shapes and strides: NumPy's basic indexing, and whether two layouts share a byte."""

from rtcore._native._base cimport to_index

from types import SimpleNamespace

import numpy as np

# NumPy's exact test for overlap can take exponential time. Views made by indexing need far less than this.
cdef int MAX_OVERLAP_WORK = 100_000


cdef tuple contiguous_strides(tuple shape, object item):
    strides = []
    for extent in reversed(shape):
        strides.append(item)
        item *= extent or 1
    return tuple(strides[::-1])


cdef bint is_contiguous(tuple shape, tuple strides, object step) except -1:
    for extent, stride in zip(reversed(shape), reversed(strides)):
        if extent != 1 and stride != step:
            return False
        step *= extent
    return True


cdef object to_position(object index, object extent, Py_ssize_t axis):
    if not -extent <= index < extent:
        along = f"axis {axis}, which has {extent} elements" if axis else f"{extent} rows"
        raise IndexError(f"index {index} is out of range for {along}")
    return index % extent


cdef tuple apply_index(tuple shape, tuple strides, object key):
    """The shape, strides and offset of the view that `key` selects."""
    cdef Py_ssize_t axis = 0
    cdef tuple items = tuple(key) if isinstance(key, tuple) else (key,)
    cdef Py_ssize_t ellipses = len([item for item in items if item is Ellipsis])
    cdef Py_ssize_t named = len([item for item in items if item is not None]) - ellipses
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if named > len(shape):
        raise IndexError(f"a buffer with {len(shape) or 'no'} dimensions cannot be indexed on {named}")
    new_shape, new_strides, offset = [], [], 0
    for item in items if ellipses else items + (Ellipsis,):
        if item is None:
            new_shape.append(1)
            new_strides.append(0)
        elif item is Ellipsis:
            new_shape += shape[axis:axis + len(shape) - named]
            new_strides += strides[axis:axis + len(shape) - named]
            axis += len(shape) - named
        elif isinstance(item, slice):
            start, stop, step = item.indices(shape[axis])
            if step < 0:
                raise ValueError(f"a slice's step must be positive, not {step}: no view runs backwards")
            new_shape.append(len(range(start, stop, step)))
            new_strides.append(strides[axis] * step)
            offset += start * strides[axis]
            axis += 1
        else:
            offset += to_position(to_basic_index(item), shape[axis], axis) * strides[axis]
            axis += 1
    return tuple(new_shape), tuple(new_strides), 0 if 0 in new_shape else offset


cdef object to_element_index(object item, str what):
    """PyTorch turns a mask of one element into an integer, which would select row 0 or 1."""
    index = to_index(item, what)
    if index is not item and 0 <= index <= 1 and str(getattr(item, "dtype", "")) == "torch.bool":
        raise TypeError(f"{what} must be an integer, not bool")
    return index


cdef object to_basic_index(object item):
    try:
        return to_element_index(item, "index")
    except TypeError:
        raise TypeError(
            f"a buffer's index is made of integers, slices, None and ..., not {type(item).__name__}"
        ) from None


cdef Py_ssize_t to_axis(object axis, Py_ssize_t dimensions) except -1:
    axis = to_index(axis, "an axis")
    if not -dimensions <= axis < dimensions:
        raise ValueError(f"axis {axis} is out of range for {dimensions} dimensions")
    return axis % dimensions


cdef list to_permutation(tuple axes, Py_ssize_t dimensions):
    if not axes or (len(axes) == 1 and axes[0] is None):
        return list(reversed(range(dimensions)))
    if len(axes) == 1 and (isinstance(axes[0], (tuple, list)) or getattr(axes[0], "ndim", 0) == 1):
        axes = tuple(axes[0])
    order = [to_axis(axis, dimensions) for axis in axes]
    if sorted(order) != list(range(dimensions)):
        raise ValueError(f"axes {axes} do not name each of {dimensions} dimensions once")
    return order


cdef object array_at(object address, tuple layout):
    """An array that is only for its addresses, and is never read."""
    item, shape, strides = layout
    interface = {
        "version": 3, "typestr": f"|V{item}", "shape": shape, "strides": strides, "data": (address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def layouts_overlap(first, tuple first_layout not None, second, tuple second_layout not None):
    """Whether they share a byte, or None if that is too hard to find out.

    Each is an address and a layout, which is the size of an item, a shape and strides.
    """
    origin = min(first, second) - 1  # NumPy takes a null address for no memory
    arrays = array_at(first - origin, first_layout), array_at(second - origin, second_layout)
    try:
        return np.shares_memory(*arrays, MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return None
