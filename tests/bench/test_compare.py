import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtcore import bench
from rtcore.bench import _statistics
from rtcore.bench._compare import compare_one, is_settled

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
    assert found.notes[:2] == ("The devices differ: (one), then (two).", "driver went from 13.0 to 13.1.")
    assert "cannot see the noise between processes" in found.notes[2]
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


@pytest.mark.parametrize("side", ["old", "new", "added"])
def test_an_invalid_result_fails_the_comparison(side):
    good, bad = steady(1, name="k"), steady(0.01, name="k", flags=["no-work"])
    old, new = {"old": ([bad], [good]), "new": ([good], [bad]), "added": ([], [bad])}[side]
    found = bench.compare(bench.Results(old), bench.Results(new))
    assert found.regressed
    assert [each.verdict for each in found] == ["invalid"] * (side != "added")
    assert all(text in found.table() for text in ("INVALID: k [hot]", "0 faster", "1 invalid"))
    assert "%" not in found.table()


def in_processes(random, processes, *, between, level=1.0, drift=1.0):
    """Each process has a speed of its own, about which its samples are very steady."""
    speeds = np.repeat(random.lognormal(0, between, processes), 20)
    samples = level * drift * speeds * random.lognormal(0, 0.005, speeds.size)
    return bench.Result(samples.tolist(), samples_per_process=[20] * processes)


@pytest.mark.parametrize(
    ("counts", "fewest", "most"), [((1, 1), 0.25, 1), ((5, 5), 0, 0.05), ((1, 5), 0, 0.05), ((2, 2), 0, 0.05)]
)
def test_several_processes_allow_for_the_noise_between_them(counts, fewest, most):
    random = np.random.default_rng(0)
    pairs = [[in_processes(random, count, between=0.06) for count in counts] for _ in range(100)]
    assert fewest <= np.mean([bench.compare(*pair).verdict == "slower" for pair in pairs]) <= most


def test_several_processes_still_show_a_slowdown():
    random = np.random.default_rng(0)
    old, new = (in_processes(random, 5, between=0.01, level=level) for level in (1, 1.1))
    found = bench.compare(bench.Results([old]), bench.Results([new]))
    assert (found[0].verdict, found.notes) == ("slower", ())


@pytest.mark.parametrize("processes", [1, 4])
@pytest.mark.parametrize(("level", "verdict"), [(1, "same"), (1.1, "slower"), (0.9, "faster")])
def test_pairing_cancels_the_drift_that_both_sides_felt(processes, level, verdict):
    random = np.random.default_rng(0)
    drift = random.lognormal(0, 1, 20 * processes)
    old, new = (in_processes(random, processes, between=0.002, level=x, drift=drift) for x in (1, level))
    assert bench.compare(old, new).verdict == "undecided"
    found = compare_one(old, new, 0.03, paired=True)
    assert (found.verdict, found.ratio) == (verdict, pytest.approx(level, rel=0.01))


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (7, 2.365), (8, 2.306), (20, 2.086), (120, 1.980)])
def test_students_t(freedom, t):
    assert np.log(_statistics._t_interval(0, 1, freedom)[1]) == pytest.approx(t, abs=0.003)


@pytest.mark.parametrize(
    ("verdict", "ratio", "interval", "settled"),
    [
        ("slower", 1.1, (1.08, 1.12), True),
        ("slower", 1.1, (1.04, 1.16), False),
        ("faster", 0.9, (0.88, 0.92), True),
        ("faster", 0.9, (0.84, 0.96), False),
        ("same", 1.0, (0.975, 1.025), True),
        ("invalid", 1.0, (0.5, 2.0), True),
        ("undecided", 1.0, None, False),
    ],
)
def test_a_marginal_change_does_not_end_the_sampling_early(verdict, ratio, interval, settled):
    result = bench.Result([1.0])
    assert is_settled(bench.Comparison(result, result, verdict, ratio, interval), 0.03) == settled
