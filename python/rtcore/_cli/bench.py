"""`rtcore bench`."""

import argparse
import contextlib
import ctypes
import importlib
import os
import sys
import types
from collections.abc import Iterator

import rtcore as rt
from rtcore._cli import machine
from rtcore._cli.outcome import CommandError, Status, check_output, open_device, print_diagnostic, show_json
from rtcore.bench import Results, Suite, _options
from rtcore.bench._errors import explain
from rtcore.bench._text import show

SUMMARY = "measure this machine's latencies and copy bandwidth, or run the suite in a file"

_PLOTS = (".png", ".svg", ".pdf")
_OVERRIDES = ("max_time", "max_samples", "noise", "min_clock")
_MODULE = "__rtcore_suite__"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", help="a Python file that defines a bench.Suite")
    add("--suite", metavar="VARIABLE", help="which suite, if the file defines several")
    add(
        "-d",
        "--device",
        help="cuda, cuda:1 or cpu (default: RTCORE_DEVICE, else the first GPU, else the CPU)",
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        action="append",
        default=[],
        help="save as .json or .csv, or plot as .png, .svg or .pdf (repeatable)",
    )
    add("-k", "--only", metavar="TEXT", default="", help="run only the benchmarks whose label contains this")
    add("--list", action="store_true", help="print the labels and run nothing")
    add("--max-time", type=float, metavar="SECONDS", help="stop each benchmark after this long")
    add("--max-samples", type=int, metavar="COUNT", help="stop each benchmark at this many samples")
    add("--noise", type=float, metavar="SHARE", help="stop each benchmark below this noise, such as 0.01")
    add("--min-clock", type=float, metavar="SHARE", help="drop samples throttled below this; 0 keeps all")


def run(arguments: argparse.Namespace) -> Status:
    overrides = {name: value for name in _OVERRIDES if (value := getattr(arguments, name)) is not None}
    try:
        _options.checked(overrides)
    except ValueError as error:
        raise CommandError(f"--{str(error).replace('_', '-')}") from None
    for path in arguments.output:
        check_output(path, arguments.file)
        if path.lower().endswith(_PLOTS):
            importlib.import_module("rtcore.bench._plot")  # says so now if matplotlib is missing
        elif not path.lower().endswith((".json", ".csv")):
            raise CommandError(f"{path} must end in .json, .csv, {', '.join(_PLOTS)}")
    if arguments.file is None and arguments.suite is not None:
        raise CommandError("--suite chooses among the suites of a FILE")

    with (
        _stdout_to_stderr(arguments.json),
        _default_device(arguments.device),
        _script_environment(arguments.file),
    ):
        suite = machine.suite() if arguments.file is None else _find_suite(arguments.file, arguments.suite)
        labels = [label for label in suite.labels if arguments.only in label]
        if not labels:
            raise CommandError(
                f"no benchmark's label contains {arguments.only!r}"
                if suite.labels
                else "the suite has no cases"
            )
        results = None
        if not arguments.list:
            results = suite.run(open_device(None), only=arguments.only, table=False, **overrides)
    if results is not None:
        return _report(results, arguments)
    if arguments.json:
        show_json("labels", {"labels": labels})
    else:
        show("\n".join(labels))
    return Status.OK


def _report(results: Results, arguments: argparse.Namespace) -> Status:
    """Whichever of the outputs fails, the others still get the results."""
    status = Status.FAILED if results.failures else Status.OK
    for path in arguments.output:
        try:
            if not path.lower().endswith(_PLOTS):
                results.save(path)
            elif results:
                results.plot(path)
        except (OSError, ValueError) as error:
            print_diagnostic("error", f"{path}: {getattr(error, 'strerror', None) or error}")
            status = Status.BAD_INPUT
    show(results.to_json().rstrip() if arguments.json else results.table())
    return status


def _find_suite(path: str, variable: str | None) -> Suite:
    with open(path, "rb") as file:
        source = file.read()
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except rt.DeviceUnavailableError:
        raise
    except (Exception, SystemExit) as error:
        raise CommandError(f"{path} cannot be run: {explain(error)}") from None
    suites = {name: value for name, value in vars(module).items() if isinstance(value, Suite)}
    if not suites:
        raise CommandError(f"{path} defines no suite. It needs a line such as: suite = bench.Suite('name')")
    if variable is None and len(set(suites.values())) == 1:
        return next(iter(suites.values()))
    if variable not in suites:
        raise CommandError(f"choose one of the suites in {path} with --suite: {', '.join(suites)}")
    return suites[variable]


@contextlib.contextmanager
def _stdout_to_stderr(wanted: bool) -> Iterator[None]:
    """Sends what the suite prints, from Python or from a kernel, to standard error."""
    if not wanted:
        yield
        return
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(original, 1)
        os.close(original)


@contextlib.contextmanager
def _default_device(spec: str | None) -> Iterator[None]:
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


@contextlib.contextmanager
def _script_environment(path: str | None) -> Iterator[None]:
    """As when Python runs the file with no arguments."""
    before = sys.path[:], sys.argv
    if path is not None:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        sys.argv = [path]
    try:
        yield
    finally:
        sys.path[:], sys.argv = before
