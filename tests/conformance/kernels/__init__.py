"""CUDA C for the tests, and a short way to run it on NumPy arrays."""

import functools
from pathlib import Path

import numpy as np

import rtcore as rt

FOLDER = Path(__file__).parent


@functools.cache
def _program(arch, filename, instances):
    return rt.Compiler(arch=arch).compile(FOLDER / filename, kernels=instances)


class Kernels:
    """`kernels.run(name, grid, block, *args)` uploads the arrays, launches, and copies them back."""

    def __init__(self, dev, module):
        self.dev = dev
        self.module = module

    @classmethod
    def from_file(cls, dev, filename, instances=()):
        return cls(dev, dev.load(_program(dev.compiler.arch, filename, tuple(instances))))

    def run(self, name, grid, block, *args, shared=0):
        uploaded = [self.dev.upload(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        stream = self.dev.stream()
        try:
            stream.launch(self.module[name], grid, block, *uploaded, shared=shared)
            stream.synchronize(timeout=60)
        finally:
            stream.close()
        for arg, buffer in zip(args, uploaded, strict=True):
            if isinstance(arg, np.ndarray):
                arg[...] = buffer.numpy()
