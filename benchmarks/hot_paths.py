"""What rtcore's hot operations cost the host, beside cuda.core and the Python API of cuda.bindings.

It runs on the null driver, where only the libraries cost time and driver calls are counted, and exits with
status 1 if a target is missed. With --hardware it runs on the installed driver, and adds CuPy and PyTorch.
"""

import argparse
import importlib.util
import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import contenders
import interleaved
import null_driver
from contenders import Contender

import rtcore as rt

# On the null driver: the most time, as a share of the faster peer's, and the most driver calls.
TARGETS = {
    contenders.LAUNCH: (1 / 3, 1.05),
    contenders.COPY: (0.5, 1.05),
    contenders.UPLOAD: (0.5, 1.05),
    contenders.GRAPH_LAUNCH: (0.5, 1.05),
    contenders.RECORD: (0.9, 1.05),
    contenders.ELAPSED: (0.75, 1.05),
    contenders.ALLOCATE: (0.5, 2.05),
    contenders.INSTANTIATE: (None, None),
}
# Operations in one timing. Many include rtcore's occasional fence; few leave a real driver's queue room.
BATCH = {"null": 2000, "hardware": 200, "simulated": 20}
COUNTED_OPERATIONS = 20_000


def gather(hardware: bool) -> tuple[dict[str, Contender], dict[str, str]]:
    """Gives the libraries that take part, and why each of the others does not."""
    entered = {"rtcore": contenders.rtcore(), "cuda.bindings": contenders.cuda_bindings()}
    absent = {}
    optional = [("cuda.core", "cuda.core", contenders.cuda_core)]
    if hardware:
        optional += [("CuPy", "cupy", contenders.cupy), ("PyTorch", "torch", contenders.pytorch)]
    for name, module, prepare in optional:
        if importlib.util.find_spec(module) is None:
            absent[name] = "not installed"
            continue
        try:
            entered[name] = prepare()
        except Exception as error:
            absent[name] = f"{type(error).__name__}: {error}"
    return entered, absent


def timing(contender: Contender, statement: str, batch: int, drain: bool) -> Callable[[], float]:
    run = interleaved.repeated(statement, contender.names)

    def once() -> float:
        nanoseconds = run(batch)
        if drain:
            contender.synchronize()
        return nanoseconds

    return once


def driver_calls(contender: Contender, statement: str) -> float:
    """The average of one operation, with the calls that it leaves to other threads or for later."""
    run = interleaved.repeated(statement, contender.names)
    contender.synchronize()
    with null_driver.counting() as calls:
        run(COUNTED_OPERATIONS)
        contender.synchronize()
    return null_driver.charged(calls) / COUNTED_OPERATIONS


def measure(operation: str, entered: dict[str, Contender], driver: str, seconds: float) -> dict[str, Any]:
    # What instantiating leaves for later would be done during the next library's turn.
    heavy = operation == contenders.INSTANTIATE
    batch = max(BATCH[driver] // 10, 10) if heavy else BATCH[driver]
    cases = {
        (name, statement): timing(contender, statement, batch, drain=heavy or driver != "null")
        for name, contender in entered.items()
        for statement in contender.idioms.get(operation, ())
    }
    samples = interleaved.sample(cases, seconds)
    medians = {case: statistics.median(times) for case, times in samples.items()}
    best = {
        name: min((case for case in cases if case[0] == name), key=medians.__getitem__) for name, _ in cases
    }
    peer = min((name for name in best if name != "rtcore"), key=lambda name: medians[best[name]])
    row: dict[str, Any] = {
        "operation": operation,
        "ns": {name: medians[case] for name, case in best.items()},
        "fastest_peer": peer,
        "share": interleaved.share(samples[best["rtcore"]], samples[best[peer]]),
        "rounds": len(samples[best["rtcore"]]),
        "idioms": [{"library": name, "statement": text, "ns": ns} for (name, text), ns in medians.items()],
    }
    if driver == "null":
        row["calls"] = {name: driver_calls(entered[name], statement) for name, statement in best.values()}
        share, calls = row["target_share"], row["target_calls"] = TARGETS[operation]
        row["met"] = None if share is None else row["share"] <= share and row["calls"]["rtcore"] <= calls
    return row


def show(report: dict[str, Any], idioms: bool) -> None:
    def cell(value: float | None, digits: int, width: int) -> str:
        return ("-" if value is None else f"{value:.{digits}f}").rjust(width)

    names, judged = list(report["versions"]), report["driver"] == "null"
    print(f"Host time per operation in ns, on {report['device']}; {report['machine']}")
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    if report["driver"] == "simulated":
        print("SIMULATED: this is a rehearsal. The times are the simulator's, and say nothing about a GPU.")
    for name, reason in report["absent"].items():
        print(f"{name} is left out: {reason}")
    columns = "".join(name.rjust(15) for name in names) + "   share" + "  target   calls  target" * judged
    print(f"\n{'':30}{columns}")
    for row in report["operations"]:
        line = f"{row['operation']:30}" + "".join(cell(row["ns"].get(name), 0, 15) for name in names)
        line += cell(row["share"], 2, 8)
        if judged:
            line += cell(row["target_share"], 2, 8) + cell(row["calls"]["rtcore"], 3, 8)
            line += cell(row["target_calls"], 2, 8) + {True: "  met", False: "  MISSED", None: ""}[row["met"]]
        print(line)
        for idiom in row["idioms"] if idioms else ():
            print(f"{idiom['ns']:12.0f}  {idiom['library']:15}{'; '.join(idiom['statement'].splitlines())}")
    print("\nshare: rtcore's time over the fastest peer's, as the median of interleaved rounds.")
    if judged:
        print(f"calls: rtcore's driver calls, leaving out {' and '.join(sorted(null_driver.UNCHARGED))}.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", action="store_true", help="use the installed driver")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--idioms", action="store_true", help="also list each statement that was timed")
    parser.add_argument("--only", default="", metavar="TEXT", help="only operations with this in their name")
    parser.add_argument("--seconds", type=float, default=1.5, help="time to spend on each operation")
    arguments = parser.parse_args()
    operations = [operation for operation in TARGETS if arguments.only in operation]
    if not operations:
        parser.error(f"--only matches none of: {'; '.join(TARGETS)}")
    if not arguments.hardware:
        null_driver.enter()
    try:
        device = rt.device("cuda").attributes.name
    except rt.DeviceUnavailableError as error:
        parser.exit(2, f"{error}\n")
    driver = "null" if null_driver.active() else "simulated" if "Simulated" in device else "hardware"

    entered, absent = gather(arguments.hardware)
    entered["rtcore"].synchronize()
    report = {
        "version": 1,
        "driver": driver,
        "device": device,
        "machine": interleaved.machine(),
        "versions": {name: contender.version for name, contender in entered.items()},
        "absent": absent,
        "operations": [measure(operation, entered, driver, arguments.seconds) for operation in operations],
    }
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        show(report, arguments.idioms)
    return int(any(row.get("met") is False for row in report["operations"]))


if __name__ == "__main__":
    sys.exit(main())
