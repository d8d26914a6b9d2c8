"""Tables, CSV and plots, and that names stay text in them."""

import csv
import dataclasses
import html
import io
import re
import sys
from xml.etree import ElementTree

import pytest

import rtcore as rt
from rtcore import bench
from rtcore.bench import _text


def test_the_table():
    results = bench.Results(
        [
            bench.Result([0.001, 0.002, 0.003], name="行列", params={"n": 8}, bytes=4000, stopped_by="time"),
            bench.Result([1500], name="slow", mode="graph", calls=10, throttled=3, notes=["Mind this."]),
        ]
    )
    assert results.table().splitlines() == [
        "benchmark  parameters  mode   median      q1      q3      p99  noise  bandwidth  samples  calls  "
        "throttled  stop",
        "---------  ----------  -----  ------  ------  ------  -------  -----  ---------  -------  -----  "
        "---------  -----",
        "行列       n=8         hot      2 us  1.5 us  2.5 us  2.98 us  37.1%     2 GB/s        3         "
        "           time",
        "slow                   graph   1.5 s   1.5 s   1.5 s    1.5 s                          1     10  "
        "        3  count",
        "note: slow [graph]: Mind this.",
    ]


def test_units():
    times = [0, 1e-7, 0.00099996, 0.5, 12.345678, 2000]
    assert list(map(_text.duration, times)) == ["0 ns", "0.1 ns", "1 us", "500 us", "12.35 ms", "2 s"]


def test_names_stay_on_their_line_in_tables(awkward, awkward_names):
    count = len(awkward_names)
    for table, lines in [
        (awkward.table(), 3 + 4 * count),
        (bench.compare(awkward, awkward).table(), 4 + 3 * count),
    ]:
        assert len(table.splitlines()) == lines
        assert all(line.isprintable() for line in table.split("\n"))
        assert all(name in table for name in awkward_names if name.isprintable())
        assert r"two\r\nlines" in table


def test_names_come_back_from_json(awkward, tmp_path):
    awkward.save(tmp_path / "out.json")
    assert bench.load(tmp_path / "out.json") == awkward


def test_no_csv_cell_is_a_formula(awkward, awkward_names, tmp_path):
    awkward.save(tmp_path / "out.csv")
    rows = list(csv.reader(io.StringIO((tmp_path / "out.csv").read_bytes().decode(), newline="")))
    assert (len(rows), len({len(row) for row in rows})) == (1 + 3 * len(awkward_names), 1)
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]
    names = [row[1] for row in rows[1::2]]
    assert names[:6] == ['say "hi", twice', "'=1+1", "'  +SUM(A1)", "'-2", "'@cmd", r"\t=1"]
    assert r"two\r\nlines" in names
    assert all(cell.isprintable() for row in rows for cell in row)


def test_a_negative_number_stays_a_number():
    assert ",-2," in bench.Results([bench.Result([1], params={"n": -2})]).to_csv()


def test_names_stay_text_in_a_plot(awkward, awkward_names, tmp_path):
    import matplotlib

    # One case, as each has a panel, and panels are slow to draw.
    lines = [
        bench.Result([1], name=awkward_names[7], params={"n": n, name: name})
        for name in awkward_names
        for n in (1, 2)
    ]
    rows = [bench.Result([1], name=f"{name} alone") for name in awkward_names]
    results = dataclasses.replace(awkward, results=lines + rows)
    for drawn, copies in [(results, 2), (bench.compare(bench.Results(rows), bench.Results(rows)), 1)]:
        with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
            figure = drawn.plot(tmp_path / "plot.svg")
        figure.savefig(io.BytesIO(), format="raw", dpi=20)
        texts = [node.text for node in ElementTree.parse(tmp_path / "plot.svg").iterfind(".//{*}text")]
        for name in filter(str.isprintable, awkward_names):
            assert sum(text.startswith(name) for text in texts) >= copies


@pytest.fixture(scope="module")
def mixed():
    copies = [
        bench.Result([1, 2, 4], name="copy", params={"to": to, "bytes": size}, bytes=size)
        for to in ("here", "there")
        for size in (1 << 20, 1 << 10)
    ]
    return bench.Results([bench.Result([0.002], name="launch"), *copies])


def test_a_plot_shows_the_medians(mixed, tmp_path):
    rows, lines = mixed.plot(tmp_path / "plot.png").axes
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert [label.get_text() for label in rows.get_yticklabels()] == ["launch [hot]"]
    assert rows.lines[1].get_xydata().tolist() == [[2e-6, 0]]
    assert [text.get_text() for text in lines.get_legend().texts] == ["to=here [hot]", "to=there [hot]"]
    assert lines.get_title("left") == "copy"
    assert lines.lines[0].get_xydata().tolist() == [[1 << 10, 500 << 10], [1 << 20, 500 << 20]]
    assert [label.get_text() for label in lines.get_xticklabels()] == ["1 Mi", "1 Ki"]
    assert (lines.get_xscale(), lines.get_ylabel().split()[0]) == ("log", "bandwidth")


def test_like_values_are_not_drawn_on_the_edge():
    (rows,) = bench.Results([bench.Result([1000], name=name) for name in "ab"]).plot().axes
    (lines,) = bench.Results([bench.Result([1000], params={"n": n}) for n in (1, 2)]).plot().axes
    assert rows.get_xlim() == lines.get_ylim() == (0, pytest.approx(1.08))


def test_a_logarithmic_axis_has_several_labels():
    results = bench.Results([bench.Result([ms], params={"n": ms}) for ms in (3, 70)])
    (axes,) = results.plot().axes
    low, high = axes.get_ylim()
    assert [tick for tick in axes.get_yticks() if low < tick < high] == pytest.approx(
        [0.005, 0.01, 0.02, 0.05]
    )


def test_the_axes_of_a_plot_can_be_chosen(mixed):
    (axes,) = mixed.plot(x="to", y="time").axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 0.002], [1, 0.002]]
    for choice, message in [
        ({"x": "n"}, "an axis 'n'"),
        ({"y": "flops"}, "work is stated"),
        ({"y": "ms"}, "one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            mixed.plot(**choice)


def test_without_matplotlib_a_plot_says_what_to_install(mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "rtcore.bench._plot", raising=False)
    monkeypatch.delattr(bench, "_plot", raising=False)
    with pytest.raises(rt.UnsupportedError, match="pip install matplotlib"):
        mixed.plot()


@pytest.fixture(scope="module")
def contest():
    def result(name, ms, flags=(), **params):
        return bench.Result([ms] * 20, name=name, params=params, flags=flags, bytes=1000)

    results = [
        *(result("mm", 4 * n, ["torch", "host-clock"], impl="torch", n=n) for n in (1, 2)),
        result("mm", 1, impl="ours", n=1, block=8),
        result("mm", 0.01, ["no-work"], impl="ours", n=2, block=8),
        *(result("add", n, impl="ours", n=n) for n in (1, 2)),
    ]
    return bench.Results(results, baseline={"impl": "torch"})


def test_speedups_labels_and_invalid_results_in_tables(contest):
    headings, _, *rows = (line.strip("| ").split(" | ") for line in contest.to_markdown().splitlines())
    wanted = ("speed-up", "95% interval", "timed by", "status")
    cells = [[dict(zip(headings, row, strict=False)).get(column, "") for column in wanted] for row in rows]
    assert cells[1:5] == [
        ["baseline", "", "torch, host clock", ""],
        ["4.00x", "4.00x to 4.00x", "", ""],
        ["", "", "", "INVALID (no-work)"],
        ["", "", "", ""],
    ]
    assert all(text in contest.table() for text in ("4.00x to 4.00x", "INVALID (no-work)", "host clock"))
    assert "INVALID (no-work)" in str(contest[3])


def test_each_case_has_a_panel_and_an_invalid_result_has_no_point(contest):
    mm, add = contest.plot().axes
    assert (mm.get_title("left"), add.get_title("left")) == ("mm", "add")
    assert [text.get_text() for text in mm.get_legend().texts] == [
        "impl=torch [hot] (torch, host clock)",
        "impl=ours block=8 [hot]",
        "INVALID: impl=ours block=8 [hot]",
    ]
    assert mm.lines[1].get_xydata().tolist() == [[1, 1e6]]
    (alone,) = bench.Results([contest[3]]).plot().axes
    assert ([text.get_text() for text in alone.texts], list(alone.lines)) == (["INVALID"], [])


def test_a_comparisons_plot(contest):
    slower = [dataclasses.replace(each, samples_ms=[1.5 * each.min_ms] * 20) for each in contest[2:4]]
    new = bench.Results(slower, failures=[bench.Omission(name="broken", reason="")])
    (axes,) = bench.compare(contest, new).plot().axes
    assert [text.get_text() for text in axes.texts] == ["+50.0% slower", "INVALID", "FAILED"]
    assert axes.lines[-1].get_xydata().tolist() == [[1.5, 0]]


def test_names_stay_text_in_markdown(awkward, awkward_names):
    for shown in (awkward, bench.compare(awkward, awkward)):
        markdown = shown.to_markdown()
        active = re.sub(r"\\.|^- \*\*\w+:\*\*|^### |&#8203;", "", markdown, flags=re.MULTILINE)
        assert not re.search(r"[<>*_`$&\[\]#\\]", active)
        assert not re.search(r"@\w", markdown)
        assert len({line.count("|") for line in active.splitlines() if line.startswith("|")}) == 1
        rendered = html.unescape(re.sub(r"\\(.)", r"\1", markdown)).replace("\u200b", "")
        assert all(name in rendered for name in awkward_names if name.isprintable())


@pytest.mark.parametrize("values", [(1, 2), ("a", "b")], ids=["lines", "rows"])
def test_a_host_bound_result_does_not_win_unmarked(values):
    def run(*flags):
        return bench.Results([bench.Result([1.0], name="k", params={"n": n}, flags=flags) for n in values])

    for flags in [(), ("host-bound",)]:
        texts = [each.get_text() for each in run(*flags).plot().findobj(lambda it: hasattr(it, "get_text"))]
        assert ("host-bound" in texts) == bool(flags)
        assert ("and 1 more, in the new run" in bench.compare(run(), run(*flags)).table()) == bool(flags)
