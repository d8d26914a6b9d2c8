"""`rtcore compare`."""

import argparse
import math

from rtcore import bench
from rtcore._cli.outcome import CommandError, Status, show_json
from rtcore.bench._compare import THRESHOLD
from rtcore.bench._result import Named
from rtcore.bench._text import show

SUMMARY = "compare two files of results, and exit with status 1 on a regression"


def _percentage(text: str) -> float:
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
    parser.add_argument(
        "--threshold",
        type=_percentage,
        default=THRESHOLD,
        metavar="PERCENT",
        help=f"the smallest change that counts (default: {THRESHOLD:.0%}%)",
    )
    parser.add_argument(
        "--strict", action="store_true", help="also fail if a benchmark is undecided, or missing from NEW"
    )


def run(arguments: argparse.Namespace) -> Status:
    found = bench.compare(bench.load(arguments.old), bench.load(arguments.new), threshold=arguments.threshold)
    if not (found.comparisons or found.failed):
        raise CommandError(f"{arguments.old} and {arguments.new} have no benchmark in common")
    unsure = bool(found.missing) or any(comparison.verdict == "undecided" for comparison in found)
    if arguments.json:
        show_json("compare", {"threshold": arguments.threshold, **_describe(found)})
    else:
        show(found.table())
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
        "notes": found.notes,
    }
