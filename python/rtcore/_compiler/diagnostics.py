"""Words a compiler's log as an exception."""

import re

from rtcore._errors import CompileError

_SHOWN_LINES = 40
_SHOWN_COLUMNS = 400
_ERROR = re.compile(
    r"(?:^|[:;] +|^ptxas +)(?:catastrophic |fatal |internal |command-line )?(?:error|fatal)\b", re.I
)
_HINTS = (
    (
        re.compile(r"(?:cannot|could not) open source file"),
        "Give a missing header in headers=, or its folder in include_dirs=. "
        "Headers for host code, such as <iostream>, do not exist in a kernel.",
    ),
    (
        re.compile(r"host (?:functions|variables) are not allowed in JIT mode"),
        "Only device code is compiled: remove host code, or put it under #ifndef __CUDACC_RTC__.",
    ),
    (re.compile(r"annotation on lambda is not allowed"), "A lambda in device code needs no __device__."),
    (re.compile(r"^kernels=", re.M), 'Each entry of kernels= names one instance, such as "axpy<float>".'),
)


def compile_error(name: str, log: str, /, **status: object) -> CompileError:
    """The message shows the log from its first error on, since warnings before it can run to pages."""
    lines = log.strip().splitlines()
    first = next((i for i, line in enumerate(lines) if not line.startswith(" ") and _ERROR.search(line)), 0)
    shown = [_clip(line) for line in lines[first : first + _SHOWN_LINES]]
    if len(shown) < len(lines):
        shown.append(f"({len(lines) - len(shown)} more lines are in this error's .log)")
    shown += [hint for pattern, hint in _HINTS if pattern.search(log)]
    return CompileError("\n".join([f"Cannot compile {name}:", *shown]), log=log, **status)


def _clip(line: str) -> str:
    return line if len(line) <= _SHOWN_COLUMNS else line[:_SHOWN_COLUMNS] + "..."
