"""Threads share objects that others close and collect: each gets its own answer or a ClosedError."""

from hardening.soak import JOBS, SLACK, growth, soak

from conformance.support import isolated


@isolated
def test_eight_threads_share_what_others_close_and_nothing_grows(dev):
    counts, samples = soak([dev], rounds=12)
    assert {job.__name__ for job in JOBS} | {"replacements", "collections"} <= set(counts)
    # Python and the C library take longer than this to stop warming up, and a sanitizer never does.
    assert not set(growth(samples)) - {"resident KiB"}, samples


def test_growth_is_told_from_warming_up_and_from_noise():
    def samples(handles):
        return [dict.fromkeys(SLACK, 0) | {"driver objects": count} for count in handles]

    assert growth(samples([0, 50, 50, 50, 50, 50, 99, 50])) == {}
    assert growth(samples(range(0, 80, 10))) == {"driver objects": 30}
