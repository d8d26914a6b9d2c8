"""Tuning. Times are scripted, so the verdicts do not depend on the machine."""

import functools
import itertools
import os
import threading

import numpy as np
import pytest

import rtcore as rt
from rtcore import bench
from rtcore.bench import _sampler
from rtcore.bench._fingerprint import fingerprint

OPTIONS = {"warmup": 0, "max_samples": 100, "noise": 0, "max_time": 1e6, "min_clock": 0}


@pytest.fixture
def lasting(monkeypatch, tmp_path):
    """Makes work that takes `ms` on a clock of its own, give or take `noise`."""
    now, random = [0.0], np.random.default_rng(0)
    monkeypatch.setattr(_sampler, "perf_counter", lambda: now[0])
    monkeypatch.setenv("RTCORE_CACHE_DIR", str(tmp_path))

    def make(ms, noise=0.005, **options):
        def work(stream):
            now[0] += ms * random.lognormal(0, noise) / 1e3

        return bench.Work(work, clock="host", **options)

    return make


def test_the_best_of_fifty_takes_a_fraction_of_the_samples(cpu, lasting):
    found = bench.tune(
        lambda device, a, b: lasting(1 + 0.1 * abs(a - 7) + 0.3 * abs(b - 1), 0.03),
        {"a": range(10), "b": range(5)},
        device=cpu,
        **OPTIONS,
    )
    assert (found.best, found.ties, len(found.results)) == ({"a": 7, "b": 1}, [], 50)
    assert sum(len(result.samples_ms) for result in found.results) < 0.2 * 50 * 100
    assert [result.flags[1:] for result in found.results] == [()] + [("dropped-early",)] * 49
    assert "best: a=7 b=1" in str(found)


def test_the_best_is_given_by_value_and_printed_by_label(cpu, lasting):
    found = bench.tune(lambda device, ms: lasting(ms), {"ms": {"a\nb": 1, "c": 2}}, device=cpu, **OPTIONS)
    assert (found.best, str(found).splitlines()[-1]) == ({"ms": 1}, "best: ms=a\\nb")


@pytest.mark.parametrize("noise", [0.005, 0.3])
def test_noise_is_not_crowned(cpu, lasting, noise):
    speeds = {"one": 1, "twin": 1.001, "triplet": 0.999, "slow": 4}
    found = bench.tune(lambda device, ms: lasting(ms, noise), {"ms": speeds}, device=cpu, **OPTIONS)
    assert sorted(each["ms"] for each in [found.best, *found.ties]) == [0.999, 1, 1.001]


def test_a_leader_that_fails_its_last_check_gives_way(cpu, lasting):
    def case(device, ms):
        verdicts = iter([True, ms != 1])
        return lasting(ms, reset=lambda: None, check=lambda: next(verdicts))

    found = bench.tune(case, {"ms": [1, 10, 100]}, device=cpu, **OPTIONS)
    assert (found.best, [failure.params for failure in found.results.failures]) == ({"ms": 10}, [{"ms": 1}])
    assert len(found.results[0].samples_ms) >= 20


def test_what_cannot_launch_is_skipped_and_what_is_wrong_or_untimed_cannot_win(dev, increment, brief):
    def case(device, how):
        x = device.zeros(1, "int32")
        if how == "source":
            device.compile("no such code")
        if how == "typo":
            int("x")
        if how == "idle":
            return lambda s: None
        block, shared = 2048 if how == "block" else 1, (how == "shared") << 30
        return bench.Work(
            lambda s: s.launch(increment, 1, block, x, shared=shared), check=lambda: how != "wrong"
        )

    axes = {"how": ["source", "block", "shared", "typo", "wrong", "idle", "fine"]}
    found = bench.tune(case, axes, device=dev, remember=False, **brief)
    assert (found.best, found.ties, found.results[1].flags) == ({"how": "fine"}, [], ("no-work",))
    assert [each.params["how"] for each in found.results.skipped] == ["source", "block", "shared"]
    assert [each.params["how"] for each in found.results.failures] == ["typo", "wrong"]
    with pytest.raises(rt.Error, match=r"None of the 1 variants .* at most|block"):
        bench.tune(case, {"how": ["block"]}, device=dev, **brief)


def test_variants_are_set_up_in_parallel(cpu, lasting, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    both = threading.Barrier(2, timeout=120)
    found = bench.tune(
        lambda device, ms: (both.wait(), lasting(ms))[1], {"ms": [1, 2]}, device=cpu, **OPTIONS
    )
    assert len(found.results) == 2


def test_it_is_remembered_for_the_device_and_the_code(cpu, cuda, lasting, tmp_path):
    calls, tuned = itertools.count(), []

    def case(device, ms, size):
        next(calls)
        return lasting(ms)

    def is_tuned(device=cpu, size=1, values=(2, 1), **options):
        before = next(calls)
        found = bench.tune(
            functools.partial(case, size=size), {"ms": values}, device=device, **OPTIONS | options
        )
        tuned.append(found)
        assert found.best == {"ms": 1}
        return next(calls) > before + 1

    assert [is_tuned(), is_tuned(), tuned[0] == tuned[1]] == [True, False, True]
    assert all([is_tuned(remember=False), is_tuned(size=2), is_tuned(values=(1, 3)), is_tuned(device=cuda)])
    for entry in (tmp_path / "tuning").iterdir():
        entry.write_text("damaged")
    assert [is_tuned(device=cuda), is_tuned(device=cuda)] == [True, False]


def test_a_fingerprint_follows_the_source_wherever_the_case_keeps_it(tmp_path):
    def of(text, **names):
        exec(compile(text, str(tmp_path / "suite.py"), "exec"), names)
        return fingerprint(names["case"])

    indirect = "def helper(): return SOURCES['a']\ndef case(): return lambda: helper()"
    assert of(indirect, SOURCES={"a": "x"}) == of(indirect, SOURCES={"a": "x"}, unused=1)
    assert of(indirect, SOURCES={"a": "x"}) != of(indirect, SOURCES={"a": "y"})
    assert of("def case(): return 1") != of("def case(): return 2")
    assert of("def case(): return x", x=np.ones(2)) != of("def case(): return x", x=np.ones(3))
    by_file = {
        (tmp_path / "k.cu").write_text(text) and of("def case(): return 'k.cu'") for text in ("a", "bb")
    }
    assert len(by_file) == 2
