"""The public device."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from rtcore import _shortage
from rtcore._core import backends, dispatchers, status
from rtcore._core.allocators import PoolAllocator
from rtcore._core.buffer import Buffer, copy, from_dlpack
from rtcore._core.module import Module
from rtcore._core.stream import DefaultStream, Stream
from rtcore._errors import Error, UnsupportedError
from rtcore._native import _base, _interop, _memory, _rt
from rtcore._native._base import reraise_interrupt

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from rtcore._compiler.compiler import Compiler
    from rtcore._compiler.program import Program

_SCHEDULES = {"auto": 0, "spin": 1, "yield": 2, "blocking": 4}
_PINNED_BLOCK_SIZE = 2 << 20
_PINNED_MAX_IDLE = 256 << 20
_LEGACY_STREAM, _PER_THREAD_STREAM, _LOWEST_HANDLE = 1, 2, 4096
# The statuses with which a driver blames the program. Any other keeps its own message.
_IMAGE_ERRORS = {200, *range(209, 226), *range(300, 304), status.NOT_FOUND}


class DeviceAttributes(NamedTuple):
    """What a device is and can do. Sizes are in bytes."""

    name: str
    compute_version: tuple[int, int]
    max_threads_per_block: int
    warp_size: int
    max_shared_memory_per_block: int
    clock_rate_khz: int
    multiprocessor_count: int
    alignment: int
    l2_cache_size: int
    total_memory: int


class Device(_rt.Device, _base.DeviceContext):
    """A GPU or the CPU. Get one from `rt.device()`."""

    __module__ = "rtcore"
    __slots__ = ("__weakref__", "_arch", "_attributes", "_compiler", "_dispatcher")

    _arch: str
    _attributes: DeviceAttributes
    _compiler: Compiler | None
    _dispatcher: dispatchers.ThreadDispatcher | None

    def __new__(cls, *arguments: object, **options: object) -> Self:
        raise TypeError("devices come from rt.device()")

    def _set_up(self) -> None:
        """Follows `_open`. It can be repeated after a signal handler has cut it short."""
        info = self._describe()
        info["name"] = info["name"].decode(errors="replace")
        info["compute_version"] = (info["compute_major"], info["compute_minor"])
        self._attributes = DeviceAttributes(*(info[field] for field in DeviceAttributes._fields))
        self._arch = info["arch"].decode(errors="replace")
        self._compiler = self._dispatcher = None
        if self._default_stream is None:
            inline = dispatchers.InlineDispatcher() if self._is_host else None
            self._default_stream = self._stream(DefaultStream, 0, inline, None, self._is_host, True)
        if not isinstance(self.pinned_allocator, PoolAllocator):
            self.pinned_allocator = PoolAllocator(
                self.pinned_allocator,
                limit=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2,
                block_size=_PINNED_BLOCK_SIZE,
                max_idle=_PINNED_MAX_IDLE,
            )

    @property
    def attributes(self) -> DeviceAttributes:
        """Its name and limits."""
        return self._attributes

    @property
    def default_stream(self) -> Stream:
        """A stream that always exists. It is not CUDA's legacy stream; on the CPU it runs work inline."""
        stream: Stream = self._default_stream
        return stream

    @property
    def schedule(self) -> str:
        """How waits idle: "auto", "spin", "yield" or "blocking"."""
        return next((name for name, flag in _SCHEDULES.items() if flag == self._schedule), "auto")

    @schedule.setter
    def schedule(self, schedule: str) -> None:
        if not isinstance(schedule, str):
            raise TypeError(f"schedule must be a string, not {type(schedule).__name__}")
        if schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(_SCHEDULES)}, not {schedule!r}")
        self._schedule = _SCHEDULES[schedule]

    def stream(self, *, priority: int = 0, dispatcher: dispatchers.Dispatcher | None = None) -> Stream:
        """A new stream. A lower priority number goes first, clamped to what the device has."""
        if not self._is_host:
            if dispatcher is not None:
                raise UnsupportedError(f"Dispatchers run CPU streams. Leave it out for {self}.")
            return self._stream(Stream, priority, None, None, False, False)
        if dispatcher is None:
            if self._dispatcher is None or self._dispatcher.closed:
                self._dispatcher = dispatchers.ThreadDispatcher()
            dispatcher = self._dispatcher
        executor = dispatchers.executor_for(dispatcher)
        inline = isinstance(dispatcher, dispatchers.InlineDispatcher)
        return self._stream(Stream, priority, dispatcher, executor, inline, False)

    def wrap_stream(self, handle_or_object: Any) -> Stream:
        """Borrows a stream, by its handle or `__cuda_stream__`. It must last until the result is closed."""
        lender = handle = handle_or_object
        if isinstance(lender, Stream):
            handle = lender.handle
        elif hasattr(lender, "__cuda_stream__"):
            protocol = lender.__cuda_stream__
            version, handle = protocol() if callable(protocol) else protocol
            if version != 0:
                raise TypeError(f"__cuda_stream__ has version {version!r}; rtcore knows version 0")
        if isinstance(handle, bool) or not hasattr(handle, "__index__"):
            raise TypeError(f"wrap_stream takes an int or __cuda_stream__, not {type(handle).__name__}")
        handle = operator.index(handle) or _LEGACY_STREAM
        if handle == _PER_THREAD_STREAM:
            raise ValueError("the per-thread default stream cannot be wrapped: it differs on each thread")
        if not (handle == _LEGACY_STREAM or _LOWEST_HANDLE <= handle < 2**64):
            raise ValueError(f"{handle} is not the handle of a stream")
        if isinstance(lender, Stream) and lender.device is not self:
            raise ValueError(f"a stream of {lender.device} is not a stream of {self}")
        return self._wrap_stream(handle, lender)

    def wrap(
        self,
        ptr: int,
        shape: int | Iterable[int],
        dtype: DTypeLike,
        *,
        owner: object = None,
        readonly: bool = False,
    ) -> Buffer:
        """Memory at an address as a buffer. `owner` is kept until no buffer, graph or work uses it."""
        return _interop.wrap(self, ptr, shape, dtype, owner, readonly)

    def zeros(self, shape: int | Iterable[int], dtype: DTypeLike = "uint8", **options: Any) -> Buffer:
        """Like `empty`, with every byte zero. It waits on the current stream."""
        stream = _base.blocking_stream(self)
        buffer = self.empty(shape, dtype, **options)
        stream.fill(buffer.view(np.uint8), 0)
        stream.synchronize()
        return buffer

    def upload(self, array: object, dtype: DTypeLike | None = None, **options: Any) -> Buffer:
        """A new buffer with an array's shape and values. It takes `empty`'s options, and waits.

        With a `dtype`, the values are converted on the host, by the rules of `Stream.fill`.
        """
        array = _interop.Importer().operand(array, False)
        if dtype is not None:
            from rtcore._core.conversion import converted

            array = converted(array, _memory.as_dtype(dtype))
        source = array.view() if isinstance(array, Buffer) else _rt.as_array(array)
        _base.blocking_stream(self)
        dtype = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
        buffer = self.empty(source.shape, dtype, **options)
        copy(buffer, source)
        return buffer

    def pin(self, array: object) -> Buffer:
        """Page-locks existing host memory, and gives it as a buffer. It is unpinned once nothing uses it."""
        from rtcore._core.conversion import host_view

        return _interop.pin(self, host_view(array))

    def pointers(self, buffers: Iterable[object]) -> Buffer:
        """A read-only table of the addresses of buffers or tensors, with 0 for `None`. It owns them."""
        if not isinstance(buffers, Iterable) or hasattr(buffers, "dtype"):
            raise TypeError(f"pointers takes a list of buffers, not {type(buffers).__name__}")
        return _rt.make_table(self, buffers, self.upload)

    def tensor_map(
        self,
        buffer: object,
        box: int | Sequence[int],
        *,
        swizzle: int | None = None,
        interleave: int | None = None,
        element_strides: int | Sequence[int] | None = None,
        l2_promotion: int | None = None,
        fill_nan: bool = False,
    ) -> _rt.TensorMap:
        """A tiled descriptor for a `CUtensorMap` parameter. `box` is in the buffer's own axis order."""
        from rtcore._core import tensor_map

        _rt.require_tensor_maps(self)
        mapped = buffer if isinstance(buffer, Buffer) else from_dlpack(buffer)
        if mapped.device is not self:
            raise TypeError(f"a tensor map for {self} cannot describe memory of {mapped.device}")
        describe = partial(
            tensor_map.describe,
            box=box,
            swizzle=swizzle,
            interleave=interleave,
            element_strides=element_strides,
            l2_promotion=l2_promotion,
            fill_nan=fill_nan,
        )
        return _rt.encode_tensor_map(mapped, describe)

    @property
    def compiler(self) -> Compiler:
        """The compiler that `compile` uses, set to this device's architecture at first."""
        if self._compiler is None:
            compiler = _shortage.import_late("rtcore._compiler.compiler", "The compiler")
            try:
                self._compiler = compiler.Compiler(self._arch)
            except ValueError as error:
                reraise_interrupt(error)
                raise UnsupportedError(f"rtcore has no compiler for {self} ({self._arch!r}).") from None
        return self._compiler

    def compile(
        self,
        source: str | bytes | os.PathLike[str],
        *,
        name: str | None = None,
        kernels: Iterable[str] = (),
        headers: Mapping[str, str | bytes | os.PathLike[str]] | None = None,
        options: Iterable[str] = (),
        include_dirs: Iterable[str | os.PathLike[str]] = (),
        frontend: str = "auto",
    ) -> Module:
        """Compiles CUDA C++, as text or a `Path`, and loads it. See `Compiler.compile`."""
        program = self.compiler.compile(
            source,
            name=name,
            kernels=kernels,
            headers=headers,
            options=options,
            include_dirs=include_dirs,
            frontend=frontend,
        )
        return self.load(program)

    def load(self, program: Program | str | os.PathLike[str] | bytes) -> Module:
        """Loads a program, or a saved program, cubin, fatbin or PTX from a file or from bytes."""
        _shortage.import_late("rtcore._compiler.loading", "The loader")
        from rtcore._compiler import loading

        loaded = loading.read_program(program, self._arch)
        try:
            module = self._load(loaded, loaded.binary)
        except Error as error:
            log = getattr(error, "log", "")
            if self.kind == "cuda" and error.name and error.code in _IMAGE_ERRORS and not error.fatal:
                error.args = (loading.explain_load_error(loaded, error.name, backends.driver_version(), log),)
            elif log:
                error.args = (f"{error}\n{log}",)
            raise
        if not loaded.kernels and not self._is_host:
            module._describe_as(loaded._with_symbols(module._symbols()))
        return module

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"<rtcore.Device {self} {self._attributes.name!r}>"
