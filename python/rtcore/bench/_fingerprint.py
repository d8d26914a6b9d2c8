"""A digest of a function and of what it refers to, which changes when its behaviour is likely to."""

import functools
import hashlib
import os
import sysconfig
import types
from collections.abc import Iterator, Mapping

import numpy as np

import rtcore as rt
from rtcore._native._base import suppress

_MAX_DEPTH = 12
_MAX_PATH = 1024
_PLAIN = (type(None), bool, int, float, complex, bytes, range, np.generic, np.dtype)


def fingerprint(*things: object) -> str:
    digest = hashlib.sha256()
    for part in _Walk().parts(things, 0):
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()


class _Walk:
    """Follows constants, defaults, closures and globals, and the files that strings among them name."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._folders = {os.curdir}
        self._names: set[str] = set()
        self._installed = tuple(sysconfig.get_path(key) + os.sep for key in ("stdlib", "purelib", "platlib"))

    def parts(self, thing: object, depth: int) -> Iterator[str]:
        yield type(thing).__qualname__
        if isinstance(thing, _PLAIN):
            yield repr(thing)
        elif isinstance(thing, str | os.PathLike):
            yield from self._text_and_file(os.fsdecode(thing))
        elif depth < _MAX_DEPTH and id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            for child in self._children(thing):
                yield from self.parts(child, depth + 1)

    def _text_and_file(self, text: str) -> Iterator[str]:
        yield text
        for folder in sorted(self._folders) if len(text) < _MAX_PATH else ():
            with suppress(OSError, ValueError):
                if os.path.isfile(path := os.path.join(folder, text)):
                    status = os.stat(path)
                    yield f"{status.st_size} {status.st_mtime_ns}"

    def _children(self, thing: object) -> list[object]:
        if isinstance(thing, rt.Kernel):
            return [thing.name, None if thing.closed or thing.module.closed else thing.module]
        if isinstance(thing, rt.Module | rt.Program):
            return [hashlib.sha256(thing.binary).hexdigest()]
        if isinstance(thing, set | frozenset):
            return [*sorted(map(repr, thing))]
        if isinstance(thing, list | tuple):
            return list(thing)
        if isinstance(thing, Mapping):
            return list(thing.items())
        if isinstance(thing, functools.partial):
            return [thing.func, thing.args, thing.keywords]
        if isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        if isinstance(thing, types.CodeType):
            return [thing.co_code, thing.co_names, thing.co_consts]
        if isinstance(thing, types.FunctionType):
            return self._of_function(thing)
        if isinstance(thing, types.ModuleType):
            members = vars(thing)
            if str(members.get("__file__") or self._installed[0]).startswith(self._installed):
                return [thing.__name__, members.get("__file__"), members.get("__version__")]
            return [members[name] for name in sorted(self._names) if name in members]
        if isinstance(thing, type):
            return [thing.__qualname__]
        if hasattr(type(thing), "__dlpack__"):
            return [str(getattr(thing, name, "")) for name in ("shape", "dtype")]
        return list(getattr(thing, "__dict__", {}).items())

    def _of_function(self, function: types.FunctionType) -> list[object]:
        code = function.__code__
        children: list[object] = [code, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                children.append(cell.cell_contents)
        if code.co_filename.startswith(self._installed):
            return [*children, code.co_filename]  # whose time changes with an upgrade
        self._folders.add(os.path.dirname(code.co_filename))
        names = sorted(_names_in(code) - {"__file__"})
        self._names.update(names)
        return children + [function.__globals__[name] for name in names if name in function.__globals__]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
