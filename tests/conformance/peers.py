"""Stand-ins for another library, written from dlpack.h and the CUDA array interface alone."""

import contextlib
import ctypes
import time
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np
from cuda.bindings import driver as cu

import rtcore as rt
from conformance.support import Gate

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
READ_ONLY, IS_COPIED = 1, 2
Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Managed(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def _python(name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


capsule_name = _python("PyCapsule_GetName", c_char_p, ctypes.py_object)
_new_capsule = _python("PyCapsule_New", ctypes.py_object, c_void_p, c_char_p, c_void_p)
_capsule_pointer = _python("PyCapsule_GetPointer", c_void_p, ctypes.py_object, c_char_p)
_rename_capsule = _python("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, c_char_p)
# A capsule does not own its name, and a tensor may be deleted after the test has let go of its producer.
_NAMES = {
    Versioned: (b"dltensor_versioned", b"used_dltensor_versioned"),
    Managed: (b"dltensor", b"used_dltensor"),
}
_shipped = []


def dlpack_device_of(dev):
    return (CUDA, dev.index) if dev.kind == "cuda" else (CPU, 0)


class Consumer:
    """Takes over a capsule's tensor, until `delete`."""

    def __init__(self, capsule):
        kind = Versioned if capsule_name(capsule) == _NAMES[Versioned][0] else Managed
        self.managed = kind.from_address(_capsule_pointer(capsule, _NAMES[kind][0]))
        _rename_capsule(capsule, _NAMES[kind][1])
        self.tensor = tensor = self.managed.tensor
        self.address = (tensor.data or 0) + tensor.byte_offset
        self.device = tensor.device_type, tensor.device_id
        self.shape, self.strides = tuple(tensor.shape[: tensor.ndim]), tuple(tensor.strides[: tensor.ndim])

    def delete(self, holding_the_gil=True):
        prototype = ctypes.PYFUNCTYPE(None, c_void_p) if holding_the_gil else Deleter
        ctypes.cast(self.managed.deleter, prototype)(ctypes.addressof(self.managed))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.delete()


class Producer:
    """Offers a buffer's memory as int32 through DLPack. `fields` replace the tensor's own."""

    def __init__(self, buffer, shape=None, strides=None, *, version=(1, 0), flags=0, device=None, **fields):
        self.memory, self.version, self.flags, self.fields = buffer, version, flags, fields
        self.shape, self.strides = buffer.shape if shape is None else shape, strides
        self.device = device or dlpack_device_of(buffer.device)
        self.requests, self.capsules, self.deletions = [], [], []
        self.order = lambda stream: None

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        if self.version is None and set(options) - {"stream"}:
            raise TypeError("unexpected keyword argument")
        self.requests.append(options)
        self.order(options.get("stream"))
        tensor = Tensor(self.memory.ptr, *self.device, len(self.shape), 0, 32, 1)
        tensor.shape = (c_int64 * len(self.shape))(*self.shape)
        if self.strides is not None:
            tensor.strides = (c_int64 * len(self.strides))(*self.strides)
        for name, value in self.fields.items():
            setattr(tensor, name.removeprefix("tensor_"), value)
        deleter = Deleter(self.deletions.append)
        if self.version is None:
            managed = Managed(tensor, None, deleter)
        else:
            managed = Versioned(*self.version, None, deleter, self.flags, tensor)
        _shipped.append((managed, self.memory))
        self.capsules.append(_new_capsule(ctypes.addressof(managed), _NAMES[type(managed)][0], None))
        return self.capsules[-1]


class InterfaceArray:
    """Offers a buffer's memory through the CUDA array interface. `entries` replace the usual ones."""

    def __init__(self, buffer, **entries):
        self.memory = buffer
        usual = {
            "version": 3,
            "shape": buffer.shape,
            "typestr": buffer.dtype.str,
            "data": (buffer.ptr, False),
        }
        self.__cuda_array_interface__ = usual | entries


class DriverStream:
    """Another library's stream, for use while its device is current. Handles 1 and 2 are the default ones."""

    def __init__(self, device, handle=None, *, flags=1, priority=0):
        self.device, self._owned = device, handle is None
        self.handle = handle or int(rt.check(cu.cuStreamCreateWithPriority(flags, priority)))

    def __cuda_stream__(self):
        return 0, self.handle

    def fill(self, address, value, count):
        rt.check(cu.cuMemsetD32Async(address, value, count, self.handle))

    def read(self, address, count):
        """Queues a copy of some int32s, and gives the array that they will arrive in."""
        result = self.device.pinned(count, "int32").array
        _shipped.append(result)
        rt.check(cu.cuMemcpyAsync(result.ctypes.data, address, 4 * count, self.handle))
        return result

    def precede(self, consumer):
        """What a DLPack producer does with the consumer's stream."""
        if consumer != -1:
            event = rt.check(cu.cuEventCreate(2))
            rt.check(cu.cuEventRecord(event, self.handle))
            rt.check(cu.cuStreamWaitEvent(consumer or 1, event, 0))
            rt.check(cu.cuEventDestroy(event))

    def is_held_up(self):
        return stays_false(lambda: cu.cuStreamQuery(self.handle)[0] == 0)

    def synchronize(self):
        rt.check(cu.cuStreamSynchronize(self.handle))

    @contextlib.contextmanager
    def stalled(self):
        with contextlib.closing(self.device.stream()) as stream, Gate(stream):
            event = stream.record()
            rt.check(cu.cuStreamWaitEvent(self.handle, event.handle, 0))
            yield

    @contextlib.contextmanager
    def capture(self, mode=0):
        """Gives a list that gets the CUgraph's handle."""
        graphs = []
        rt.check(cu.cuStreamBeginCapture(self.handle, cu.CUstreamCaptureMode(mode)))
        try:
            yield graphs
        finally:
            graphs.append(int(rt.check(cu.cuStreamEndCapture(self.handle))))

    def replay(self, graph):
        executable = rt.check(cu.cuGraphInstantiate(graph, 0))
        rt.check(cu.cuGraphLaunch(executable, self.handle))
        self.synchronize()
        rt.check(cu.cuGraphExecDestroy(executable))

    def close(self):
        if self._owned:
            self._owned = False
            rt.check(cu.cuStreamDestroy(self.handle))


def stays_false(condition):
    for _ in range(10):
        if condition():
            return False
        time.sleep(0.002)
    return True


def counting(dev, count=4):
    return dev.upload(np.arange(count, dtype="int32"))


def on_gpu_with_a_peer(cuda):
    """The body of a fixture: another library's stream, with the GPU current."""
    with cuda, contextlib.closing(DriverStream(cuda)) as stream:
        yield stream


class ExchangeTable(ctypes.Structure):
    """DLPack 1.3's `DLPackExchangeAPI`."""

    Export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, POINTER(c_void_p))
    CurrentStream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, c_int32, POINTER(c_void_p))
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("older", c_void_p),
        ("allocate", c_void_p),
        ("export", Export),
        ("to_object", c_void_p),
        ("describe", c_void_p),
        ("current_stream", CurrentStream),
    )


def table_producer(stream_handle):
    """A class of `Producer` that has the C table, and whose current stream is that one."""

    def export(producer, out):
        capsule = producer.__dlpack__()
        producer.requests.pop()
        out[0] = _capsule_pointer(capsule, _NAMES[Versioned][0])
        return 0

    def current_stream(device_type, device_id, out):
        out[0] = stream_handle
        return 0

    table = ExchangeTable(1, 3, None, None, ExchangeTable.Export(export))
    table.current_stream = ExchangeTable.CurrentStream(current_stream)
    _shipped.append(table)
    capsule = _new_capsule(ctypes.addressof(table), b"dlpack_exchange_api", None)
    return type("TableProducer", (Producer,), {"__dlpack_c_exchange_api__": capsule})
