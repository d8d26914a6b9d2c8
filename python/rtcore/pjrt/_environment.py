"""XLA settings that only the environment can give. XLA reads each once, so they are set only meanwhile."""

import contextlib
import mmap
import os
from functools import partial
from pathlib import Path

from rtcore._native._base import Guard, reraise_interrupt

_LOG_LEVEL, _FLAGS = "TF_CPP_MIN_LOG_LEVEL", "XLA_FLAGS"
_ABORT_FLAG = "xla_cpu_collective_call_terminate_timeout_seconds"
ABORT_AFTER_SECONDS = 2**31 - 1


def _setting(name: str, value: str) -> contextlib.AbstractContextManager[None]:
    """It goes round `os.environ`, whose methods a signal handler can interrupt."""
    before = os.environ.get(name)
    restore = partial(os.unsetenv, name) if before is None else partial(os.putenv, name, before)
    return Guard(partial(os.putenv, name, value), restore)


def for_loading() -> contextlib.AbstractContextManager[None]:
    """Warnings and errors still show, and the user's choice holds."""
    return contextlib.nullcontext() if _LOG_LEVEL in os.environ else _setting(_LOG_LEVEL, "1")


def _knows_flag(library: Path, flag: str) -> bool:
    """XLA aborts on a flag that it does not know."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(flag.encode()) >= 0
    except OSError as error:
        reraise_interrupt(error)
        return False


def for_first_client(library: Path) -> contextlib.AbstractContextManager[None]:
    """The CPU plugin would abort the process once a replica is 40 s late for a collective."""
    flags = os.environ.get(_FLAGS, "").strip()
    is_users_choice = _ABORT_FLAG in flags or flags[:1] not in ("", "-")  # the latter names a file of flags
    if is_users_choice or "cpu" not in library.resolve().name or not _knows_flag(library, _ABORT_FLAG):
        return contextlib.nullcontext()
    return _setting(_FLAGS, f"--{_ABORT_FLAG}={ABORT_AFTER_SECONDS} {flags}")
