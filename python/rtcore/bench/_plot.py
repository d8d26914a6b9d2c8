"""Plots of results. Only this module needs matplotlib."""

import io
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from rtcore._errors import UnsupportedError
from rtcore.bench import _files, _flags, _text
from rtcore.bench._result import Result, describe

try:
    import matplotlib
    from matplotlib import ticker
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
except ImportError as error:
    raise UnsupportedError(f"Plots need matplotlib ({error}). Run: pip install matplotlib") from error

# Names are text, whatever dollar signs they hold and however the user has set up matplotlib.
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MARKERS = "osD^v<>"
_LONGEST_LABEL = 70
_MAX_INCHES = 400
_VERDICT_COLORS = {"faster": "C2", "slower": "C3", "same": "C0", "undecided": "C7"}
_LOGARITHMIC_FROM = 20


class _Quantity(NamedTuple):
    title: str
    unit: str
    work: str  # the attribute that a rate divides by time; empty for time itself

    def fits(self, result: Result) -> bool:
        return not (self.work and result.valid) or bool(getattr(result, self.work) and result.q1_ms > 1e-12)

    def quartiles(self, result: Result) -> list[float]:
        times = [result.q1_ms / 1e3, result.median_ms / 1e3, result.q3_ms / 1e3]
        return sorted(getattr(result, self.work) / time for time in times) if self.work else times


# In order of preference.
_QUANTITIES = {
    "flops": _Quantity("compute", "FLOP/s", "flops"),
    "bandwidth": _Quantity("bandwidth", "B/s", "bytes"),
    "time": _Quantity("time per call", "s", ""),
}


class _Panel(NamedTuple):
    title: str
    axis: str | None  # with none, each result has a row
    quantity: _Quantity
    results: list[Result]

    @property
    def inches(self) -> float:
        return 3.2 if self.axis else 1.0 + 0.3 * len(self.results)


class Change(NamedTuple):
    """A row of a comparison's plot."""

    label: str
    verdict: str
    ratio: float = 1.0
    interval: tuple[float, float] | None = None


def plot(
    results: Sequence[Result], title: str, path: str | os.PathLike[str] | None, x: str | None, y: str | None
) -> Figure:
    panels = _panels(results, x, y)
    heights = [panel.inches for panel in panels]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = _figure(title, sum(heights))
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for part, panel in zip(parts, panels, strict=True):
            axes = part.subplots()
            axes.set_title(_short(panel.title), loc="left", fontsize="medium", fontweight="bold")
            if panel.axis is None:
                _draw_rows(axes, panel.results, panel.quantity, bool(panel.title))
            else:
                _draw_lines(axes, panel.results, panel.axis, panel.quantity)
        _save(figure, path)
    return figure


def plot_changes(changes: Sequence[Change], title: str, path: str | os.PathLike[str] | None) -> Figure:
    if not changes:
        raise ValueError("there is no comparison to plot")
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = _figure(title, 0.8 + 0.3 * len(changes))
        axes = figure.subplots()
        axes.axvline(1, color="black", linewidth=0.8)
        for row, change in enumerate(changes):
            color = _VERDICT_COLORS.get(change.verdict)
            if color is not None:
                axes.plot(change.interval or [], [row] * len(change.interval or []), color=color, linewidth=2)
                axes.plot(change.ratio, row, "o", color=color)
            words = f"{change.ratio - 1:+.1%} {change.verdict}" if color else change.verdict.upper()
            axes.text(
                1.02, row, words, color=color or "C3", va="center", transform=axes.get_yaxis_transform()
            )
        axes.set_yticks(range(len(changes)), [_short(change.label) for change in changes])
        axes.set_ylim(len(changes) - 0.5, -0.5)
        # Half the time lies as far to the left as twice the time does to the right. One wild interval is
        # cut off, so that it cannot squeeze the rest.
        drawn = [change for change in changes if change.verdict in _VERDICT_COLORS]
        points = max((abs(math.log(change.ratio)) for change in drawn), default=0)
        ends = max((abs(math.log(end)) for change in drawn for end in change.interval or ()), default=0)
        reach = max(0.06, 1.1 * points, min(1.1 * ends, points + 0.4))
        axes.set_xscale("log")
        axes.set_xlim(math.exp(-reach), math.exp(reach))
        if reach < 0.7:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(7))
        else:
            axes.xaxis.set_major_locator(ticker.LogLocator(2, numticks=9))
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:.3g}x"))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.set_xlabel("new time over old, with its 95% interval (left is faster)")
        axes.grid(alpha=0.3)
        _save(figure, path)
    return figure


def _figure(title: str, inches: float) -> Figure:
    if inches > _MAX_INCHES:
        raise ValueError("there are too many results for one plot: choose an axis with x=, or run fewer")
    figure = Figure(figsize=(9, inches + 0.5), layout="constrained")
    figure.suptitle(_short(title, 2 * _LONGEST_LABEL))
    return figure


def _save(figure: Figure, path: str | os.PathLike[str] | None) -> None:
    if path is not None:
        image = io.BytesIO()
        figure.savefig(image, format=os.path.splitext(os.fsdecode(path))[1][1:] or "png", dpi=110)
        _files.write(path, image.getvalue())


def _panels(results: Sequence[Result], x: str | None, y: str | None) -> list[_Panel]:
    """One for each case. Cases of a single result share theirs, as one point alone shows nothing."""
    if y is not None and y not in _QUANTITIES:
        raise ValueError(f"y must be one of {', '.join(_QUANTITIES)}, not {y!r}")
    cases: dict[str, list[Result]] = {}
    for result in results:
        if (y is None or _QUANTITIES[y].fits(result)) and (x is None or x in result.params):
            cases.setdefault(result.name, []).append(result)
    if not cases:
        needs = [f" with an axis {x!r}"] * (x is not None) + [" whose work is stated"] * (
            y not in (None, "time")
        )
        raise ValueError(f"there is no result to plot{''.join(needs)}")
    panels: dict[tuple[str | None, _Quantity], _Panel] = {}
    for name, members in cases.items():
        valid = [result for result in members if result.valid]
        best = next(each for each in _QUANTITIES.values() if all(map(each.fits, valid)))
        quantity = _QUANTITIES[y] if y is not None else best if valid else _QUANTITIES["time"]
        axis = (x or _first_numeric_axis(members)) if valid else None
        case = name if axis or len(members) > 1 else None
        panels.setdefault((case, quantity), _Panel(case or "", axis, quantity, [])).results.extend(members)
    return list(panels.values())


def _series_name(result: Result, axis: str | None) -> str:
    """Within a panel that has the case's name for its title."""
    others = describe({name: value for name, value in result.params.items() if name != axis})
    return " ".join(filter(None, [others, f"[{result.mode}]", result._timed_by and f"({result._timed_by})"]))


def _are_numbers(values: Sequence[object]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


def _first_numeric_axis(results: list[Result]) -> str | None:
    for axis in results[0].params:
        values = [result.params.get(axis) for result in results]
        if _are_numbers(values) and len(set(values)) > 1:
            return axis
    return None


def _draw_lines(axes: Axes, results: list[Result], axis: str, quantity: _Quantity) -> None:
    values = list(dict.fromkeys(result.params[axis] for result in results))
    numeric = _are_numbers(values)
    places = {value: float(value or 0) if numeric else float(index) for index, value in enumerate(values)}
    series: dict[str, list[list[float]]] = {}
    invalid: dict[str, list[float]] = {}
    for result in results:
        label, place = _series_name(result, axis), places[result.params[axis]]
        if result.valid:
            series.setdefault(label, []).append([place, *quantity.quartiles(result)])
        else:
            invalid.setdefault(f"INVALID: {label}", []).append(place)
    results = [result for result in results if result.valid]
    lines = []
    for index, points in enumerate(series.values()):
        across, low, median, high = zip(*sorted(points), strict=True)
        lines += axes.plot(across, median, marker=_MARKERS[index % len(_MARKERS)], markersize=4)
        axes.fill_between(across, low, high, color=lines[-1].get_color(), alpha=0.18, linewidth=0)
    for marks in invalid.values():  # on the axis, as they have no value
        floor = axes.get_xaxis_transform()
        lines += axes.plot(marks, [0] * len(marks), "x", color="C3", transform=floor, clip_on=False)
    names = [*series, *invalid]
    if bound := [result for result in results if _flags.HOST_BOUND in result.flags]:
        rings = [(places[result.params[axis]], quantity.quartiles(result)[1]) for result in bound]
        lines += axes.plot(*zip(*rings, strict=True), "o", color="black", fillstyle="none", markersize=9)
        names.append(_flags.HOST_BOUND)
    # A label given to the legend would be left out if it began with an underscore.
    legend = axes.legend(lines, ["-"] * len(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, label in zip(legend.get_texts(), names, strict=True):
        text.set(text=_short(label), fontsize="small")
    if numeric and _is_wide(list(places.values())):
        axes.set_xscale("log")
    if not numeric or len(places) <= 12:
        labels = [_number(place) if numeric else _short(value) for value, place in places.items()]
        axes.set_xticks(list(places.values()), labels)
    elif axes.get_xscale() == "log":
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xlabel(_short(axis))
    if _is_wide([quantity.quartiles(result)[1] for result in results]):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, _with_headroom(results, quantity))
    _label_quantity(axes.yaxis, quantity)
    axes.grid(alpha=0.3)


def _draw_rows(axes: Axes, results: list[Result], quantity: _Quantity, one_case: bool) -> None:
    for row, result in enumerate(results):
        if not result.valid:
            axes.text(0.01, row, "INVALID", color="C3", va="center", transform=axes.get_yaxis_transform())
            continue
        low, median, high = quantity.quartiles(result)
        axes.plot([low, high], [row, row], color="C0", alpha=0.4, linewidth=4)
        axes.plot(median, row, "o", color="C0")
        if _flags.HOST_BOUND in result.flags:
            axes.text(1.01, row, _flags.HOST_BOUND, va="center", transform=axes.get_yaxis_transform())
    labels = [("" if one_case else f"{result.name} ") + _series_name(result, None) for result in results]
    axes.set_yticks(range(len(results)), list(map(_short, labels)))
    axes.set_ylim(len(results) - 0.5, -0.5)
    results = [result for result in results if result.valid]
    if _is_wide([quantity.quartiles(result)[1] for result in results]):
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, _with_headroom(results, quantity))
    _label_quantity(axes.xaxis, quantity)
    axes.grid(alpha=0.3)


def _label_quantity(axis: Axis, quantity: _Quantity) -> None:
    axis.set_label_text(f"{quantity.title} (median and quartiles)")
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high < 1000 * low:  # so few decades would have hardly a label
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.EngFormatter(quantity.unit))
    axis.set_minor_formatter(ticker.NullFormatter())


def _with_headroom(results: list[Result], quantity: _Quantity) -> float:
    """matplotlib's own margin is a share of the data's spread, which leaves like values on the edge."""
    return 1.08 * max((quantity.quartiles(result)[2] for result in results), default=0) or 1.0


def _is_wide(values: list[float]) -> bool:
    return bool(values) and 0 < min(values) <= max(values) / _LOGARITHMIC_FROM


def _number(value: float) -> str:
    for shift, prefix in ((30, "Gi"), (20, "Mi"), (10, "Ki")):
        if value and value % (1 << shift) == 0 and value % 1000:
            return f"{value / (1 << shift):g} {prefix}"
    return f"{value:g}"


def _short(text: object, longest: int = _LONGEST_LABEL) -> str:
    shown = _text.visible(text)
    return shown if len(shown) <= longest else f"{shown[: longest - 25]}...{shown[-22:]}"
