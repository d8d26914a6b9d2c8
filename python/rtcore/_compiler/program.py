"""A compiled program: a binary, and what is known about its kernels and variables."""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar

from rtcore._compiler import arch as architectures
from rtcore._compiler import container, descriptions, names
from rtcore._compiler.descriptions import typed
from rtcore._compiler.signature import KernelInfo, VariableInfo
from rtcore._compiler.text import read_bytes
from rtcore._errors import UnsupportedError
from rtcore._native._base import reraise_interrupt

_Info = TypeVar("_Info", KernelInfo, VariableInfo)

UNLISTED = "unlisted"  # a key of `_target`: the names in the binary could not be read
_LISTED_NAMES = 40


class Program:
    """What a compiler made. It is tied to no device: `device.load` makes a module of it.

    Programs come from `Compiler.compile` and `Program.load`, never change, and can be pickled.
    """

    __module__ = "rtcore"
    __slots__ = (
        "__weakref__",
        "_kernel_infos",
        "_ptx",
        "_target",
        "_variable_infos",
        "arch",
        "binary",
        "log",
        "name",
    )

    binary: bytes
    arch: str
    name: str
    log: str
    _kernel_infos: tuple[KernelInfo, ...]
    _variable_infos: tuple[VariableInfo, ...]
    _ptx: str | None  # carried beside the binary
    _target: Mapping[str, str]  # what the binary needs of the machine, beyond `arch`

    def __init__(
        self,
        *,
        binary: bytes,
        arch: str,
        name: str,
        kernels: Iterable[KernelInfo] = (),
        variables: Iterable[VariableInfo] = (),
        log: str = "",
        target: Mapping[str, str] | None = None,
        ptx: str | None = None,
    ) -> None:
        kernels, variables = tuple(kernels), tuple(variables)
        described = all(isinstance(each, KernelInfo) for each in kernels) and all(
            isinstance(each, VariableInfo) for each in variables
        )
        if not (described and isinstance(name, str) and isinstance(log, str) and isinstance(ptx, str | None)):
            raise TypeError("programs come from Compiler.compile and Program.load")
        fields = {
            "binary": binary if type(binary) is bytes else bytes(memoryview(binary)),
            "arch": architectures.checked(arch),
            "name": name,
            "log": log,
            "_kernel_infos": kernels,
            "_variable_infos": variables,
            "_ptx": ptx,
            "_target": MappingProxyType(dict(target or {})),
        }
        for field, value in fields.items():
            object.__setattr__(self, field, value)

    @property
    def kernels(self) -> tuple[str, ...]:
        """The names of the kernels."""
        return tuple(kernel.name for kernel in self._kernel_infos)

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the `__device__` and `__constant__` variables."""
        return tuple(variable.name for variable in self._variable_infos)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program with its signatures. If that fails, a file already there is kept."""
        name = os.fsdecode(path)
        data = self.__getstate__()
        try:
            existing = os.stat(name).st_mode
        except FileNotFoundError:
            existing = None
        if existing is not None and not stat.S_ISREG(existing):
            with open(name, "wb") as pipe:
                pipe.write(data)
            return
        mode = 0o666 if existing is None else stat.S_IMODE(existing)
        try:
            container.write_atomically(os.path.realpath(name), data, mode, sync=True)
        except OSError as error:
            reraise_interrupt(error)
            raise OSError(error.errno, error.strerror, name) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Program":
        """Reads what `save` wrote."""
        name = os.fsdecode(path)
        return cls._from_bytes(read_binary(name), name)

    @classmethod
    def from_triton(cls, compiled: object) -> "Program":
        """Takes over a `CompiledKernel`, with its types and launch settings. The result needs no Triton."""
        from rtcore._compiler import triton

        binary, arch, ptx, kernel = triton.read(compiled)
        return cls(binary=binary, arch=arch, name=kernel.name, kernels=[kernel], ptx=ptx)

    def __repr__(self) -> str:
        return (
            f"<rtcore.Program {self.name!r} for {self.arch}, {len(self.binary)} bytes, "
            f"kernels: {_listing(self.kernels, 8) or 'none'}>"
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Program):
            return NotImplemented
        return self is other or (self.binary == other.binary and self._describe() == other._describe())

    def __hash__(self) -> int:
        return hash((self.name, self.arch, self.binary))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Program cannot be changed")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("A Program cannot be changed")

    def __getstate__(self) -> bytes:
        return container.pack(self._describe(), self.binary)

    def __setstate__(self, state: bytes) -> None:
        program = self._from_bytes(bytes(memoryview(state)), "The pickle")
        for field in self.__slots__:
            if field != "__weakref__":
                object.__setattr__(self, field, getattr(program, field))

    def _kernel(self, name: str) -> KernelInfo:
        hint = " A template is compiled only for the instances listed in kernels=."
        is_template = isinstance(name, str) and ("<" in name or not self._kernel_infos)
        return self._find(name, self._kernel_infos, "kernel", hint if is_template else "")

    def _variable(self, name: str) -> VariableInfo:
        if UNLISTED in self._target and isinstance(name, str) and (symbol := names.variable_symbol(name)):
            return VariableInfo(name, symbol)  # only the driver can say whether it exists
        return self._find(name, self._variable_infos, "variable", "")

    def _with_symbols(self, symbols: Iterable[str]) -> "Program":
        """The same program, with the kernel symbols that the driver found in it."""
        return Program(
            binary=self.binary,
            arch=self.arch,
            name=self.name,
            kernels=names.name_kernels(symbols),
            variables=self._variable_infos,
            log=self.log,
            target=self._target,
            ptx=self._ptx,
        )

    def _find(self, name: str, infos: Sequence[_Info], what: str, hint: str) -> _Info:
        if not isinstance(name, str):
            raise TypeError(f"A {what}'s name must be a string, not {type(name).__name__}")
        found = [info for info in infos if info.name == name]
        if not found:
            wanted = names.comparable(name)
            found = [info for info in infos if wanted in map(names.comparable, _spellings(info))]
        # A linked binary may have another file's static of the same name as a public one.
        found = [info for info in found if not names.has_static_prefix(info.symbol)] or found
        if len(found) == 1:
            return found[0]
        if found:
            alike = len({info.name for info in found}) < len(found)
            choices = _listing([info.symbol if alike else info.name for info in found], _LISTED_NAMES)
            raise KeyError(f"{name} is ambiguous in {self.name}. Ask for one of: {choices}")
        listing = _listing([info.name for info in infos], _LISTED_NAMES)
        contents = f"Its {what}s are: {listing}." if infos else f"It has no {what}s."
        raise KeyError(f"{self.name} has no {what} named {name}. {contents}{hint}")

    def _describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "arch": self.arch,
            "log": self.log,
            "ptx": self._ptx,
            "target": dict(self._target),
            "kernels": [descriptions.describe_kernel(kernel) for kernel in self._kernel_infos],
            "variables": [descriptions.describe_variable(variable) for variable in self._variable_infos],
        }

    @classmethod
    def _from_bytes(cls, data: bytes, origin: str) -> "Program":
        return cls._from_description(*container.unpack(data, origin), origin)

    @classmethod
    def _from_description(cls, description: dict[str, Any], binary: bytes, origin: str) -> "Program":
        try:
            return cls(
                binary=binary,
                arch=description["arch"],
                name=typed(description["name"], str),
                log=typed(description["log"], str),
                ptx=description.get("ptx"),
                target={key: typed(value, str) for key, value in typed(description["target"], dict).items()},
                kernels=map(descriptions.read_kernel, typed(description["kernels"], list)),
                variables=map(descriptions.read_variable, typed(description["variables"], list)),
            )
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            reraise_interrupt(error)
            raise container.damaged(origin, "its description is not that of a program") from None


def read_binary(path: str) -> bytes:
    data = read_bytes(path, container.MAX_BYTES)
    if len(data) > container.MAX_BYTES:
        raise UnsupportedError(
            f"{path} is larger than the limit of {container.MAX_BYTES >> 30} GiB for a program"
        )
    return data


def _spellings(info: KernelInfo | VariableInfo) -> tuple[str, ...]:
    return (info.name, info.symbol, *(info.aliases if isinstance(info, KernelInfo) else ()))


def _listing(items: Sequence[str], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
