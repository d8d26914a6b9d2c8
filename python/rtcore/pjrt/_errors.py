"""A plugin's statuses as exceptions."""

import enum

from rtcore._errors import CompileError, DeviceUnavailableError, Error, OutOfMemoryError, UnsupportedError

# MLIR's diagnostics can quote the whole program.
_LONGEST_COMPILE_MESSAGE = 2000


class Code(enum.IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class PjrtError(Error):
    """A PJRT plugin failed, or cannot do what was asked.

    `code` and `name` are PJRT's status, such as 3 and `INVALID_ARGUMENT`. `call` is the plugin's function,
    or None where rtcore refused on the plugin's behalf. Where another of rtcore's exceptions fits, such as
    `CompileError` or `OutOfMemoryError`, the error is one of those as well.
    """

    __module__ = "rtcore.pjrt"


class PjrtCompileError(PjrtError, CompileError):
    """The plugin could not compile the program."""


class PjrtOutOfMemoryError(PjrtError, OutOfMemoryError):
    """The plugin ran out of memory."""


class PjrtUnavailableError(PjrtError, DeviceUnavailableError):
    """The plugin cannot be loaded, or cannot start a client."""


class PjrtUnsupportedError(PjrtError, UnsupportedError):
    """The plugin, or rtcore on this plugin, cannot do what was asked."""


def make_error(kind: type[PjrtError], code: Code, message: str) -> PjrtError:
    return kind(message, code=int(code), name=code.name)


def translate(code: int, message: str, call: str) -> PjrtError:
    name = Code(code).name if 0 <= code < len(Code) else f"status {code}"
    text = f"{call} failed with {name}: {message.strip()}"
    if code == Code.RESOURCE_EXHAUSTED:
        advice = "Close the arrays that are no longer needed, or use smaller ones."
        return PjrtOutOfMemoryError(f"{text}\n{advice}", code=code, name=name, call=call)
    if call == "PJRT_Client_Compile":
        if len(text) > _LONGEST_COMPILE_MESSAGE:
            text = f"{text[:_LONGEST_COMPILE_MESSAGE]}... (the rest is in this error's log)"
        return PjrtCompileError(text, log=message, code=code, name=name, call=call)
    if call in ("PJRT_Plugin_Initialize", "PJRT_Client_Create"):
        advice = "Check the client's options, and that the plugin's device and driver are present."
        return PjrtUnavailableError(f"{text}\n{advice}", code=code, name=name, call=call)
    kind = PjrtUnsupportedError if code == Code.UNIMPLEMENTED else PjrtError
    return kind(text, code=code, name=name, call=call)


def advise(error: PjrtError, advice: str) -> None:
    error.args = (f"{error}\n{advice}",)
