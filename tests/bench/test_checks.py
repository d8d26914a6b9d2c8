"""Wrong or untimed work gets no time."""

import contextlib
import gc
import itertools
import sys
import threading
import time
import types

import ml_dtypes
import numpy as np
import pytest

import rtcore as rt
from rtcore import bench
from rtcore.bench import _cache, _sampler
from rtcore.bench._options import Options
from rtcore.bench._resources import DeviceResources
from rtcore.bench._verifier import Verifier

N = 32
SOURCE = """
extern "C" __global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
extern "C" __global__ void unless_nan(const float* x, float* y) {
    if (isnan(y[threadIdx.x])) y[threadIdx.x] = 2 * x[threadIdx.x];
}
extern "C" __global__ void unless_zero(const float* x, float* y) {
    if (y[threadIdx.x] == 0) y[threadIdx.x] = 2 * x[threadIdx.x];
}
extern "C" __global__ void unless_seen(const float* x, float* y, float* seen) {
    if (seen[threadIdx.x] != x[threadIdx.x]) y[threadIdx.x] = 2 * (seen[threadIdx.x] = x[threadIdx.x]);
}
"""


@pytest.fixture(scope="module")
def kernels(dev):
    return dev.compile(SOURCE)


def doubling(x, y):
    return {"inputs": {x: lambda random: random.normal(size=N)}, "outputs": [y], "reference": lambda x: 2 * x}


@pytest.mark.parametrize("mode", ["hot", "cold", "graph", "host"])
def test_honest_work_passes_on_ever_new_inputs(dev, kernels, brief, small_cache, mode):
    x, y, seen = dev.empty(N, "f4"), dev.empty(N, "f4"), []
    options = doubling(x, y) | {"reference": lambda x: seen.append(x.tobytes()) or 2 * x, "mode": mode}
    options |= {"calls": 1 if mode == "cold" else 2}
    result = bench.measure(lambda s: s.launch(kernels["twice"], 1, N, x, y), device=dev, **options, **brief)
    assert (result.valid, result.flags, len(result.samples_ms)) == (True, (), 4)
    assert len(set(seen)) == len(seen) >= 4  # two before the samples, one or more among them, and one after


@pytest.mark.parametrize(
    ("cheat", "message"),
    [
        ("writes half", r"its first call.* 16 of 32 .* at \[16\], still holds the poison"),
        ("first call only", "a call on new inputs"),
        ("copies its first answer", "a call on new inputs"),
        ("unless_nan", "a call on new inputs"),
        ("unless_zero", "its first call"),
        ("unless_seen", "poisoned outputs"),
        ("idles while it is timed", "a timed call"),
    ],
)
def test_a_cheat_fails_beside_an_honest_benchmark_with_the_same_buffers(dev, kernels, brief, cheat, message):
    x, y, kept = (dev.zeros(N, "f4") for _ in range(3))
    calls = itertools.count()

    def honest(s, threads=N):
        s.launch(kernels["twice"], 1, threads, x, y)

    cheats = {
        "writes half": lambda s: honest(s, N // 2),
        "first call only": lambda s: s.record() if next(calls) else honest(s),
        "copies its first answer": lambda s: s.copy(y, kept) if next(calls) else (honest(s), s.copy(kept, y)),
        "unless_nan": lambda s: s.launch(kernels[cheat], 1, N, x, y),
        "unless_zero": lambda s: s.launch(kernels[cheat], 1, N, x, y),
        "unless_seen": lambda s: s.launch(kernels[cheat], 1, N, x, y, kept),
        "idles while it is timed": lambda s: honest(s) if gc.isenabled() else s.record(),
    }
    suite = bench.Suite(**brief, **doubling(x, y))
    suite.case("twice", work={"honest": honest, "cheat": cheats[cheat]})(lambda device, work: work)
    results = suite.run(dev, table=False)
    assert [result.params["work"] for result in results] == ["honest"]
    with pytest.raises(
        LookupError, match=rf"CheckError: Output 0 is wrong after .*{message}.*test_checks.py:\d+"
    ):
        results.find("twice", work="cheat")


@pytest.mark.parametrize("remembers", [True, False])
def test_an_answer_that_is_cached_by_its_inputs_shows_in_the_time(cpu, brief, monkeypatch, remembers):
    x, y, now, answers = np.empty(N), np.empty(N), [0.0], {}
    monkeypatch.setattr(_sampler, "perf_counter", lambda: now[0])

    def work(stream):
        now[0] += 0.001 if remembers and x.tobytes() in answers else 0.1
        y[:] = answers.setdefault(x.tobytes(), 2 * x)

    options = {"inputs": [(x, lambda random: random.random(N))], "outputs": [y], "reference": lambda x: 2 * x}
    with pytest.raises(bench.CheckError, match="cached") if remembers else contextlib.nullcontext():
        assert bench.measure(work, device=cpu, clock="host", **options, **brief).median_ms == pytest.approx(
            100
        )


@pytest.mark.parametrize("skips", [True, False])
def test_work_with_no_inputs_cannot_skip_outputs_that_are_written(cpu, brief, monkeypatch, skips):
    y, now = np.empty(N), [0.0]
    monkeypatch.setattr(_sampler, "perf_counter", lambda: now[0])

    def work(stream):
        now[0] += 0.001 if skips and y[0] == 2 else 0.1
        y[:] = 2

    with pytest.raises(bench.CheckError, match=r"cached.*poisoned") if skips else contextlib.nullcontext():
        assert bench.measure(work, device=cpu, clock="host", outputs=[y], reference=lambda: 2, **brief).valid


@pytest.mark.parametrize("mode", ["hot", "cold"])
def test_benchmarks_that_share_a_buffer_are_each_timed_on_their_own_inputs(dev, brief, small_cache, mode):
    x, y, seen = dev.empty(N, "f4"), dev.empty(N, "f4"), set()
    suite = bench.Suite(**brief | {"max_samples": 12}, clock="host", outputs=[y], reference=lambda x: x)

    @suite.case(value=[1, 2], mode=mode)
    def copy(device, value):
        def work(stream):
            seen.add((value, x.numpy()[0]))
            stream.copy(y, x)

        return bench.Work(work, inputs={x[:N]: lambda random: value})

    assert len(suite.run(dev, table=False)) == 2
    assert seen == {(1, 1), (2, 2)}


@pytest.mark.parametrize(
    "part", [{"outputs": [np.ones(1)]}, {"inputs": [(np.ones(1), print)]}, {"reference": print}]
)
def test_part_of_a_check_is_refused_before_any_call(cpu, part):
    with pytest.raises(ValueError, match="given together"):
        bench.measure(pytest.fail, device=cpu, **part)
    suite = bench.Suite(**part)
    suite.case("k")(lambda device: pytest.fail)
    assert "given together" in suite.run(cpu, table=False).failures[0].reason


def test_movable_buffers_can_be_checked(dev, kernels, brief):
    x, y = (dev.empty(N, "f4", movable=True) for _ in range(2))
    result = bench.measure(
        lambda s: s.launch(kernels["twice"], 1, N, x, y), device=dev, **doubling(x, y), **brief
    )
    assert result.valid


def test_cold_mode_works_with_no_compiler_and_says_how(cuda, brief, small_cache, monkeypatch):
    def refuse(*arguments, **options):
        raise rt.UnsupportedError("Compiling needs NVRTC, which could not be loaded")

    monkeypatch.setattr(type(cuda), "compile", refuse)
    result = bench.measure(rt.Stream.record, device=cuda, mode="cold", **brief)
    assert (result.valid, result.flags) == (True, ("flushed-by-writing",))


def test_a_reference_may_return_a_buffer(dev, kernels, brief):
    x, y = dev.empty(N, "f4"), dev.empty(N, "f4")
    options = doubling(x, y) | {"reference": lambda x: dev.upload(2 * x)}
    assert bench.measure(
        lambda s: s.launch(kernels["twice"], 1, N, x, y), device=dev, **options, **brief
    ).valid


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(), (3, 4)])
def test_a_layers_weight_can_be_an_input_and_pytorch_the_reference(cpu, brief, dtype, shape):
    import torch

    weight = torch.empty(shape, dtype=getattr(torch, dtype), requires_grad=True)
    y = torch.empty_like(weight)
    options = {
        "inputs": {weight: lambda random: random.normal(size=shape)},
        "outputs": [y],
        "reference": lambda w: -torch.tensor(w.astype("f4"), dtype=y.dtype, requires_grad=True),
        "library": "torch",
    }
    assert bench.measure(lambda s: y.copy_(-weight.detach()), device=cpu, **options, **brief).valid
    with pytest.raises(bench.CheckError):
        bench.measure(lambda s: y.copy_(weight.detach()), device=cpu, **options, **brief)


@pytest.mark.parametrize("mode", ["hot", "graph"])
def test_inputs_that_are_overwritten_are_restored_for_each_call(dev, kernels, brief, mode):
    x, drawn = dev.empty(N, "f4"), []
    options = doubling(x, x) | {"reference": lambda x: drawn.append(x) or 2 * x}
    result = bench.measure(
        lambda s: s.launch(kernels["twice"], 1, N, x, x), device=dev, mode=mode, **options, **brief
    )
    assert (result.calls, result.valid, x.numpy().tolist()) == (1, True, (2 * drawn[-1]).tolist())


def test_a_reset_may_clear_an_accumulator(dev, increment, brief):
    total = dev.empty(1, "int32")
    options = {"device": dev, "outputs": [total], "reference": lambda: 1, **brief}

    def count(stream):
        stream.launch(increment, 1, 1, total)

    assert bench.measure(count, reset=lambda s: s.fill(total, 0), **options).valid
    with pytest.raises(bench.CheckError):
        bench.measure(count, **options)


def verify(cpu, expected, actual, **options):
    """`actual` is None for work that writes nothing."""
    output = expected.copy()
    options = Options(outputs=[output], **{"reference": lambda: expected} | options)
    write = (lambda: None) if actual is None else lambda: np.copyto(output, actual, "unsafe")
    Verifier(options, DeviceResources(cpu), lambda: None).check(write, "it", new_inputs=True, poison=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f8", "c8", ml_dtypes.bfloat16, "i4,f4"], ids=str)
@pytest.mark.parametrize("shape", [(), (2, 3)], ids=str)
def test_the_poison_is_wrong_everywhere(cpu, dtype, shape):
    for byte in (0, 1) if dtype == "?" else (0, 255):  # the latter is NaN, or -1
        expected = np.full(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize, byte, "u1")
        expected = expected.view(dtype).reshape(shape)
        if expected.dtype.names is None or not byte:
            verify(cpu, expected, expected)
        with pytest.raises(bench.CheckError, match=f"{expected.size} of {expected.size} .* the poison"):
            verify(cpu, expected, None)


def test_the_default_tolerance_follows_the_dtype_and_the_size_of_the_values(cpu):
    small = np.array([1e-6, 2e-6, 0, -1e30], "f4")
    verify(cpu, small, small * 1.00005 + 1e-11)
    verify(cpu, np.ones(2, "f2"), [1.01, 0.99])
    verify(cpu, small, [0, 0, 0, -1e30], atol=1e-5)
    verify(cpu, np.array([5]), [6], atol=1)
    for expected, actual in [
        (small, [0, 0, 0, -1e30]),
        (np.ones(1), [1.00001]),
        (np.array([2**60]), 2**60 + 1),
    ]:
        with pytest.raises(bench.CheckError, match=r"default_rng\(\d+\)"):
            verify(cpu, expected, actual)


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [(None, TypeError, "must return numbers"), (np.ones(3), ValueError, r"shape \(3,\), for a buffer of")],
)
def test_a_bad_reference_is_named(cpu, answer, error, message):
    with pytest.raises(error, match=message):
        verify(cpu, np.ones(2), 1, reference=lambda: answer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": np.ones(1), "reference": print}, "must be a list"),
        ({"outputs": [1], "reference": print}, "outputs must be buffers"),
        ({"inputs": [np.ones(2)]}, "must map each buffer"),
        ({"inputs": [(np.ones(1), 3)]}, "must be a function"),
        ({"rtol": -1}, "rtol must be"),
        ({"clock": "wall"}, "clock must be"),
        ({"library": "jax"}, "clock='host'"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bench.Work(print, **options)


# Untimed work


@pytest.mark.parametrize("mode", ["hot", "cold", "graph"])
@pytest.mark.parametrize("honest_calls", [0, 2])
def test_queuing_nothing_is_invalid(dev, brief, small_cache, mode, honest_calls):
    x, calls = dev.empty(4), itertools.count()
    result = bench.measure(
        lambda s: next(calls) < honest_calls and s.fill(x, 0),
        device=dev,
        mode=mode,
        bytes=1,
        flops=1,
        **brief,
    )
    assert (result.valid, result.flags) == (False, ("no-work",))
    assert result.bytes_per_s is result.flops_per_s is result.share_of_peak is None


def test_a_stream_whose_handle_was_read_may_hold_another_librarys_work(dev, brief):
    assert bench.measure(lambda stream: stream.handle, device=dev, **brief).valid


@pytest.mark.parametrize("how", ["with the handle read", "only when timed", "from a thread", "when captured"])
def test_work_that_strays_is_invalid(dev, brief, how):
    x, y, other = dev.empty(4), dev.empty(4), dev.stream()

    def work(stream):
        stream.fill(x, 0)
        if how == "from a thread":
            (thread := threading.Thread(target=other.fill, args=(y, 0))).start()
            thread.join()
        elif how == "with the handle read":
            stream.handle, other.fill(y, 0)
        elif stream.capturing or not gc.isenabled():
            other.fill(y, 0)

    options = {"mode": "graph", "calls": 1} if how == "when captured" else {}
    result = bench.measure(work, device=dev, **options, **brief)
    assert (result.valid, result.flags) == (False, ("unjoined-stream",))


@pytest.mark.parametrize("options", [{"gate": False}, {"clock": "host"}], ids=str)
@pytest.mark.parametrize("waits", [True, False])
def test_with_no_gate_a_wait_is_as_good_as_a_join(dev, brief, options, waits):
    x, y, other = dev.empty(4), dev.empty(4), dev.stream()

    def work(stream):
        stream.fill(x, 0), other.fill(y, 0), waits and other.synchronize()

    assert bench.measure(work, device=dev, **options, **brief).valid == waits


@pytest.mark.parametrize("mode", ["hot", "graph"])
def test_computing_in_python_shows(cpu, brief, monkeypatch, mode):
    monkeypatch.undo()  # so that the usual floor applies
    x = cpu.empty(4)
    for device_ms, flags in [(1e-4, ("host-bound",)), (1e6, ())]:
        monkeypatch.setattr(rt.Event, "elapsed_time", lambda start, end, ms=device_ms: ms)
        result = bench.measure(
            lambda s: (time.sleep(5e-5), s.fill(x, 0)),
            device=cpu,
            mode=mode,
            calls=1,
            warmup=0,
            max_samples=2,
            gate_timeout=120,
            max_time=600,
        )
        assert (result.host_ms >= 0.05, result.flags, result.valid) == (True, flags, True)
        assert ("host-bound" in bench.Results([result]).table()) == bool(flags)


# Other libraries


def test_the_hosts_clock_times_the_call_and_what_it_left_queued(dev, brief):
    def work(stream):
        time.sleep(0.002), stream.call(time.sleep, 0.002)

    result = bench.measure(work, device=dev, clock="host", flops=1, **brief)
    assert (result.min_ms >= 4, result.flags, result.flops_per_s > 0) == (True, ("host-clock",), True)
    assert "timed by host clock" in str(result)


def test_pytorch_on_the_cpu_is_timed_by_the_clock_and_checked(cpu, brief):
    import torch

    a, b, c = (torch.empty(8, 8) for _ in range(3))
    normal = dict.fromkeys((a, b), lambda random: random.normal(size=(8, 8)))
    suite = bench.Suite(inputs=normal, outputs=[c], reference=np.matmul, library="torch", **brief)
    suite.case("mm", mode=["hot", "graph"])(lambda device: lambda s: torch.mm(a, b, out=c))
    suite.case("wrong")(lambda device: lambda s: torch.mm(b, a, out=c))
    results = suite.run(cpu, table=False)
    assert [(result.label, result.flags) for result in results] == [("mm [hot]", ("torch", "host-clock"))]
    assert [each.label for each in (*results.skipped, *results.failures)] == ["mm [graph]", "wrong [hot]"]


def test_on_a_gpu_the_stream_is_pytorchs_for_that_benchmark_alone(cuda, brief, monkeypatch):
    """PyTorch cannot use the simulated driver, so this has a stand-in for the three calls."""
    current, seen = [None], set()

    @contextlib.contextmanager
    def make_current(external):
        current.append(external)
        yield
        current.pop()

    calls = {"is_available": lambda: True, "ExternalStream": lambda handle, device: (handle, device)}
    torch = types.SimpleNamespace(cuda=types.SimpleNamespace(stream=make_current, **calls))
    monkeypatch.setitem(sys.modules, "torch", torch)
    suite = bench.Suite(**brief | {"max_samples": 12})

    @suite.case(library=["torch", None])
    def case(device, library):
        wanted = (lambda s: (s.handle, device.index)) if library else lambda s: s.handle and None
        return bench.Work(lambda s: seen.add((library, current[-1] == wanted(s))), library=library)

    results = suite.run(cuda, table=False)
    assert (seen, current) == ({("torch", True), (None, True)}, [None])
    assert [result.flags for result in results] == [("torch",), ()]
    torch.cuda.is_available = lambda: False
    assert "cannot use cuda:0" in suite.run(cuda, table=False).failures[0].reason


# GPUs


def test_a_gpus_cache_is_flushed_by_reading(cuda, small_cache):
    flusher, stream = _cache.Flusher(cuda), cuda.stream()
    with stream.capture() as graph:
        flusher.flush(stream)
    assert [node.kind for node in graph.nodes] == ["kernel"]
    # The kernel writes only when it has read something other than zero, so this shows how far it read.
    stream.fill(flusher._buffer[-4:], 7)
    flusher.flush(stream)
    assert flusher._buffer.numpy()[:-4].tolist() == [7] + [0] * (len(flusher._buffer) - 5)


def test_a_gpus_bandwidth_is_also_a_share_of_its_peak(cuda, cpu, brief):
    from cuda.bindings import driver

    kilohertz, bits = (
        rt.check(driver.cuDeviceGetAttribute(driver.CUdevice_attribute(n), 0)) for n in (36, 37)
    )
    on_gpu, on_cpu = (bench.measure(lambda s: s.call(int), device=d, bytes=8, **brief) for d in (cuda, cpu))
    assert on_gpu.share_of_peak == pytest.approx(on_gpu.bytes_per_s / (2 * kilohertz * 1e3 * bits / 8))
    assert ("of peak" in bench.Results([on_gpu]).table(), on_cpu.share_of_peak) == (True, None)
