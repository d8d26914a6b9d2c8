"""Tables of addresses that own their targets."""

cimport cython
from libc.stdint cimport uint64_t

from rtcore._native._backend cimport RT_OK
from rtcore._native._base cimport DeviceCore, hold
from rtcore._native._memory cimport Buffer, Memory, is_buffer, plan_buffer, span_of
from rtcore._native._interop cimport FOR_KERNEL, WRITES, Importer, new_importer

import numpy as np

from rtcore._errors import ClosedError

cdef enum:
    MAX_TABLE_ENTRIES = 1 << 20
    MAX_TABLE_DEPTH = 8


@cython.final
@cython.no_gc
cdef class PointerTable(Memory):
    """As for an executable, its holds make each use of it a use of its targets, however many there are."""

    cdef list targets   # a buffer of its own for each entry, or None
    cdef list samples   # one of them for each dtype, alignment and writability
    cdef list foreign   # (index, array) for those that are other libraries', or tables that have such
    cdef list holds
    cdef int depth      # 1 unless it has tables as targets

    cdef int dispose(self) except -1:
        return self.destroy_here_if_safe()

    cdef int destroy(self) except -1:
        self.holds = self.targets = self.samples = self.foreign = None
        return RT_OK


cdef inline bint is_table(Buffer buffer) noexcept:
    return type(buffer.resource) is PointerTable


cdef list targets_of(Buffer view):
    """Those of the entries that a view of a table can reach."""
    return (<PointerTable>view.resource).targets[view.offset // 8:(view.offset + span_of(view) + 7) // 8]


cdef int check_target(Parameter target, Buffer buffer, DeviceCore device) except -1:
    if is_table(buffer):
        return check_table(target, buffer, device)
    target.check_buffer(buffer, device)
    address_for(<PyObject*>target, <PyObject*>buffer, device)
    return 0


cdef int check_table(Parameter parameter, Buffer view, DeviceCore device) except -1:
    cdef PointerTable table = <PointerTable>view.resource
    parameter.check_buffer(view, device)
    if parameter.target is None:
        if parameter.form == POINTER and parameter.ctype.pointee.kind not in ("void", "scalar"):
            raise parameter.mismatch(view, "A table goes to a pointer to pointers.")
        return 0
    for target in table.samples if view.size == 8 * len(table.targets) else targets_of(view):
        if target is not None:
            check_target(parameter.target, <Buffer>target, device)
    return 0


cdef int take_targets(Importer importer, Parameter parameter, Buffer view, int use) except -1:
    """Other libraries' arrays in a table are ordered, and marked as written, as if they were arguments.

    Those whose type the parameter does not give, as with `void*`, count as written.
    """
    cdef Parameter target = None if parameter is None else parameter.target
    for index, array in (<PointerTable>view.resource).foreign:
        if not view.offset <= 8 * index < view.offset + span_of(view):
            continue
        if is_buffer(array):
            take_targets(importer, target, <Buffer>array, use)
        else:
            importer.take(array, use | (WRITES if target is None or target.writes else 0))
    return 0


cdef Buffer to_target(DeviceCore device, object entry, Py_ssize_t index, list foreign):
    cdef bint may_be_strided = type(entry) is MarkedArgument and (<MarkedArgument>entry).marks == STRIDED
    given = (<MarkedArgument>entry).value if may_be_strided else entry
    imported = new_importer(device._default_stream).take(given, FOR_KERNEL)
    if not is_buffer(imported):
        raise TypeError(f"entry {index} of a table must be a buffer, a tensor or None, not {describe(given)}")
    cdef Buffer buffer = <Buffer>imported
    if buffer.resource is None:
        raise ClosedError(f"Entry {index} of the table is a closed buffer.")
    if buffer.device is not device:
        raise TypeError(f"entry {index} of a table for {device.label} is memory of {buffer.device.label}")
    if buffer.byte_strides is not None and not may_be_strided:
        raise ValueError(f"entry {index} of the table is not contiguous. Give it as rt.strided(x).")
    buffer.memory().wait_for_move()
    buffer = buffer.view()
    if imported is not given:
        foreign.append((index, given))
    elif is_table(buffer) and (<PointerTable>buffer.resource).foreign:
        foreign.append((index, buffer))
    return buffer


def make_table(DeviceCore device not None, entries, upload):
    """`upload` makes a buffer of a NumPy array."""
    cdef PointerTable table = PointerTable.__new__(PointerTable)
    cdef Buffer target, stored
    cdef uint64_t address
    targets, foreign, addresses, samples, fixed = [], [], [], {}, {}
    table.depth = 1
    for entry in entries:
        if len(targets) == MAX_TABLE_ENTRIES:
            raise ValueError(f"a table has at most {<int>MAX_TABLE_ENTRIES} entries")
        target = None if entry is None else to_target(device, entry, len(targets), foreign)
        address = 0
        if target is not None:
            if is_table(target):
                table.depth = max(table.depth, (<PointerTable>target.resource).depth + 1)
                if table.depth > MAX_TABLE_DEPTH:
                    raise ValueError(f"tables of pointers nest at most {<int>MAX_TABLE_DEPTH} deep")
            fixed[target.resource] = hold(target.resource)  # so that no pool moves it from here on
            address = (<Memory>target.resource).pointer + target.offset
            alignment = address & -address & 1023
            samples[target if is_table(target) else (target.element, target.read_only, alignment)] = target
        targets.append(target)
        addresses.append(address)
    stored = upload(np.array(addresses, np.uint64))
    cdef Memory memory = stored.memory()
    cdef Buffer view = plan_buffer(len(targets), "uint64")
    table.device, table.pointer, table.on_host, view.read_only = device, memory.pointer, memory.on_host, True
    table.targets, table.samples, table.foreign = targets, list(samples.values()), foreign
    table.holds = [hold(resource, table) for resource in (memory, *fixed)]
    return view.attach(table, 0)


def check_has_values(Buffer buffer not None) -> None:
    if is_table(buffer):
        raise TypeError("a table of pointers cannot be copied by value. Make another with dev.pointers().")
