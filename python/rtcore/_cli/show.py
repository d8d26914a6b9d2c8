"""`rtcore show`."""

import argparse

from rtcore import bench
from rtcore._cli import output
from rtcore._cli.outcome import Status

SUMMARY = "print or plot a file of results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="results, from 'rtcore bench -o FILE.json'")
    output.add_arguments(parser)


def run(arguments: argparse.Namespace) -> Status:
    output.check_arguments(arguments)
    results = bench.load(arguments.file)
    status = output.write([arguments.plot], None, results)
    output.show_results(results, arguments)
    return status
