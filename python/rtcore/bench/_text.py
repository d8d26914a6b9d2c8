"""Names, quantities and tables as plain text or Markdown."""

import dataclasses
import re
import sys
import unicodedata
from collections.abc import Container, Sequence

_TIME_UNITS = ((1e3, "s"), (1.0, "ms"), (1e-3, "us"), (1e-6, "ns"))
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))


def visible(text: object) -> str:
    """One line, with whatever a terminal would act on, or could not encode, spelled as an escape."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def show(text: str) -> None:
    """Prints, in whatever encoding standard output has."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def first_of(labels: Sequence[str]) -> str:
    return labels[0] if len(labels) == 1 else f"{labels[0]} and {len(labels) - 1} more"


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    value = float(f"{value:.4g}")
    scale, unit = next((entry for entry in units if value >= entry[0]), units[-1])
    return f"{value / scale:.4g} {unit}"


def duration(milliseconds: float) -> str:
    return _scaled(milliseconds, _TIME_UNITS)


def rate(per_second: float | None, unit: str) -> str:
    return "" if per_second is None else _scaled(per_second, _PREFIXES) + unit


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(character) else 2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
    )


def _aligned(headings: Sequence[str], rows: Sequence[Sequence[object]], left: Container[str]) -> list[str]:
    columns = []
    for index, heading in enumerate(headings):
        cells = [visible(row[index]) for row in rows]
        if any(cells):
            width = max(map(_width, [heading, *cells]))
            padded = [(cell, " " * (width - _width(cell))) for cell in [heading, "-" * width, *cells]]
            columns.append([cell + gap if heading in left else gap + cell for cell, gap in padded])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]


def _literal(text: object) -> str:
    """Markdown that shows as `text`. GitHub would notify "@name" and link "#1" even after a backslash."""
    escaped = re.sub(r"[\\`*_\[\]<>|~$&!#]|:(?=[\w/])|(?<=www)\.", r"\\\g<0>", visible(text))
    return re.sub("[@#]", r"\g<0>&#8203;", escaped)


@dataclasses.dataclass(frozen=True)
class Report:
    """A table, with a title above it, and remarks and a summary below. Empty columns are left out."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    left: Container[str]  # the headings of the columns that are flush left
    remarks: Sequence[tuple[str, str]]  # a kind, such as "note", and a text
    summary: str = ""

    def text(self) -> str:
        lines = [visible(self.title), *_aligned(self.headings, self.rows, self.left)]
        lines += [f"{kind}: {visible(remark)}" for kind, remark in self.remarks]
        return "\n".join(filter(None, [*lines, self.summary]))

    def markdown(self) -> str:
        columns = [
            [heading, ":--" if heading in self.left else "--:", *cells]
            for index, heading in enumerate(self.headings)
            if any(cells := [_literal(row[index]) for row in self.rows])
        ]
        blocks = [
            self.title and f"### {_literal(self.title)}",
            "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)),
            "\n".join(f"- **{kind}:** {_literal(remark)}" for kind, remark in self.remarks),
            self.summary,
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"
