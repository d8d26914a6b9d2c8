"""Reads the DWARF that NVIDIA's compilers write into PTX for a debug build."""

import re
from dataclasses import dataclass, field

_SECTION = re.compile(r"\.section\s+\.debug_(abbrev|info)\s*\{([^}]*)\}")
_DATA = re.compile(r"^\s*\.b(8|16|32|64)\s+([^/\n]+)", re.M)
_UNIT_HEADER_BYTES = 11

# Forms, by how a value is stored.
_FIXED_BYTES = {
    0x01: 8,
    0x05: 2,
    0x06: 4,
    0x07: 8,
    0x0B: 1,
    0x0C: 1,
    0x0E: 4,
    0x10: 4,
    0x13: 4,
    0x17: 4,
    0x19: 0,
}
_BLOCK_LENGTH_BYTES = {0x03: 2, 0x04: 4, 0x0A: 1}
_STRING, _SIGNED, _UNSIGNED, _VARIABLE_BLOCKS = 0x08, 0x0D, 0x0F, (0x09, 0x18)


@dataclass
class Entry:
    """A debugging information entry. A reference to another is its offset."""

    tag: int
    numbers: dict[int, int] = field(default_factory=dict)  # by attribute
    blocks: dict[int, bytes] = field(default_factory=dict)  # strings too
    children: "list[Entry]" = field(default_factory=list)


class Reader:
    """Raises IndexError at the end of the data."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def take(self, count: int) -> bytes:
        if self.position + count > len(self.data):
            raise IndexError(count)
        self.position += count
        return self.data[self.position - count : self.position]

    def fixed(self, count: int) -> int:
        return int.from_bytes(self.take(count), "little")

    def leb128(self, signed: bool = False) -> int:
        value = shift = 0
        while True:
            byte = self.data[self.position]
            self.position += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value

    def string(self) -> bytes:
        return self.take(self.data.index(0, self.position) + 1 - self.position)[:-1]


def read_entries(ptx: str) -> dict[int, Entry]:
    """Gives the entries by offset. Raises LookupError or ValueError for DWARF that it does not know."""
    sections = {name: _assemble(body) for name, body in _SECTION.findall(ptx)}
    abbreviations = _abbreviations(Reader(sections["abbrev"]))
    reader = Reader(sections["info"], _UNIT_HEADER_BYTES)
    entries, parents = {}, [Entry(0)]
    while reader.position < len(reader.data):
        offset, code = reader.position, reader.leb128()
        if not code:
            parents.pop()
            continue
        tag, has_children, attributes = abbreviations[code]
        entry = entries[offset] = Entry(tag)
        for attribute, form in attributes:
            if form in _FIXED_BYTES:
                entry.numbers[attribute] = reader.fixed(_FIXED_BYTES[form])
            elif form in (_SIGNED, _UNSIGNED):
                entry.numbers[attribute] = reader.leb128(form == _SIGNED)
            elif form == _STRING:
                entry.blocks[attribute] = reader.string()
            else:
                length = (
                    reader.leb128() if form in _VARIABLE_BLOCKS else reader.fixed(_BLOCK_LENGTH_BYTES[form])
                )
                entry.blocks[attribute] = reader.take(length)
        parents[-1].children.append(entry)
        if has_children:
            parents.append(entry)
    return entries


def _assemble(section: str) -> bytes:
    """Labels and addresses become zero, since types do not need them."""
    data = bytearray()
    for bits, values in _DATA.findall(section):
        size = int(bits) // 8
        for value in values.split(","):
            number = int(value) if value.strip().lstrip("-").isdigit() else 0
            data += (number % (1 << 8 * size)).to_bytes(size, "little")
    return bytes(data)


def _abbreviations(reader: Reader) -> dict[int, tuple[int, bool, list[tuple[int, int]]]]:
    table = {}
    while code := reader.leb128():
        tag, has_children = reader.leb128(), bool(reader.fixed(1))
        table[code] = tag, has_children, list(iter(lambda: (reader.leb128(), reader.leb128()), (0, 0)))
    return table
