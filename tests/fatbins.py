"""Makes fatbins with NVIDIA's own tools: nvFatbin, or where cuda.bindings lacks it, a toolkit's fatbinary."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def make_fatbin(images, *options):
    """`images` are pairs of an architecture and its cubin (sm_XX) or PTX (compute_XX)."""
    images = [(arch.startswith("sm_"), arch.partition("_")[2], code) for arch, code in images]
    try:
        from cuda.bindings import nvfatbin
    except ImportError:
        return _with_fatbinary(images, options)
    handle = nvfatbin.create(list(options), len(options))
    for is_cubin, number, code in images:
        if is_cubin:
            nvfatbin.add_cubin(handle, code, len(code), number, "image")
        else:
            nvfatbin.add_ptx(handle, code, len(code), number, "image", "")
    data = bytearray(nvfatbin.size(handle))
    nvfatbin.get(handle, data)
    nvfatbin.destroy(handle)
    return bytes(data)


def _with_fatbinary(images, options):
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    program = shutil.which("fatbinary") or shutil.which(f"{toolkit}/bin/fatbinary")
    if not program:
        pytest.skip("needs a cuda.bindings with nvfatbin, or a CUDA toolkit's fatbinary")
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "--64", "--create=fatbin", *options]
        for index, (is_cubin, number, code) in enumerate(images):
            Path(folder, str(index)).write_bytes(code if is_cubin else code.rstrip(b"\0"))
            command.append(f"--image3=kind={'elf' if is_cubin else 'ptx'},sm={number},file={index}")
        subprocess.run(command, cwd=folder, check=True)
        return Path(folder, "fatbin").read_bytes()
