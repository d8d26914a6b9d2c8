"""The exceptions that rtcore raises."""

from typing import Any


class Error(Exception):
    """A failure of a device or of rtcore.

    `code` and `name` are the backend's status, and `call` is what failed; each is None where rtcore
    itself refused. `fatal` says that the device, or on the CPU the stream, can do no more work.
    """

    __module__ = "rtcore"

    def __init__(
        self,
        message: str = "",
        *,
        code: int | None = None,
        name: str | None = None,
        call: str | None = None,
        fatal: bool = False,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.name = name
        self.call = call
        self.fatal = fatal

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, self.__dict__


class DeviceUnavailableError(Error):
    """The device is absent, its driver is broken, or this process is a forked child."""

    __module__ = "rtcore"


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed. `requested` and `free` are in bytes, where known."""

    __module__ = "rtcore"
    requested: int | None = None
    free: int | None = None


class CompileError(Error):
    """Source could not be compiled. `log` is the compiler's whole output."""

    __module__ = "rtcore"

    def __init__(self, message: str = "", *, log: str = "", **status: Any) -> None:
        super().__init__(message, **status)
        self.log = log


class CaptureError(Error):
    """The call is not allowed during a capture, or the capture failed."""

    __module__ = "rtcore"


class GraphError(Error):
    """A graph could not be instantiated or updated. `node` is the node at fault, where known."""

    __module__ = "rtcore"

    def __init__(self, message: str = "", *, node: Any = None, log: str = "", **status: Any) -> None:
        super().__init__(message, **status)
        self.node = node
        self.log = log


class DeviceFaultError(Error):
    """Queued work crashed."""

    __module__ = "rtcore"


class KernelError(DeviceFaultError):
    """`check_kernels` found a mistake in a kernel.

    `kind` is "out-of-bounds", "misaligned", "read-only", "race", "uninitialized" or "barrier". `kernel` is
    the kernel's name, `block` and `thread` are (x, y, z), and `file` and `line` are in its source.
    """

    __module__ = "rtcore"
    kind: str = ""
    kernel: str = ""
    block: tuple[int, int, int] = (0, 0, 0)
    thread: tuple[int, int, int] = (0, 0, 0)
    file: str = ""
    line: int = 0


class ClosedError(Error):
    """The object was used after `close()`."""

    __module__ = "rtcore"


class UnsupportedError(Error):
    """This device or this build cannot do what was asked."""

    __module__ = "rtcore"


class OverloadedError(Error):
    """A bounded queue is full."""

    __module__ = "rtcore"


class RaceError(Error):
    """Two unordered streams touch the same memory, and one of them writes."""

    __module__ = "rtcore"
