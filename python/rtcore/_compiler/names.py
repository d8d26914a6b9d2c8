"""C++ names: from a binary's symbols to what a user types."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from rtcore._compiler.signature import KernelInfo, VariableInfo

# Scopes that the compiler adds, and that source does not spell.
_HIDDEN_SCOPE = re.compile(r"\(anonymous namespace\)::|\b_INTERNAL_\w+::|\[abi:\w+\]")
# With -rdc, a static symbol is __nv_static_N_FILE_NAME, where FILE has N characters and begins with a hash.
_STATIC_PREFIX = re.compile(r"__nv_static_(\d{1,4})_(?=_[0-9a-f]{8}_)")
_SPARE_SPACE = re.compile(r"(?<=\W) | (?=\W)")
LIBRARY_SCOPES = ("cuda::", "thrust::", "cub::", "cooperative_groups::", "std::", "nv::", "at::", "c10::")
_VARIABLE_NAME = re.compile(r"(?:(?!__)\w+::)*(?!__)\w+(?:<.*>)?")


@functools.cache
def _demangler() -> Callable[[bytes], bytes | None]:
    import ctypes

    function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    function.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p]
    function.restype = ctypes.c_void_p
    free = ctypes.CDLL(None).free
    free.argtypes = [ctypes.c_void_p]
    free.restype = None

    def call(symbol: bytes) -> bytes | None:
        address = function(symbol, None, None, None)
        if not address:
            return None
        text = ctypes.string_at(address)
        free(address)
        return text

    return call


def has_static_prefix(symbol: str) -> bool:
    return _STATIC_PREFIX.match(symbol) is not None


def demangle(symbol: str) -> str:
    """A C name, or one that the C++ runtime cannot read, comes back as it is."""
    if prefix := _STATIC_PREFIX.match(symbol):
        symbol = symbol[prefix.end() + int(prefix[1]) + 1 :] or symbol
    if not symbol.startswith("_Z") or not symbol.isascii():
        return symbol
    text = _demangler()(symbol.encode())
    return _HIDDEN_SCOPE.sub("", text.decode(errors="replace")) if text else symbol


def split_function(symbol: str) -> tuple[str, str | None]:
    """Gives a function's qualified name, and its parameter list in brackets where the symbol has one."""
    text = demangle(symbol)
    if not text.endswith(")"):
        return text, None
    start = _matching_bracket(text, len(text) - 1, "(", ")")
    name = text[:start]
    # A template's symbol carries its return type, which may be any spelling of void.
    arguments = _matching_bracket(name, len(name) - 1, "<", ">") if name.endswith(">") else len(name)
    return name[name.rfind(" ", 0, arguments) + 1 :], text[start:]


def _matching_bracket(text: str, closing: int, left: str, right: str) -> int:
    depth = 0
    for index in range(closing, -1, -1):
        depth += (text[index] == right) - (text[index] == left)
        if depth == 0:
            return index
    return 0


def comparable(name: str) -> str:
    """One spelling for names that differ only in white space."""
    return _SPARE_SPACE.sub("", " ".join(name.split())).removeprefix("::")


def variable_symbol(name: str) -> str | None:
    """The symbol of a variable with external linkage that is not a template."""
    parts = comparable(name).split("::")
    if not all(part.isascii() and part.isidentifier() for part in parts):
        return None
    return parts[0] if len(parts) == 1 else f"_ZN{''.join(f'{len(part)}{part}' for part in parts)}E"


def name_kernels(symbols: Iterable[str], asked: Mapping[str, str] | None = None) -> list[KernelInfo]:
    """Names each kernel, without parameters. `asked` maps the user's own spellings to their symbols."""
    parts = {symbol: split_function(symbol) for symbol in symbols}
    counts = Counter(name for name, _ in parts.values())
    kernels = []
    for symbol, (name, parameters) in parts.items():
        full = name + (parameters or "")
        spellings = [spelling for spelling, target in (asked or {}).items() if target == symbol]
        spellings += [full, name] if counts[name] > 1 else [name, full]
        first, *others = dict.fromkeys(spellings)
        kernels.append(KernelInfo(first, symbol, None, tuple(others)))
    return kernels


def name_variables(symbols: Iterable[str]) -> list[VariableInfo]:
    """Leaves out what is not the user's: string literals, tables, function statics, library objects."""
    named = (VariableInfo(demangle(symbol), symbol) for symbol in dict.fromkeys(symbols))
    return [
        variable
        for variable in named
        if _VARIABLE_NAME.fullmatch(variable.name) and not variable.name.startswith(LIBRARY_SCOPES)
    ]
