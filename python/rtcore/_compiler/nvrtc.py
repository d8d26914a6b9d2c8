"""One run of NVRTC."""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rtcore import _shortage
from rtcore._compiler.text import encode
from rtcore._errors import Error, OutOfMemoryError, UnsupportedError
from rtcore._native._base import call_uninterrupted, reraise_interrupt

# NVRTC recurses as deep as the source nests, and a thread's usual 8 MiB overflow on generated code.
# Only the pages that it touches take memory.
_MIN_STACK_BYTES = 256 << 20
_MAX_STACK_BYTES = 4 << 30
_STACK_BYTES_PER_CHARACTER = 4096
# NVRTC may abort when an allocation fails. With less address space than this, it runs in a child process.
_AMPLE_BYTES = 8 << 30
# With less than this, it is not started.
_WORKING_BYTES = 64 << 20
# On a new thread it also needs room for malloc to reserve an arena.
_THREAD_WORKING_BYTES = 256 << 20
_USUAL_STACK_BYTES = 8 << 20
_LIBRARY_BYTES = 256 << 20
_SIGNAL_CHECK_SECONDS = 0.025
_NO_MEMORY = re.compile(r"(?:error|fatal) *: out of memory|failed to open libnvrtc-builtins", re.I)
_stack_size_lock = threading.Lock()
os.register_at_fork(
    before=_stack_size_lock.acquire,
    after_in_parent=_stack_size_lock.release,
    after_in_child=_stack_size_lock.release,
)


@dataclass(frozen=True)
class Output:
    status: int  # an nvrtcResult
    status_name: str
    log: str
    ptx: str = ""
    cubin: bytes = b""
    symbols: Mapping[str, str] = field(default_factory=dict)  # by name expression

    @property
    def succeeded(self) -> bool:
        return self.status == 0


@functools.cache
def _api() -> Any:
    _shortage.require("NVRTC cannot be loaded", nbytes=_WORKING_BYTES, descriptors=2)
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reraise_interrupt(error)
        _shortage.reraise("NVRTC cannot be loaded", error, _LIBRARY_BYTES)
        raise UnsupportedError(
            f"Compiling needs NVRTC, which could not be loaded ({error}). "
            'Install it with: pip install "cuda-toolkit[nvrtc,cudart,cccl,crt]>=13,<14"'
        ) from error
    return nvrtc


def _call(function: str, *arguments: object) -> Any:
    status, *values = getattr(_api(), function)(*arguments)
    if status != 0:
        kind = OutOfMemoryError if status.name == "NVRTC_ERROR_OUT_OF_MEMORY" else Error
        advice = _shortage.of_address_space() if kind is OutOfMemoryError else ""
        message = f"{function} failed with {status.name}. {advice}".rstrip(". ")
        raise kind(message, code=int(status), name=status.name, call=function)
    return values[0] if len(values) == 1 else values


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


@functools.cache
def supported_archs() -> tuple[int, ...]:
    return tuple(_call("nvrtcGetSupportedArchs"))


def run(
    text: str, filename: str, headers: Mapping[str, str], options: Sequence[str], expressions: Sequence[str]
) -> Output:
    """Compiles with the GIL released. Source that does not compile is an outcome, not an exception."""
    _api()
    _shortage.require(f"Cannot compile {filename}", nbytes=_WORKING_BYTES)
    left = _shortage.address_space_left()
    # A frozen program's executable is no interpreter.
    if left is None or left >= _AMPLE_BYTES or not sys.executable or hasattr(sys, "frozen"):
        return _run_here(text, filename, headers, options, expressions)
    from rtcore._compiler import child

    work = functools.partial(_run_here, text, filename, dict(headers), options, expressions)
    return child.call(work, f"Cannot compile {filename}")


def _run_here(
    text: str, filename: str, headers: Mapping[str, str], options: Sequence[str], expressions: Sequence[str]
) -> Output:
    _api()
    longest = max(map(len, [text, *headers.values()]))
    stack_bytes = min(_MIN_STACK_BYTES + longest * _STACK_BYTES_PER_CHARACTER, _MAX_STACK_BYTES)
    work = functools.partial(_compile, text, filename, headers, options, expressions)
    if (left := _shortage.address_space_left()) is not None:
        stack_bytes = min(stack_bytes, left - _THREAD_WORKING_BYTES)
    output = _on_large_stack(work, stack_bytes) if stack_bytes > _USUAL_STACK_BYTES else work()
    no_memory = _NO_MEMORY.search(output.log) or "OUT_OF_MEMORY" in output.status_name
    if no_memory and not output.succeeded and (advice := _shortage.of_address_space()):
        raise OutOfMemoryError(f"Cannot compile {filename}: NVRTC is out of memory. {advice}")
    return output


def _on_large_stack(work: Callable[[], Output], stack_bytes: int) -> Output:
    """Ctrl-C ends the wait; the thread then finishes by itself."""
    outcome: list[Output | BaseException] = []
    finished = threading.Lock()
    finished.acquire()

    def target() -> None:
        try:
            outcome.append(work())
        except BaseException as error:
            outcome.append(error)
        finally:
            finished.release()

    if not (_start(target, stack_bytes) or _start(target, _MIN_STACK_BYTES)):
        return work()
    # An interrupted join() can leave a running thread marked as ended. A signal that goes to another thread
    # does not wake this one, so it wakes itself.
    while not finished.acquire(timeout=_SIGNAL_CHECK_SECONDS):
        pass
    result = outcome.pop()
    if isinstance(result, BaseException):
        raise result
    return result


def _start(target: Callable[[], None], stack_bytes: int) -> bool:
    """False where address space is limited, or the interpreter is exiting."""

    def start() -> None:
        with _stack_size_lock:
            usual = threading.stack_size(stack_bytes)
            try:
                # Not a daemon, since NVRTC crashes if the process exits under it.
                threading.Thread(target=target, name="rtcore-nvrtc", daemon=False).start()
            finally:
                threading.stack_size(usual)

    try:
        call_uninterrupted(start)
    except RuntimeError as error:
        reraise_interrupt(error)
        return False
    return True


def _compile(
    text: str, filename: str, headers: Mapping[str, str], options: Sequence[str], expressions: Sequence[str]
) -> Output:
    contents, header_names = list(map(encode, headers.values())), list(map(encode, headers))
    program = _call(
        "nvrtcCreateProgram", encode(text), encode(filename), len(headers), contents, header_names
    )
    try:
        for expression in expressions:
            _call("nvrtcAddNameExpression", program, encode(expression))
        # NVRTC's own cache starts the driver, after which a forked child cannot use CUDA.
        # Its stack limit is the whole process's.
        words = [b"--no-cache", b"--modify-stack-limit=false", *map(encode, options)]
        (status,) = _api().nvrtcCompileProgram(program, len(words), words)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            return Output(int(status), status.name, log)
        symbols = {
            expression: _call("nvrtcGetLoweredName", program, encode(expression)).decode()
            for expression in expressions
        }
        ptx = _fetch(program, "PTX").rstrip(b"\0").decode(errors="replace")
        return Output(0, status.name, log, ptx, _fetch(program, "CUBIN"), symbols)
    finally:
        _api().nvrtcDestroyProgram(program)


def _fetch(program: object, what: str) -> bytes:
    data = bytearray(_call(f"nvrtcGet{what}Size", program))
    if data:
        _call(f"nvrtcGet{what}", program, data)
    return bytes(data)
