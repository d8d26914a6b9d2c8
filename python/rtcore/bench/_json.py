"""The stored format of results. docs/benchmark-results.md describes it.

Readers pass over fields that they do not know, so the version changes only when a meaning does. In
version 2 a result may be invalid, or come from several processes.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rtcore._native._base import reraise_interrupt
from rtcore.bench._errors import FormatError
from rtcore.bench._result import Omission, Result
from rtcore.bench._text import visible

FORMAT = "rtcore.bench"
VERSION = 2
# Written for other tools. The reader works them out again from the samples.
STATISTICS = ("median_ms", "q1_ms", "q3_ms", "p99_ms", "min_ms", "noise", "bytes_per_s", "flops_per_s")
_FACTS = ("name", "created", "host", "commit", "device", "versions", "baseline")

Entry = TypeVar("Entry", Result, Omission)
Built = TypeVar("Built")


def statistics(result: Result) -> dict[str, float | None]:
    values = {name: getattr(result, name) for name in STATISTICS}
    return {name: None if value == math.inf else value for name, value in values.items()}


def _fields(entry: Result | Omission) -> dict[str, Any]:
    fields = {field.name: getattr(entry, field.name) for field in dataclasses.fields(entry)}
    if isinstance(entry, Result):
        fields |= statistics(entry) | {"share_of_peak": entry.share_of_peak}
        fields["samples_ms"] = fields.pop("samples_ms")  # last, as it is long
    return fields


def encode(run: Mapping[str, Any]) -> str:
    """Takes the fields of a `Results`, and writes one benchmark to a line."""
    head = {"format": FORMAT, "version": VERSION}
    head |= {name: run[name] for name in _FACTS}
    lines = [f'"{name}": {json.dumps(value)}' for name, value in head.items()]
    for name in ("results", "failures", "skipped"):
        entries = ",".join(f"\n    {json.dumps(_fields(entry))}" for entry in run[name])
        lines.append(f'"{name}": [{entries}\n  ]' if entries else f'"{name}": []')
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"


def decode(data: bytes, origin: str, build: Callable[..., Built]) -> Built:
    document = _parse(data, origin)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError(f'{origin} is JSON, but not rtcore\'s results: it lacks "format": "{FORMAT}".')
    version = _as_int(document.get("version"))
    if type(version) is int and version > VERSION:
        raise FormatError(
            f"{origin} is in version {version!s:.20} of the results format, and this rtcore reads up to "
            f"version {VERSION}. Upgrade rtcore."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError("it has no valid version")
        return build(
            _entries(document.get("results"), "results", Result, "samples_ms"),
            failures=_entries(document.get("failures", []), "failures", Omission, "reason"),
            skipped=_entries(document.get("skipped", []), "skipped", Omission, "reason"),
            **{name: document[name] for name in _FACTS if name in document},
        )
    except (TypeError, ValueError) as error:
        reraise_interrupt(error)
        raise FormatError(f"{origin} is damaged: {visible(error)}.") from None


def _as_int(value: object) -> object:
    """JSON has one kind of number, and some tools write 1 back as 1.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse(data: bytes, origin: str) -> object:
    if not data.strip():
        raise FormatError(f"{origin} is empty.")
    try:
        return json.loads(data)  # which tells UTF-8 from UTF-16, with or without a byte order mark
    except json.JSONDecodeError as error:
        if "format_version" in error.doc[:20]:
            raise FormatError(f"{origin} is CSV, which has no samples. Save the results as JSON.") from None
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not Unicode text"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        reraise_interrupt(error)
        cause = "a number has too many digits"
    raise FormatError(f"{origin} is damaged, or is not JSON: {cause}.")


def _entries(entries: object, where: str, kind: type[Entry], content: str) -> list[Entry]:
    if not isinstance(entries, list):
        raise TypeError(f'"{where}" must be a list')
    known = [field.name for field in dataclasses.fields(kind)]
    built = []
    for index, entry in enumerate(entries):
        try:
            if not isinstance(entry, dict):
                raise TypeError("it must be an object")
            for name in ("name", "params", "mode", content):
                if name not in entry:
                    raise ValueError(f'"{name}" is missing')
            fields = {name: entry[name] for name in known if name in entry}
            fields |= {name: _as_int(fields[name]) for name in ("calls", "throttled") if name in fields}
            if isinstance(counts := fields.get("samples_per_process"), list):
                fields["samples_per_process"] = list(map(_as_int, counts))
            built.append(kind(**fields))
        except (TypeError, ValueError) as error:
            reraise_interrupt(error)
            raise ValueError(f"in {where}[{index}], {error}") from None
    return built
