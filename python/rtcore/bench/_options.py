"""The settings of one measurement, checked before anything is queued."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

Mode = Literal["hot", "cold", "graph", "host"]
MODES: tuple[Mode, ...] = get_args(Mode)

Inputs = Mapping[Any, Callable[..., object]] | Sequence[tuple[Any, Callable[..., object]]]

MAX_SAMPLES = 1_000_000
MAX_CALLS = 1_000_000
MAX_WORK = 1e30


def check_float(value: object, name: str, low: float, high: float = math.inf) -> float:
    """`value` as a float, if it is a number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.nan
    if not low <= number <= high:
        span = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {span}, not {number:g}")
    return number


def check_int(value: object, name: str, low: int, high: int) -> int:
    """`value` as an int, if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high:,}")
    return int(value)


def check_mode(mode: object) -> None:
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a string, not {type(mode).__name__}")
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode[:40]!r}")


def check_function(function: object, name: str) -> None:
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    # Calling one of these runs none of its body, and would give a fine time or a passed check.
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_lazy(function) for is_lazy in lazy):
        raise TypeError(f"{name} must be a plain function, not a coroutine or generator function")


@dataclasses.dataclass(frozen=True)
class Options:
    """`measure` documents each."""

    mode: Mode = "hot"
    reset: Callable[..., object] | None = None
    check: Callable[..., object] | None = None
    noise: float = 0.005
    max_time: float = 5.0
    min_samples: int = 20
    max_samples: int = 2000
    warmup: float = 0.025
    calls: int | None = None
    bytes: float | None = None
    flops: float | None = None
    gate: bool = True
    gate_timeout: float = 1.0
    min_clock: float = 0.75
    inputs: Inputs = ()
    outputs: Sequence[Any] = ()
    reference: Callable[..., object] | None = None
    rtol: float | None = None
    atol: float | None = None
    clock: Literal["device", "host"] = "device"
    library: Literal["torch"] | None = None

    def __post_init__(self) -> None:
        check_mode(self.mode)
        for name in ("reset", "check", "reference"):
            if getattr(self, name) is not None:
                check_function(getattr(self, name), name)
        check_float(self.noise, "noise", 0)
        check_float(self.max_time, "max_time", 0)
        check_int(self.min_samples, "min_samples", 1, MAX_SAMPLES)
        check_int(self.max_samples, "max_samples", 1, MAX_SAMPLES)
        check_float(self.warmup, "warmup", 0, 3600)
        check_float(self.gate_timeout, "gate_timeout", 0.001, 3600)
        check_float(self.min_clock, "min_clock", 0, 1)
        for name in ("bytes", "flops", "rtol", "atol"):
            if getattr(self, name) is not None:
                check_float(getattr(self, name), name, 0, MAX_WORK)
        if not isinstance(self.gate, bool):
            raise TypeError(f"gate must be True or False, not {type(self.gate).__name__}")
        if (
            self.calls is not None
            and check_int(self.calls, "calls", 1, MAX_CALLS) > 1
            and self.mode == "cold"
        ):
            raise ValueError("a cold sample has one call, as a second would find the cache warm")
        if not (isinstance(self.clock, str) and self.clock in ("device", "host")):
            raise ValueError("clock must be 'device' or 'host'")
        if self.library is not None and not (isinstance(self.library, str) and self.library == "torch"):
            raise ValueError("library must be 'torch' or None. For another library, pass clock='host'.")
        if self.clock == "host" and self.mode == "graph":
            raise ValueError("work that is timed by the host's clock cannot be captured in a graph")
        self._check_operands()

    @property
    def input_pairs(self) -> list[tuple[Any, Callable[..., object]]]:
        """A NumPy array cannot be a key, so `inputs` may also be a list of pairs."""
        return list(self.inputs.items() if isinstance(self.inputs, Mapping) else self.inputs)

    def _check_operands(self) -> None:
        if not isinstance(self.inputs, Mapping | list | tuple) or not all(
            isinstance(pair, tuple | list) and len(pair) == 2 for pair in self.input_pairs
        ):
            raise TypeError("inputs must map each buffer to a function, or be a list of such pairs")
        if not isinstance(self.outputs, list | tuple):
            raise TypeError(f"outputs must be a list of buffers, not {type(self.outputs).__name__}")
        for _, make in self.input_pairs:
            check_function(make, "each value of inputs")
        for name, arrays in (("inputs", [pair[0] for pair in self.input_pairs]), ("outputs", self.outputs)):
            for array in arrays:
                if not hasattr(array, "__dlpack__"):
                    raise TypeError(f"{name} must be buffers, tensors or arrays, not {type(array).__name__}")

    def check_complete(self) -> None:
        """Apart from the other checks, as a suite may give some of these and a `Work` the rest."""
        if (self.inputs or self.outputs or self.reference) and not (self.outputs and self.reference):
            raise ValueError("outputs and reference must be given together, and inputs needs both")


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Some of `measure`'s options, as a suite or a case gives them."""
    known = [field.name for field in dataclasses.fields(Options) if field.name != "mode"]
    for name in options:
        if name == "mode":
            raise TypeError("the mode belongs to the case: use @suite.case(mode=...)")
        if name not in known:
            raise TypeError(f"{name!r} is not an option. They are {', '.join(known)}.")
    Options(**options)
    return dict(options)
