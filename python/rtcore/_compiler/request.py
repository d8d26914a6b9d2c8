"""What the user asked to have compiled, checked and decoded."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from rtcore._compiler.options import normalize
from rtcore._compiler.text import decode, read_source

Text = str | bytes
PathLike = os.PathLike[str]

FRONTENDS = ("auto", "nvrtc", "nvcc")
MAX_NAME_LENGTH = 16384
_SOURCE_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp")


@dataclass(frozen=True)
class Request:
    text: str  # decoded, with "\n" line ends and no byte order mark
    name: str  # the module's name
    filename: str  # what diagnostics and __FILE__ call the source
    arch: str
    directory: str | None = None  # where a source file lies; quoted includes are sought there first
    headers: Mapping[str, str] = field(default_factory=dict)  # name to decoded text
    include_dirs: tuple[str, ...] = ()  # absolute; those given as -I options are among them
    options: tuple[str, ...] = ()  # NVRTC's, one word each: "-DN=4", "-UN", "--use_fast_math"
    instances: tuple[str, ...] = ()  # template instances, such as "axpy<float>"
    frontend: str = "auto"  # one of FRONTENDS


def make_request(
    source: Text | PathLike,
    arch: str,
    *,
    name: str | None = None,
    kernels: Iterable[str] = (),
    headers: Mapping[str, Text | PathLike] | None = None,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | PathLike] = (),
    frontend: str = "auto",
) -> Request:
    if _check_line(frontend, "frontend") not in FRONTENDS:
        raise ValueError(f'frontend must be "auto", "nvrtc" or "nvcc", not {frontend!r}')
    if name is not None:
        _check_line(name, "name")
    directory = None
    if isinstance(source, os.PathLike):
        filename = os.fsdecode(source)
        directory = os.path.dirname(_absolute(filename))
        name = name or os.path.splitext(os.path.basename(filename))[0]
        text = read_source(filename)
    elif isinstance(source, str | bytes):
        name = name or "module"
        filename = name if name.endswith(_SOURCE_SUFFIXES) else name + ".cu"
        text = decode(source, filename)
        if text.endswith(_SOURCE_SUFFIXES) and not any(mark in text for mark in "\n;{#") and "//" not in text:
            raise TypeError(f"A string is taken as source text. For the file, pass pathlib.Path({text!r}).")
    else:
        raise TypeError(f"source must be text or a pathlib.Path, not {type(source).__name__}")

    words, option_dirs = normalize(_lines(options, "options"))
    folders = [*map(_folder, _sequence(include_dirs, "include_dirs")), *option_dirs]
    instances = (instance.strip().removeprefix("&") for instance in _lines(kernels, "kernels"))
    return Request(
        text=text,
        name=name,
        filename=filename,
        arch=arch,
        directory=directory,
        headers=_headers(headers),
        include_dirs=tuple(dict.fromkeys(map(_absolute, folders))),
        options=words,
        instances=tuple(dict.fromkeys(filter(None, instances))),
        frontend=frontend,
    )


def _absolute(path: str) -> str:
    # abspath() drops "link/..", which need not be the folder that the link lies in.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def _folder(folder: object) -> str:
    path = os.fsdecode(folder) if isinstance(folder, os.PathLike) else folder
    return _check_line(path, "Each of include_dirs") or "."


def _sequence(values: object, what: str) -> list[object]:
    if isinstance(values, str | bytes | os.PathLike):
        raise TypeError(f"{what} must be a list: write {what}=[{values!r}]")
    if not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, not {type(values).__name__}")
    return list(values)


def _lines(values: object, what: str) -> list[str]:
    return [_check_line(value, f"Each of {what}") for value in _sequence(values, what)]


def _check_line(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if len(value) > MAX_NAME_LENGTH:
        raise ValueError(f"{what} may have at most {MAX_NAME_LENGTH} characters, not {len(value)}")
    if any(character in value for character in "\0\r\n"):
        raise ValueError(f"{what} must be one line with no NUL character, not {value!r}")
    return value


def _headers(headers: object) -> dict[str, str]:
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must map names to text, not be a {type(headers).__name__}")
    decoded = {}
    for name, content in headers.items():
        if not _check_line(name, "A header's name") or '"' in name:
            raise ValueError(f"No #include can name the header {name!r}")
        if isinstance(content, os.PathLike):
            text = read_source(os.fsdecode(content))
        elif isinstance(content, str | bytes):
            text = decode(content, name)
        else:
            raise TypeError(
                f"The header {name!r} must be text or a pathlib.Path, not {type(content).__name__}"
            )
        decoded[os.path.normpath(name)] = text
    return decoded
