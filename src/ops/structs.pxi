"""Struct arguments: checking a dtype or a ctypes structure against the C fields, and reading a dict."""

import sys

import numpy as np

cdef enum:
    MAX_KNOWN_LAYOUTS = 16
    MAX_NESTING = 32


cdef str ways_to_give(object ctype):
    if is_tensor_map(ctype):
        return "what dev.tensor_map() gives, or its bytes"
    ways = "a NumPy structured scalar, a ctypes structure or bytes"
    return ways if ctype.fields is None else f"a dict, {ways}"


cdef object product(tuple shape):
    count = 1
    for extent in shape:
        count *= extent
    return count


cdef list dtype_members(object dtype):
    """Each field's name, offset, size, family of number, description, and its own layout if it has fields."""
    members = []
    for name in dtype.names:
        field, offset = dtype.fields[name][:2]
        base = field.base
        is_ml_float = base.kind == "V" and "float" in base.name
        family = "float" if base.kind in "fc" or is_ml_float else "integer" if base.kind in "iub" else None
        spelling = f"{base if base.names is None else 'a struct'}{list(field.shape) or ''}"
        members.append((name, offset, field.itemsize, family, spelling, None if base.names is None else base))
    return members


cdef list ctypes_members(object cls):
    ctypes, members = sys.modules["ctypes"], []
    for owner in cls.__mro__:
        for name, field, *bits in vars(owner).get("_fields_", ()):
            base = field
            while issubclass(base, ctypes.Array):
                base = base._type_
            code = getattr(base, "_type_", "")
            if not isinstance(code, str):
                code = "P"
            family = None if code in ("", "c") else "float" if code in "fdgFDG" else "integer"
            nested = base if issubclass(base, ctypes.Structure) else None
            if not bits:
                offset = getattr(owner, name).offset
                members.append((name, offset, ctypes.sizeof(field), family, field.__name__, nested))
    return members


cdef bint is_other_family(object ctype, object family, object spelling) except -1:
    """Whether one is a float and the other an integer."""
    if family is None or (ctype.dtype is None and ctype.kind != "pointer"):
        return False
    cdef bint is_float = ctype.dtype is not None and ("float" in ctype.dtype or "complex" in ctype.dtype)
    # Unsigned integers are how NumPy and ctypes hold the bits of the small floats that they lack.
    if is_float and ctype.size // ctype.lanes <= 2 and spelling.startswith(("u", "c_u")):
        return False
    return is_float != (family == "float")


cdef str find_misfit(object ctype, object layout, str path, int depth):
    """Why a dtype or a ctypes class does not fit a struct, or None. Fields that only one has are ignored."""
    if ctype.fields is None or depth > MAX_NESTING:
        return None
    names = [field.name for field in ctype.fields]
    fields = {field.name: field for field in ctype.fields if names.count(field.name) == 1}
    members = dtype_members(layout) if isinstance(layout, np.dtype) else ctypes_members(layout)
    given = {member[0]: member[1:] for member in reversed(members)}
    for name, field in fields.items():
        if name not in given:
            continue
        offset, size, family, spelling, nested = given[name]
        wanted = field.type.size * product(field.shape)
        if (offset, size) != (field.offset, wanted) or is_other_family(field.type, family, spelling):
            extents = "".join([f"[{extent}]" for extent in field.shape])
            return (
                f"Its field {path + name!r} is {spelling}, {size} bytes at offset {offset}, where the kernel "
                f"has {field.type}{extents}, {wanted} bytes at offset {field.offset}."
            )
        misfit = None if nested is None else find_misfit(field.type, nested, f"{path}{name}.", depth + 1)
        if misfit is not None:
            return misfit
    return None


cdef int check_layout(Parameter parameter, object ctype, object layout, object value) except -1:
    if ctype.fields is None or (parameter.layouts is not None and layout in parameter.layouts):
        return 0
    if isinstance(layout, type) and issubclass(layout, sys.modules["ctypes"].Union):
        return 0
    misfit = find_misfit(ctype, layout, "", 0)
    if misfit is not None:
        size = layout.itemsize if isinstance(layout, np.dtype) else sys.modules["ctypes"].sizeof(layout)
        if size != ctype.size:
            misfit += f" It must have {ctype.size} bytes, not {size}."
        raise parameter.mismatch(value, misfit)
    if parameter.layouts is None or len(parameter.layouts) >= MAX_KNOWN_LAYOUTS:
        parameter.layouts = set()
    parameter.layouts.add(layout)
    return 0


cdef dict fields_of(Parameter record, object given):
    """A parameter and the extents for each field of a struct, once `given` is known to name them all."""
    cdef Parameter parameter
    if record.ctype.fields is None:
        ways = ways_to_give(record.ctype)
        raise record.mismatch(given, f"Its fields are unknown, as in a union or an old program. Use {ways}.")
    if record.fields is None:
        fields = {}
        for field in record.ctype.fields:
            separator = "." if ", field " in record.place else ", field "
            parameter = plan(field.type, f"{record.place}{separator}{field.name}")
            parameter.offset, fields[field.name] = field.offset, (parameter, field.shape)
        if len(fields) < len(record.ctype.fields):
            raise record.mismatch(
                given, "It and a base have fields of one name, which a dict cannot tell apart.")
        record.fields = fields
    if given.keys() != record.fields.keys():
        missing = [name for name in record.fields if name not in given]
        unknown = [name for name in given if name not in record.fields]
        problem = f"It has no field {unknown[0]!r:.80}" if unknown else f"Its field {missing[0]!r} is missing"
        raise record.mismatch(given, f"{problem}. Its fields are {', '.join(record.fields)}.")
    return record.fields


cdef tuple elements_of(Parameter field, object values, object extent):
    if not (isinstance(values, (tuple, list)) or (isinstance(values, np.ndarray) and values.ndim)):
        raise field.mismatch(values, f"It is an array, and takes a list of {extent} values.")
    if len(values) != extent:
        raise field.mismatch(values, f"It is an array of {extent} values, not of {len(values)}.")
    return tuple(values)[:extent]
