"""Figures that are judged against a peer from the same run, and the command line that prints them."""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import interleaved

Row = dict[str, Any]
Section = Callable[[bool], Iterable[Row]]


def row(name: str, ns: float, peer: str, peer_ns: float, *, times: float = 1, plus_ns: float = 0) -> Row:
    """The target is met if `ns` is at most `times` the peer's, plus `plus_ns`."""
    return {
        "name": name,
        "ns": ns,
        "peer": peer,
        "peer_ns": peer_ns,
        "ratio": ns / peer_ns,
        "target": f"+{plus_ns / 1e3:g} us" if plus_ns else f"{times:g}",
        "met": ns <= times * peer_ns + plus_ns,
    }


def main(description: str | None, sections: Mapping[str, Section]) -> int:
    """Runs the sections, each told whether to be quick. Gives 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--quick", action="store_true", help="take few samples, for rough figures")
    parser.add_argument("--only", action="append", choices=sections, help="run just this section")
    arguments = parser.parse_args()
    if not arguments.json:
        print(f"No GPU is used; {interleaved.machine()}\n")
        print(f"{'':52}{'rtcore us':>11}{'peer us':>12}{'ratio':>9}{'target':>8}{'':10}peer")
    rows = []
    for section in arguments.only or sections:
        for found in sections[section](arguments.quick):
            rows.append({"section": section, **found})
            if not arguments.json:
                print(
                    f"{found['name']:52}{found['ns'] / 1e3:11.2f}{found['peer_ns'] / 1e3:12.2f}"
                    f"{found['ratio']:9.3f}{found['target']:>8}  {'met' if found['met'] else 'MISSED':8}"
                    f"{found['peer']}",
                    flush=True,
                )
    if arguments.json:
        print(json.dumps({"version": 1, "machine": interleaved.machine(), "figures": rows}, indent=2))
    return int(not all(found["met"] for found in rows))
