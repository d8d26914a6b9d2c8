"""Reading and writing whole files."""

import os
import stat

from rtcore._compiler.container import write_atomically
from rtcore._native._base import reraise_interrupt
from rtcore.bench._errors import FormatError
from rtcore.bench._text import visible

MAX_BYTES = 256 << 20


def read(path: str | os.PathLike[str]) -> bytes:
    name = os.fsdecode(path)
    with open(name, "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
        data = b"" if too_large else file.read(MAX_BYTES + 1)
    if too_large or len(data) > MAX_BYTES:
        raise FormatError(f"{visible(name)} is larger than the {MAX_BYTES >> 20} MiB that results may take.")
    return data


def write(path: str | os.PathLike[str], data: bytes) -> None:
    """A failure leaves an older file as it was."""
    name = os.fsdecode(path)
    try:
        existing = os.stat(name).st_mode
    except FileNotFoundError:
        existing = stat.S_IFREG | 0o666
    try:
        if stat.S_ISREG(existing):
            write_atomically(os.path.realpath(name), data, stat.S_IMODE(existing), sync=True)
        else:
            with open(name, "wb") as pipe:
                pipe.write(data)
    except OSError as error:
        reraise_interrupt(error)
        raise OSError(error.errno, error.strerror, name) from None
