"""Enough of the protocol buffer wire format for compile options and a compiled program's signature."""

from collections.abc import Iterator

_VARINT, _FIXED_64, _BYTES, _FIXED_32 = 0, 1, 2, 5


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def encode(field: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(field << 3 | _VARINT) + _varint(value)
    return _varint(field << 3 | _BYTES) + _varint(len(value)) + value


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        byte = data[position]
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return value, position


class Message:
    """Reads fields on demand and copies nothing, since a program may hold gigabytes of constants."""

    def __init__(self, data: bytes | bytearray | memoryview = b"") -> None:
        self._data = memoryview(data)

    def _values(self, field: int) -> Iterator[int | memoryview]:
        data, position = self._data, 0
        while position < len(data):
            tag, position = _read_varint(data, position)
            value: int | memoryview
            if tag & 7 == _VARINT:
                value, position = _read_varint(data, position)
            else:
                if tag & 7 == _BYTES:
                    size, position = _read_varint(data, position)
                else:
                    size = {_FIXED_64: 8, _FIXED_32: 4}[tag & 7]
                value, position = data[position : position + size], position + size
            if tag >> 3 == field:
                yield value

    def messages(self, field: int) -> list["Message"]:
        return [Message(value) for value in self._values(field) if not isinstance(value, int)]

    def message(self, field: int) -> "Message":
        return (self.messages(field) or [Message()])[-1]

    def integers(self, field: int) -> tuple[int, ...]:
        """Whether packed or not."""
        found = []
        for value in self._values(field):
            if isinstance(value, int):
                found.append(value)
                continue
            position = 0
            while position < len(value):
                number, position = _read_varint(value, position)
                found.append(number)
        return tuple(found)

    def integer(self, field: int) -> int:
        return (self.integers(field) or (0,))[-1]
