"""Turns source files, however an editor saved them, into plain text."""

import codecs
import os
import stat

from rtcore._errors import CompileError

MAX_SOURCE_BYTES = 64 << 20

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: str, limit: int) -> bytes:
    """Reads at most `limit + 1` bytes, so that the caller can tell a file that is too large."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size <= limit:
            return file.read()
        return file.read(limit + 1)


def read_source(path: str) -> str:
    return decode(read_bytes(path, MAX_SOURCE_BYTES), path)


def decode(source: str | bytes, filename: str, limit: int = MAX_SOURCE_BYTES) -> str:
    """Gives text with "\\n" line ends and no byte order mark."""
    if len(source) > limit:
        raise CompileError(f"{filename} is larger than the limit of {limit >> 20} MiB for source")
    text = source if isinstance(source, str) else _decode_bytes(source, filename)
    # DOS tools end a file with Ctrl-Z, and files joined with `cat` keep each part's mark.
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise CompileError(
            f"{filename}({line}): a NUL character, so this is not source text. "
            "A cubin, fatbin or saved program goes to load() instead."
        )
    return text


def encode(text: str) -> bytes:
    """UTF-8, keeping the bytes of file names that are not."""
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return text.encode("utf-8", "surrogatepass")


def _decode_bytes(data: bytes, filename: str) -> str:
    wide = next((name for mark, name in _BOMS if data.startswith(mark)), None) or _unmarked_utf16(data)
    if wide:
        try:
            return data.decode(wide)
        except UnicodeDecodeError as error:
            raise CompileError(f"{filename} is damaged {wide.upper()} text: {error.reason}") from None
    data = data.removeprefix(codecs.BOM_UTF8)
    for encoding in ("utf-8", "cp1252"):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return data.decode("latin-1")


def _unmarked_utf16(data: bytes) -> str | None:
    """Source is mostly ASCII, which in UTF-16 makes every other byte zero."""
    if b"\0" not in data or len(data) % 2:
        return None
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) < len(data) // 8 or min(even, odd) * 8 > max(even, odd):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"
