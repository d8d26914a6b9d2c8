"""Timing one function."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import rtcore as rt
from rtcore.bench._libraries import is_timed_by_host
from rtcore.bench._options import Inputs, Mode, Options, check_function
from rtcore.bench._resources import DeviceResources
from rtcore.bench._result import Result
from rtcore.bench._sampler import Sampler


def measure(
    fn: Callable[[rt.Stream], object],
    *,
    device: rt.Device | str | None = None,
    mode: Mode = "hot",
    reset: Callable[..., object] | None = None,
    check: Callable[..., object] | None = None,
    noise: float = Options.noise,
    max_time: float = Options.max_time,
    min_samples: int = Options.min_samples,
    max_samples: int = Options.max_samples,
    warmup: float = Options.warmup,
    calls: int | None = None,
    bytes: float | None = None,
    flops: float | None = None,
    gate: bool = True,
    gate_timeout: float = Options.gate_timeout,
    min_clock: float = Options.min_clock,
    stream: rt.Stream | None = None,
    name: str | None = None,
    inputs: Inputs = (),
    outputs: Sequence[Any] = (),
    reference: Callable[..., object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    clock: Literal["device", "host"] = "device",
    library: Literal["torch"] | None = None,
) -> Result:
    """Times the work that `fn(stream)` queues.

    Args:
        device: By default the current one.
        mode: "hot", "cold" (the cache is flushed before each sample), "graph" (many calls in one replay)
            or "host" (the cost of queuing alone).
        reset: Runs untimed before each sample. It takes the stream, or nothing.
        check: Runs after the first call and, given a `reset`, after one more at the end. It takes the
            stream or nothing, and returns a bool or asserts. A failure raises `CheckError`.
        noise: Stop once there are `min_samples` and their relative spread is below this.
        max_time: Stop after this many seconds of sampling.
        max_samples: Stop at this many samples.
        warmup: Seconds of untimed calls, after the first.
        calls: Calls in one sample. Modes "graph" and "host" choose it, unless there is a `reset`.
        bytes, flops: The work of one call, for `bytes_per_s` and `flops_per_s`.
        gate: Hold the stream until each sample is queued. Turn it off for a function that waits.
        gate_timeout: Seconds that `fn` may block, beyond its usual time, before `BlockedError`.
        min_clock: Drop samples taken while power or heat holds a GPU below this share of its normal
            clock. Zero keeps them all.
        stream: By default a new one.
        name: By default the function's.
        inputs: Maps each input buffer to a function of a NumPy `Generator` that gives its values.
        outputs: The buffers that the work writes.
        reference: Takes the inputs' values, in order, and returns the expected outputs. They are checked on
            new inputs before, during and after the timing. A difference raises `CheckError`.
        rtol, atol: The difference allowed. By default it suits the dtype and the size of the values.
        clock: "host" times work that is done when `fn` returns, such as NumPy's.
        library: "torch" times the work that PyTorch queues.
    """
    check_function(fn, "fn")
    options = Options(
        mode=mode,
        reset=reset,
        check=check,
        noise=noise,
        max_time=max_time,
        min_samples=min_samples,
        max_samples=max_samples,
        warmup=warmup,
        calls=calls,
        bytes=bytes,
        flops=flops,
        gate=gate,
        gate_timeout=gate_timeout,
        min_clock=min_clock,
        inputs=inputs,
        outputs=outputs,
        reference=reference,
        rtol=rtol,
        atol=atol,
        clock=clock,
        library=library,
    )
    if name is None:
        name = str(getattr(fn, "__name__", type(fn).__name__))
    elif not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    stream = _stream_for(device, stream, options)
    with DeviceResources(stream.device) as resources:
        sampler = Sampler(fn, options, resources, stream)
        with sampler.current():
            sampler.prepare()
            while not sampler.stopped_by:
                sampler.sample()
            sampler.finish()
        return Result(sampler.samples, name=name, mode=mode, **sampler.describe())


def chosen_device(device: rt.Device | str | None) -> rt.Device:
    return rt.current_device() if device is None else rt.device(device)


def _stream_for(device: rt.Device | str | None, stream: object, options: Options) -> rt.Stream:
    if stream is None:
        return chosen_device(device).stream()
    if not isinstance(stream, rt.Stream):
        raise TypeError(f"stream must be a stream, not {type(stream).__name__}")
    if device is not None and rt.device(device) is not stream.device:
        raise ValueError(f"the stream belongs to {stream.device}, not to {rt.device(device)}")
    gated = options.gate and not is_timed_by_host(options, stream.device)
    if gated and isinstance(stream.dispatcher, rt.InlineDispatcher):
        raise ValueError("a stream that runs its work inline cannot be gated: use another, or gate=False")
    return stream
