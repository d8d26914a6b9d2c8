"""Why a benchmark gives no time, or a file no results."""

import contextlib
import os
import traceback

from rtcore._errors import Error

_OWN_CODE = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__, "<frozen ")


class CheckError(Error):
    """The benchmark's `check` failed, so it has no time."""

    __module__ = "rtcore.bench"


class BlockedError(Error):
    """The function waited for its own stream while that was held at the gate."""

    __module__ = "rtcore.bench"


class ThrottledError(Error):
    """Every sample was taken at a throttled clock."""

    __module__ = "rtcore.bench"


class FormatError(Error, ValueError):
    """A file of results is damaged, of another kind, or in a newer format."""

    __module__ = "rtcore.bench"


def is_users(frame: traceback.FrameSummary) -> bool:
    return not frame.filename.startswith(_OWN_CODE)


def explain(error: BaseException) -> str:
    """An exception on one line, with the last of the user's lines that it passed."""
    text = " ".join(" ".join([str(error), *map(str, getattr(error, "__notes__", ()))]).split())
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame)]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}{': ' if text else ''}{text[:2000]}{place}"
