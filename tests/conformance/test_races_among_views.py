"""The race checker finds accesses by their bytes. It must agree with a model that looks at every one."""

import random

import pytest

import rtcore as rt
from rtcore._observe import accesses

SIZE = 4096


def some_range(rng):
    size = rng.choice([1, 1, 2, 3, 4, 7, 8, 9, 16, 31, 64, 500]) if rng.random() < 0.99 else SIZE
    start = rng.randint(0, SIZE - size)
    return start, start + size


@pytest.mark.parametrize("seed", range(6))
def test_it_refuses_exactly_what_a_naive_model_does(dev, seed):
    rng, whole = random.Random(seed), dev.zeros(SIZE)
    streams = [dev.stream() for _ in range(2 + seed % 3)]
    targets = [dev.empty(SIZE) for _ in streams]
    ranges = [some_range(rng) for _ in range(400)]
    dev.synchronize()
    log, before, refused = [], [set() for _ in streams], 0  # `before` holds positions in the log
    with rt.check_races():
        for _ in range(800):
            own, other, roll = rng.randrange(len(streams)), rng.randrange(len(streams)), rng.random()
            stream, (start, stop), writes = streams[own], rng.choice(ranges), rng.random() < 0.5
            if roll < 0.02:
                stream.wait(streams[other].record())
                before[own] |= before[other]
            elif roll < 0.025:
                stream.synchronize()
                before = [known | before[own] for known in before]
            else:
                races = any(
                    position not in before[own] and (writes or wrote) and max(start, low) < min(stop, high)
                    for position, (low, high, wrote) in enumerate(log)
                )
                try:
                    if roll < 0.1:
                        stream.fill(whole[start:stop], 256)  # a call that fails leaves no access
                    elif writes:
                        stream.fill(whole[start:stop], 1)
                    else:
                        stream.copy(targets[own][start:stop], whole[start:stop])
                except (rt.RaceError, OverflowError, ValueError) as error:
                    assert roll < 0.1 or (races and isinstance(error, rt.RaceError))
                    refused += roll >= 0.1
                else:
                    assert roll >= 0.1 and not races
                    before[own].add(len(log))
                    log.append((start, stop, writes))
        dev.synchronize()
    assert refused > 20 and len(log) > 200


@pytest.mark.parametrize("order", ["ascending", "descending", "random"])
def test_disjoint_views_are_never_compared(dev, monkeypatch, order):
    rows, streams, compared = dev.empty((2400, 1), "int32"), [dev.stream(), dev.stream()], []
    indices = list(range(len(rows)))[:: -1 if order == "descending" else 1]
    if order == "random":
        random.Random(0).shuffle(indices)
    conflicts_with = accesses.Access.conflicts_with
    monkeypatch.setattr(
        accesses.Access, "conflicts_with", lambda *pair: compared.append(pair) or conflicts_with(*pair)
    )
    with rt.check_races():
        for turn, index in enumerate(indices):
            streams[turn % 2].fill(rows[index], 0)
        assert not compared
        with pytest.raises(rt.RaceError):
            streams[0].fill(rows[indices[-2001]], 0)
        dev.synchronize()
