"""The one stored format, for saved programs, pickles and cache entries.

All numbers are little-endian:

    8 bytes   magic
    4 bytes   format version
    4 bytes   length of the description
    8 bytes   length of the binary
    ...       the description, a JSON object in ASCII
    ...       the binary
    32 bytes  SHA-256 of everything before it
"""

import hashlib
import json
import os
import struct
from typing import Any

from rtcore._errors import UnsupportedError
from rtcore._native._base import reraise_interrupt, suppress

# As in PNG, the first byte and the line ends show a copy made in text mode.
MAGIC = b"\x89RTC\r\n\x1a\n"
VERSION = 2  # version 1 has the same layout, and fewer keys in its description
MAX_BYTES = 1 << 30

_HEADER = struct.Struct("<8sIIQ")
_DIGEST_BYTES = 32


def pack(description: dict[str, Any], binary: bytes) -> bytes:
    text = json.dumps(description, separators=(",", ":"), sort_keys=True).encode("ascii")
    body = _HEADER.pack(MAGIC, VERSION, len(text), len(binary)) + text + binary
    return body + hashlib.sha256(body).digest()


def unpack(data: bytes, origin: str) -> tuple[dict[str, Any], bytes]:
    """`origin` says in an error what the data is."""
    if not data:
        raise UnsupportedError(f"{origin} is empty")
    if not MAGIC.startswith(data[: len(MAGIC)]):
        if data.startswith(MAGIC[:4]):
            raise UnsupportedError(
                f"{origin} is a saved program whose line ends were changed, as if it were text"
            )
        raise UnsupportedError(f"{origin} is not a saved rtcore program")
    if len(data) < _HEADER.size:
        raise UnsupportedError(f"{origin} is a truncated program: it has only {len(data)} bytes")
    _, version, text_bytes, binary_bytes = _HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise UnsupportedError(
            f"{origin} is a program in format version {version}, and this rtcore reads versions 1 to "
            f"{VERSION}. Upgrade rtcore, or compile the program again."
        )
    binary_start = _HEADER.size + text_bytes
    end = binary_start + binary_bytes
    if len(data) < end + _DIGEST_BYTES:
        raise UnsupportedError(
            f"{origin} is a truncated program: it has {len(data)} of {end + _DIGEST_BYTES} bytes"
        )
    if hashlib.sha256(memoryview(data)[:end]).digest() != data[end:]:
        raise damaged(origin, "its checksum is wrong")
    try:
        description = json.loads(data[_HEADER.size : binary_start])
    except (ValueError, RecursionError) as error:
        reraise_interrupt(error)
        description = None
    if not isinstance(description, dict):
        raise damaged(origin, "its description cannot be read")
    return description, data[binary_start:end]


def damaged(origin: str, why: str) -> UnsupportedError:
    return UnsupportedError(f"{origin} is a damaged program: {why}. Compile it again.")


def write_atomically(
    path: str, data: bytes, mode: int, *, folder: int | None = None, sync: bool = False
) -> None:
    """Readers see the old file or the new one, and a failure leaves the old one as it was."""
    temporary = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.tmp")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(descriptor)
        os.replace(temporary, path, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        raise
