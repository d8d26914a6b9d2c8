"""Results as CSV, for spreadsheets and data frames."""

import csv
import io
from collections.abc import Mapping
from typing import Any

from rtcore.bench import _json
from rtcore.bench._baseline import speedups
from rtcore.bench._result import Named, Result
from rtcore.bench._text import visible

VERSION = 2
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # spreadsheets take the full-width forms too
_SPEEDUP = ("speedup", "speedup_low", "speedup_high")


def _as_text(cell: object) -> object:
    """Quotes do not stop a spreadsheet from running text as a formula, but a leading apostrophe does."""
    if not isinstance(cell, str):
        return cell
    text = visible(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def encode(run: Mapping[str, Any]) -> str:
    """Takes the fields of a `Results`."""
    gains = speedups(run["results"], run["baseline"])

    def row(entry: Named, status: str, **cells: object) -> dict[str, object]:
        return {
            "format_version": VERSION,
            "name": entry.name,
            **{f"params.{axis}": value for axis, value in entry.params.items()},
            "mode": entry.mode,
            "status": status,
            **cells,
            "device": run["device"].get("name"),
            "rtcore": run["versions"].get("rtcore"),
            "driver": run["versions"].get("driver"),
            "host": run["host"],
            "commit": run["commit"],
        }

    def measured(result: Result) -> dict[str, object]:
        ratio, interval = gains.get(result._key, (None, None))
        return row(
            result,
            "ok" if result.valid else "invalid",
            **_json.statistics(result),
            samples=len(result.samples_ms),
            calls=result.calls,
            throttled=result.throttled,
            stopped_by=result.stopped_by,
            notes=" ".join(result.notes),
            flags=" ".join(result.flags),
            host_ms=result.host_ms,
            share_of_peak=result.share_of_peak,
            **dict(zip(_SPEEDUP, (ratio, *(interval or ())), strict=False)),
        )

    rows = list(map(measured, run["results"]))
    rows += [row(failure, "failed", notes=failure.reason) for failure in run["failures"]]
    rows += [row(skip, "skipped", notes=skip.reason) for skip in run["skipped"]]
    axes = dict.fromkeys(column for cells in rows for column in cells if column.startswith("params."))
    columns = [
        *("format_version", "name", *axes, "mode", "status", *_json.STATISTICS),
        *("samples", "calls", "throttled", "stopped_by", "notes", "device", "rtcore", "driver"),
        *("flags", "host_ms", "share_of_peak", *_SPEEDUP, "host", "commit"),
    ]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(cells.get(column)) for column in columns] for cells in rows)
    return text.getvalue()
