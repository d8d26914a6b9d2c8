"""The format of a serialised executable. A plugin trusts its own bytes, so they are checked first.

All numbers are little-endian:

    8 bytes   magic
    4 bytes   format version
    4 bytes   length of the description
    ...       the description, a JSON object in ASCII
    ...       what the plugin wrote
    32 bytes  SHA-256 of everything before it
"""

import hashlib
import json
import struct
from typing import Any

from rtcore.pjrt._errors import Code, PjrtError, make_error

MAGIC = b"\x89RTX\r\n\x1a\n"
VERSION = 1

_HEADER = struct.Struct("<8sII")
_DIGEST_BYTES = 32


def pack(description: dict[str, Any], code: bytes) -> bytes:
    text = json.dumps(description, separators=(",", ":"), sort_keys=True).encode("ascii")
    body = _HEADER.pack(MAGIC, VERSION, len(text)) + text + code
    return body + hashlib.sha256(body).digest()


def unpack(data: bytes) -> tuple[dict[str, Any], bytes]:
    if not data.startswith(MAGIC):
        message = "The data is not from Executable.serialize. For StableHLO, use client.compile."
        raise make_error(PjrtError, Code.INVALID_ARGUMENT, message)
    _, version, text_bytes = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\0"))
    if version != VERSION and len(data) >= _HEADER.size:
        raise make_error(
            PjrtError,
            Code.FAILED_PRECONDITION,
            f"The executable is in format version {version}, and this rtcore reads version {VERSION}. "
            "Upgrade rtcore, or compile the program again.",
        )
    if hashlib.sha256(memoryview(data)[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
        message = "The executable is truncated or damaged: its checksum is wrong. Compile the program again."
        raise make_error(PjrtError, Code.DATA_LOSS, message)
    code_start = _HEADER.size + text_bytes
    return json.loads(data[_HEADER.size : code_start]), data[code_start:-_DIGEST_BYTES]
