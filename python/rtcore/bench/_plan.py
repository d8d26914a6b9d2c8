"""What to run in worker processes, here or on another machine."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rtcore._errors import DeviceUnavailableError, UnsupportedError
from rtcore.bench._channel import Message

TIMEOUT = 120.0
MAX_PROCESSES = 100


class SuiteError(ValueError):
    """A file gives no suite, or not the one that was asked for."""


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a suite is defined, and how to import that file."""

    path: str
    variable: str | None = None
    python: str | None = None
    # These describe a suite that the calling program has imported itself.
    signature: Sequence[Any] | None = None
    package: str | None = None
    search_path: Sequence[str] | None = None
    argv: Sequence[str] | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """A second source is an older suite to compare with. With no `processes`, the run chooses how many."""

    sources: Sequence[Source]
    device: str | None
    only: Sequence[str]
    overrides: Mapping[str, Any]
    timeout: float = TIMEOUT
    processes: int | None = None
    threshold: float = 0.0


# The errors that keep a run from starting, which cross from one process to another.
_REFUSALS: dict[str, type[Exception]] = {
    "suite": SuiteError,
    "device": DeviceUnavailableError,
    "installation": UnsupportedError,
}
REFUSALS = tuple(_REFUSALS.values())


def describe_refusal(error: Exception) -> Message:
    kind = next(name for name, cls in _REFUSALS.items() if isinstance(error, cls))
    return {"refusal": kind, "message": str(error)}


def raise_refusal(message: Message, prefix: str = "") -> None:
    if "refusal" in message:
        raise _REFUSALS[message["refusal"]](prefix + message["message"])
