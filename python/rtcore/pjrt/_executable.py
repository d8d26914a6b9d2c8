"""The public executable, and making one by compiling or loading."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Self

from rtcore._errors import ClosedError
from rtcore._native import _pjrt
from rtcore._native._base import Closing
from rtcore.pjrt import _elements, _programs, _signature, _stored
from rtcore.pjrt._errors import (
    Code,
    PjrtCompileError,
    PjrtError,
    PjrtUnsupportedError,
    advise,
    make_error,
)

if TYPE_CHECKING:
    from rtcore._native._pjrt import Form
    from rtcore.pjrt._array import Array
    from rtcore.pjrt._device import Device
    from rtcore.pjrt._plugin import Plugin


class Executable(_pjrt.Executable, Closing):
    """A compiled program. Call it with arrays, or use `replicated`."""

    __module__ = "rtcore.pjrt"
    __slots__ = ("__weakref__", "_aliases", "_plugin", "_rearrangers")
    _aliases: bool
    _plugin: Plugin
    _rearrangers: dict[tuple[Any, ...], Executable]

    def serialize(self) -> bytes:
        """Bytes for `client.load`, which needs the same plugin and the same kind of device."""
        code = self._compiled.serialize()
        description = {
            "target": _target(self._plugin, self.devices[0]),
            "features": sorted(_processor_features(self.devices[0])),
            "num_replicas": self.num_replicas,
            "parameters": [(form.code, form.shape, form.minor_to_major) for form in self._parameters],
            "results": [(form.code, form.shape, form.minor_to_major) for form in self._results],
            "aliases": self._aliases,
        }
        return _stored.pack(description, code)

    def close(self) -> None:
        """Lets go of the program. Its queued runs and their results stay valid."""
        self._close()
        self._rearrangers = {}

    def _rearrange(self, array: Array, form: Form) -> Array:
        """A copy of an argument, in the layout that the program reads."""
        key = form.code, form.shape, form.minor_to_major, array._form.minor_to_major
        program = self._rearrangers.get(key)
        if program is None:
            program = build(self._plugin, (array.device,), _programs.rearrangement(array._form, form), 1)
            layouts = program._results[0].minor_to_major, program._parameters[0].minor_to_major
            if layouts != key[2:]:
                message = f"The plugin cannot change a {form} argument from layout {key[3]} to {key[2]}."
                raise make_error(PjrtUnsupportedError, Code.UNIMPLEMENTED, message)
            self._rearrangers[key] = program
        return program(array, device=array.device)[0]

    def __enter__(self) -> Self:
        if self.closed:
            raise ClosedError("The executable is closed.")
        return self

    def __repr__(self) -> str:
        takes, gives = (", ".join(map(str, forms)) for forms in (self._parameters, self._results))
        replicas = f", {self.num_replicas} replicas" if self.num_replicas > 1 else ""
        return f"<rtcore.pjrt.Executable ({takes}) -> ({gives}){replicas}{', closed' if self.closed else ''}>"


def _assemble(
    plugin: Plugin,
    devices: tuple[Device, ...],
    compiled: _pjrt.Compiled,
    signature: _signature.Signature,
    num_replicas: int,
) -> Executable:
    replicas = devices[:1] if num_replicas == 1 else compiled.placement(devices)
    # The plugin writes as many handles as it likes into the room that these counts make.
    if (compiled.num_outputs(), len(replicas)) != (len(signature.results), num_replicas):
        raise make_error(
            PjrtUnsupportedError,
            Code.UNIMPLEMENTED,
            f"The plugin made a program with {compiled.num_outputs()} results on {len(replicas)} devices, "
            f"not {len(signature.results)} on {num_replicas}.",
        )
    executable = Executable.__new__(Executable)
    executable._attach(compiled, replicas, *signature)
    executable._plugin, executable._aliases, executable._rearrangers = plugin, signature.aliases, {}
    return executable


def build(plugin: Plugin, devices: tuple[Device, ...], code: bytes, num_replicas: int) -> Executable:
    try:
        compiled = _pjrt.compile(devices[0], code, _programs.options(num_replicas))
    except PjrtCompileError as error:
        advise(error, _programs.advice(code, error.log, plugin.attributes))
        raise
    optimized = "", bytearray()
    with contextlib.suppress(PjrtUnsupportedError):
        optimized = compiled.optimized_program()
    signature = _signature.from_hlo(*optimized)
    if signature is None and not code.startswith(_programs.BYTECODE_MAGIC):
        signature = _signature.from_text(code.decode("utf-8", "replace"))
    if signature is None:
        raise make_error(
            PjrtUnsupportedError,
            Code.UNIMPLEMENTED,
            "This plugin does not say what a program takes, so its arguments could not be checked. "
            "Pass the program as text, with a `func.func @main` in default layouts.",
        )
    return _assemble(plugin, devices, compiled, signature, num_replicas)


def _target(plugin: Plugin, device: Device) -> str:
    """Only the build of a plugin that wrote an executable may read it. No version number is that exact."""
    major, minor = plugin.api_version
    return (
        f"{device.kind} ({device._platform_version()}) with a plugin of API {major}.{minor} "
        f"and {plugin._size} bytes"
    )


def _processor_features(device: Device) -> frozenset[str]:
    from rtcore._compiler.host import machine

    return machine.features() if device.platform == "cpu" else frozenset()


def load(plugin: Plugin, devices: tuple[Device, ...], data: bytes) -> Executable:
    description, code = _stored.unpack(data)
    target, num_replicas = _target(plugin, devices[0]), description["num_replicas"]
    cause = None
    if description["target"] != target:
        cause = f"{description['target']}, and this is {target}"
    elif missing := set(description["features"]) - _processor_features(devices[0]):
        cause = f"a processor with {', '.join(sorted(missing))}, which this one lacks"
    if cause is not None:
        message = f"The executable was compiled for {cause}. Compile the program again."
        raise make_error(PjrtError, Code.FAILED_PRECONDITION, message)
    if num_replicas > len(devices):
        raise ValueError(
            f"the executable has {num_replicas} replicas, but the client has {len(devices)} devices"
        )
    parameters, results = (
        tuple(
            _elements.form(_elements.BY_PJRT[element], tuple(shape), tuple(order))
            for element, shape, order in description[part]
        )
        for part in ("parameters", "results")
    )
    signature = _signature.Signature(parameters, results, description["aliases"])
    return _assemble(plugin, devices, _pjrt.deserialize(devices[0], code), signature, num_replicas)
