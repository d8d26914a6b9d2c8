"""Which NVRTC, nvcc and CUDA headers this process would use, found without loading or running any."""

import ctypes
import functools
import os
import re
import site
import sys

from rtcore._native._base import reraise_interrupt

_LIBRARY = "libnvrtc.so.13"
_WHEEL = os.path.join("nvidia", "cu13")
_SEARCH_VARIABLES = ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH")
_USUAL_TOOLKITS = ("/usr/local/cuda", "/usr/local/cuda-13*", "/opt/cuda")
# One header from each wheel of headers: the runtime, the compiler's own (crt) and CCCL.
_RUNTIME, _CRT, _CCCL = "cuda_fp16.h", "crt/host_defines.h", "cuda/std/version"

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
    except OSError as error:
        reraise_interrupt(error)
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"


def loaded_library() -> tuple[str, str] | None:
    """The path and stamp of the NVRTC in this process. Another package may have loaded it."""
    global _loaded
    if _loaded is None:
        try:
            library = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
        except OSError as error:
            reraise_interrupt(error)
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
    headers = [_from_wheel(os.path.join("include", name)) for name in (_RUNTIME, _CRT, f"cccl/{_CCCL}")]
    parts = [folder or "" for folder in headers]
    if wheel:
        loaded = loaded_library()
        parts.append(loaded[1] if loaded else stamp(wheel))
    if not (wheel and all(headers)):
        parts += [stamp("/etc/ld.so.cache"), *(os.environ.get(name, "") for name in _SEARCH_VARIABLES)]
    if not all(headers):
        parts += _system_include_dirs()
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
    """The folders of the CUDA runtime's headers and of CCCL, where they are installed.

    PyTorch brings the runtime's wheel without crt and CCCL. A system toolkit then supplies what is missing.
    """
    from cuda.pathfinder import find_nvidia_header_directory

    found = (find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    folders = [os.path.normpath(folder) for folder in found if folder]
    for header in (_RUNTIME, _CRT, _CCCL):
        if not _dirs_containing(header, folders):
            folders += _dirs_containing(header, _system_include_dirs())
    return tuple(dict.fromkeys(folders))


def _dirs_containing(header: str, folders: list[str] | tuple[str, ...]) -> list[str]:
    return [folder for folder in folders if os.path.isfile(os.path.join(folder, header))]


@functools.cache
def _system_include_dirs() -> tuple[str, ...]:
    """The header folders of the first CUDA 13 toolkit: the environment's, nvcc's, or one in a usual place."""
    for root in _system_roots():
        folder = os.path.realpath(os.path.join(root, "include"))
        try:
            with open(os.path.join(folder, "cuda.h"), "rb") as header:
                if re.search(rb"#define CUDA_VERSION 13\d{3}\b", header.read(1 << 16)):
                    return folder, os.path.join(folder, "cccl")
        except OSError as error:
            reraise_interrupt(error)
            continue
    return ()


def _system_roots() -> list[str]:
    import glob
    import shutil

    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    if nvcc := shutil.which("nvcc"):
        roots.append(os.path.dirname(os.path.dirname(os.path.realpath(nvcc))))
    roots += [root for pattern in _USUAL_TOOLKITS for root in sorted(glob.glob(pattern), reverse=True)]
    return list(filter(None, roots))


def find_nvcc() -> str | None:
    """The wheel's, or else a system toolkit's. Other packages bring that wheel without its headers."""
    parts = ("bin/nvcc", "nvvm/bin/cicc", f"include/{_RUNTIME}", f"include/{_CRT}", f"include/cccl/{_CCCL}")
    if all(map(_from_wheel, parts)):
        return _from_wheel(parts[0])
    paths = (os.path.join(root, "bin", "nvcc") for root in _system_roots())
    return next((os.path.abspath(path) for path in paths if os.access(path, os.X_OK)), None)
