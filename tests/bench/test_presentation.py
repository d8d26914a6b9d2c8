"""Tables, CSV and plots, and that names stay text in them."""

import csv
import io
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
        (bench.compare(awkward, awkward).table(), 3 + 3 * count),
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
    assert names[:6] == ['say "hi", twice', "'=1+1", "'  +SUM(A1)", "'-2", "'@cmd", "'\t=1"]
    assert "two\r\nlines" in names


def test_a_negative_number_stays_a_number():
    assert ",-2," in bench.Results([bench.Result([1], params={"n": -2})]).to_csv()


def test_names_stay_text_in_a_plot(awkward, awkward_names, tmp_path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "text.usetex": True}):
        figure = awkward.plot(tmp_path / "plot.svg")
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    texts = [node.text for node in ElementTree.parse(tmp_path / "plot.svg").iterfind(".//{*}text")]
    for name in filter(str.isprintable, awkward_names):
        assert any(text.startswith(name) for text in texts)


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
    assert [text.get_text() for text in lines.get_legend().texts] == [
        "copy to=here [hot]",
        "copy to=there [hot]",
    ]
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
