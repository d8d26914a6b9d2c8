from pathlib import Path

import pytest

from rtcore import bench


def save(path, failures=(), count=20, **medians):
    results = [bench.Result([median] * count, name=name) for name, median in medians.items()]
    bench.Results(results, failures=[bench.Omission(name=name, reason="wrong") for name in failures]).save(
        path
    )


@pytest.mark.parametrize(
    ("new", "word", "status", "strict_status"),
    [
        ({"a": 1, "b": 2}, "2 same", 0, 0),
        ({"a": 0.5, "b": 2, "c": 1}, "1 faster", 0, 0),
        ({"a": 0.5, "b": 2.2}, "1 slower", 1, 1),
        ({"a": 1, "b": 9, "count": 1}, "2 undecided", 0, 1),
        ({"a": 1}, "missing: b", 0, 1),
        ({"a": 1, "failures": ["b"]}, "FAILED: b", 1, 1),
        ({"failures": ["a", "b"]}, "2 failed", 1, 1),
    ],
)
def test_the_status_says_whether_there_is_a_regression(rtcore, new, word, status, strict_status):
    save("old.json", a=1, b=2)
    save("new.json", **new)
    outcome = rtcore("compare", "old.json", "new.json")
    assert (outcome.status, outcome.err, word in outcome.out) == (status, "", True)
    assert rtcore("compare", "old.json", "new.json", "--strict").status == strict_status


def test_json_and_the_threshold(rtcore):
    save("old.json", a=1)
    save("new.json", a=1.25)
    outcome = rtcore("compare", "old.json", "new.json", "--json")
    (found,) = outcome.json["comparisons"]
    assert (outcome.status, outcome.json["regressed"], found["verdict"], found["ratio"]) == (
        1,
        True,
        "slower",
        1.25,
    )
    assert rtcore("compare", "old.json", "new.json", "--threshold", "30%").status == 0
    for unclear in ("0.3", "30", "nan%", "much"):
        assert rtcore("compare", "old.json", "new.json", "--threshold", unclear).is_error(2, "such as 5%")


def test_runs_with_nothing_in_common_do_not_pass(rtcore):
    save("old.json", a=1)
    save("new.json", b=1)
    assert rtcore("compare", "old.json", "new.json").is_error(2, "no benchmark in common")


def test_a_missing_damaged_or_newer_file_gets_one_line(rtcore, rtcore_process):
    save("old.json", a=1)
    whole = Path("old.json").read_text()
    Path("cut.json").write_text(whole[:150])
    Path("newer.json").write_text(whole.replace('"version": 2', '"version": 3'))
    for name, message in [
        ("ab\nsent.json", r"ab\nsent.json: No such file"),
        (".", "Is a directory"),
        ("cut.json", "cut.json is damaged"),
        ("newer.json", "Upgrade rtcore"),
    ]:
        assert rtcore("compare", "old.json", name).is_error(2, message)
        assert rtcore("compare", name, "old.json").is_error(2, message)
    assert rtcore_process("compare", "old.json", "cut.json").is_error(2, "cut.json is damaged")


def test_show_and_compare_print_markdown_and_draw(rtcore):
    save("old.json", a=1)
    results = bench.load("old.json")
    assert rtcore("show", "old.json") == (0, results.table() + "\n", "")
    assert rtcore("show", "old.json", "--json").out == results.to_json()
    for words, shown in [(["show"], results), (["compare", "old.json"], bench.compare(results, results))]:
        plot = Path(f"{words[0]}.svg")
        assert rtcore(*words, "old.json", "--markdown", "--plot", plot) == (0, shown.to_markdown(), "")
        assert "<svg" in plot.read_text("utf-8")
        assert rtcore(*words, "old.json", "--plot", "old.json").is_error(2, "must end in .png")
        assert rtcore(*words, "old.json", "--markdown", "--json").status == 2


def test_an_invalid_result_fails(rtcore):
    save("old.json", a=1)
    bench.Results([bench.Result([0.01] * 20, name="a", flags=["unjoined-stream"])]).save("new.json")
    outcome = rtcore("compare", "old.json", "new.json", "--json")
    assert (outcome.status, outcome.json["invalid"][0]["flags"]) == (1, ["unjoined-stream"])


def test_an_old_run_in_which_everything_failed_gives_the_cause(rtcore):
    bench.Results([], failures=[bench.Omission(name="k", reason="it crashed")]).save("old.json")
    bench.Results([bench.Result([1.0], name="k")]).save("new.json")
    assert rtcore("compare", "old.json", "new.json").is_error(2, "In old.json, k [hot] failed: it crashed")
