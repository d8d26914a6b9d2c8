"""Running benchmarks in this process, a step at a time. A worker process does the same on request."""

import dataclasses
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, Literal

import rtcore as rt
from rtcore._native._base import reraise_interrupt
from rtcore._native._instrument import has_faulted, timeline_behind
from rtcore.bench import _libraries
from rtcore.bench._cases import Benchmark, Skip, Work
from rtcore.bench._errors import explain
from rtcore.bench._options import Options
from rtcore.bench._resources import DeviceResources
from rtcore.bench._result import Stop
from rtcore.bench._sampler import Sampler

Action = Literal["prepare", "sample", "finish"]
State = Literal["new", "running", "done", "failed", "skipped"]

TURN_SAMPLES = 5
_TURN_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Step:
    """What one step did to a benchmark. It is plain data, as it travels as JSON."""

    state: State
    samples: Sequence[float] = ()  # the new ones
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stopped_by: Stop | None = None
    progress: float = 0.0
    reason: str = ""
    lost: bool = False  # whether the process can no longer use its device


class Session:
    """Each benchmark gets `time_share` of its `max_time`, as other processes may take the rest."""

    def __init__(
        self,
        benchmarks: Sequence[Benchmark],
        resources: DeviceResources,
        defaults: Mapping[str, Any],
        overrides: Mapping[str, Any],
        time_share: float = 1.0,
    ) -> None:
        self._benchmarks, self._resources = benchmarks, resources
        self._defaults, self._overrides, self._time_share = defaults, overrides, time_share
        self._samplers: dict[int, Sampler] = {}

    def step(self, action: Action, index: int, most: int = TURN_SAMPLES, rewarm: bool = False) -> Step:
        """A turn to "sample" takes up to `most` samples, and fewer if they are slow."""
        device = self._resources.device
        try:
            if action == "prepare":
                self._samplers[index] = self._set_up(index)
            sampler = self._samplers[index]
            known = len(sampler.samples)
            with sampler.current():
                if action == "prepare":
                    sampler.prepare()
                elif action == "finish":
                    sampler.finish()
                else:
                    _take_turn(sampler, most, rewarm)
            device.synchronize()  # or work that strayed could hang or fault in another benchmark's turn
        except (Exception, SystemExit) as error:
            reraise_interrupt(error)
            self._samplers.pop(index, None)
            lost = _is_lost(device)
            if not lost and (reason := self.reason_to_skip(error, action)) is not None:
                return Step("skipped", reason=reason)
            return Step("failed", reason=explain(error, self._benchmarks[index].setup), lost=lost)
        if action == "finish":
            del self._samplers[index]
        state: State = "done" if action == "finish" else "running"
        return Step(state, sampler.samples[known:], sampler.describe(), sampler.stopped_by, sampler.progress)

    def restart(self) -> bool:
        """A fault lasts as long as the process does."""
        return False

    def call_case(self, index: int) -> tuple[object, rt.Stream]:
        """What the benchmark's case returns, and the stream that was current for it."""
        benchmark, device = self._benchmarks[index], self._resources.device
        with device.stream() as stream:
            return benchmark.setup(device, **benchmark.arguments), stream

    def reason_to_skip(self, error: BaseException, action: Action) -> str | None:
        return str(error) if isinstance(error, Skip) else None

    def _set_up(self, index: int) -> Sampler:
        self._samplers.pop(index, None)
        made, stream = self.call_case(index)
        if not (isinstance(made, Work) or callable(made)):
            raise TypeError(f"a case returns a function or a bench.Work, not {type(made).__name__}")
        work = made if isinstance(made, Work) else Work(made)
        mode = self._benchmarks[index].identity.mode
        options = Options(**{**self._defaults, **work.options, **self._overrides})
        if mode == "graph" and _libraries.is_timed_by_host(options, stream.device):
            raise Skip("work that is timed by the host's clock cannot be captured in a graph")
        options = dataclasses.replace(options, mode=mode, max_time=options.max_time * self._time_share)
        return Sampler(work.fn, options, self._resources, stream)


def _take_turn(sampler: Sampler, most: int, rewarm: bool) -> None:
    if rewarm:
        sampler.rewarm()
    ends, stopped_by = perf_counter() + _TURN_SECONDS, sampler.stopped_by
    for _ in range(most):
        sampler.sample()
        if sampler.stopped_by != stopped_by or perf_counter() >= ends:
            break


def _is_lost(device: rt.Device) -> bool:
    """Also collects what else a failed benchmark left behind, so that no other is blamed for it."""
    try:
        device.synchronize()
    except Exception as error:
        reraise_interrupt(error)
    return has_faulted(timeline_behind(device.default_stream))
