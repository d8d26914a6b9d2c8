"""Small helpers round cuda.bindings. Nothing here knows which driver is underneath."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

LEGACY = cu.CUstream(1)
PER_THREAD = cu.CUstream(2)
NON_BLOCKING = 1
GLOBAL, THREAD_LOCAL, RELAXED = map(cu.CUstreamCaptureMode, range(3))
PATIENCE = 20  # seconds, after which something that should have happened is taken never to happen

KERNELS = r"""
__device__ int counter = 41;
extern "C" __global__ void add(int* data, int n) { data[blockIdx.x * blockDim.x + threadIdx.x] += n; }
extern "C" __global__ void mixed(char a, double b, short c, int* out) { *out = a + int(b) + c; }
extern "C" __global__ void bump() { ++counter; }
extern "C" __global__ void crash() { __trap(); }
extern "C" __global__ void insist(int value) { assert(value); }
extern "C" __global__ void spin(volatile int* flag) { while (!*flag) {} }
extern "C" __global__ void __launch_bounds__(64) narrow() {}
extern "C" __global__ void stash(int* out, int last) {
    extern __shared__ int dynamic[];
    __shared__ volatile int fixed[256];
    fixed[threadIdx.x] = 3;
    dynamic[last] = 4;
    __syncthreads();
    *out = fixed[0] + dynamic[last];
}
"""

_libc = ctypes.CDLL(None)


def status(result):
    """The status of a cuda.bindings call, without its prefix."""
    code = result[0] if isinstance(result, tuple) else cu.CUresult(result)
    return code.name.removeprefix("CUDA_").removeprefix("ERROR_")


def ok(result):
    """The outputs of a call that has to succeed."""
    assert int(result[0]) == 0, result[0]
    return result[1] if len(result) == 2 else result[1:]


@functools.cache
def raw(name, version, *argtypes):
    """A driver function to be called without its binding, which for callbacks would take the GIL."""
    address, _ = ok(cu.cuGetProcAddress(name.encode(), version, 0))
    return ctypes.CFUNCTYPE(ctypes.c_int, *argtypes)(int(address))


def host_function(stream, function, data=None):
    return status(raw("cuLaunchHostFunc", 10000, *[ctypes.c_void_p] * 3)(int(stream), function, data))


StreamCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)


def add_callback(stream, callback, data=None, flags=0):
    add = raw("cuStreamAddCallback", 5000, *[ctypes.c_void_p] * 3, ctypes.c_uint)
    return status(add(int(stream), callback, data, flags))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def poll(stream):
    """Waits for the stream with queries alone."""
    eventually(lambda: status(cu.cuStreamQuery(stream)) != "NOT_READY")


def on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Semaphore:
    """A POSIX semaphore, whose wait and post serve as host functions that need no GIL."""

    WAIT = ctypes.cast(_libc.sem_wait, ctypes.c_void_p)
    POST = ctypes.cast(_libc.sem_post, ctypes.c_void_p)

    def __init__(self):
        # Never freed: no call waits for a user object's destructor to be done with it.
        self.address = ctypes.c_void_p(
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))(64)
        )
        _libc.sem_init(self.address, 0, 0)

    def post(self):
        _libc.sem_post(self.address)

    @property
    def value(self):
        value = ctypes.c_int()
        _libc.sem_getvalue(self.address, ctypes.byref(value))
        return value.value


class Gate:
    """Stalls a stream until it is opened. If a test blocks behind it, it gives way and fails the test."""

    def __init__(self, stream):
        self._semaphore = Semaphore()
        self._forced = False
        self._watchdog = threading.Timer(PATIENCE, self._force)
        self._watchdog.daemon = True
        self._watchdog.start()
        assert host_function(stream, Semaphore.WAIT, self._semaphore.address) == "SUCCESS"

    def _force(self):
        self._forced = True
        self._semaphore.post()

    def open(self):
        self._watchdog.cancel()
        self._semaphore.post()
        assert not self._forced, "a call blocked behind a stalled stream"

    def holds_up(self, call):
        """Opens the gate a little after `call` begins, and says whether that returned only then."""
        opened = threading.Event()
        opener = threading.Timer(0.05, lambda: (opened.set(), self._semaphore.post()))
        opener.start()
        ok(call())
        waited = opened.is_set()
        opener.join()
        return waited


@functools.cache
def compile_cuda(source, architecture, *options):
    """A cubin for sm_XX or PTX for compute_XX."""
    program = ok(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    options = [f"-arch={architecture}".encode(), b"--no-cache", *map(str.encode, options)]
    ok(nvrtc.nvrtcCompileProgram(program, len(options), options))
    kind = "CUBIN" if architecture.startswith("sm_") else "PTX"
    image = b" " * ok(getattr(nvrtc, f"nvrtcGet{kind}Size")(program))
    ok(getattr(nvrtc, f"nvrtcGet{kind}")(program, image))
    ok(nvrtc.nvrtcDestroyProgram(program))
    return image


class Arguments:
    """Kernel arguments: device pointers and arrays go as addresses, ints as int, ctypes as they are."""

    def __init__(self, *values):
        self.values = [self._convert(value) for value in values]
        self.table = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, self.values))
        self.address = ctypes.addressof(self.table) if values else 0

    @staticmethod
    def _convert(value):
        if isinstance(value, cu.CUdeviceptr):
            return ctypes.c_uint64(int(value))
        if isinstance(value, np.ndarray):
            return ctypes.c_uint64(value.ctypes.data)
        return ctypes.c_int(value) if isinstance(value, int) else value


def launch(function, stream, *values, grid=(1, 1, 1), block=(1, 1, 1), shared=0):
    arguments = Arguments(*values)
    return cu.cuLaunchKernel(function, *grid, *block, shared, stream, arguments.address, 0)


def configure(stream, grid, *, block=1, shared=0, cluster=None, cooperative=False, pdl=False):
    config, attributes = cu.CUlaunchConfig(), []

    def value_of(name):
        attributes.append(cu.CUlaunchAttribute())
        attributes[-1].id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if cluster:
        extents = value_of("CLUSTER_DIMENSION").clusterDim
        extents.x, extents.y, extents.z = (*cluster, 1, 1)[:3]
    if cooperative:
        value_of("COOPERATIVE").cooperative = 1
    if pdl:
        value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
    config.sharedMemBytes, config.hStream = shared, stream
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def launch_ex(function, stream, grid, *values, **options):
    arguments = Arguments(*values)
    return cu.cuLaunchKernelEx(configure(stream, grid, **options), function, arguments.address, 0)


def copy(target, source, count, stream):
    """cuMemcpyAsync of `count` 32-bit values between device pointers or arrays."""
    target, source = (
        end.ctypes.data if isinstance(end, np.ndarray) else int(end) for end in (target, source)
    )
    return cu.cuMemcpyAsync(target, source, 4 * count, stream)


def read(pointer, count=1):
    values = np.empty(count, np.int32)
    ok(cu.cuMemcpyDtoH(values.ctypes.data, pointer, values.nbytes))
    return values.tolist()


def nodes_of(graph):
    _, count = ok(cu.cuGraphGetNodes(graph, 0))
    return ok(cu.cuGraphGetNodes(graph, count))[0] if count else []


def pool_figure(pool, name):
    return int(ok(cu.cuMemPoolGetAttribute(pool, getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}"))))


class Gpu:
    """Makes a device's primary context current, and at its end destroys all that was made through it."""

    def __init__(self, ordinal=0):
        ok(cu.cuInit(0))
        self.ordinal = ordinal
        self.context = ok(cu.cuDevicePrimaryCtxRetain(ordinal))
        ok(cu.cuCtxPushCurrent(self.context))
        self._gates, self._streams = [], []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.ExitStack() as last:
            last.callback(cu.cuDevicePrimaryCtxRelease, self.ordinal)
            last.callback(cu.cuCtxPopCurrent)
            last.enter_context(self._cleanup)
            last.callback(lambda: ok(cu.cuCtxSynchronize()))
            for gate in self._gates:
                last.callback(gate.open)
            for stream in self._streams:
                if int(ok(cu.cuStreamIsCapturing(stream))):
                    result, graph = cu.cuStreamEndCapture(stream)
                    if status((result,)) == "SUCCESS":
                        cu.cuGraphDestroy(graph)

    def own(self, result, destroy):
        handle = ok(result)
        self._cleanup.callback(lambda: ok(destroy(handle)))
        return handle

    def attribute(self, name):
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return ok(cu.cuDeviceGetAttribute(attribute, self.ordinal))

    def stream(self, flags=NON_BLOCKING):
        self._streams.append(self.own(cu.cuStreamCreate(flags), cu.cuStreamDestroy))
        return self._streams[-1]

    def event(self, stream=None, flags=0):
        event = self.own(cu.cuEventCreate(flags), cu.cuEventDestroy)
        if stream is not None:
            ok(cu.cuEventRecord(event, stream))
        return event

    def gate(self, stream):
        self._gates.append(Gate(stream))
        return self._gates[-1]

    def zeros(self, count=1):
        pointer = self.own(cu.cuMemAlloc(4 * count), cu.cuMemFree)
        ok(cu.cuMemsetD32(pointer, 0, count))
        ok(cu.cuStreamSynchronize(LEGACY))
        return pointer

    def pinned(self, *values):
        address = self.own(cu.cuMemHostAlloc(4 * len(values), 3), cu.cuMemFreeHost)
        array = np.ctypeslib.as_array((ctypes.c_int32 * len(values)).from_address(address))
        array[:] = values
        return array

    def pool_properties(self):
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        return properties

    def pool(self):
        return self.own(cu.cuMemPoolCreate(self.pool_properties()), cu.cuMemPoolDestroy)

    def green_context(self):
        """One with a few of the device's multiprocessors."""
        kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = ok(cu.cuDeviceGetDevResource(self.ordinal, kind))
        groups, _, _ = ok(cu.cuDevSmResourceSplitByCount(1, whole, 0, 8))
        descriptor = ok(cu.cuDevResourceGenerateDesc(groups, 1))
        flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        return self.own(cu.cuGreenCtxCreate(descriptor, self.ordinal, flags), cu.cuGreenCtxDestroy)

    def green_stream(self, green):
        self._streams.append(self.own(cu.cuGreenCtxStreamCreate(green, NON_BLOCKING, 0), cu.cuStreamDestroy))
        return self._streams[-1]

    @property
    def architecture(self):
        return 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")

    @property
    def cubin(self):
        return compile_cuda(KERNELS, f"sm_{self.architecture}")

    @functools.cached_property
    def module(self):
        return self.own(cu.cuModuleLoadData(self.cubin), cu.cuModuleUnload)

    def kernel(self, name):
        function = ok(cu.cuModuleGetFunction(self.module, name.encode()))
        ok(cu.cuFuncLoad(function))
        return function

    def capture(self, stream, work):
        """The graph of what `work()` gives the stream."""
        ok(cu.cuStreamBeginCapture(stream, THREAD_LOCAL))
        work()
        return self.own(cu.cuStreamEndCapture(stream), cu.cuGraphDestroy)

    def instantiate(self, graph, flags=0):
        return self.own(cu.cuGraphInstantiate(graph, flags), cu.cuGraphExecDestroy)


def python_command(function):
    """The command that calls a test module's function, or the one that it wraps, in a new process."""
    script = (
        "import inspect, runpy, sys; sys.path[:0] = sys.argv[1:3]; "
        "inspect.unwrap(runpy.run_path(sys.argv[3])[sys.argv[4]])()"
    )
    return [
        sys.executable,
        "-c",
        script,
        Path(__file__).parent.parent,
        Path(__file__).parents[2] / "tools",
        function.__code__.co_filename,
        function.__name__,
    ]


def run_alone(function, environment=None):
    return subprocess.run(
        python_command(function), env=environment, capture_output=True, text=True, timeout=6 * PATIENCE
    )


def own_process(test=None, **variables):
    """Runs a test that takes no fixtures in a new process, with these environment variables."""
    if test is None:
        return functools.partial(own_process, **variables)

    @functools.wraps(test)
    def run():
        result = run_alone(test, {**os.environ, **variables})
        assert result.returncode == 0, result.stderr

    return run
