"""Loading a plugin, once for each process, and registering custom calls with it."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import Any, NoReturn, Self

from rtcore._native import _base, _pjrt
from rtcore._native._base import reraise_interrupt
from rtcore.pjrt import _discovery, _environment, _libraries, _options
from rtcore.pjrt._device import Device
from rtcore.pjrt._errors import (
    Code,
    PjrtError,
    PjrtUnavailableError,
    PjrtUnsupportedError,
    make_error,
    translate,
)

OLDEST_MINOR = 70

_lock = threading.RLock()
_loaded: dict[int, Plugin] = {}


def _check_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError(f"{what} must not be empty or hold a null character")
    return name


class Plugin:
    """A PJRT plugin: "cpu", "cuda", the name of another installed one, or the path of its library.

    Loading needs no device. There is one object for each library, and it is never unloaded.
    """

    __module__ = "rtcore.pjrt"
    __slots__ = ("_attributes", "_custom_calls", "_had_client", "_path", "_size", "_table")
    _attributes: dict[str, Any]
    _custom_calls: dict[tuple[str | None, str, bool], int]
    _had_client: bool
    _path: Path
    _size: int
    _table: _pjrt.Table

    def __new__(cls, plugin: str | os.PathLike[str] = "cpu") -> Self:
        _base.check_usable()
        path = _discovery.locate(plugin)
        with _lock, _environment.for_loading():
            try:
                entry = _libraries.function_address(path, "GetPjrtApi")
                table = _pjrt.Table(entry, translate)
            except (OSError, ValueError) as cause:
                reraise_interrupt(cause)
                code = Code.INVALID_ARGUMENT if os.path.exists(path) else Code.NOT_FOUND
                raise make_error(
                    PjrtUnavailableError, code, f"{path} is not a PJRT plugin: {cause}."
                ) from None
            if entry not in _loaded:
                _loaded[entry] = super().__new__(cls)._start(table, Path(path).absolute())
            return _loaded[entry]  # type: ignore[return-value]

    def _start(self, table: _pjrt.Table, path: Path) -> Self:
        major, minor = table.version
        if major != _pjrt.API_MAJOR or minor < OLDEST_MINOR:
            raise make_error(
                PjrtUnavailableError,
                Code.FAILED_PRECONDITION,
                f"{path} has PJRT API version {major}.{minor}, and rtcore needs "
                f"{_pjrt.API_MAJOR}.{OLDEST_MINOR} or a later minor version. "
                f"Upgrade {'rtcore' if major > _pjrt.API_MAJOR else 'the plugin'}.",
            )
        table.initialize()
        self._table, self._path, self._custom_calls, self._attributes = table, path, {}, {}
        self._size, self._had_client = path.stat().st_size, False
        with contextlib.suppress(PjrtUnsupportedError):
            self._attributes = table.attributes()
        return self

    def _start_client(self, options: dict[bytes, _options.Value]) -> tuple[Device, ...]:
        if self._path.name == "xla_cuda_plugin.so":
            # It would take three quarters of a GPU that rtcore's own buffers share.
            options = {b"preallocate": False} | options
        if self._had_client:
            return _pjrt.create(self._table, options, Device)
        with _lock, _environment.for_first_client(self._path):
            devices = _pjrt.create(self._table, options, Device)
        self._had_client = True
        return devices

    @property
    def path(self) -> Path:
        """The plugin's library."""
        return self._path

    @property
    def api_version(self) -> tuple[int, int]:
        """The major and minor version of the PJRT C API that it was built for."""
        return self._table.version

    @property
    def attributes(self) -> dict[str, Any]:
        """What it says of itself, such as `stablehlo_current_version`."""
        return dict(self._attributes)

    def register_custom_call(
        self,
        name: str,
        library: str | os.PathLike[str],
        symbol: str | None = None,
        *,
        platform: str | None = None,
        typed: bool = True,
    ) -> None:
        """Makes `symbol` (by default `name`) the target of `stablehlo.custom_call @name`, for all clients.

        It goes through the plugin's GPU custom-call extension if it has one, else through its FFI
        extension for "cpu". Naming a `platform` picks the FFI extension. The function is an XLA FFI handler,
        or with `typed=False` has XLA's older signature, which only the GPU extension takes.
        """
        _base.check_usable()
        _check_name(name, "name")
        symbol = name if symbol is None else _check_name(symbol, "symbol")
        path = os.fsdecode(library)
        platform = self._ffi_platform(platform, typed)
        try:
            function = _libraries.function_address(path, symbol)
        except OSError as cause:
            reraise_interrupt(cause)
            message = f"Cannot register the custom call {name!r} from {path}: {cause}."
            raise make_error(PjrtError, Code.NOT_FOUND, message) from None
        with _lock:
            key = platform, name, bool(typed)
            if key not in self._custom_calls:
                self._register(name, function, platform, typed)
                self._custom_calls[key] = function
            elif self._custom_calls[key] != function:
                message = f"The custom call {name!r} is already registered with another function. Rename one."
                raise make_error(PjrtError, Code.ALREADY_EXISTS, message)

    def _ffi_platform(self, platform: str | None, typed: bool) -> str | None:
        """The platform to name to the FFI extension, or None for the GPU extension."""
        if platform is None and _pjrt.has_gpu_extension(self._table):
            return None
        if not typed:
            message = "Only a GPU plugin takes an untyped custom call. Write it as an XLA FFI handler."
            raise make_error(PjrtUnsupportedError, Code.UNIMPLEMENTED, message)
        if not _pjrt.has_ffi_extension(self._table):
            message = f"{self._path} has no extension for custom calls that rtcore can use."
            raise make_error(PjrtUnsupportedError, Code.UNIMPLEMENTED, message)
        return "cpu" if platform is None else _check_name(platform, "platform")

    def _register(self, name: str, function: int, platform: str | None, typed: bool) -> None:
        request = self._table, name.encode(), function, None if platform is None else platform.encode()
        _pjrt.register(*request, typed)
        reason, version = _pjrt.refusal(*request) if typed else (None, None)
        if reason is None or version is None:
            return
        message = f"The plugin refused the custom call {name!r}: {reason}"
        if reason.startswith("Duplicate"):
            raise make_error(PjrtError, Code.ALREADY_EXISTS, f"{message}\nGive it another name.")
        advice = f"Build it with the headers of a jaxlib whose XLA FFI version is {version[0]}.{version[1]}."
        raise make_error(PjrtError, Code.FAILED_PRECONDITION, f"{message}\n{advice}")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plugin cannot be copied or pickled; pass its path instead")

    def __repr__(self) -> str:
        return "<rtcore.pjrt.Plugin {}, API {}.{}>".format(self._path.name, *self.api_version)
