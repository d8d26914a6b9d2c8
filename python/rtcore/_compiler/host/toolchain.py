"""Finds and runs the host's C++ compiler."""

import functools
import os
import re
from collections.abc import Sequence

from rtcore import _shortage
from rtcore._compiler.toolkit import stamp
from rtcore._errors import CompileError
from rtcore._native._base import reraise_interrupt

_CANDIDATES = ("g++", "clang++", "c++")
_INSTALL = (
    "Install g++ (Debian and Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
    "conda: conda install cxx-compiler), or set CXX to the path of g++ or clang++."
)
# These would add headers or write files that the cache knows nothing of.
_DROPPED_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES", "LANGUAGE")
_SHORTAGE = re.compile(
    r"virtual memory exhausted.*|out of memory allocating.*|LLVM ERROR: out of memory"
    r"|failed to map segment.*|Too many open files.*"
)


def command() -> tuple[str, ...]:
    """The compiler's path, then any further words of CXX."""
    setting = os.environ.get("CXX", "").strip()
    search = setting, os.environ.get("PATH", os.defpath)
    found = _find(*search)
    if not (found and os.path.exists(found[0])):
        _find.cache_clear()  # it may be installed before the next try
        found = _find(*search)
    if found:
        return found
    cause = f"CXX is {setting!r}, which is not a program" if setting else "none is on the PATH"
    raise CompileError(f"Kernels for the CPU device need a C++ compiler, and {cause}. {_INSTALL}")


def identity() -> str:
    words = command()
    # After a launcher such as ccache, the compiler is a later word.
    later = (_locate(word, os.environ.get("PATH", os.defpath)) for word in words[1:] if word[:1] != "-")
    return " ".join([*words, *map(stamp, filter(None, [words[0], *later]))])


def run(arguments: Sequence[str], folder: str) -> tuple[bool, str]:
    """Whether the compiler succeeded, and what it printed."""
    import subprocess

    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
    words = command()
    try:
        done = subprocess.run(
            [*words, *arguments],
            cwd=folder,
            env={**environment, "LC_ALL": "C", "TMPDIR": folder},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    except OSError as error:
        reraise_interrupt(error)
        _shortage.reraise(f"The C++ compiler {words[0]} cannot be run", error)
        raise CompileError(
            f"The C++ compiler {words[0]} cannot be run: {error.strerror}. {_INSTALL}"
        ) from None
    log = done.stdout.decode(errors="replace")
    # It inherits this process's limits.
    symptom = _SHORTAGE.search(log) if done.returncode else None
    if symptom and (shortage := _shortage.diagnose(f"The C++ compiler {words[0]} failed", symptom[0])):
        raise shortage
    if done.returncode and not log.strip():
        log = f"error: {words[0]} ended with status {done.returncode} and printed nothing. {_INSTALL}"
    return done.returncode == 0, log


@functools.lru_cache(maxsize=8)
def _find(setting: str, path: str) -> tuple[str, ...]:
    for name in [setting] if setting else _CANDIDATES:
        if program := _locate(name, path):
            return (program,)
    if not setting:
        return ()
    import shlex

    try:
        name, *words = shlex.split(setting)
    except ValueError as error:
        reraise_interrupt(error)
        return ()
    program = _locate(name, path)
    return (program, *words) if program else ()


def _locate(name: str, path: str) -> str | None:
    for folder in [""] if os.sep in name else path.split(os.pathsep):
        program = os.path.join(folder, name)
        if os.access(program, os.X_OK) and os.path.isfile(program):
            return os.path.abspath(program)
    return None
