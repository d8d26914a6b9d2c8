"""Threads share objects that others close and collect: each gets its own answer or a ClosedError."""

from hardening.soak import JOBS, growth, soak

from conformance.support import isolated


@isolated
def test_eight_threads_share_what_others_close_and_nothing_grows(dev):
    counts, history = soak([dev], rounds=12)
    assert {job.__name__ for job in JOBS} | {"replacements", "collections"} <= set(counts)
    # The C heap takes longer than this to stop warming up. The long soak checks it.
    assert not set(growth(history)) - {"resident KiB"}, history


def test_growth_is_told_from_warming_up_and_from_noise():
    assert growth({"driver objects": [0, 50, 50, 50, 50, 50, 99, 50]}) == {}
    assert growth({"driver objects": range(0, 80, 10)}) == {"driver objects": 30}
