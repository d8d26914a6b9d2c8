"""Results as CSV, for spreadsheets and data frames."""

import csv
import io
from collections.abc import Mapping, Sequence

from rtcore.bench import _json
from rtcore.bench._result import Named, Omission, Result

VERSION = 1
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # spreadsheets take the full-width forms too


def _escape_formula(cell: object) -> object:
    """Quotes do not stop a spreadsheet from running text as a formula, but a leading apostrophe does."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\0", "\\x00")
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text


def encode(
    results: Sequence[Result],
    failures: Sequence[Omission],
    skipped: Sequence[Omission],
    device: Mapping[str, object],
    versions: Mapping[str, str | None],
) -> str:
    def row(entry: Named, status: str, **cells: object) -> dict[str, object]:
        return {
            "format_version": VERSION,
            "name": entry.name,
            **{f"params.{axis}": value for axis, value in entry.params.items()},
            "mode": entry.mode,
            "status": status,
            **cells,
            "device": device.get("name"),
            "rtcore": versions.get("rtcore"),
            "driver": versions.get("driver"),
        }

    rows = [
        row(
            result,
            "ok",
            **_json.statistics(result),
            samples=len(result.samples_ms),
            calls=result.calls,
            throttled=result.throttled,
            stopped_by=result.stopped_by,
            notes=" ".join(result.notes),
        )
        for result in results
    ]
    rows += [row(failure, "failed", notes=failure.reason) for failure in failures]
    rows += [row(skip, "skipped", notes=skip.reason) for skip in skipped]
    axes = dict.fromkeys(column for cells in rows for column in cells if column.startswith("params."))
    columns = [
        *("format_version", "name", *axes, "mode", "status", *_json.STATISTICS),
        *("samples", "calls", "throttled", "stopped_by", "notes", "device", "rtcore", "driver"),
    ]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(cells.get(column)) for column in columns] for cells in rows)
    return text.getvalue()
