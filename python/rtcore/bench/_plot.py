"""Plots of results. Only this module needs matplotlib."""

import io
import os
from collections.abc import Sequence
from typing import NamedTuple

from rtcore._errors import UnsupportedError
from rtcore.bench import _files, _text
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
_MAX_ROWS = 200
_LOGARITHMIC_FROM = 20


class _Quantity(NamedTuple):
    title: str
    unit: str
    work: str  # the attribute that a rate divides by time; empty for time itself

    def fits(self, result: Result) -> bool:
        return not self.work or bool(getattr(result, self.work) and result.q1_ms > 1e-12)

    def quartiles(self, result: Result) -> list[float]:
        times = [result.q1_ms / 1e3, result.median_ms / 1e3, result.q3_ms / 1e3]
        return sorted(getattr(result, self.work) / time for time in times) if self.work else times


# In order of preference.
_QUANTITIES = {
    "flops": _Quantity("compute", "FLOP/s", "flops"),
    "bandwidth": _Quantity("bandwidth", "B/s", "bytes"),
    "time": _Quantity("time per call", "s", ""),
}


def plot(
    results: Sequence[Result],
    name: str,
    device_label: str,
    path: str | os.PathLike[str] | None,
    x: str | None,
    y: str | None,
) -> Figure:
    panels = _panels(results, x, y)
    heights = [3.6 if axis else 0.9 + 0.3 * len(members) for (axis, _), members in panels.items()]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, sum(heights) + 0.5), layout="constrained")
        figure.suptitle(" on ".join(filter(None, [_short(name), _short(device_label)])))
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for part, ((axis, quantity), members) in zip(parts, panels.items(), strict=True):
            if axis is None:
                _draw_rows(part.subplots(), members, quantity)
            else:
                _draw_lines(part.subplots(), members, axis, quantity)
        if path is not None:
            image = io.BytesIO()
            figure.savefig(image, format=os.path.splitext(os.fsdecode(path))[1][1:] or "png", dpi=110)
            _files.write(path, image.getvalue())
    return figure


def _panels(
    results: Sequence[Result], x: str | None, y: str | None
) -> dict[tuple[str | None, _Quantity], list[Result]]:
    """Results share a panel when they have the same quantity and the same axis, or none."""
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
    panels: dict[tuple[str | None, _Quantity], list[Result]] = {}
    for members in cases.values():
        best = next(quantity for quantity in _QUANTITIES.values() if all(map(quantity.fits, members)))
        axis = _first_numeric_axis(members) if x is None else x
        panels.setdefault((axis, best if y is None else _QUANTITIES[y]), []).extend(members)
    if sum(len(members) if axis is None else 10 for (axis, _), members in panels.items()) > _MAX_ROWS:
        raise ValueError("there are too many results for one plot: choose an axis with x=, or run fewer")
    return panels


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
    for result in results:
        others = describe({name: value for name, value in result.params.items() if name != axis})
        label = " ".join(filter(None, [result.name, others, f"[{result.mode}]"]))
        series.setdefault(label, []).append([places[result.params[axis]], *quantity.quartiles(result)])
    lines = []
    for index, points in enumerate(series.values()):
        across, low, median, high = zip(*sorted(points), strict=True)
        lines += axes.plot(across, median, marker=_MARKERS[index % len(_MARKERS)], markersize=4)
        axes.fill_between(across, low, high, color=lines[-1].get_color(), alpha=0.18, linewidth=0)
    # A label given to the legend would be left out if it began with an underscore.
    legend = axes.legend(lines, ["-"] * len(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, label in zip(legend.get_texts(), series, strict=True):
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


def _draw_rows(axes: Axes, results: list[Result], quantity: _Quantity) -> None:
    for row, result in enumerate(results):
        low, median, high = quantity.quartiles(result)
        axes.plot([low, high], [row, row], color="C0", alpha=0.4, linewidth=4)
        axes.plot(median, row, "o", color="C0")
    axes.set_yticks(range(len(results)), [_short(result.label) for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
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
    return 1.08 * max(quantity.quartiles(result)[2] for result in results) or 1.0


def _is_wide(values: list[float]) -> bool:
    return 0 < min(values) <= max(values) / _LOGARITHMIC_FROM


def _number(value: float) -> str:
    for shift, prefix in ((30, "Gi"), (20, "Mi"), (10, "Ki")):
        if value and value % (1 << shift) == 0 and value % 1000:
            return f"{value / (1 << shift):g} {prefix}"
    return f"{value:g}"


def _short(text: object) -> str:
    shown = _text.visible(text)
    return shown if len(shown) <= _LONGEST_LABEL else f"{shown[:45]}...{shown[-22:]}"
