"""`rtcore compare`."""

import argparse
import math

from rtcore import bench
from rtcore._cli import output
from rtcore._cli.outcome import CommandError, Status, show_json
from rtcore.bench._compare import THRESHOLD
from rtcore.bench._result import Named

SUMMARY = "compare two files of results, and exit with status 1 on a regression"


def percentage(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    # Without the sign, 0.05 could mean 5% as it does in Python, or a twentieth of one.
    if not (0 <= percent <= 10_000 and (text.endswith("%") or percent == 0)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5%")
    return percent / 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the baseline, from 'rtcore bench -o FILE.json'")
    parser.add_argument("new", metavar="NEW", help="the run to judge")
    add_gate_arguments(parser)
    output.add_arguments(parser)


def add_gate_arguments(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--threshold",
        type=percentage,
        metavar="PERCENT",
        help=f"the smallest change that counts (default: {THRESHOLD:.0%}%)",
    )
    parser.add_argument(
        "--strict", action="store_true", help="also fail if a benchmark is undecided, or missing from NEW"
    )


def threshold_of(arguments: argparse.Namespace) -> float:
    return THRESHOLD if arguments.threshold is None else float(arguments.threshold)


def run(arguments: argparse.Namespace) -> Status:
    output.check_arguments(arguments)
    old, new = bench.load(arguments.old), bench.load(arguments.new)
    found = bench.compare(old, new, threshold=threshold_of(arguments))
    status = report(found, old, (arguments.old, arguments.new), arguments)
    return output.write([arguments.plot], None, found) or status


def report(
    found: bench.Comparisons, old: bench.Results, paths: tuple[str, str], arguments: argparse.Namespace
) -> Status:
    if not (found.comparisons or found.regressed):
        cause = "".join(f". In {paths[0]}, {each.label} failed: {each.reason}" for each in old.failures[:1])
        raise CommandError(f"{' and '.join(paths)} have no benchmark in common{cause}")
    unsure = bool(found.missing) or any(comparison.verdict == "undecided" for comparison in found)
    if arguments.json:
        show_json("compare", {"threshold": threshold_of(arguments), **_describe(found)})
    else:
        output.show_table(found, arguments)
    return Status.FAILED if found.regressed or (arguments.strict and unsure) else Status.OK


def _identity(entry: Named) -> dict[str, object]:
    return {"name": entry.name, "params": entry.params, "mode": entry.mode}


def _describe(found: bench.Comparisons) -> dict[str, object]:
    return {
        "regressed": found.regressed,
        "comparisons": [
            {
                **_identity(each.new),
                "verdict": each.verdict,
                "old_median_ms": each.old.median_ms,
                "new_median_ms": each.new.median_ms,
                "ratio": each.ratio,
                "interval": each.interval,
            }
            for each in found
        ],
        "failed": [{**_identity(failure), "reason": failure.reason} for failure in found.failed],
        "missing": list(map(_identity, found.missing)),
        "added": list(map(_identity, found.added)),
        "invalid": [{**_identity(each), "run": side, "flags": each.flags} for side, each in found._invalid()],
        "notes": found.notes,
    }
