"""Builds rtcore with no network, runs its tests and benchmarks on the GPU, and writes a report.

It installs nothing into this Python, which must have NumPy, cuda-bindings, Cython, scikit-build-core,
pytest and hypothesis. To rehearse with no GPU: scripts/simulate scripts/gpu-check
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import signal
import tempfile
import time
from pathlib import Path

from gpu_check.processes import CHECKOUT, HANG_SECONDS, Context, run_python
from gpu_check.report import ARCHIVE, REPORT, Report, tally, verdict
from gpu_check.results import NOT_RUN, RUNNING, Result, Step
from gpu_check.suites import run_suite

_BUILDS = CHECKOUT / "build/gpu-check"
_SAVE_SECONDS = 2
_CLOSING_SECONDS = 5  # to stop what still runs, and write the report
_MAX_JOBS = 12
_OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--upgrade"]
# It asks the driver itself, so that the driver's tests run even if rtcore cannot open the device.
_PROBE = """
import json, rtcore as rt
from cuda.bindings import driver as cu
rt.check(cu.cuInit(0))
names = [rt.check(cu.cuDeviceGetName(256, n)) for n in range(rt.check(cu.cuDeviceGetCount()))]
assert names, "there is no CUDA device"
versions = f"{rt.versions()}, from {rt.__path__[0]}"
print(json.dumps([[name.partition(b"\\0")[0].decode() for name in names], versions]))
"""
_HOPPER, _TRITON = "tests/hardware/test_hopper.py", "tests/hardware/test_triton.py"
# The first import of these from a cold disk could pass for a hang, so it is done during the build.
_PRELOAD = """
import contextlib
for name in ("torch", "cupy", "cuda.core", "jax", "triton"):
    with contextlib.suppress(ImportError):
        __import__(name)
"""


def _checks(added: list[str]) -> list[Step]:
    """They run one at a time, so no test disturbs a benchmark. The longest gets the time that is left."""
    hardware = sorted(str(file.relative_to(CHECKOUT)) for file in CHECKOUT.glob("tests/hardware/test_*.py"))
    other_libraries = [file for file in hardware if file not in (_HOPPER, _TRITON)]
    return [
        Step("driver", [], ["tests/driver"], share=1 / 3),
        Step("demo", ["examples/mlp.py", "--device", "cuda"]),
        Step("request", ["benchmarks/request.py"]),
        Step("hot-paths", ["benchmarks/hot_paths.py", "--hardware", "--seconds", "1"]),
        Step("tensors", ["benchmarks/gpu_tensors.py"]),
        Step("harness", ["benchmarks/harness_accuracy.py", "--device", "cuda"]),
        Step("step-gap", ["benchmarks/llm_step_gap.py", "--device", "cuda"]),
        Step("added", [], added, share=1 / 2),
        Step("hopper", [], [_HOPPER], share=1 / 4),
        Step("triton", [], [_TRITON], share=1 / 3),
        Step("other-libraries", [], other_libraries, share=1 / 2),
        Step("conformance", ["--device", "cuda"], ["tests/conformance"]),
    ]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _existing(text: str) -> str:
    if not os.path.exists(text):
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return os.path.abspath(text)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, jobs = parser.add_argument, min(len(os.sched_getaffinity(0)), _MAX_JOBS)
    add("--output", type=Path, default=CHECKOUT / "gpu-report", metavar="FOLDER")
    add("--seconds", type=_positive, default=465, help="for the whole run (default: %(default)s)")
    add("--only", nargs="+", choices=[step.name for step in _checks([])], help="run these checks")
    add("--add-tests", nargs="+", type=_existing, default=[], metavar="PATH", help="the check called 'added'")
    add("--installed", action="store_true", help="use this Python's rtcore, and build nothing")
    add("--jobs", type=_positive, default=jobs, help="test files to run at once (default: %(default)s)")
    add(
        "--hang-seconds",
        type=_positive,
        default=HANG_SECONDS,
        help="after which a test or benchmark counts as hung (default: %(default)s)",
    )
    options = parser.parse_args()
    if "added" in (options.only or ()) and not options.add_tests:
        parser.error("--only added needs --add-tests")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {options.output}: {error.strerror}")
    return options


def _plan(options: argparse.Namespace) -> list[Step]:
    checks = _checks(options.add_tests)
    wanted = set(options.only or [step.name for step in checks]) - {"added"}
    checks = [step for step in checks if step.name in wanted or (step.name == "added" and step.paths)]
    checks[-1].share = 1
    build = Step("build", ["-m", "pip", "install", "-v", *_OFFLINE, "--target", str(_BUILDS / "site"), "."])
    return [*([] if options.installed else [build]), Step("devices", ["-c", _PROBE]), *checks]


def _environment(installed: bool) -> dict[str, str]:
    site = None if installed else str(_BUILDS / "site")
    path = filter(None, [site, os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("hooks"))])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(path), "PYTHONUNBUFFERED": "1"}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # each file's process would import them all
    variables.setdefault("SKBUILD_BUILD_DIR", str(_BUILDS / "{wheel_tag}"))
    variables.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU's memory
    variables.pop("CI", None)  # here a test may skip for want of a package
    return variables


async def _run_command(context: Context, step: Step) -> Result:
    limits = {"build": math.inf, "devices": max(context.hang_seconds, HANG_SECONDS)}
    hangs_at = time.monotonic() + limits.get(step.name, context.hang_seconds)
    arguments = ["-X", "faulthandler", *step.arguments]
    ending = await run_python(context, step.name, arguments, lambda: time.monotonic() > hangs_at)
    if ending.outcome != "exited":
        return Result(ending.outcome, stacks=ending.stacks)
    return Result("failed", ending.reason) if ending.status else Result("passed")


async def _run_build(context: Context, step: Step) -> Result:
    preload = asyncio.create_task(run_python(context, "preload", ["-c", _PRELOAD], lambda: False))
    try:
        return await _run_command(context, step)
    finally:
        preload.cancel()
        await asyncio.wait([preload])


async def _run_step(context: Context, report: Report, step: Step) -> None:
    started, step.result = time.monotonic(), Result(RUNNING)
    run = run_suite if step.paths else _run_build if step.name == "build" else _run_command
    task = asyncio.create_task(run(context, step))
    while not task.done():
        report.save()
        await asyncio.wait([task], timeout=_SAVE_SECONDS)
        step.seconds = time.monotonic() - started
    step.result = task.result()
    if step.name == "devices" and step.result.outcome == "passed":
        lines = (context.logs / "devices.log").read_text(errors="replace").splitlines()
        report.gpus, report.versions = json.loads(next(line for line in lines if line.startswith('[["')))
    report.save()
    _say(f"{step.name}: {verdict(step.result)} in {step.seconds:.0f} s. {tally(step)}")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal or pipe may be gone, and the report matters more
        os.write(1, f"{text.rstrip()}\n".encode(errors="replace"))


async def _check(options: argparse.Namespace, scratch: Path) -> int:
    end = time.monotonic() + options.seconds - _CLOSING_SECONDS
    logs = scratch / "logs"
    logs.mkdir()
    context = Context(logs, scratch, _environment(options.installed), options.hang_seconds, options.jobs, end)
    report = Report(options.output, logs, _plan(options))
    received: list[signal.Signals] = []

    def interrupt(number: signal.Signals) -> None:
        received.append(number)
        context.interrupted = True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)

    obstacle = ""
    for step in report.steps:
        context.deadline = end - (1 - step.share) * max(end - time.monotonic(), 0)
        if reason := context.stopped or obstacle:
            step.result = Result(NOT_RUN, reason)
            continue
        await _run_step(context, report, step)
        if step.name in ("build", "devices") and step.result.outcome != "passed":
            obstacle = f"{step.name} did not pass"

    faulty = [step.name for step in report.steps if step.result.outcome != "passed"]
    report.ending = f"These steps did not pass: {', '.join(faulty)}." if faulty else "Every step passed."
    if received:
        report.ending = f"INTERRUPTED by {received[0].name}. {report.ending}"
    report.save()
    _say(f"{report.headline}\n{report.ending}\nSee {options.output / REPORT}, and {ARCHIVE} beside it.")
    return 128 + received[0] if received else int(bool(faulty))


def main() -> int:
    options = _parse()
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        return asyncio.run(_check(options, Path(scratch)))
