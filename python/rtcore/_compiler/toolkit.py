"""Which NVRTC and which CUDA headers this process would use, found without loading either."""

import ctypes
import functools
import os
import site
import sys

_LIBRARY = "libnvrtc.so.13"
_WHEEL = os.path.join("nvidia", "cu13")
_SEARCH_VARIABLES = ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH")

_loaded: tuple[str, str] | None = None


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file_name", ctypes.c_char_p),
        ("file_base", ctypes.c_void_p),
        ("symbol_name", ctypes.c_char_p),
        ("symbol_address", ctypes.c_void_p),
    )


def stamp(path: str) -> str:
    """Changes when the file is replaced or written. Empty where there is no file."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


def loaded_library() -> tuple[str, str] | None:
    """The path and stamp of the NVRTC in this process. Another package may have loaded it."""
    global _loaded
    if _loaded is None:
        try:
            library = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
        except OSError:
            return None
        info = _SymbolInfo()
        ctypes.CDLL("libdl.so.2").dladdr(
            ctypes.cast(library.nvrtcVersion, ctypes.c_void_p), ctypes.byref(info)
        )
        path = os.path.abspath(os.fsdecode(info.file_name))
        _loaded = path, stamp(path)
    return _loaded


def identity() -> list[str]:
    """What decides the choice of NVRTC and headers, the same before and after NVRTC is loaded.

    The loader prefers a library that is already in the process, then a wheel, then the system's.
    """
    wheel = _from_wheel(os.path.join("lib", _LIBRARY))
    headers = [_from_wheel(os.path.join("include", name)) for name in ("cuda_fp16.h", "cccl")]
    parts = [folder or "" for folder in headers]
    if wheel:
        loaded = loaded_library()
        parts.append(loaded[1] if loaded else stamp(wheel))
    if not (wheel and all(headers)):
        parts += [stamp("/etc/ld.so.cache"), *(os.environ.get(name, "") for name in _SEARCH_VARIABLES)]
    return parts


@functools.cache
def _from_wheel(relative: str) -> str | None:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.append(site.getusersitepackages())
    for folder in [*(entry for entry in sys.path if entry in folders), *folders]:
        path = os.path.join(folder, _WHEEL, relative)
        if os.path.exists(path):
            return path
    return None


@functools.cache
def include_dirs() -> tuple[str, ...]:
    """The folders of the CUDA runtime's headers and of CCCL, where they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    found = (find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return tuple(dict.fromkeys(os.path.normpath(folder) for folder in found if folder))
