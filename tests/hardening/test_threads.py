"""Threads share objects that others close and collect: each gets its own answer or a ClosedError."""

from hardening.soak import JOBS, growth, soak
from hardening.usage import process_usage

from conformance.support import eventually, isolated


@isolated
def test_eight_threads_share_what_others_close_and_nothing_grows(dev):
    counts, history = soak([dev], rounds=12)
    assert {job.__name__ for job in JOBS} | {"replacements", "collections"} <= set(counts)
    del history["resident KiB"]  # the C heap takes longer than this to warm up, so the long soak checks it

    def growth_until_now():
        now = process_usage([dev])
        return growth({name: [*samples[:-1], now[name]] for name, samples in history.items()})

    eventually(lambda: not growth_until_now())


def test_growth_is_told_from_warming_up_and_from_noise():
    assert growth({"driver objects": [0, 50, 50, 50, 50, 50, 99, 50]}) == {}
    assert growth({"driver objects": range(0, 80, 10)}) == {"driver objects": 30}
