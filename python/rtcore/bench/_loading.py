"""Finding a suite by running its file."""

import contextlib
import os
import sys
import types
from collections.abc import Iterator

import rtcore as rt
from rtcore._native._base import reraise_interrupt
from rtcore.bench._errors import explain
from rtcore.bench._plan import Source, SuiteError
from rtcore.bench._suite import RunReached, Suite

_MODULE = "__rtcore_suite__"


def find_suite(source: Source) -> Suite:
    path, variable = source.path, source.variable
    suites = _suites_in(source)
    if source.signature is not None:
        for suite in suites.values():
            if suite._signature == source.signature:
                return suite
        raise SuiteError(
            f"importing {path} again does not give the same suite. Define it and its cases at the top level, "
            "and put only its run under: if __name__ == '__main__'"
        )
    if not suites:
        raise SuiteError(f"{path} defines no suite. It needs a line such as: suite = bench.Suite('name')")
    if variable is None and len(set(suites.values())) == 1:
        return next(iter(suites.values()))
    if variable not in suites:
        raise SuiteError(f"choose one of the suites in {path} with --suite: {', '.join(suites)}")
    return suites[variable]


def _suites_in(source: Source) -> dict[str, Suite]:
    path = source.path
    try:
        with open(path, "rb") as file:
            code = file.read()
    except OSError as error:
        reraise_interrupt(error)
        raise SuiteError(f"{path}: {error.strerror}") from None
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__, module.__package__ = os.path.abspath(path), source.package
    try:
        exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    except RunReached:
        pass
    except rt.DeviceUnavailableError:
        raise
    except (Exception, SystemExit) as error:
        reraise_interrupt(error)
        raise SuiteError(f"{path} cannot be run: {explain(error)}") from None
    return {name: value for name, value in vars(module).items() if isinstance(value, Suite)}


@contextlib.contextmanager
def script_environment(source: Source) -> Iterator[None]:
    """By default, as when Python runs the file with no arguments."""
    before = sys.path[:], sys.argv
    sys.path[:] = source.search_path or [os.path.dirname(os.path.realpath(source.path)), *sys.path]
    sys.argv = list(source.argv or [source.path])
    try:
        yield
    finally:
        sys.path[:], sys.argv = before


@contextlib.contextmanager
def default_device(spec: str | None) -> Iterator[None]:
    """So that `rt.device()` in the user's file is the device that the suite runs on."""
    before = os.environ.get("RTCORE_DEVICE")
    if spec is not None:
        os.environ["RTCORE_DEVICE"] = str(open_device(spec))
    try:
        yield
    finally:
        os.environ.pop("RTCORE_DEVICE", None)
        if before is not None:
            os.environ["RTCORE_DEVICE"] = before


def open_device(spec: str | None) -> rt.Device:
    try:
        return rt.device(spec)
    except ValueError as error:
        reraise_interrupt(error)
        raise SuiteError(str(error)) from None
