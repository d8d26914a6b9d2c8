"""Compiles and launches kernels through cuda.bindings alone, for the tests of the PTX interpreter."""

import ctypes
import functools

import numpy as np
from cuda.bindings import driver, nvrtc

from rtcore._compiler import toolkit


class DriverError(Exception):
    pass


def check(result):
    status, *values = result
    if status != 0:
        raise DriverError(status.name)
    return values[0] if len(values) == 1 else values


@functools.cache
def context():
    check(driver.cuInit(0))
    return check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(0))))


def include_options():
    return [f"-I{folder}" for folder in toolkit.include_dirs()]


@functools.cache
def compile_source(source, *options, architecture="sm_90"):
    """Returns the cubin and the PTX."""
    program = check(nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], []))
    flags = [flag.encode() for flag in (f"-arch={architecture}", "--no-cache", *include_options(), *options)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)

    def output(get_size, get):
        buffer = bytes(check(get_size(program)) + 2)  # shorter bytes objects are shared, so not writable
        check(get(program, buffer))
        return buffer[:-2]

    assert status == 0, output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
    cubin = output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    ptx = output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    check(nvrtc.nvrtcDestroyProgram(program))
    return cubin, ptx


class Module:
    def __init__(self, image):
        check(driver.cuCtxSetCurrent(context()))
        self.handle = check(driver.cuModuleLoadData(image))

    @classmethod
    def compile(cls, source, *options):
        return cls(compile_source(source, *options)[0])

    def function(self, name):
        return check(driver.cuModuleGetFunction(self.handle, name.encode()))

    def launch(self, name, grid, block, *arguments, shared=0, stream=0):
        """Passes NumPy scalars by value, and Python integers as int."""
        values = [np.array(np.int32(value) if type(value) is int else value) for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        shape = [size for sizes in (grid, block) for size in [*np.atleast_1d(sizes).tolist(), 1, 1][:3]]
        parameters = ctypes.addressof(pointers) if values else 0
        check(driver.cuLaunchKernel(self.function(name), *shape, shared, stream, parameters, 0))

    def run(self, name, grid, block, *arguments, shared=0):
        """Like launch, but also copies arrays to the device, waits, and copies them back."""
        arrays = {i: value for i, value in enumerate(arguments) if isinstance(value, np.ndarray)}
        addresses = {i: upload(array) for i, array in arrays.items()}
        self.launch(name, grid, block, *(addresses.get(i, a) for i, a in enumerate(arguments)), shared=shared)
        check(driver.cuCtxSynchronize())
        for i, array in arrays.items():
            download(addresses[i], array)
            check(driver.cuMemFree(int(addresses[i])))


def upload(array):
    assert array.flags.c_contiguous
    address = check(driver.cuMemAlloc(array.nbytes))
    check(driver.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
    return np.uint64(int(address))


def download(address, array):
    check(driver.cuMemcpyDtoH(array.ctypes.data, int(address), array.nbytes))
    return array
