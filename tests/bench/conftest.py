import pytest

from rtcore import bench
from rtcore.bench import _cache, _sampler


@pytest.fixture
def brief():
    """Options under which a measurement ends by count, however slow the machine."""
    return {"max_samples": 4, "noise": 0, "max_time": 600, "warmup": 0, "gate_timeout": 120, "min_clock": 0}


@pytest.fixture(autouse=True)
def _no_verdict_on_the_hosts_speed(monkeypatch):
    """On a busy machine any call may be slow enough for a note."""
    monkeypatch.setattr(_sampler, "_HOST_BOUND_MS", 1e9)


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(_cache, "flush_bytes", lambda device: 1 << 16)


@pytest.fixture(scope="session")
def increment(dev):
    return dev.compile('extern "C" __global__ void increment(int* x) { x[threadIdx.x] += 1; }')["increment"]


@pytest.fixture(scope="session")
def awkward_names():
    return [
        'say "hi", twice',
        "=1+1",
        "  +SUM(A1)",
        "-2",
        "@cmd",
        "\t=1",
        "<b>bold</b> & | *stars* `ticks`",
        "$\\notacommand{$",
        "_hidden",
        "two\r\nlines",
        "\x1b[2Jcleared\x00",
        "\u202eright to left",
        "lone \ud800 surrogate",
        "{0} %s café",
    ]


@pytest.fixture(scope="session")
def awkward(awkward_names):
    """Results with such a name wherever a user's text can go."""
    return bench.Results(
        [
            bench.Result([1.0, 2.0, 3.0], name=name, params={"n": n, name: name}, notes=[name])
            for name in awkward_names
            for n in (1, 2)
        ],
        name=awkward_names[7],
        failures=[bench.Omission(name=name, reason=name) for name in awkward_names],
        device={"id": "cpu:0", "name": "=$\\bad{$"},
    )
