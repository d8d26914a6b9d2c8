"""Runs nvcc in a folder of its own.

nvcc runs its steps through a shell, which would execute a `$(...)` in any word. So its command line
holds only names made here and options from a list. Macros go in headers, and folders in a response
file that the host's preprocessor reads itself.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rtcore import _shortage
from rtcore._compiler import packages, toolkit
from rtcore._compiler.text import encode
from rtcore._errors import CompileError
from rtcore._native._base import call_uninterrupted, reraise_interrupt, suppress

_PLAIN = re.compile(r"[\w./+@-]+", re.A)
_PTXAS_OPTION = (
    r"(?:-v|--verbose|-O[0-3]|-warn-(?:spills|lmem-usage|double-usage)"
    r"|--warn-on-(?:spills|local-memory-usage|double-precision-use)"
    r"|--?(?:dlcm|dscm|def-load-cache|def-store-cache|maxrregcount|opt-level|register-usage-level)=\w+)"
)
_ALLOWED = re.compile(
    r"--?(?:use_fast_math|G|device-debug|lineinfo|generate-line-info|w|disable-warnings|restrict"
    r"|extra-device-vectorization|allow-unsupported-compiler|resource-usage|res-usage|Wno-deprecated-[a-z-]+"
    r"|std=c\+\+\d\d|maxrregcount=\d+|dopt=on|(?:Ofc|Ofast-compile)=\w+"
    r"|(?:ftz|prec-div|prec-sqrt|fmad|rdc|relocatable-device-code)=(?:true|false)"
    r"|diag-(?:suppress|warn|error)=[\w,]+|warning-as-error=[\w,-]+"
    rf"|ptxas-options={_PTXAS_OPTION}(?:,{_PTXAS_OPTION})*)",
    re.A,
)
# These concern only host code, or switch on what nvcc always has.
_WITHOUT_EFFECT = re.compile(r"--?(?:O[01]|g|m64|device-int128|device-float128|minimal)")
# Any other variable could add options, which nvcc would hand to the shell.
_KEPT_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME")
# A diagnostic and the indented lines below it quote the source, which may hold the same words.
_SHORTAGE = re.compile(
    r"^(?![ \t]|.*(?:\(\d+\)|:\d+): (?:error|warning|note|remark)\b).*?"
    r"((?:virtual memory exhausted|out of memory|failed to map segment|Too many open files).*)",
    re.M,
)


@dataclass(frozen=True)
class Tools:
    nvcc: str
    host_compiler: str  # it preprocesses, and does nothing else
    package_dirs: tuple[str, ...]

    def identity(self) -> str:
        front_end = os.path.join(os.path.dirname(self.nvcc), "../nvvm/bin/cicc")
        return repr([self, *map(toolkit.stamp, (self.nvcc, front_end, self.host_compiler))])


def find_tools() -> Tools:
    nvcc = toolkit.find_nvcc()
    if nvcc is None:
        raise CompileError(
            'nvcc is not installed. Get it with: pip install "rtcore[nvcc]", '
            "or set CUDA_HOME to a CUDA toolkit."
        )
    return Tools(nvcc, find_host_compiler(), tuple(packages.include_dirs()))


def find_host_compiler() -> str:
    choices = (os.environ.get("NVCC_CCBIN"), os.environ.get("CXX"), "g++", "clang++")
    host_compiler = next(filter(None, map(shutil.which, filter(None, choices))), None)
    if host_compiler is None:
        raise CompileError(
            "nvcc needs a C++ compiler, and none is installed. Install g++, or set CXX to its path."
        )
    return os.path.abspath(host_compiler)


def checked_options(options: Iterable[str]) -> list[str]:
    kept = [option for option in options if not _WITHOUT_EFFECT.fullmatch(option)]
    for option in kept:
        if not _ALLOWED.fullmatch(option):
            raise ValueError(
                f"The option {option!r} cannot be given to nvcc, which hands its options to a shell. "
                "The manual lists those that can, under Whole files."
            )
    return kept


def response_file(words: Iterable[str]) -> str:
    """As gcc and clang read one."""
    return "".join('"{}"\n'.format(re.sub(r'(["\\])', r"\\\1", word)) for word in words)


class Workspace:
    """A temporary folder in which nvcc runs."""

    def __init__(self, tools: Tools) -> None:
        # nvcc puts the source's absolute path on a command line.
        parent = os.path.realpath(tempfile.gettempdir())
        parent = parent if _PLAIN.fullmatch(parent) else "/tmp"
        # A step that has just been killed may still be writing there.
        self._folder = tempfile.TemporaryDirectory(prefix="rtcore-", dir=parent, ignore_cleanup_errors=True)
        self.path = self._folder.name
        self._tools = tools
        self._links: dict[str, str] = {}  # by target

    def close(self) -> None:
        self._folder.cleanup()

    def write(self, name: str, text: str) -> None:
        path = os.path.join(self.path, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(encode(text))

    def read(self, name: str) -> bytes:
        with open(os.path.join(self.path, name), "rb") as file:
            return file.read()

    def link(self, folder: str) -> str:
        """Gives the folder a plain name. Logs still show its own."""
        if folder not in self._links:
            self._links[folder] = os.path.join(self.path, f"rtcore-link{len(self._links)}")
            os.symlink(folder, self._links[folder])
        return self._links[folder]

    def run(self, arguments: Sequence[str]) -> tuple[int, str]:
        """Gives nvcc's exit status and what it printed. An exception ends nvcc and all that it started."""
        # Options are kept in NVRTC's spelling, and nvcc has another name for this one.
        arguments = [re.sub("^--warning-as-error=", "--Werror=", each) for each in arguments]
        nvcc, host_compiler = map(self._plain, (self._tools.nvcc, self._tools.host_compiler))
        environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        started: list[subprocess.Popen[bytes]] = []

        def start() -> None:
            process = subprocess.Popen(
                [nvcc, *arguments, "-ccbin", host_compiler],
                cwd=self.path,
                env={**environment, "LC_ALL": "C", "TMPDIR": self.path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            started.append(process)

        try:
            call_uninterrupted(start)
            log = started[0].communicate()[0].decode(errors="replace")
        except OSError as error:
            reraise_interrupt(error)
            _shortage.reraise("nvcc cannot be run", error)
            raise CompileError(f"{self._tools.nvcc} cannot be run: {error.strerror}") from None
        finally:
            for process in started:
                with process, suppress(ProcessLookupError):
                    if process.returncode is None:
                        os.killpg(process.pid, signal.SIGKILL)
        status = started[0].returncode
        for folder, link in self._links.items():
            log = log.replace(f"{link}/", f"{folder}/")
        # It inherits this process's limits.
        symptom = _SHORTAGE.search(log) if status else None
        if symptom and (shortage := _shortage.diagnose("nvcc failed", symptom[1])):
            raise shortage
        return status, log if log.strip() or not status else f"error: nvcc ended with status {status}"

    def _plain(self, program: str) -> str:
        """A path to the program that a shell leaves alone. Programs find their parts from their folder."""
        if _PLAIN.fullmatch(program):
            return program
        folder, name = os.path.split(program)
        if not _PLAIN.fullmatch(name):
            raise CompileError(f"nvcc cannot run {program!r}, because a shell would read its name as code")
        return os.path.join(self.link(folder), name)
