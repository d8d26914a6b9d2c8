"""Sharing arrays with other libraries: DLPack and the CUDA array interface, with their stream rules."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from rtcore._core import registry
from rtcore._core.buffer import Buffer, copy
from rtcore._native import _base, _interop
from rtcore._native._base import Guard, reraise_interrupt

if TYPE_CHECKING:
    from rtcore._core.device import Device
    from rtcore._core.stream import Stream

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_VERSION = (1, 1)
_LEGACY_STREAM, _PER_THREAD_STREAM, _NO_ORDERING = 1, 2, -1


def dlpack_device(buffer: Buffer) -> tuple[int, int]:
    on_host, device = buffer._on_host, buffer.device
    if device.kind == "cuda":
        return (_CUDA_HOST, 0) if on_host else (_CUDA, device.index)
    if not on_host:
        raise BufferError(f"DLPack has no device type for {device}")
    return _CPU, 0


def _to_pair(value: Any, name: str) -> tuple[int, int]:
    try:
        first, second = map(int, value)
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise TypeError(f"{name} must be a pair of integers, not {value!r:.80}") from None
    return first, second


def _copy_for(original: Buffer, device_type: int, stream: int) -> Buffer:
    """A copy for a consumer. One on the GPU is made in the order of the consumer's stream."""
    device = registry.device("cpu") if device_type == _CPU else original.device
    buffer = (device.pinned if device_type == _CUDA_HOST else device.empty)(original.shape, original.dtype)
    if device_type != _CUDA or stream == _NO_ORDERING:
        copy(buffer, original)
    elif stream == _PER_THREAD_STREAM:  # it cannot be wrapped
        _interop.follow_producer(_base.blocking_stream(device), stream, None)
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
    wanted = own if dl_device is None else _to_pair(dl_device, "dl_device")
    versioned = max_version is not None and _to_pair(max_version, "max_version")[0] >= 1
    must_move = wanted != own and not (wanted == (_CPU, 0) and own[0] == _CUDA_HOST)
    if must_move and wanted != (_CPU, 0):
        raise BufferError(f"memory of {buffer.device} cannot be exported to DLPack device {wanted}")
    if must_move and make_copy is not None and not make_copy:
        raise BufferError(f"memory of {buffer.device} reaches the CPU only as a copy, and copy is False")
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
    return _interop.export_buffer(buffer, *wanted, versioned, copied)


def to_cuda_array_interface(buffer: Buffer) -> dict[str, Any]:
    if buffer.device is None or buffer.device.kind != "cuda":
        raise AttributeError(f"memory of {buffer.device} has no __cuda_array_interface__")
    dtype = buffer.dtype
    interface = {
        "version": 3,
        "shape": buffer.shape,
        # A type string cannot name bfloat16 or a float8, so they go as raw bytes.
        "typestr": dtype.str if dtype.type.__module__ == "numpy" else f"|V{dtype.itemsize}",
        "strides": None,
        "data": (_interop.permanent_address(buffer), buffer.readonly),
        "stream": _interop.handover_stream(buffer),
    }
    if dtype.names is not None:
        interface["descr"] = dtype.descr
    return interface


def _some_gpu(user: Stream | None, otherwise: str = "cuda") -> Device:
    device = _base.innermost_device() if user is None else user.device
    return device if device is not None and device.kind == "cuda" else registry.device(otherwise)


def _place_of(device_type: int, device_id: int, user: Stream | None = None) -> tuple[Device, bool]:
    """The device for DLPack's, and whether it means that device's pinned memory."""
    if device_type == _CPU:
        return registry.device("cpu"), False
    if device_type == _CUDA:
        return registry.device(f"cuda:{device_id}"), False
    if device_type in (_CUDA_HOST, _CUDA_MANAGED):  # every GPU reaches these, and their id need not name one
        return _some_gpu(user, f"cuda:{device_id}"), device_type == _CUDA_HOST
    raise TypeError(f"rtcore has no device for DLPack device type {device_type}")


def _ordering_stream(device: Device, user: Stream | None) -> Stream:
    return user if user is not None and user.device is device else _base.stream_on(device)


def _from_dlpack(source: Any, user: Stream | None, for_copy: bool) -> Any:
    announced = _to_pair(source.__dlpack_device__(), f"{type(source).__name__}.__dlpack_device__()")
    device, pinned = _place_of(*announced, user)
    is_jax = type(source).__module__.partition(".")[0] in ("jax", "jaxlib")
    stream, options = None, {}
    if announced[0] in (_CUDA, _CUDA_MANAGED):
        stream = _ordering_stream(device, user)
        if not stream.capturing:
            # Through `handle`, as the wait of a producer that is capturing pulls the stream into its capture.
            options["stream"] = stream.handle
        elif not is_jax:  # which, given no stream, waits on the host
            options["stream"] = _NO_ORDERING  # a wait for work outside would invalidate the capture
    # A producer orders the stream in the thread's context, and PyTorch's refuses any other device's arrays.
    with Guard(device._push, device._pop):
        try:
            capsule = source.__dlpack__(**options, max_version=_VERSION)
        except TypeError as error:  # a producer from before DLPack 1.0
            reraise_interrupt(error)
            capsule = source.__dlpack__(**options)

    def place_of(device_type: int, device_id: int) -> tuple[Device, bool]:
        if pinned and device_type == _CPU:  # PyTorch's capsules call pinned memory the CPU's
            return device, True
        return _place_of(device_type, device_id, user)

    imported = _interop.import_capsule(capsule, place_of, for_copy)
    if isinstance(imported, Buffer):
        _interop.discount_if_seen(imported, source)
        if is_jax:  # its arrays are immutable, but it sends the capsule that cannot say so
            _interop.freeze(imported)
        if stream is not None:
            _interop.note_ready_on(stream, imported)
    return imported


def _from_cuda_array_interface(source: Any, interface: Any, user: Stream | None) -> Buffer:
    try:
        shape, (pointer, readonly) = tuple(interface["shape"]), interface["data"]
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V" and any(field[0] for field in interface.get("descr") or ()):
            dtype = np.lib.format.descr_to_dtype(interface["descr"])
        strides = None if interface.get("strides") is None else tuple(interface["strides"])
    except (KeyError, IndexError, TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise TypeError(f"{type(source).__name__}.__cuda_array_interface__ is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise ValueError("a masked array cannot be used as a buffer")
    _interop.check_contiguous(shape, strides, dtype.itemsize)
    # Versions before 2 left an empty array's address open, so the driver is not asked about it.
    device, pointer = _some_gpu(user), 0 if 0 in shape else pointer or 0
    place = _interop.locate(device, pointer)
    if place is None and 0 not in shape:
        raise ValueError(f"{type(source).__name__} points to {pointer:#x}, which is not CUDA memory")
    if place is not None and not place[1]:
        device = registry.device(f"cuda:{place[0]}")
    buffer = _interop.wrap(device, pointer, shape, dtype, source, readonly)
    if interface.get("stream") is not None:
        stream = _ordering_stream(device, user)
        _interop.follow_producer(stream, interface["stream"], None if user is None else buffer)
        _interop.note_ready_on(stream, buffer)
    return buffer


def from_dlpack(obj: object) -> Buffer:
    if isinstance(obj, Buffer):
        if obj._on_host:
            obj._settled_array()
        elif obj.device.kind == "cuda":
            _interop.follow_uses(_base.stream_on(obj.device), obj)
        else:
            obj.synchronize()
        return obj.view()
    is_capsule = type(obj).__name__ == "PyCapsule"
    buffer: Buffer = (
        _interop.import_capsule(obj, _place_of, False) if is_capsule else import_array(obj, None, False)
    )
    return buffer


def import_array(source: Any, user: Stream | None, for_copy: bool) -> Any:
    """Another library's array as the argument of an operation on the stream `user`."""
    if hasattr(source, "__dlpack__") and hasattr(source, "__dlpack_device__"):
        imported = _from_dlpack(source, user, for_copy)
    elif (interface := getattr(source, "__cuda_array_interface__", None)) is not None:
        imported = _from_cuda_array_interface(source, interface, user)
    else:
        raise TypeError(
            "expected an array with __dlpack__ and __dlpack_device__, or with __cuda_array_interface__, "
            f"not {type(source).__name__}"
        )
    if for_copy and user is not None and isinstance(imported, Buffer) and imported.device is not user.device:
        imported.synchronize()
    return imported
