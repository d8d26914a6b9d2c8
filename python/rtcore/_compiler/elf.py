"""Checks that an ELF file is whole, and reads a cubin's target and symbols."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from rtcore._compiler.arch import GpuArch
from rtcore._errors import UnsupportedError

MAGIC = b"\x7fELF"
CUDA_MACHINE = 190

_MACHINES = {3: "32-bit x86", 21: "POWER", 40: "32-bit Arm", 62: "x86-64", 183: "AArch64", 224: "an AMD GPU"}
_LITTLE_ENDIAN_64 = b"\x02\x01"
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SEGMENT = struct.Struct("<IIQQQQQQ")
SYMBOL = struct.Struct("<IBBHQQ")
_MAX_NAME_BYTES = 1 << 16

_SYMBOL_TABLE = 2
_CUDA_COMPATIBILITY = 0x70000086
# These have a size but no bytes in the file: NOBITS, and CUDA's global, local and shared memory.
_WITHOUT_CONTENT = {0, 8, 0x70000007, 0x70000009, 0x7000000A, 0x70000015}
_EXTENDED_INDEX = 0xFFFF

_FUNCTION = 2
_OBJECTS = (1, 13)  # relocatable cubins use a type of their own
_KERNEL_FLAG = 0x10
_VARIABLE_SECTIONS = (".nv.global", ".nv.constant3")

# Cubins from CUDA 13 keep the architecture one byte higher in the flags, and the "a" in a section.
_NEW_ABI_VERSION = 8
_OLD_ARCH_SPECIFIC_FLAG = 0x800
_ARCH_SPECIFIC_ATTRIBUTE = 9
_SIZED_ATTRIBUTE = 4


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


@dataclass(frozen=True)
class Cubin:
    arch: GpuArch
    kernels: tuple[str, ...]
    variables: tuple[str, ...]


def machine(data: bytes) -> int:
    return int.from_bytes(data[18:20], "big" if data[5:6] == b"\x02" else "little")


def check_complete(data: bytes, origin: str) -> None:
    _File(data, origin, "ELF file")


def read_cubin(data: bytes, origin: str) -> Cubin:
    if len(data) >= HEADER.size and machine(data) != CUDA_MACHINE:
        other = _MACHINES.get(machine(data), f"machine type {machine(data)}")
        raise UnsupportedError(
            f"{origin} is an ELF file for {other}, not a cubin. With nvcc, use --cubin, --fatbin or --ptx."
        )
    return _File(data, origin, "cubin").cubin()


def read_section(cubin: bytes, name: str, origin: str) -> bytes:
    """Empty where there is no such section."""
    return _File(cubin, origin, "cubin").section(name)


class _File:
    """Constructing one checks that each table, section and segment lies inside the data."""

    def __init__(self, data: bytes, origin: str, what: str) -> None:
        self._data = data
        self._origin = origin
        self._what = what
        self._require_size(HEADER.size)
        if data[:6] != MAGIC + _LITTLE_ENDIAN_64:
            raise self._damaged("it is not 64-bit little-endian ELF")
        (_, _, _, _, _, segments_at, sections_at, self._flags, _, *tables) = HEADER.unpack_from(data)
        segment_size, segment_count, section_size, section_count, self._names_index = tables
        if (
            not sections_at
            or section_size != SECTION.size
            or (segment_count and segment_size != SEGMENT.size)
        ):
            raise self._damaged("its header describes no valid tables")

        self._require_size(
            max(
                sections_at + max(section_count, 1) * section_size, segments_at + segment_count * segment_size
            )
        )
        # Counts too large for the header are kept in the first section.
        first = self._section(sections_at)
        section_count = section_count or first.size
        if self._names_index == _EXTENDED_INDEX:
            self._names_index = first.link
        self._require_size(sections_at + section_count * section_size)
        self._sections = [self._section(sections_at + index * section_size) for index in range(section_count)]
        for section in self._sections:
            if section.kind not in _WITHOUT_CONTENT:
                self._require_size(section.offset + section.size)
        for index in range(segment_count):
            _, _, offset, _, _, size, _, _ = SEGMENT.unpack_from(data, segments_at + index * segment_size)
            self._require_size(offset + size)

    def cubin(self) -> Cubin:
        section_names = self._content(self._names_index)
        holds_variables = [
            self._string(section_names, s.name).startswith(_VARIABLE_SECTIONS) for s in self._sections
        ]
        table = self._first(_SYMBOL_TABLE)
        if table is None or self._sections[table].size % SYMBOL.size:
            raise self._damaged("it has no valid symbol table")
        strings = self._content(self._sections[table].link)
        kernels, variables = [], []
        for name, info, other, section, _, _ in SYMBOL.iter_unpack(self._content(table)):
            symbol = self._string(strings, name)
            if info & 0xF == _FUNCTION and other & _KERNEL_FLAG and section:
                kernels.append(symbol)
            elif info & 0xF in _OBJECTS and section < len(holds_variables) and holds_variables[section]:
                variables.append(symbol)
        return Cubin(self._arch(), tuple(kernels), tuple(variables))

    def section(self, name: str) -> bytes:
        names = self._content(self._names_index)
        found = (index for index, each in enumerate(self._sections) if self._string(names, each.name) == name)
        return next(map(self._content, found), b"")

    def _arch(self) -> GpuArch:
        if self._data[8] < _NEW_ABI_VERSION:
            number, specific = self._flags & 0xFF, bool(self._flags & _OLD_ARCH_SPECIFIC_FLAG)
        else:
            number, specific = self._flags >> 8 & 0xFF, self._is_arch_specific()
        if number < 10:
            raise self._damaged("it names no architecture")
        return GpuArch(number, "a" if specific else "")

    def _is_arch_specific(self) -> bool:
        index = self._first(_CUDA_COMPATIBILITY)
        attributes = b"" if index is None else self._content(index)
        position = 0
        while position + 4 <= len(attributes):
            form, attribute, value = struct.unpack_from("<BBH", attributes, position)
            if attribute == _ARCH_SPECIFIC_ATTRIBUTE:
                return bool(value)
            position += 4 + (value if form == _SIZED_ATTRIBUTE else 0)
        return False

    def _first(self, kind: int) -> int | None:
        return next((index for index, section in enumerate(self._sections) if section.kind == kind), None)

    def _section(self, position: int) -> _Section:
        name, kind, _, _, offset, size, link, _, _, _ = SECTION.unpack_from(self._data, position)
        return _Section(name, kind, offset, size, link)

    def _content(self, index: int) -> bytes:
        if index >= len(self._sections) or self._sections[index].kind in _WITHOUT_CONTENT:
            raise self._damaged("it refers to a section that it does not have")
        section = self._sections[index]
        return self._data[section.offset : section.offset + section.size]

    def _string(self, table: bytes, start: int) -> str:
        end = table.find(b"\0", start, start + _MAX_NAME_BYTES)
        if end < 0:
            raise self._damaged("a name lies outside its table")
        return table[start:end].decode(errors="replace")

    def _require_size(self, size: int) -> None:
        if size > len(self._data):
            raise UnsupportedError(
                f"{self._origin} is a truncated or damaged {self._what}: "
                f"it has {len(self._data)} bytes and needs at least {size}"
            )

    def _damaged(self, why: str) -> UnsupportedError:
        return UnsupportedError(f"{self._origin} is a damaged {self._what}: {why}")
