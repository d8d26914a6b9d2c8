import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtcore import bench

TRIALS = 200


def drifting(random, count):
    level, levels = random.normal(0, 0.04), []
    for step in random.normal(0, 0.024, count):
        levels.append(level := 0.8 * level + step)
    return np.exp(levels)


DISTRIBUTIONS = {
    "normal": lambda random, count: random.normal(1, 0.05, count),
    "skewed": lambda random, count: 0.9 + random.exponential(0.08, count),
    "outliers": lambda random, count: random.normal(1, 0.03, count) + 5 * (random.random(count) < 0.1),
    "coarse timer": lambda random, count: np.round(random.normal(1, 0.03, count) * 64) / 64,
    "drifting": drifting,
}
HARD = {
    "wide": lambda random, count: random.lognormal(0, 0.5, count),
    "two modes": lambda random, count: random.normal(1, 0.01, count) + 0.5 * (random.random(count) < 0.5),
    "drifting": drifting,
}


def share(verdicts, draw, counts, slowdown=1.0, **options):
    random, hits = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        old, new = draw(random, counts[0]), slowdown * draw(random, counts[1])
        hits += (
            bench.compare(bench.Result(old.tolist()), bench.Result(new.tolist()), **options).verdict
            in verdicts
        )
    return hits / TRIALS


# Five samples are over before this drift shows, so within them it is a real difference between the runs.
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        (name, counts)
        for name in DISTRIBUTIONS | HARD
        for counts in [(5, 5), (30, 30), (200, 200), (20, 500)]
        if (name, counts) != ("drifting", (5, 5))
    ],
    ids=str,
)
def test_a_run_is_seldom_called_changed_beside_its_like(name, counts):
    assert share({"faster", "slower"}, (DISTRIBUTIONS | HARD)[name], counts) <= 0.05


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_slowdown_of_a_tenth_is_found(name):
    assert share({"slower"}, DISTRIBUTIONS[name], (200, 200), 1.1) >= 0.95


def test_the_interval_has_its_stated_confidence():
    assert 0 < share({"faster", "slower"}, HARD["wide"], (100, 100), threshold=0) <= 0.05


def steady(level, count=40, **fields):
    return bench.Result(level * np.random.default_rng(count).normal(1, 0.002, count), **fields)


def test_the_four_verdicts():
    noisy = bench.Result(np.random.default_rng(0).lognormal(0, 0.5, 20))
    news = [steady(0.9), steady(1.1), steady(1.01), noisy, steady(2, count=1)]
    found = [bench.compare(steady(1), new) for new in news]
    assert [each.verdict for each in found] == ["faster", "slower", "same", "undecided", "undecided"]
    assert found[1].ratio == pytest.approx(1.1)
    assert "slower, +10.0%" in str(found[1])
    assert found[4].interval is None
    assert bench.compare(steady(1), steady(1.1), threshold=0.2).verdict == "same"


def test_a_burst_of_noise_hides_no_slowdown():
    samples = np.array(steady(1, count=200).samples_ms)
    samples[50:70] *= 5
    assert bench.compare(bench.Result(samples), steady(1.1)).verdict == "slower"


samples = st.lists(st.floats(0, 1e12), min_size=1, max_size=30).map(bench.Result)


@given(samples, samples)
def test_swapping_the_runs_mirrors_the_verdict(old, new):
    there, back = bench.compare(old, new), bench.compare(new, old)
    assert back.verdict == {"faster": "slower", "slower": "faster"}.get(there.verdict, there.verdict)
    assert there.interval is None or there.interval[0] <= there.ratio <= there.interval[1]
    assert bench.compare(old, old).verdict in ("same", "undecided")


def test_runs_are_matched_by_name_parameters_and_mode():
    old = bench.Results(
        [
            steady(1, name="a", params={"m": 1, "n": 2}),
            steady(5, name="a", params={"m": 1, "n": 2}, mode="cold"),
            steady(1, name="gone"),
            steady(1, name="broken"),
        ],
        device={"name": "one"},
        versions={"driver": "13.0", "nvrtc": "13.0"},
    )
    new = bench.Results(
        [
            steady(4, name="a", params={"m": 1, "n": 2}, mode="cold"),
            steady(1, name="a", params={"n": 2, "m": 1}),
            steady(1, name="fresh"),
        ],
        failures=[bench.Omission(name="broken", reason="wrong")],
        device={"name": "two"},
        versions={"driver": "13.1", "nvrtc": "13.0"},
    )
    found = bench.compare(old, new)
    assert [each.verdict for each in found] == ["faster", "same"]
    assert [entry.name for entry in (*found.missing, *found.added, *found.failed)] == [
        "gone",
        "fresh",
        "broken",
    ]
    assert found.notes == ("The devices differ: (one), then (two).", "driver went from 13.0 to 13.1.")
    assert found.table().endswith("1 faster, 0 slower, 1 same, 0 undecided, 1 failed, 1 missing, 1 added")
    assert found.regressed
    assert not bench.compare(old, old).regressed


def test_either_spelling_of_an_accent_is_the_same_name():
    old, new = (bench.Results([steady(1, name=word, params={"file": word})]) for word in ("\xe9", "e\u0301"))
    assert len(bench.compare(old, new)) == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"bench\.load"):
        bench.compare("old.json", "new.json")
    with pytest.raises(ValueError, match="threshold"):
        bench.compare(steady(1), steady(1), threshold=-0.1)
