"""The `rtcore` command."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import rtcore as rt
from rtcore._cli import bench, compare, compile, info, show
from rtcore._cli.outcome import CommandError, Status, print_diagnostic, show_json, show_log
from rtcore.bench import FormatError, _text
from rtcore.bench._plan import SuiteError

_COMMANDS = {"info": info, "bench": bench, "compare": compare, "show": show, "compile": compile}
_STATUSES = """exit status:
  0    success
  1    a regression, a failed or invalid benchmark, or source that does not compile
  2    bad usage, or a file that is missing, damaged or too new
  3    the device, a library or the host is unavailable
  130  interrupted"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}. See '{self.prog} --help'.", Status.BAD_INPUT)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rtcore",
        description="Inspects devices, runs and compares benchmarks, and compiles kernels.",
        epilog=_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print rtcore's version")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON instead of text"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_diagnostic("warning", str(message))
            return _run_or_report(words)
    except KeyboardInterrupt:
        print("rtcore: interrupted", file=sys.stderr)
        return Status.INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain when it flushes at exit.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.BROKEN_PIPE


def _run_or_report(words: list[str]) -> int:
    try:
        return _run(words)
    except BrokenPipeError:
        raise
    except (CommandError, SuiteError, rt.Error, OSError) as error:
        message, status = _classify(error)
        log = error.log if isinstance(error, CommandError) else ""
    show_log(log)
    print_diagnostic("error", message)
    if "--json" in words:
        show_json("error", {"error": message, "status": status, "log": log})
    return status


def _run(words: list[str]) -> int:
    parser = _make_parser()
    try:
        arguments = parser.parse_args(words)
    except SystemExit:  # --help
        return Status.OK
    if arguments.version:
        from importlib.metadata import version

        if arguments.json:
            show_json("version", {"rtcore": version("rtcore")})
        else:
            _text.show(f"rtcore {version('rtcore')}")
        return Status.OK
    if arguments.command is None:
        parser.error(f"give a command: {', '.join(_COMMANDS)}")
    return int(_COMMANDS[arguments.command].run(arguments))


def _classify(error: Exception) -> tuple[str, Status]:
    if isinstance(error, CommandError):
        return str(error), error.status
    if isinstance(error, OSError):
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        return f"{place}{error.strerror or error}", Status.BAD_INPUT
    if isinstance(error, FormatError | SuiteError):
        return str(error), Status.BAD_INPUT
    if isinstance(error, rt.DeviceUnavailableError | rt.UnsupportedError):
        return str(error), Status.UNAVAILABLE
    return str(error), Status.FAILED
