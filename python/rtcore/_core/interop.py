"""Giving buffers to other libraries: DLPack and the CUDA array interface, with their stream rules."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from rtcore._core import registry
from rtcore._core.buffer import Buffer, copy
from rtcore._native import _base, _interop

_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_LEGACY_STREAM, _PER_THREAD_STREAM, _NO_ORDERING = 1, 2, -1


def dlpack_device(buffer: Buffer) -> tuple[int, int]:
    on_host, device = buffer._on_host, buffer.device
    if device.kind == "cuda":
        return (_CUDA_HOST, 0) if on_host else (_CUDA, device.index)
    if not on_host:
        raise BufferError(f"DLPack has no device type for {device}")
    return _CPU, 0


def _copy_for(original: Buffer, device_type: int, stream: int) -> Buffer:
    """A copy for a consumer. One on the GPU is made in the order of the consumer's stream."""
    device = registry.device("cpu") if device_type == _CPU else original.device
    buffer = (device.pinned if device_type == _CUDA_HOST else device.empty)(original.shape, original.dtype)
    if device_type != _CUDA or stream == _NO_ORDERING:
        copy(buffer, original)
    elif stream == _PER_THREAD_STREAM:  # it cannot be wrapped
        _interop.follow_stream(_base.blocking_stream(device), stream)
        copy(buffer, original)
    else:
        _interop.order_consumer(original, stream)
        with closing(device.wrap_stream(stream)) as consumer:
            consumer.copy(buffer, original)
    return buffer


def to_dlpack(
    buffer: Buffer,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    make_copy: bool | None,
) -> Any:
    own = dlpack_device(buffer)
    wanted = own if dl_device is None else _interop.to_pair(dl_device, "dl_device")
    versioned = max_version is not None and _interop.to_pair(max_version, "max_version")[0] >= 1
    must_move = wanted != own and not (wanted == (_CPU, 0) and own[0] == _CUDA_HOST)
    if must_move and wanted != (_CPU, 0):
        raise BufferError(f"memory of {buffer.device} cannot be exported to DLPack device {wanted}")
    if must_move and make_copy is not None and not make_copy:
        raise BufferError(f"memory of {buffer.device} reaches the CPU only as a copy, and copy is False")
    # PyTorch takes no capsule that calls memory pinned. A CUDA consumer names a stream or the device.
    as_cpu = stream is None and dl_device is None
    if stream is None:
        stream = _LEGACY_STREAM
    elif stream != _NO_ORDERING:
        if wanted[0] == _CPU:
            raise ValueError(f"stream must be None for host memory, not {stream!r}")
        _interop.check_stream(stream)
    copied = must_move or bool(make_copy)
    if copied:
        buffer = _copy_for(buffer, wanted[0], stream)
    elif stream != _NO_ORDERING and wanted[0] == _CUDA:
        _interop.order_consumer(buffer, stream)
    elif stream != _NO_ORDERING:
        buffer._settled_array()
    return _interop.export_buffer(buffer, *wanted, versioned, copied, as_cpu)


def to_cuda_array_interface(buffer: Buffer) -> dict[str, Any]:
    if buffer.device is None or buffer.device.kind != "cuda":
        raise AttributeError(f"memory of {buffer.device} has no __cuda_array_interface__")
    dtype = buffer.dtype
    interface = {
        "version": 3,
        "shape": buffer.shape,
        # A type string cannot name bfloat16 or a float8, so they go as raw bytes.
        "typestr": dtype.str if dtype.type.__module__ == "numpy" else f"|V{dtype.itemsize}",
        "strides": None if buffer.contiguous else buffer.strides,
        "data": (_interop.permanent_address(buffer), buffer.readonly),
        "stream": _interop.handover_stream(buffer),
    }
    if dtype.names is not None:
        interface["descr"] = dtype.descr
    return interface


def from_dlpack(obj: object) -> Buffer:
    if isinstance(obj, Buffer):
        if obj._on_host:
            obj._settled_array()
        elif obj.device.kind == "cuda":
            _interop.follow_uses(_base.stream_on(obj.device), obj)
        else:
            obj.synchronize()
        return obj.view()
    return _interop.from_capsule(obj) if type(obj).__name__ == "PyCapsule" else _interop.from_array(obj)
