"""Learns the fields of struct parameters from the debugging information of one more compile.

C++ cannot list a struct's members, so that compile declares a variable of each struct. Debugging
information has no namespaces and no alignments, so a field's type is less exact than a parameter's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from rtcore._compiler import cxxtypes, dwarf, names
from rtcore._compiler.nvrtc import Output
from rtcore._compiler.probing import Subject
from rtcore._compiler.signature import CType, Field
from rtcore._native._base import reraise_interrupt

# A struct past either limit is checked by its size alone.
MAX_FIELDS = 4096
MAX_DEPTH = 32

# DWARF's tags, attributes and encodings.
_ARRAY, _ENUM, _MEMBER, _POINTER, _REFERENCE, _BASE_CLASS, _NUMBER, _CONST = 1, 4, 13, 15, 16, 28, 36, 38
_STRUCTS, _UNION, _VARIABLE, _VOID = (2, 19), 23, 52, 59
_TRANSPARENT = (22, 53, 55, _CONST)  # typedef, volatile and restrict too
_NAME, _SIZE, _BITS, _VALUE, _COUNT, _OFFSET, _ENCODING, _TYPE = 3, 11, 13, 28, 55, 56, 62, 73
_CONSTANT_OFFSET = b"\x23"
_FAMILIES = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint"}


class _OpaqueError(Exception):
    """The struct has a member that a name and an offset cannot describe."""


def add_fields(subjects: Sequence[Subject], run: Callable[[str], Output]) -> bool:
    """Gives the kernels' struct parameters their fields. `run` takes text to put after the source.

    Returns False if that failed. Nothing is compiled where there are no such parameters.
    """
    declarations, variables, wanted = [], [], {}
    for number, subject in enumerate(subjects, 1):
        types = subject.types or []
        if indices := [index for index, (ctype, _) in enumerate(types) if _is_struct(ctype.pointee or ctype)]:
            declarations.append(cxxtypes.kernel_probes(f"{subject.expression}", len(types), number)[0])
        for index in indices:
            name = f"__rt_struct{number}_{index}"
            variables.append(cxxtypes.struct_variable(name, number, index))
            wanted[name] = types, index
    if not wanted:
        return True
    output = run("\n".join(["\n", *declarations, "__global__ void __rt_structs() {", *variables, "}\n"]))
    try:
        entries = dwarf.read_entries(output.ptx)
        for entry in entries.values():
            if entry.tag == _VARIABLE and _name(entry) in wanted:
                types, index = wanted[_name(entry)]
                types[index] = _with_fields(types[index][0], entry, _Types(entries)), ()
    except (LookupError, ValueError) as error:
        reraise_interrupt(error)
        return False
    return True


def _is_struct(ctype: CType) -> bool:
    return ctype.kind == "struct" and ctype.size > 0 and not cxxtypes.is_tensor_map(ctype)


def _with_fields(ctype: CType, variable: dwarf.Entry, types: "_Types") -> CType:
    if ctype.pointee:
        return replace(ctype, pointee=_with_fields(ctype.pointee, variable, types))
    holder, _ = types.of(variable)
    struct, _ = types.of(holder.children[-1])
    # A debug build defines __CUDACC_DEBUG__, on which the struct may depend.
    return (
        replace(ctype, fields=types.fields(struct, 0)) if struct.numbers.get(_SIZE) == ctype.size else ctype
    )


def _name(entry: dwarf.Entry) -> str:
    return names.demangle(entry.blocks.get(_NAME, b"").decode(errors="replace"))


class _Types:
    """Converts the types within one struct."""

    def __init__(self, entries: Mapping[int, dwarf.Entry]) -> None:
        self._entries = entries
        self._count = 0

    def of(self, entry: dwarf.Entry) -> tuple[dwarf.Entry, bool]:
        """The entry's type without its typedefs and qualifiers, and whether it is const."""
        const = False
        while _TYPE in entry.numbers:
            entry = self._entries[entry.numbers[_TYPE]]
            if entry.tag not in _TRANSPARENT:
                return entry, const
            const = const or entry.tag == _CONST
        return dwarf.Entry(_VOID), const

    def fields(self, struct: dwarf.Entry, depth: int) -> tuple[Field, ...] | None:
        try:
            fields = tuple(self._members(struct, 0, depth))
        except _OpaqueError:
            return None
        return fields if len({field.name for field in fields}) == len(fields) else None

    def _members(self, struct: dwarf.Entry, start: int, depth: int) -> Iterator[Field]:
        if struct.tag not in _STRUCTS:
            raise _OpaqueError
        for member in struct.children:
            if member.tag not in (_MEMBER, _BASE_CLASS):
                continue
            self._count += 1
            name, location = _name(member), member.blocks.get(_OFFSET, b"")
            if _BITS in member.numbers or name == "__vptr" or not location.startswith(_CONSTANT_OFFSET):
                raise _OpaqueError
            if self._count > MAX_FIELDS or depth > MAX_DEPTH:
                raise _OpaqueError
            offset = start + dwarf.Reader(location, 1).leb128()
            # NVRTC 13.0 lists a base class as a member with a reserved name.
            if member.tag == _BASE_CLASS or not name or name.startswith("__b_"):
                yield from self._members(self.of(member)[0], offset, depth + 1)
            else:
                yield Field(name, offset, *self._convert(member, depth + 1, with_fields=True))

    def _convert(self, user: dwarf.Entry, depth: int, *, with_fields: bool) -> tuple[CType, tuple[int, ...]]:
        """The type of `user` without its outer array extents, and those extents."""
        entry, const = self.of(user)
        shape: tuple[int, ...] = ()
        while entry.tag == _ARRAY:
            shape += tuple(extent.numbers.get(_COUNT, 0) for extent in entry.children)
            entry, const_elements = self.of(entry)
            const = const or const_elements
        if entry.tag in (_POINTER, _REFERENCE):
            if depth > MAX_DEPTH:
                raise _OpaqueError
            return cxxtypes.pointer_to(*self._convert(entry, depth + 1, with_fields=False), const), shape
        ctype = self._plain(entry)
        if with_fields and _is_struct(ctype):
            ctype = replace(ctype, fields=self.fields(entry, depth))
        return cxxtypes.as_const(ctype) if const else ctype, shape

    def _plain(self, entry: dwarf.Entry) -> CType:
        name, size = _name(entry), entry.numbers.get(_SIZE, 0)
        if entry.tag == _VOID:
            return CType("void", "void", 0, 1)
        if entry.tag == _ENUM and size <= 8:
            return cxxtypes.scalar(name, _enum_family(entry), size)
        if entry.tag == _NUMBER and (family := _FAMILIES.get(entry.numbers[_ENCODING])):
            if size <= 8:
                return cxxtypes.scalar(name, family, size)
            return CType(
                {"int": "__int128", "uint": "unsigned __int128"}.get(family, name), "struct", size, size
            )
        if entry.tag in _STRUCTS and (known := cxxtypes.by_bare_name(name)) and size in (0, known.size):
            # One's own `float4` may hold anything.
            members = [self.of(member)[0] for member in entry.children if member.tag == _MEMBER]
            if not cxxtypes.VECTOR.fullmatch(name) or len(members) in (0, known.lanes):
                return known
        return CType(name if entry.tag in (*_STRUCTS, _UNION) else name or "function", "struct", size, 1)


def _enum_family(entry: dwarf.Entry) -> str:
    """The underlying type is not recorded, so this is the likeliest that holds the enumerators."""
    size = entry.numbers[_SIZE]
    values = [0, *(enumerator.numbers.get(_VALUE, 0) for enumerator in entry.children)]
    return "int" if min(values) < 0 or (size >= 4 and max(values) < 1 << 8 * size - 1) else "uint"
