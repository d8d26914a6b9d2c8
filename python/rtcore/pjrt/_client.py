"""The public client."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NoReturn, Self

from rtcore._errors import ClosedError
from rtcore._native import _pjrt
from rtcore._native._base import Closing
from rtcore.pjrt import _array, _executable, _options, _programs, _sharing, _validation
from rtcore.pjrt._array import Array
from rtcore.pjrt._device import Device
from rtcore.pjrt._errors import Code, PjrtUnavailableError, make_error
from rtcore.pjrt._executable import Executable
from rtcore.pjrt._plugin import Plugin


class Client(Closing):
    """The devices of a plugin: "cpu", "cuda", the name of another installed one, a path or a `Plugin`.

    `options` go to the plugin, such as `cpu_device_count=4`. Each is a bool, int, float, string or list
    of ints.
    """

    __module__ = "rtcore.pjrt"
    __slots__ = ("__weakref__", "_devices", "_plugin")

    def __init__(self, plugin: str | os.PathLike[str] | Plugin = "cpu", **options: object) -> None:
        values = _options.encode(options)
        self._plugin = plugin if isinstance(plugin, Plugin) else Plugin(plugin)
        _options.warn_of_ignored(options, self._plugin.path.name, self._plugin.api_version)
        self._devices = self._plugin._start_client(values)
        if not self._devices:
            raise make_error(PjrtUnavailableError, Code.NOT_FOUND, f"{self._plugin.path} found no devices.")

    def _open(self) -> tuple[Device, ...]:
        devices = self._devices
        if not devices:
            raise ClosedError("The client is closed.")
        _pjrt.check_usable(devices[0])
        return devices

    @property
    def plugin(self) -> Plugin:
        """The plugin that it runs on."""
        return self._plugin

    @property
    def devices(self) -> list[Device]:
        """The devices that it can address. The first is the default."""
        return list(self._open())

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return not self._devices

    def compile(self, program: _programs.Source, *, num_replicas: int = 1) -> Executable:
        """Compiles StableHLO, as text, bytecode or a `Path`, to run on `num_replicas` devices at once."""
        devices = self._open()
        count = _options.count(num_replicas, "num_replicas", len(devices), ", the client's number of devices")
        code = _programs.read(program)
        _validation.check_contents(code, count)
        if devices[0].platform == "cpu":
            _validation.check_readable(self._plugin.path, code)
        return _executable.build(self._plugin, devices, code, count)

    def load(self, serialized: bytes | bytearray | memoryview | str | os.PathLike[str]) -> Executable:
        """Loads what `Executable.serialize` gave, or a file of it. It is machine code: load only your own."""
        devices = self._open()
        if isinstance(serialized, (str, os.PathLike)):
            serialized = Path(serialized).read_bytes()
        if not isinstance(serialized, (bytes, bytearray, memoryview)):
            raise TypeError(f"load takes bytes or a path, not {type(serialized).__name__}")
        return _executable.load(self._plugin, devices, bytes(serialized))

    def upload(self, array: object, device: Device | None = None) -> Array:
        """Copies a host array, an rtcore buffer or a PJRT array to a device. The source is free on return."""
        return _array.upload(array, self._open()[0]._sibling(device))

    def from_dlpack(self, array: object, device: Device | None = None, *, copy: bool | None = None) -> Array:
        """An array in the memory of an rtcore buffer, a NumPy array or another DLPack producer.

        Work queued on the memory is waited for first. It is copied if the device cannot use it where it is,
        unless `copy` is False; True always copies. Do not write to shared memory while a program reads it.
        """
        return _sharing.from_dlpack(array, self._open(), device, copy)

    def register_custom_call(
        self, name: str, library: str | os.PathLike[str], symbol: str | None = None, *, typed: bool = True
    ) -> None:
        """Makes `symbol` (by default `name`) in a shared library the target of `stablehlo.custom_call @name`.

        It holds for every client of the plugin. See `Plugin.register_custom_call`.
        """
        platform: str | None = self._open()[0].platform
        if _pjrt.has_gpu_extension(self._plugin._table):
            platform = None
        self._plugin.register_custom_call(name, library, symbol, platform=platform, typed=typed)

    def close(self) -> None:
        """Lets go of the devices. They are released with the last array or executable that uses them."""
        self._devices = ()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Client cannot be copied or pickled; make one in each process")

    def __repr__(self) -> str:
        count = len(self._devices)
        state = f"{count} device{'' if count == 1 else 's'}" if count else "closed"
        return f"<rtcore.pjrt.Client of {self._plugin.path.name}, {state}>"
