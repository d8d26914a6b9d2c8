"""Checks that a fatbin is whole, and lists the images in it."""

import ctypes
import struct
from dataclasses import dataclass

from rtcore._compiler.arch import GpuArch
from rtcore._errors import UnsupportedError
from rtcore._native._base import reraise_interrupt

MAGIC = b"\x50\xed\x55\xba"
MAX_IMAGES = 4096

_HEADER = struct.Struct("<4sHHQ")
# Kind, header size, padded size, compressed size, ISA minor and major, architecture, flags.
_ENTRY = struct.Struct("<H2xIQI4xHHI8xQ")
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTANDARD = 0x2000, 0x8000
_COMPRESSED = 0x1000 | _LZ4 | _ZSTANDARD
_UNPACKED_SIZE = slice(56, 64)  # of an image's header
_MAX_UNPACKED_BYTES = 1 << 30
_ARCH_SPECIFIC = 0x100000
_FAMILY_SPECIFIC = 0x200000


@dataclass(frozen=True)
class Image:
    arch: GpuArch  # virtual for PTX
    version: tuple[int, int]
    content: memoryview | None  # None where it is compressed
    packed: tuple[int, memoryview, int] | None = None  # then its flags, its bytes and its full size


def read_images(data: bytes, origin: str) -> list[Image]:
    """Gives the cubins and the PTX. Other kinds, such as LTO IR, need a linker and are left out."""
    if len(data) < _HEADER.size:
        raise UnsupportedError(f"{origin} is a truncated fatbin: it has only {len(data)} bytes")
    _, _, position, size = _HEADER.unpack_from(data)
    end = position + size
    if end > len(data):
        raise UnsupportedError(f"{origin} is a truncated fatbin: it has {len(data)} of {end} bytes")
    damaged = UnsupportedError(f"{origin} is a damaged fatbin: an image lies outside it")
    if position < _HEADER.size:
        raise damaged

    images: list[Image] = []
    for _ in range(MAX_IMAGES + 1):
        if position == end:
            return images
        if position + _ENTRY.size > end:
            raise damaged
        kind, header_size, size, compressed_size, minor, major, number, flags = _ENTRY.unpack_from(
            data, position
        )
        start = position + header_size
        position = start + size
        if header_size < _ENTRY.size or position > end or compressed_size > size:
            raise damaged
        if kind in (_PTX, _CUBIN):
            if not 10 <= number < 1000:
                raise UnsupportedError(f"{origin} is a damaged fatbin: an image names no architecture")
            suffix = "a" if flags & _ARCH_SPECIFIC else "f" if flags & _FAMILY_SPECIFIC else ""
            content = None if flags & _COMPRESSED else memoryview(data)[start:position]
            full_size = int.from_bytes(data[start - header_size : start][_UNPACKED_SIZE], "little")
            packed = flags, memoryview(data)[start : start + compressed_size], full_size
            arch = GpuArch(number, suffix, kind == _PTX)
            images.append(Image(arch, (major, minor), content, packed if content is None else None))
    raise UnsupportedError(f"{origin} holds more than the limit of {MAX_IMAGES} images")


def unpack(image: Image) -> bytes | None:
    """Gives an image's bytes, or None if they are damaged or the system lacks the library for them."""
    if image.packed is None:
        return bytes(image.content or b"")
    flags, packed, size = image.packed
    if not 0 < size <= _MAX_UNPACKED_BYTES or not flags & (_LZ4 | _ZSTANDARD):
        return None
    source, result = bytes(packed), ctypes.create_string_buffer(size)
    try:
        if flags & _ZSTANDARD:
            decompress = ctypes.CDLL("libzstd.so.1").ZSTD_decompress
            decompress.restype = ctypes.c_ssize_t
            length = decompress(result, ctypes.c_size_t(size), source, ctypes.c_size_t(len(source)))
        else:
            length = ctypes.CDLL("liblz4.so.1").LZ4_decompress_safe(source, result, len(source), size)
    except OSError as error:
        reraise_interrupt(error)
        return None
    return result.raw[:length] if length > 0 else None
