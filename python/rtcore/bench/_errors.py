"""Why a benchmark gives no time, or a file no results."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable

from rtcore._errors import Error

_OWN_CODE = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen ")
COMPILED_CODE = (".pyx", ".pxi", ".pxd")  # whose frames have relative paths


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


def users_frame(innermost_first: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """The nearest line that the user wrote, or failing that the nearest in another installed package."""
    paths = sysconfig.get_paths()
    packages = (paths["purelib"] + os.sep, paths["platlib"] + os.sep)
    frames = [
        frame
        for frame in innermost_first
        if not (frame.filename.startswith(_OWN_CODE) or frame.filename.endswith(COMPILED_CODE))
    ]
    written = [
        frame for frame in frames if not frame.filename.startswith((*packages, paths["stdlib"] + os.sep))
    ]
    installed = [frame for frame in frames if frame.filename.startswith(packages)]
    return next(iter(written + installed), None)


def explain(error: BaseException, case: object = None) -> str:
    """An exception on one line, with the last of the user's lines that it passed, or else `case`'s first."""
    text = " ".join(" ".join([str(error), *map(str, getattr(error, "__notes__", ()))]).split())
    frames = [
        frame
        for each in (error, error.__cause__)
        if each is not None
        for frame in reversed(traceback.extract_tb(each.__traceback__))
    ]
    place = place_among([*frames, *_first_line(case)])
    return f"{type(error).__name__}{': ' if text else ''}{text[:2000]}{place}"


def place_of(case: object) -> str:
    return place_among(_first_line(case))


def _first_line(case: object) -> list[traceback.FrameSummary]:
    if not inspect.isfunction(case):
        return []
    return [traceback.FrameSummary(case.__code__.co_filename, case.__code__.co_firstlineno, "")]


def place_among(innermost_first: Iterable[traceback.FrameSummary]) -> str:
    frame = users_frame(innermost_first)
    return f" ({frame.filename}:{frame.lineno})" if frame else ""
