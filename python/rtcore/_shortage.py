"""Tells when the process has run out of address space or file descriptors, and says so.

Loaders, compilers and thread libraries report either as some other failure. This module imports all that it
needs at once, as importing needs both.
"""

import errno
import os
import resource
from importlib import import_module
from types import ModuleType

from rtcore._errors import Error, OutOfMemoryError

# An allocator asks the system for more than its caller did, and a failure gives some back.
_MARGIN_BYTES = 4 << 20
_NO_DESCRIPTOR = "too many open files"
_NO_MEMORY = (
    "cannot allocate memory",
    "cannot map zero-fill pages",
    "failed to map segment",
    "memory exhausted",
    "out of memory",
    "start new thread",
)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >> 30 else f"{nbytes / 2**20:.1f} MiB"


def address_space_left() -> int | None:
    """In bytes. None where there is no limit, or the use cannot be read."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return max(0, limit - int(file.read(64).split()[0]) * resource.getpagesize())
    except OSError as error:
        if error.errno is None:  # a signal handler's
            raise
        return None


def thread_bytes() -> int:
    """The address space that a new thread's stack takes by default."""
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return 2 << 20 if limit == resource.RLIM_INFINITY else limit


def of_address_space(needed: int | None = None) -> str:
    """What to tell a user who could not get `needed` bytes, or an unknown number. Empty if it is no cause."""
    limit, left = resource.getrlimit(resource.RLIMIT_AS)[0], address_space_left()
    if left is not None and left < (needed or 0) + _MARGIN_BYTES:
        return (
            f"The process has run out of address space: {_size(left)} is left of its limit of "
            f"{_size(limit)}. Raise the limit (ulimit -v)."
        )
    if limit != resource.RLIM_INFINITY and (needed is None or left is None):
        return (
            f"The process may have run out of address space, which is limited to {_size(limit)}. "
            "Raise the limit (ulimit -v)."
        )
    return ""


def of_descriptors(report: str) -> str:
    """What to tell a user whose failure was reported in these words. Empty if descriptors are no cause."""
    if f"{_NO_DESCRIPTOR} in system" in report.lower():
        return "The system has run out of file descriptors. Close files, or raise fs.file-max."
    if _NO_DESCRIPTOR in report.lower():
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return (
            f"The process has run out of file descriptors, of which it may have {limit}. "
            "Close files, or raise the limit (ulimit -n)."
        )
    return ""


def of_descriptors_now() -> str:
    """`of_descriptors` for a failure whose words do not say, as a driver's do not."""
    try:
        with open(os.devnull, "rb", buffering=0):
            return ""
    except OSError as error:
        if error.errno is None:  # a signal handler's
            raise
        return of_descriptors(str(error))


def diagnose(doing: str, failure: BaseException | str, needed: int | None = None) -> Exception | None:
    """The error to raise in place of a failure that comes from a shortage. `doing` says what failed."""
    report = str(failure).strip().rstrip(".")
    if isinstance(failure, Error) or "has run out of" in report:
        return None  # it has been diagnosed
    if advice := of_descriptors(report):
        return OSError(getattr(failure, "errno", None) or errno.EMFILE, f"{doing}. {advice}")
    no_memory = isinstance(failure, MemoryError) or any(words in report.lower() for words in _NO_MEMORY)
    if no_memory and (advice := of_address_space(needed)):
        return OutOfMemoryError(f"{doing}: {report or 'out of memory'}. {advice}")
    return None


def reraise(doing: str, error: BaseException, needed: int | None = None) -> None:
    """The first line of an `except` clause that would blame something else for a shortage."""
    if found := diagnose(doing, error, needed):
        raise found from error


def import_late(module: str, what: str) -> ModuleType:
    """Imports a module that `import rtcore` left out."""
    try:
        return import_module(module)
    except (ImportError, MemoryError, OSError) as error:
        reraise(f"{what} cannot be imported", error)
        raise


def require(doing: str, *, nbytes: int = 0, descriptors: int = 0) -> None:
    """Raises unless this much is to spare. Call it before a step that would crash, hang or mislead."""
    if nbytes and address_space_left() is not None and (advice := of_address_space(nbytes)):
        raise OutOfMemoryError(f"{doing}, which needs about {_size(nbytes)}. {advice}")
    opened = []
    try:
        for _ in range(descriptors):
            opened.append(open(os.devnull, "rb", buffering=0))  # noqa: SIM115
    except OSError as error:
        reraise(doing, error)
        if error.errno is None:  # a signal handler's
            raise
    finally:
        for file in opened:
            file.close()
