"""How a command ends: its status, its errors and its output."""

import enum
import errno
import json
import os
import sys
from collections.abc import Mapping

import rtcore as rt
from rtcore.bench._text import show, visible

JSON_VERSION = 1


class Status(enum.IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    UNAVAILABLE = 3
    INTERRUPTED = 130
    BROKEN_PIPE = 141


class CommandError(Exception):
    """Reported in one line, after `log` if there is one."""

    def __init__(self, message: str, status: Status = Status.BAD_INPUT, log: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.log = log


def show_json(command: str, fields: Mapping[str, object]) -> None:
    show(json.dumps({"format": f"rtcore.{command}", "version": JSON_VERSION, **fields}, indent=2))


def show_log(log: str) -> None:
    for line in log.strip().splitlines():
        print(visible(line.expandtabs()), file=sys.stderr)


def print_diagnostic(kind: str, message: str) -> None:
    print(f"rtcore: {kind}: {visible(message)}", file=sys.stderr)


def check_output(path: str, source: str | None) -> None:
    """Refuses, before the slow part, a path that cannot or should not be written."""
    if not path:
        raise CommandError("the name of an output file is empty")
    if os.path.isdir(path) or path.endswith(os.sep):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if os.path.exists(path):
        if source is not None and os.path.exists(source) and os.path.samefile(path, source):
            raise CommandError(f"{path} is the input, and would be overwritten")
        if not os.path.isfile(path):
            return
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise CommandError(f"{path} cannot be written: there is no folder {folder}")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise CommandError(f"{path} cannot be written: the folder {folder} is read-only")


def open_device(spec: str | None) -> rt.Device:
    try:
        return rt.device(spec)
    except ValueError as error:
        raise CommandError(str(error)) from None
