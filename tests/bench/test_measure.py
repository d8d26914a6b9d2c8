import gc
import itertools
import math
import time

import numpy as np
import pytest

import rtcore as rt
from rtcore import bench
from rtcore.bench import _cache, _sampler
from rtcore.bench._options import Options
from rtcore.bench._resources import DeviceResources
from rtcore.bench._warmup import max_warmup_calls

MODES = ["hot", "cold", "graph", "host"]


def test_the_defaults(dev, increment):
    x = dev.zeros(1, "int32")
    with dev:
        result = bench.measure(lambda stream: stream.launch(increment, 1, 1, x), max_time=0.05)
    assert (result.mode, result.calls) == ("hot", 1)
    assert result.median_ms == pytest.approx(np.median(result.samples_ms))
    assert x.numpy()[0] > len(result.samples_ms) > 0


@pytest.mark.parametrize("mode", ["hot", "cold", "graph"])
def test_a_sample_covers_the_work(dev, brief, small_cache, mode):
    result = bench.measure(lambda stream: stream.call(time.sleep, 0.002), device=dev, mode=mode, **brief)
    assert (len(result.samples_ms), result.stopped_by, result.mode) == (4, "count", mode)
    assert result.min_ms >= 1.99


@pytest.mark.parametrize("mode", ["hot", "graph", "host"])
def test_a_batch_is_divided_by_its_calls(dev, brief, monkeypatch, mode):
    monkeypatch.setattr(_sampler.Sampler, "_time_batch", lambda self: 14.0)
    result = bench.measure(lambda stream: stream.call(int), device=dev, mode=mode, calls=7, **brief)
    assert (result.samples_ms, result.calls) == ((2.0,) * 4, 7)


def test_graph_mode_replays_many_calls_without_python(dev, brief, increment):
    x, captured = dev.zeros(1, "int32"), []

    def step(stream):
        captured.append(stream.capturing)
        stream.launch(increment, 1, 1, x)

    result = bench.measure(step, device=dev, mode="graph", **brief)
    assert result.calls >= 10
    assert captured == [False] * 2 + [True] * result.calls
    assert x.numpy()[0] == 2 + (1 + 4) * result.calls


def test_graph_mode_explains_a_function_that_cannot_be_captured(dev, brief):
    stream = dev.stream()
    with pytest.raises(rt.CaptureError, match="can only queue work"):
        bench.measure(rt.Stream.synchronize, stream=stream, mode="graph", **brief)
    assert not stream.capturing


def test_host_mode_times_the_calls_and_nothing_else(dev, brief, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(_sampler, "perf_counter", lambda: now[0])

    def pass_time(seconds):
        now[0] += seconds

    def step(stream):
        pass_time(0.25)
        stream.record()

    result = bench.measure(step, device=dev, mode="host", calls=3, reset=lambda: pass_time(8), **brief)
    assert result.samples_ms == (250.0,) * 4


def test_a_host_batch_fits_the_queue(dev, brief, monkeypatch):
    monkeypatch.setattr(_sampler, "_HOST_SECONDS", 1000)
    x = dev.empty(4)
    result = bench.measure(lambda s: [s.fill(x, 0) for _ in range(64)], device=dev, mode="host", **brief)
    assert result.calls == 4


def test_a_cold_sample_is_reset_then_flushed_then_run(dev, brief, small_cache, monkeypatch):
    order, flush = [], _cache.Flusher.flush

    def noted_flush(self, stream):
        flush(self, stream)
        stream.call(order.append, "flush")

    monkeypatch.setattr(_cache.Flusher, "flush", noted_flush)
    work, reset = (lambda s, word=word: s.call(order.append, word) for word in ("work", "reset"))
    bench.measure(work, device=dev, mode="cold", reset=reset, **brief)
    assert order == ["reset", "work"] * 2 + ["reset", "flush", "work"] * 4


def test_the_flush_is_sized_from_the_device(cuda, cpu, tmp_path, monkeypatch):
    assert _cache.flush_bytes(cuda) == 2 * cuda.attributes.l2_cache_size
    monkeypatch.setattr(_cache, "CPU_FOLDER", tmp_path)
    monkeypatch.setattr(_cache.os, "sched_getaffinity", lambda _: {0, 1})
    assert _cache.flush_bytes(cpu) == 256 << 20
    for core in range(3):
        for index, size, sharers in [(2, "1024K", core), (3, "8192K", "0-2")]:
            folder = tmp_path / f"cpu{core}/cache/index{index}"
            folder.mkdir(parents=True)
            (folder / "size").write_text(f"{size}\n")
            (folder / "shared_cpu_list").write_text(f"{sharers}\n")
    assert _cache.flush_bytes(cpu) == 2 * (1 + 1 + 8) << 20


@pytest.mark.parametrize(
    ("sample_ms", "calls"), [(0, 128), (0.0125, 16), (0.25, 6), (2, 3), (20, 1), (100, 0)]
)
def test_on_the_cpu_untimed_calls_lead_each_hot_sample(cpu, brief, monkeypatch, sample_ms, calls):
    order, record = [], rt.Stream.record
    monkeypatch.setattr(rt.Stream, "record", lambda *arguments: (order.append("|"), record(*arguments)))
    monkeypatch.setattr(rt.Event, "elapsed_time", lambda start, end: sample_ms)
    bench.measure(lambda stream: order.append("w"), device=cpu, **brief)
    assert "".join(order) == "www" + "w|w|" + ("w" * calls + "|w|") * 3


def test_a_samples_warmup_fits_the_time_and_the_queue():
    options = Options(max_time=5, min_samples=20)
    costs = [(1e-6, 1), (1 / 64, 1), (9, 1), (1e-6, 300), (1e-6, 3000)]
    assert [max_warmup_calls(options, *cost) for cost in costs] == [128, 16, 1, 3, 0]


@pytest.mark.parametrize("mode", MODES)
def test_every_call_follows_a_reset(dev, brief, small_cache, increment, mode):
    x, seen = dev.zeros(1, "int32"), dev.pinned(1, "int32")
    totals = []

    def step(stream):
        stream.launch(increment, 1, 1, x)
        stream.copy(seen, x)
        stream.call(lambda: totals.append(int(seen.array[0])))

    def check():
        return x.numpy() == 1

    result = bench.measure(step, device=dev, mode=mode, reset=lambda s: s.fill(x, 0), check=check, **brief)
    assert result.calls == 1
    assert len(totals) > 4
    assert set(totals) == {1}


def asserts():
    raise AssertionError("off by\none")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("check", [lambda: False, lambda s: np.array([True, False]), asserts])
def test_a_wrong_kernel_gets_no_time(dev, brief, mode, check):
    calls = []
    with pytest.raises(bench.CheckError, match="its first call"):
        bench.measure(calls.append, device=dev, mode=mode, check=check, **brief)
    assert len(calls) == 1


def test_a_kernel_that_goes_wrong_later_gets_no_time(dev, brief):
    verdicts = iter([True, False])
    with pytest.raises(bench.CheckError, match="after the last sample"):
        bench.measure(rt.Stream.record, device=dev, reset=lambda: None, check=lambda: next(verdicts), **brief)


def test_work_that_a_graph_leaves_out_fails_the_check(dev, brief):
    done = []
    with pytest.raises(bench.CheckError, match="a replay"):
        bench.measure(
            done.append, device=dev, mode="graph", reset=done.clear, check=lambda: bool(done), **brief
        )


@pytest.mark.parametrize("verdict", [0.7, 0, "wrong", np.zeros(0, bool), np.ones(3)])
def test_a_check_must_give_a_clear_answer(cpu, brief, verdict):
    with pytest.raises(TypeError, match="must return True, False or None"):
        bench.measure(rt.Stream.record, device=cpu, check=lambda: verdict, **brief)


@pytest.fixture
def scripted(cpu, monkeypatch):
    """Measures with a clock that moves only by the given samples."""

    def measure(milliseconds, **options):
        now, samples = [0.0], itertools.cycle(milliseconds)

        def take(self):
            sample = next(samples)
            now[0] += sample / 1e3
            return sample

        monkeypatch.setattr(_sampler, "perf_counter", lambda: now[0])
        monkeypatch.setattr(_sampler.Sampler, "_time_batch", take)
        result = bench.measure(rt.Stream.record, device=cpu, warmup=0, **options)
        return result.stopped_by, len(result.samples_ms)

    return measure


def test_it_stops_on_noise_count_or_time_and_says_which(scripted):
    assert scripted([1.0, 1.001]) == ("noise", 20)
    assert scripted([1.0, 1.001, 1.002, 1.003, 50.0], min_samples=35) == ("noise", 35)
    assert scripted([1.0, 1.1], noise=0.1) == ("noise", 20)
    assert scripted([1.0, 1.1]) == ("count", 2000)
    assert scripted([1.0], noise=0, max_samples=30) == ("count", 30)
    assert scripted([500.0, 1000.0]) == ("time", 7)
    assert scripted([1.0], max_time=0) == ("time", 1)


def test_the_warm_up_lasts_as_long_as_asked(cpu, brief, monkeypatch):
    calls = []
    monkeypatch.setattr(_sampler, "perf_counter", lambda: len(calls))
    bench.measure(calls.append, device=cpu, reset=lambda: None, **brief | {"warmup": 10})
    assert len(calls) == 1 + 10 + 4


def test_a_function_that_ignores_its_stream_is_noted(dev, brief):
    x, other = dev.empty(4), dev.stream()
    assert "queued nothing" in str(bench.measure(lambda _: other.fill(x, 0), device=dev, **brief))
    assert bench.measure(lambda stream: stream.fill(x, 0), device=dev, **brief).notes == ()


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize("joins", ["stream", "event", "early event", None])
def test_work_on_another_stream_is_noted_unless_it_forks_and_joins(dev, brief, forks, joins):
    x, y, other = dev.empty(4), dev.empty(4), dev.stream()

    def step(stream):
        stream.fill(x, 0)
        if forks:
            other.wait(stream)
        early = other.record()
        other.fill(y, 0)
        if joins:
            stream.wait({"stream": other, "event": other.record(), "early event": early}[joins])

    timed = forks and joins in ("stream", "event")
    assert ("another stream was not timed" in str(bench.measure(step, device=dev, **brief))) != timed


def test_a_reset_on_another_stream_is_waited_for(dev, brief):
    other, order = dev.stream(), []

    def reset():
        other.call(time.sleep, 0.01)
        other.call(order.append, "reset")

    bench.measure(lambda _: order.append("work"), device=dev, reset=reset, **brief)
    assert order == ["reset", "work"] * 6


def test_queuing_alone_has_no_bandwidth(dev, brief):
    x = dev.empty(4)
    for gate in (True, False):
        result = bench.measure(
            lambda s: s.fill(x, 0), device=dev, mode="host", bytes=4, flops=4, gate=gate, **brief
        )
        assert (result.bytes_per_s is None, result.flops_per_s is None) == (gate, gate)


@pytest.mark.parametrize("calls", [None, 3])
def test_a_replay_that_a_reset_cuts_to_one_call_is_noted(dev, brief, calls):
    x = dev.empty(4)
    result = bench.measure(
        lambda s: s.fill(x, 0), device=dev, mode="graph", reset=lambda: None, calls=calls, **brief
    )
    assert (result.calls, "one call" in str(result)) == (calls or 1, calls is None)


def test_the_flush_memory_is_made_before_the_time_runs(dev, brief, small_cache):
    with DeviceResources(dev) as resources:
        _sampler.Sampler(lambda _: None, Options(mode="cold", **brief), resources, dev.stream()).prepare()
        assert resources._flusher is not None


def test_the_stream_is_current_and_the_collector_waits(dev, brief):
    seen = []
    bench.measure(lambda s: seen.append((rt.current_stream() is s, gc.isenabled())), device=dev, **brief)
    assert set(seen[2:]) == {(True, False)}
    assert gc.isenabled()


def test_a_stream_of_the_users_own(cpu, cuda, brief):
    seen = set()
    bench.measure(seen.add, stream=cpu.default_stream, gate=False, **brief)
    assert seen == {cpu.default_stream}
    with pytest.raises(ValueError, match="gate=False"):
        bench.measure(seen.add, stream=cpu.default_stream)
    with pytest.raises(ValueError, match="belongs to cpu:0"):
        bench.measure(seen.add, stream=cpu.stream(), device=cuda)


class Delegating(rt.Dispatcher):
    def dispatch(self, task):
        task()

    def dispatch_parallel(self, task, parallelism):
        for index in range(parallelism):
            task(index, 0)

    def sync(self):
        pass


@pytest.mark.parametrize("mode", MODES)
def test_a_stream_whose_dispatcher_is_python(cpu, brief, small_cache, mode):
    stream = cpu.stream(dispatcher=Delegating())
    assert len(bench.measure(lambda s: s.call(int), stream=stream, mode=mode, **brief).samples_ms) == 4


async def coroutine(stream):
    pass


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("fn", None, TypeError),
        ("fn", coroutine, TypeError),
        ("mode", "warm", ValueError),
        ("mode", ["hot"], TypeError),
        ("reset", 1, TypeError),
        ("check", True, TypeError),
        ("noise", -1, ValueError),
        ("noise", "1%", TypeError),
        ("max_time", math.nan, ValueError),
        ("max_time", 10**400, ValueError),
        ("min_samples", 0, ValueError),
        ("max_samples", 1.5, TypeError),
        ("warmup", math.inf, ValueError),
        ("calls", 0, ValueError),
        ("bytes", -1, ValueError),
        ("flops", True, TypeError),
        ("gate", "no", TypeError),
        ("gate_timeout", 0, ValueError),
        ("min_clock", 90, ValueError),
        ("stream", 0, TypeError),
        ("name", 1, TypeError),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_option_is_named_before_anything_runs(cpu, option, value, error):
    calls = []
    with pytest.raises(error, match=f"^{option} must"):
        bench.measure(**{"fn": calls.append, "device": cpu, option: value})
    assert calls == []


def test_a_cold_sample_cannot_be_a_batch(cpu):
    with pytest.raises(ValueError, match="one call"):
        bench.measure(print, device=cpu, mode="cold", calls=2)


def test_the_statistics():
    result = bench.Result(np.arange(101, 0, -1), bytes=51_000, flops=102_000)
    assert (result.min_ms, result.q1_ms, result.median_ms, result.q3_ms, result.p99_ms) == (
        1,
        26,
        51,
        76,
        100,
    )
    assert result.samples_ms[:2] == (101, 100)
    assert (result.bytes_per_s, result.flops_per_s) == (1e6, 2e6)
    assert "51 ms" in repr(result)
    assert "1 MB/s, 2 MFLOP/s" in str(result)
    assert bench.Result([1]).bytes_per_s is None
    assert bench.Result([0], bytes=1).bytes_per_s is None


def test_noise_is_the_relative_deviation_without_the_outliers():
    samples = np.random.default_rng(0).normal(4, 0.2, 20_000)
    samples[:100] = 1000
    assert bench.Result(samples).noise == pytest.approx(0.05, rel=0.03)
    assert (bench.Result([1]).noise, bench.Result([0, 0]).noise) == (math.inf, 0)
