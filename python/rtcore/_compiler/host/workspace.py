"""Lays out a request's source and headers in a folder, for the host's preprocessor."""

import os
import re
from collections.abc import Iterable

from rtcore._compiler import nvrtc, toolkit
from rtcore._compiler.analysis import Analysis
from rtcore._compiler.host.rewrite import unescape
from rtcore._compiler.includes import Includes
from rtcore._compiler.options import PRE_INCLUDE, split_macros
from rtcore._compiler.request import Request
from rtcore._compiler.shims import IMPLICIT_HEADER, SHIMS
from rtcore._compiler.text import encode

MAIN = "main.cpp"
# In the preprocessor's output, the user's part lies between these two.
USER_START, USER_END = "struct rtcore_user_start;", "struct rtcore_user_end;"

_INCLUDE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")
_QUOTED_INCLUDE = re.compile(r'(include\b(?:[\s(]|\\\n|/\*.*?\*/)*)"([^"\n]+)"')
_UNPRINTABLE = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_ESCAPED_MARKER = re.compile(r'^(# \d+ )"(?=.*\\)((?:\\.|[^"\\\n])*)"', re.M)
_TARGET_ARCH = re.compile(r"^\.target sm_(\d+)", re.M)
# The prelude has what these declare.
_BUILT_IN_HEADERS = (
    "builtin_types.h",
    "cuda_runtime_api.h",
    "device_atomic_functions.h",
    "device_functions.h",
    "device_types.h",
    "math_functions.h",
    "vector_functions.h",
    "vector_types.h",
)
_PLAIN_TOOLKIT_HEADERS = ("cuComplex.h", "math_constants.h")


def lay_out(
    folder: str, request: Request, includes: Includes, analysis: Analysis, prologue: str, epilogue: str
) -> list[str]:
    """Writes MAIN and what it includes. Returns the preprocessor's arguments for finding them."""
    # Headers are numbered, since their names may be absolute or lead out of the folder.
    files = {name: f"header{number}.h" for number, name in enumerate(includes.headers)}

    def relocate(text: str) -> str:
        return _QUOTED_INCLUDE.sub(lambda match: f'{match[1]}"{files.get(match[2], match[2])}"', text)

    def write_source(file: str, name: str, text: str) -> None:
        write(os.path.join(folder, file), f"#line 1 {quote(name)}\n{relocate(text)}\n\n")

    write_source("source.cu", request.filename, includes.text)
    for name, text in includes.headers.items():
        write_source(files[name], name, text)

    by_name = {
        **dict.fromkeys(_BUILT_IN_HEADERS, ""),
        **dict(_toolkit_headers()),
        **SHIMS,
        # An #include whose name comes from a macro could not be relocated.
        **{name: f"#include <../{files[name]}>\n" for name in request.headers},
    }
    for name, text in by_name.items():
        if not os.path.isabs(name) and ".." not in name.split("/"):
            write(os.path.join(folder, "named", name), text)

    options, user_macros = split_macros(includes.options)
    reserved_macros = "".join(_directive(option) for option in options if option.startswith(("-D", "-U")))
    pre_included = [option.removeprefix(PRE_INCLUDE) for option in options if option.startswith(PRE_INCLUDE)]
    lines = [
        *(f"#define {name} {value}" for name, value in _predefined(analysis.ptx).items()),
        "#include <rtcore_cpu/prelude.h>",
        prologue,
        # After the prelude, so that -DN=4 cannot touch it.
        reserved_macros + user_macros,
        "#include <rtcore_cpu/environment.h>",
        USER_START,
        IMPLICIT_HEADER if analysis.implicit_header else "",
        *(relocate(f'#include "{name}"') for name in pre_included),
        '#include "source.cu"',
        USER_END,
        epilogue,
    ]
    write(os.path.join(folder, MAIN), "\n".join(lines) + "\n")
    folders = [*filter(None, [request.directory]), *request.include_dirs, *toolkit.include_dirs()]
    return ["-Inamed", f"-I{_INCLUDE}", *(f"-idirafter{path}" for path in folders if not _is_runtime(path))]


def library_folders() -> tuple[str, ...]:
    """How the names of files begin that are not the user's."""
    return tuple(folder + os.sep for folder in (_INCLUDE, *toolkit.include_dirs()))


def quote(text: str) -> str:
    """As a C string literal with no numeric escape, which Clang refuses in a file name or a message."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", _UNPRINTABLE.sub("?", text)) + '"'


def requote_line_markers(text: str) -> str:
    """Clang's preprocessor writes accents as escapes that its compiler cannot read back."""
    return _ESCAPED_MARKER.sub(lambda match: match[1] + quote(unescape(match[2])), text)


def write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(encode(text))


def read(path: str) -> str:
    with open(path, encoding="utf-8", errors="surrogateescape", newline="") as file:
        return file.read()


def _is_runtime(folder: str) -> bool:
    """The CUDA runtime's headers are full of what only NVIDIA's compiler understands."""
    return os.path.exists(os.path.join(folder, "cuda_runtime_api.h"))


def _toolkit_headers() -> Iterable[tuple[str, str]]:
    for name in _PLAIN_TOOLKIT_HEADERS:
        for folder in toolkit.include_dirs():
            if os.path.exists(path := os.path.join(folder, name)):
                yield name, read(path)


def _predefined(ptx: str) -> dict[str, object]:
    """The macros that NVRTC had, so that both compilers take the same branches."""
    target = _TARGET_ARCH.search(ptx)
    arch = int(target[1]) * 10 if target else 800
    major, minor = nvrtc.version()
    return {
        "__CUDACC__": 1,
        "__CUDACC_RTC__": 1,
        "__CUDACC_RTC_BUILTIN_VECTOR_TYPES__": 1,
        "__NV_BUILTIN_INITIALIZER_LIST": 1,
        "__NV_BUILTIN_MOVE_FORWARD": 1,
        "__CUDA_ARCH__": arch,
        "__CUDA_ARCH_LIST__": arch,
        "__CUDACC_VER_MAJOR__": major,
        "__CUDACC_VER_MINOR__": minor,
        "__CUDACC_VER_BUILD__": 0,
        "CUDART_VERSION": major * 1000 + minor * 10,
    }


def _directive(option: str) -> str:
    name, equals, value = option[2:].partition("=")
    return f"#undef {name}\n" if option.startswith("-U") else f"#define {name} {value if equals else 1}\n\n"
