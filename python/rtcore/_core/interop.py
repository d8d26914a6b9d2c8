"""Sharing arrays with other libraries: DLPack and the CUDA array interface, with their stream rules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from rtcore import _dlpack, _foreign
from rtcore._core import current, registry
from rtcore._core.buffer import Buffer, copy

if TYPE_CHECKING:
    from rtcore._core.device import Device
    from rtcore._core.stream import Stream

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_VERSION = (1, 1)
_LEGACY_STREAM, _NO_ORDERING = 1, -1


def dlpack_device(buffer: Buffer) -> tuple[int, int]:
    device = buffer.device
    if device.kind == "cuda":
        return (_CUDA_HOST, 0) if buffer._on_host else (_CUDA, device.index)
    if not buffer._on_host:
        raise BufferError(f"DLPack has no device type for {device}")
    return _CPU, 0


def to_dlpack(
    buffer: Buffer,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    make_copy: bool | None,
) -> Any:
    own = dlpack_device(buffer)
    wanted = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    must_move = wanted != own and not (wanted == (_CPU, 0) and own[0] == _CUDA_HOST)
    if must_move and (make_copy is False or wanted != (_CPU, 0)):
        raise BufferError(f"memory of {buffer.device} cannot be shared with DLPack device {wanted}")
    if wanted[0] == _CPU and stream not in (None, _NO_ORDERING):
        raise ValueError(f"stream must be None for host memory, not {stream!r}")
    if must_move or make_copy:
        device = registry.device("cpu") if wanted[0] == _CPU else buffer.device
        original, allocate = buffer, device.pinned if wanted[0] == _CUDA_HOST else device.empty
        buffer = allocate(original.shape, original.dtype)
        copy(buffer, original)
    if stream != _NO_ORDERING:
        if wanted[0] == _CUDA:
            _foreign.order_consumer(buffer, _LEGACY_STREAM if stream is None else stream)
        else:
            buffer._settled_array()
    versioned = max_version is not None and max_version[0] >= 1
    return _dlpack.export_buffer(buffer, *wanted, versioned, must_move or bool(make_copy))


def to_cuda_array_interface(buffer: Buffer) -> dict[str, Any]:
    if buffer.device.kind != "cuda":
        raise AttributeError(f"memory of {buffer.device} has no __cuda_array_interface__")
    interface = {
        "version": 3,
        "shape": buffer.shape,
        "typestr": buffer.dtype.str,
        "strides": None,
        "data": (_foreign.fix_address(buffer), buffer.readonly),
        "stream": _foreign.handover_stream(buffer),
    }
    if buffer.dtype.names is not None:
        interface["descr"] = buffer.dtype.descr
    return interface


def _device_of(device_type: int, device_id: int) -> Device:
    if device_type == _CPU:
        return registry.device("cpu")
    if device_type in (_CUDA, _CUDA_MANAGED):
        return registry.device(f"cuda:{device_id}")
    if device_type == _CUDA_HOST:
        return _some_gpu(None)
    raise TypeError(f"rtcore has no device for DLPack device type {device_type}")


def _some_gpu(stream: Stream | None) -> Device:
    device = current.device() if stream is None else stream.device
    return device if device is not None and device.kind == "cuda" else registry.device("cuda")


def _ordering_stream(device: Device, user: Stream | None) -> Stream:
    return user if user is not None and user.device is device else current.stream_on(device)


def _from_dlpack(source: Any, user: Stream | None) -> Buffer:
    device_type, device_id = map(int, source.__dlpack_device__())
    device = _some_gpu(user) if device_type == _CUDA_HOST else _device_of(device_type, device_id)
    stream = _ordering_stream(device, user) if device_type in (_CUDA, _CUDA_MANAGED) else None
    options = {} if stream is None else {"stream": _foreign.consumer_handle(stream)}
    try:
        capsule = source.__dlpack__(**options, max_version=_VERSION)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = source.__dlpack__(**options)
    buffer = _dlpack.import_capsule(
        capsule, lambda *place: device if place[0] == _CUDA_HOST else _device_of(*place)
    )
    # JAX's arrays are immutable, but it sends the capsule that cannot say so.
    if type(source).__module__.partition(".")[0] in ("jax", "jaxlib"):
        _foreign.freeze(buffer)
    if stream is not None:
        _foreign.arrive_on(stream, buffer)
    return buffer


def _from_cuda_array_interface(source: Any, user: Stream | None) -> Buffer:
    interface = source.__cuda_array_interface__
    try:
        shape, (pointer, readonly) = tuple(interface["shape"]), interface["data"]
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and interface.get("descr", [("",)])[0][0]:
            dtype = np.dtype(interface["descr"])
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise TypeError(f"{type(source).__name__}.__cuda_array_interface__ is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise ValueError("a masked array cannot be used as a buffer")
    if interface.get("strides") is not None:
        _dlpack.check_contiguous(shape, tuple(interface["strides"]), dtype.itemsize)
    device, pointer = _some_gpu(user), pointer or 0
    place = _foreign.locate(device, pointer)
    if place is None and 0 not in shape:
        raise ValueError(f"{type(source).__name__} points to {pointer:#x}, which is not CUDA memory")
    if place is not None and not place[1]:
        device = registry.device(f"cuda:{place[0]}")
    buffer = _foreign.wrap(device, pointer, shape, dtype, source, readonly)
    if interface.get("stream") is not None:
        stream = _ordering_stream(device, user)
        _foreign.follow_producer(stream, interface["stream"])
        _foreign.arrive_on(stream, buffer)
    return buffer


def from_dlpack(obj: object) -> Buffer:
    if isinstance(obj, Buffer):
        return obj.view()
    if type(obj).__name__ == "PyCapsule":
        return _dlpack.import_capsule(obj, _device_of)
    if not (hasattr(obj, "__dlpack__") and hasattr(obj, "__dlpack_device__")):
        raise TypeError(f"from_dlpack takes an object with __dlpack__, not {type(obj).__name__}")
    return _from_dlpack(obj, None)


def import_array(source: Any, user: Stream | None, for_copy: bool) -> Any:
    """Another library's array as the argument of an operation on the stream `user`."""
    if not hasattr(source, "__dlpack_device__"):
        buffer = _from_cuda_array_interface(source, user)
    else:
        try:
            buffer = _from_dlpack(source, user)
        except ValueError:
            if for_copy and source.__dlpack_device__()[0] == _CPU:
                return np.from_dlpack(source)  # a copy can repack a strided host array
            raise
    if user is not None and buffer.device is not user.device and for_copy:
        buffer.synchronize()
    return buffer
