"""Finding a function in a shared library. Libraries stay loaded: plugins keep pointers into them."""

import ctypes
import os
import struct

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<32xQ14xHH")
_SEGMENT = struct.Struct("<8xQ16xQ")
_RTLD_DL_SYMENT = 1
_STT_OBJECT = 1


def _check_complete(path: str) -> None:
    """The loader maps a truncated library without a word, and the first touch is a bus error."""
    if not os.path.isfile(path):
        raise OSError("it is not a file" if os.path.exists(path) else "there is no such file")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        header = file.read(_ELF_HEADER.size)
        if not header.startswith(_ELF_64_LITTLE_ENDIAN) or len(header) < _ELF_HEADER.size:
            raise OSError("it is not a 64-bit shared library")
        start, step, count = _ELF_HEADER.unpack(header)
        needed = start + max(step, _SEGMENT.size) * count
        for index in range(count if needed <= size else 0):
            file.seek(start + step * index)
            needed = max(needed, sum(_SEGMENT.unpack(file.read(_SEGMENT.size))))
    if needed > size:
        raise OSError(f"it is truncated: it has {size} of at least {needed} bytes")


def _is_variable(address: int) -> bool:
    place = (ctypes.c_void_p * 4)()
    symbol = ctypes.POINTER(ctypes.c_uint8)()
    find = getattr(ctypes.CDLL(None), "dladdr1", None)
    if find is None or not find(ctypes.c_void_p(address), place, ctypes.byref(symbol), _RTLD_DL_SYMENT):
        return False
    return bool(symbol) and symbol[4] & 0xF == _STT_OBJECT  # Elf64_Sym.st_info


def function_address(path: str, symbol: str) -> int:
    """Raises OSError with a reason that can follow the file's name."""
    _check_complete(path)
    library = ctypes.CDLL(os.path.abspath(path))
    try:
        address = ctypes.cast(library[symbol], ctypes.c_void_p).value
    except AttributeError:
        address = None
    if address is None:
        raise OSError(f"it exports no function {symbol}")
    if _is_variable(address):
        raise OSError(f"its symbol {symbol} is a variable, not a function")
    return address
