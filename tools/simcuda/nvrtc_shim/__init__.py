"""Tells the simulated driver which PTX a cubin was assembled from, where it cannot find out itself."""

import ctypes
import os


def register_ptx(cubin: bytes, ptx: bytes | str) -> None:
    """Makes a cubin from nvcc or ptxas runnable in every process under `scripts/simulate`.

    Does nothing elsewhere, so that the same test runs on a GPU.
    """
    recorder = os.environ.get("SIMCUDA_NVRTC_SHIM")
    if not recorder:
        return
    if not cubin.startswith(b"\x7fELF"):
        raise ValueError("not a cubin")
    register = ctypes.CDLL(recorder).simcuda_register_ptx
    register.argtypes = [ctypes.c_char_p, ctypes.c_char_p]
    register.restype = ctypes.c_bool
    if not register(cubin, ptx.encode() if isinstance(ptx, str) else ptx):
        raise OSError("cannot write to the simulator's PTX store; set SIMCUDA_PTX_STORE")
