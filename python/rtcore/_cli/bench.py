"""`rtcore bench`."""

import argparse
import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Sequence

from rtcore._cli import compare, output
from rtcore._cli.outcome import CommandError, Status, print_diagnostic, show_json
from rtcore._errors import DeviceUnavailableError
from rtcore.bench import Results, _loading, _options
from rtcore.bench._compare import compare_runs
from rtcore.bench._jobs import InWorkers, Job
from rtcore.bench._plan import MAX_PROCESSES, TIMEOUT, Plan, Source
from rtcore.bench._progress import ProgressBar
from rtcore.bench._remote import OnHost
from rtcore.bench._text import show

SUMMARY = "measure this machine's latencies and copy bandwidth, or run the suite in a file"

_OVERRIDES = ("max_time", "max_samples", "noise", "min_clock")
_BUILT_IN = os.path.join(os.path.dirname(__file__), "machine_suite.py")
# Each of these means something only beside another argument.
_NEEDS = {
    **dict.fromkeys(("suite", "against"), "file"),
    **dict.fromkeys(("send", "python"), "on"),
    **dict.fromkeys(("against_python", "strict", "threshold"), "against"),
}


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
    add(
        "-k",
        "--only",
        metavar="TEXT",
        action="append",
        default=[],
        help="run only the benchmarks with this parameter, such as n=64, or this in their label (repeatable)",
    )
    add("--list", action="store_true", help="print the labels and run nothing")
    output.add_arguments(parser)
    add("--max-time", type=float, metavar="SECONDS", help="stop each benchmark after this long")
    add("--max-samples", type=int, metavar="COUNT", help="stop each benchmark at this many samples")
    add("--noise", type=float, metavar="SHARE", help="stop each benchmark below this noise, such as 0.01")
    add("--min-clock", type=float, metavar="SHARE", help="drop samples throttled below this; 0 keeps all")

    add = parser.add_argument_group("worker processes", "Each of these isolates the run.").add_argument
    add("--isolate", action="store_true", help="let a crash, hang or fault fail only its own benchmark")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"fail a benchmark whose set-up, or one turn, takes longer (default: {TIMEOUT:g})",
    )
    add("--processes", type=int, metavar="COUNT", help="sample in this many processes, one after another")
    add("--on", metavar="HOST", help="run on another machine, over ssh")
    add("--send", metavar="PATH", nargs="+", action="extend", help="files and folders that the host needs")
    add("--python", metavar="PATH", help="the host's Python (default: python3)")

    group = parser.add_argument_group("old against new")
    group.add_argument("--against", metavar="OLD", help="run this suite too, in turns, and compare")
    group.add_argument("--against-python", metavar="PATH", help="the Python for OLD")
    compare.add_gate_arguments(group)


def run(arguments: argparse.Namespace) -> Status:
    plan = _plan(arguments)
    output.check_arguments(arguments)
    for path in arguments.output:
        output.check_path(path, arguments.file, (".json", ".csv", *output.PLOTS))
    if arguments.list:
        with _stdout_to_stderr(arguments.json):
            labels = _labels(plan, arguments)
        if arguments.json:
            show_json("labels", {"labels": labels})
        else:
            show("\n".join(labels))
        return Status.OK
    job = None
    try:
        with (
            _stdout_to_stderr(arguments.json or arguments.markdown),
            _job(plan, arguments) as job,
            ProgressBar(None) as bar,
        ):
            job.run(bar)
    except KeyboardInterrupt:
        _report_so_far(job, plan, arguments)
        raise
    except DeviceUnavailableError as error:
        if not _report_so_far(job, plan, arguments):
            raise
        print_diagnostic("error", str(error))  # with --json, the results are the one object
        return Status.UNAVAILABLE
    return _report(job.results(), plan, arguments)


def _plan(arguments: argparse.Namespace) -> Plan:
    for name, needed in _NEEDS.items():
        if getattr(arguments, needed) is None and not any(
            getattr(arguments, name) is x for x in (None, False)
        ):
            partner = "a FILE" if needed == "file" else f"--{needed}"
            raise CommandError(f"--{name.replace('_', '-')} needs {partner}")
    if arguments.send and arguments.file is None:
        raise CommandError("--send needs a FILE. Put that first, since --send takes every path after it.")
    overrides = {name: value for name in _OVERRIDES if (value := getattr(arguments, name)) is not None}
    try:
        _options.checked(overrides)
        timeout = TIMEOUT if arguments.timeout is None else arguments.timeout
        _options.check_float(timeout, "timeout", 0.001)
        if arguments.processes is not None:
            _options.check_int(arguments.processes, "processes", 1, MAX_PROCESSES)
    except ValueError as error:
        raise CommandError(f"--{str(error).replace('_', '-')}") from None
    sources = [Source(_BUILT_IN if arguments.file is None else arguments.file, arguments.suite)]
    if arguments.against is not None:
        sources.append(Source(arguments.against, arguments.suite, arguments.against_python))
    processes = 0 if arguments.list else arguments.processes
    threshold = compare.threshold_of(arguments)
    return Plan(sources, arguments.device, arguments.only, overrides, timeout, processes, threshold)


@contextlib.contextmanager
def _job(plan: Plan, arguments: argparse.Namespace) -> Iterator[Job]:
    if arguments.on is not None:
        yield OnHost(plan, arguments.on, arguments.python or "python3", arguments.send or [])
    elif arguments.isolate or arguments.timeout or arguments.processes or arguments.against is not None:
        yield InWorkers(plan)
    else:
        with _loading.default_device(plan.device), _loading.script_environment(plan.sources[0]):
            suite = _loading.find_suite(plan.sources[0])
            suite._choose(plan.only)
            yield suite._in_process(_loading.open_device(None), plan.only, plan.overrides)


def _labels(plan: Plan, arguments: argparse.Namespace) -> list[str]:
    if arguments.on is None:
        with _loading.default_device(plan.device), _loading.script_environment(plan.sources[0]):
            return [each.identity.label for each in _loading.find_suite(plan.sources[0])._choose(plan.only)]
    # The file may need the host's GPU. With no process to sample in, every benchmark is left out.
    with _job(plan, arguments) as job:
        job.run(ProgressBar(False))
    return [each.label for each in job.results()[0].skipped]


def _report_so_far(job: Job | None, plan: Plan, arguments: argparse.Namespace) -> bool:
    """Says whether there was anything to report."""
    # An empty file must not replace the results of an earlier run.
    if job and (so_far := job.results()) and (so_far[0].results or so_far[0].failures):
        with contextlib.suppress(CommandError):
            _report(so_far, plan, arguments)
            return True
    return False


def _report(results: Sequence[Results], plan: Plan, arguments: argparse.Namespace) -> Status:
    new, paths = results[0], [*arguments.output, arguments.plot]
    if arguments.against is None:
        written = output.write(paths, new, new if new.results else None)
        output.show_results(new, arguments)
        return written or (Status.FAILED if new.failures or not all(x.valid for x in new) else Status.OK)
    found = compare_runs(results[1], new, plan.threshold, paired=True)
    written = output.write(paths, new, found if found.comparisons or found.failed else None)
    return max(written, compare.report(found, results[1], (arguments.against, arguments.file), arguments))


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
