"""Saving, plotting and printing results and comparisons."""

import argparse
import importlib
from collections.abc import Sequence

from rtcore._cli.outcome import CommandError, Status, check_output, print_diagnostic
from rtcore.bench import Comparisons, Results
from rtcore.bench._text import show

PLOTS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    parser.add_argument("--plot", metavar="PATH", help="also draw a plot, as .png, .svg or .pdf")


def check_arguments(arguments: argparse.Namespace) -> None:
    if arguments.markdown and arguments.json:
        raise CommandError("give --markdown or --json, not both")
    if arguments.plot is not None:
        check_path(arguments.plot, None, PLOTS)


def check_path(path: str, source: str | None, endings: Sequence[str]) -> None:
    check_output(path, source)
    if not path.lower().endswith(tuple(endings)):
        raise CommandError(f"{path} must end in {', '.join(endings)}")
    if path.lower().endswith(PLOTS):
        importlib.import_module("rtcore.bench._plot")  # says so now if matplotlib is missing


def write(
    paths: Sequence[str | None], results: Results | None, drawn: Results | Comparisons | None
) -> Status:
    """Whichever of the files fails, the others are still written."""
    status = Status.OK
    for path in filter(None, paths):
        try:
            if not path.lower().endswith(PLOTS) and results is not None:
                results.save(path)
            elif drawn is not None:
                drawn.plot(path)
        except (OSError, ValueError) as error:
            print_diagnostic("error", f"{path}: {getattr(error, 'strerror', None) or error}")
            status = Status.BAD_INPUT
    return status


def show_table(shown: Results | Comparisons, arguments: argparse.Namespace) -> None:
    show(shown.to_markdown().rstrip() if arguments.markdown else shown.table())


def show_results(results: Results, arguments: argparse.Namespace) -> None:
    if arguments.json:
        show(results.to_json().rstrip())
    else:
        show_table(results, arguments)
