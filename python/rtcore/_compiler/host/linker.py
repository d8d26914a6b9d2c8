"""Makes a shared object of the one object file that LLVM wrote, so that no system linker is needed."""

import struct
from typing import NamedTuple

from rtcore._compiler import elf
from rtcore._compiler.host.layout import aligned
from rtcore._errors import UnsupportedError

_PAGE = 1 << 16  # the largest that Linux uses on these processors
_RELOCATION = struct.Struct("<QIIq")
_DYNAMIC = struct.Struct("<qQ")
# For the functions that LLVM calls where the processor lacks an instruction.
_LIBRARIES = ("libm.so.6", "libgcc_s.so.1")
_STUB_BYTES = 16

_X86_64, _AARCH64 = 62, 183
_PROGRAM_BITS, _SYMBOLS, _STRINGS, _RELOCATIONS, _NO_BITS, _DYNAMIC_SYMBOLS = 1, 2, 3, 4, 8, 11
_WRITE, _ALLOCATE, _EXECUTE = 1, 2, 4
_GLOBAL_OBJECT, _GLOBAL_FUNCTION = 0x11, 0x12
# The kinds of relocation for an address, for one within the module, and for another module's function.
_ABSOLUTE = {_X86_64: 1, _AARCH64: 257}
_RELATIVE = {_X86_64: 8, _AARCH64: 1027}
_IMPORTED = {_X86_64: 6, _AARCH64: 1025}
# AArch64's relocations for an address's low 12 bits, each with the number of bits that it drops.
_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
_PAGE_RELATIVE = 275


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


def link(data: bytes) -> bytes:
    return _Linker(data).image()


class _Linker:
    """The image has a segment that can be executed, and then one that can be written."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        header = elf.HEADER.unpack_from(data)
        self._machine = header[2]
        if self._machine not in _ABSOLUTE:
            raise UnsupportedError("The CPU device runs kernels only on x86-64 and AArch64.")
        table = data[header[6] : header[6] + header[12] * elf.SECTION.size]
        self._sections = [_Section(*fields) for fields in elf.SECTION.iter_unpack(table)]
        symbols = next(section for section in self._sections if section.kind == _SYMBOLS)
        self._symbols = [_Symbol(*fields) for fields in elf.SYMBOL.iter_unpack(self._content(symbols))]
        self._names = bytearray(self._content(self._sections[symbols.link]))
        self._relocations = [
            (section.info, *fields)
            for section in self._sections
            if section.kind == _RELOCATIONS and self._sections[section.info].flags & _ALLOCATE
            for fields in _RELOCATION.iter_unpack(self._content(section))
        ]
        self._imports = [symbol for symbol in self._symbols[1:] if not symbol.section]
        self._image = bytearray(elf.HEADER.size + 4 * elf.SEGMENT.size)
        self._addresses: dict[int, int] = {}  # of the sections
        self._writable_at = 1 << 62  # in the file. Its address is a page higher.

    def _content(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]

    def _name(self, text: str) -> int:
        self._names += text.encode() + b"\0"
        return len(self._names) - len(text) - 1

    def _append(self, content: bytes | bytearray, alignment: int = 8) -> int:
        """Gives its address."""
        self._image += bytes(-len(self._image) % max(alignment, 1))
        address = len(self._image) + _PAGE * (len(self._image) >= self._writable_at)
        self._image += content
        return address

    def _write(self, address: int, content: bytes) -> None:
        offset = address - _PAGE * (address >= self._writable_at)
        self._image[offset : offset + len(content)] = content

    def _place(self, flags: int) -> None:
        for index, section in enumerate(self._sections):
            if section.flags & (_WRITE | _ALLOCATE | _EXECUTE) == flags and section.kind != _NO_BITS:
                self._addresses[index] = self._append(self._content(section), section.alignment)

    def image(self) -> bytes:
        # Functions are exported too, for debuggers and profilers.
        exports = [
            each for each in self._symbols if each.section and (each.info >> 4 or each.info & 0xF == 2)
        ]
        count = 1 + len(self._imports) + len(exports)
        needed = [self._name(library) for library in _LIBRARIES] if self._imports else []
        section_names = [self._name(name) for name in (".text", ".data", ".dynsym", ".dynstr")]
        # One bucket, whose chain runs from the last symbol to the first.
        hashes = self._append(struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1)))
        symbols = self._append(bytes(count * elf.SYMBOL.size))
        names = self._append(self._names)
        fixes = len(self._imports) + sum(each[2] == _ABSOLUTE[self._machine] for each in self._relocations)
        relocations = self._append(bytes(fixes * _RELOCATION.size))
        self._place(_ALLOCATE)
        code = self._append(b"", 64)
        self._place(_ALLOCATE | _EXECUTE)
        stubs = self._append(bytes(len(self._imports) * _STUB_BYTES), 16)
        self._writable_at = code_end = self._append(b"", 64)

        tags = [
            *((1, name) for name in needed),
            (4, hashes),
            (5, names),
            (6, symbols),
            (10, len(self._names)),
        ]
        tags += [
            (11, elf.SYMBOL.size),
            (7, relocations),
            (8, fixes * _RELOCATION.size),
            (9, _RELOCATION.size),
            (0, 0),
        ]
        dynamic = self._append(b"".join(_DYNAMIC.pack(*tag) for tag in tags))
        imported = self._append(bytes(len(self._imports) * 8))
        self._place(_ALLOCATE | _WRITE)
        data_end = end = self._append(b"")
        for index, section in enumerate(self._sections):
            if section.kind == _NO_BITS:
                self._addresses[index] = aligned(end, max(section.alignment, 1))
                end = self._addresses[index] + section.size

        self._write(relocations, self._relocate(stubs, imported))
        entries = [(each.name, _GLOBAL_FUNCTION, 0, 0, 0, 0) for each in self._imports]
        for each in exports:
            kind, number = (_GLOBAL_FUNCTION, 1) if each.info & 0xF == 2 else (_GLOBAL_OBJECT, 2)
            entries.append(
                (each.name, kind, 0, number, self._addresses[each.section] + each.value, each.size)
            )
        self._write(symbols + elf.SYMBOL.size, b"".join(elf.SYMBOL.pack(*entry) for entry in entries))

        dynamic_bytes, data_bytes = len(tags) * _DYNAMIC.size, data_end - dynamic
        segments = [
            (1, 5, 0, 0, 0, code_end, code_end, _PAGE),
            (1, 6, code_end, dynamic, dynamic, data_bytes, end - dynamic, _PAGE),
            (2, 6, code_end, dynamic, dynamic, dynamic_bytes, dynamic_bytes, 8),
            (0x6474E551, 6, 0, 0, 0, 0, 0, 16),  # the stack need not be executable
        ]
        sections = [
            (_PROGRAM_BITS, _ALLOCATE | _EXECUTE, code, code, code_end - code, 0, 0, 64, 0),
            (_PROGRAM_BITS, _ALLOCATE | _WRITE, dynamic, code_end, data_bytes, 0, 0, 8, 0),
            (
                _DYNAMIC_SYMBOLS,
                _ALLOCATE,
                symbols,
                symbols,
                count * elf.SYMBOL.size,
                4,
                1,
                8,
                elf.SYMBOL.size,
            ),
            (_STRINGS, _ALLOCATE, names, names, len(self._names), 0, 0, 1, 0),
        ]
        table = len(self._image)
        self._image += bytes(elf.SECTION.size)
        for name, fields in zip(section_names, sections, strict=True):
            self._image += elf.SECTION.pack(name, *fields)
        sizes = (elf.HEADER.size, elf.SEGMENT.size, len(segments), elf.SECTION.size, 1 + len(sections), 4)
        header = elf.HEADER.pack(self._data[:16], 3, self._machine, 1, 0, elf.HEADER.size, table, 0, *sizes)
        self._write(0, header + b"".join(elf.SEGMENT.pack(*segment) for segment in segments))
        return bytes(self._image)

    def _relocate(self, stubs: int, imported: int) -> bytes:
        """Applies what does not depend on where the image is loaded, and gives the rest for the loader."""
        deferred = []
        for index in range(len(self._imports)):
            slot = imported + 8 * index
            self._write_stub(stubs + _STUB_BYTES * index, slot)
            deferred.append((slot, _IMPORTED[self._machine], 1 + index, 0))
        for section, offset, kind, number, addend in self._relocations:
            symbol, place = self._symbols[number], self._addresses[section] + offset
            if symbol.section:
                target = self._addresses[symbol.section] + symbol.value + addend
            else:
                target = stubs + _STUB_BYTES * self._imports.index(symbol) + addend
            if kind == _ABSOLUTE[self._machine]:
                deferred.append((place, _RELATIVE[self._machine], 0, target))
            else:
                self._patch(kind, place, target)
        return b"".join(_RELOCATION.pack(*fields) for fields in deferred)

    def _write_stub(self, place: int, slot: int) -> None:
        if self._machine == _X86_64:
            return self._write(place, struct.pack("<2si", b"\xff\x25", slot - place - 6))  # jmp *slot(%rip)
        # adrp x16, slot; ldr x17, [x16, :lo12:slot]; br x17
        self._write(place, struct.pack("<3I", 0x90000010, 0xF9400211, 0xD61F0220))
        self._patch(_PAGE_RELATIVE, place, slot)
        self._patch(286, place + 4, slot)

    def _patch(self, kind: int, place: int, target: int) -> None:
        if kind in (2, 4, 261):  # 32 bits, relative to the place
            return self._write(place, struct.pack("<i", target - place))
        if kind in _LOW_BITS:
            bits = (target & 0xFFF) >> _LOW_BITS[kind] << 10
        elif kind == _PAGE_RELATIVE:
            pages = (target >> 12) - (place >> 12)
            bits = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
        elif kind in (282, 283):  # a jump or a call
            bits = (target - place) >> 2 & 0x3FFFFFF
        else:
            raise UnsupportedError(
                f"This llvmlite writes relocations of type {kind}, which rtcore cannot link."
            )
        self._write(place, struct.pack("<I", struct.unpack_from("<I", self._image, place)[0] | bits))
