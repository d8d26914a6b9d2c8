"""Checking a benchmark's outputs against its reference, on inputs that it has never seen."""

import contextlib
import secrets
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rtcore as rt
from rtcore.bench._errors import CheckError
from rtcore.bench._options import Options
from rtcore.bench._resources import DeviceResources

Array = NDArray[Any]
Operand = rt.Buffer | Array
# Does the work once, waits for it, and gives its time in milliseconds.
Call = Callable[[], float]

_RTOL_BY_BYTES = {1: 0.15, 2: 2e-2, 4: 1e-4, 8: 1e-7}
# Noise would have to slow every call on new inputs, and under half of the others, this many times running.
_CACHING_ROUNDS, _CACHING_RATIO, _CACHING_MS = 20, 3.0, 0.01


class Verifier:
    """Each check writes the inputs, makes one call and compares the outputs, or raises `CheckError`."""

    def __init__(self, options: Options, resources: DeviceResources, reset: Callable[[], None]) -> None:
        assert options.reference is not None
        self._device, self._reset, self._reference = resources.device, reset, options.reference
        self._rtol, self._atol = options.rtol, options.atol
        self._inputs = [(_operand(target), make) for target, make in options.input_pairs]
        self._outputs = [_operand(output) for output in options.outputs]
        self._seed, self._values = 0, list[Array]()
        self._expected: list[Array] | None = None
        self._writers, self._token = resources.writers, object()

    def check(self, call: Call, when: str, *, new_inputs: bool, poison: bool) -> float:
        """Without `poison`, the outputs still hold the last answer, which fools work that skips them."""
        if new_inputs:
            (self._seed, self._values), self._expected = self._draw(), None
        if poison:
            for output, expected in zip(self._outputs, self._expectation(), strict=True):
                _write(output, _poison_for(expected))
        self.restore_inputs()
        milliseconds = call()
        # Before the reference runs, which would give work on a stray stream the time to finish.
        found = [_read(output) for output in self._outputs]
        for index, (actual, expected) in enumerate(zip(found, self._expectation(), strict=True)):
            if problem := self._mismatch(actual, expected, poison):
                raise CheckError(
                    f"Output {index} is wrong after {when}, so there is no time: {problem}. "
                    f"The inputs came from numpy.random.default_rng({self._seed})."
                )
        return milliseconds

    def check_both_ways(self, call: Call, when: str) -> float:
        """Gives the time of a call that could not have used the last answer."""
        on_new = self.check(call, f"{when} on new inputs", new_inputs=True, poison=False)
        on_poisoned = self.check(call, f"{when} on poisoned outputs", new_inputs=False, poison=True)
        return on_new if self._inputs else on_poisoned

    def refuse_caching(self, call: Call) -> None:
        """Work that remembers its last inputs is always right, and shows only in its time."""
        new, repeated = [], []
        # With no inputs to change, only poison makes the last answer wrong.
        poison, fresh = (False, "new inputs") if self._inputs else (True, "poisoned outputs")
        for _ in range(_CACHING_ROUNDS):
            new.append(self.check(call, f"a timed call on {fresh}", new_inputs=True, poison=poison))
            self._draw()  # so that the device has idled as long before either call
            repeated.append(self.check(call, "a repeated call", new_inputs=False, poison=False))
            if len(new) > 1 and min(new) <= _CACHING_RATIO * min(repeated):
                return
        usual = statistics.median(repeated)
        if min(new) > max(_CACHING_RATIO * usual, usual + _CACHING_MS):
            raise CheckError(
                f"The answer seems to be cached, so there is no time: a call takes {min(new):.3g} ms or more "
                f"on {fresh}, and {usual:.3g} ms when it is repeated."
            )

    def restore_inputs(self) -> None:
        self._reset()
        for (target, _), values in zip(self._inputs, self._values, strict=True):
            _write(target, values)
        self._device.synchronize()
        self._claim([*(target for target, _ in self._inputs), *self._outputs])

    def resume(self) -> None:
        """Another benchmark may share the inputs, and have left its own values in them."""
        if any(self._writers.get(_address(target)) is not self._token for target, _ in self._inputs):
            self.restore_inputs()
        self._claim(self._outputs)

    def inputs_changed(self) -> bool:
        return any(
            _read(target).tobytes() != values.tobytes()
            for (target, _), values in zip(self._inputs, self._values, strict=True)
        )

    def _claim(self, operands: list[Operand]) -> None:
        self._writers.update(dict.fromkeys(map(_address, operands), self._token))

    def _draw(self) -> tuple[int, list[Array]]:
        seed = secrets.randbits(32)
        generator = np.random.default_rng(seed)
        return seed, [
            _shaped_like(target, make(generator), f"the function of input {index}")
            for index, (target, make) in enumerate(self._inputs)
        ]

    def _expectation(self) -> list[Array]:
        if self._expected is None:
            answer = self._reference(*(values.copy() for values in self._values))
            count = len(self._outputs)
            if not (isinstance(answer, tuple | list) and len(answer) == count):
                if count > 1:
                    raise TypeError(f"reference must return a tuple of {count} arrays, one for each output")
                answer = [answer]
            self._expected = [
                _shaped_like(output, each, "reference")
                for output, each in zip(self._outputs, answer, strict=True)
            ]
        return self._expected

    def _mismatch(self, actual: Array, expected: Array, poisoned: bool) -> str:
        if _is_float(expected.dtype) or (expected.dtype.kind in "iu" and (self._rtol or self._atol)):
            rtol, atol = self._tolerances(expected)
            with np.errstate(all="ignore"):
                wrong = ~np.isclose(_widened(actual), _widened(expected), rtol, atol, equal_nan=True)
            limits = f" by more than rtol={rtol:.2g} and atol={atol:.2g}"
        else:
            wrong, limits = np.asarray(actual != expected), ""
        if not wrong.any():
            return ""
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        unwritten = poisoned and actual[first].tobytes() == _poison_for(expected)[first].tobytes()
        return (
            f"{wrong.sum():,} of {wrong.size:,} elements differ{limits}. The first, at {list(first)}, "
            f"{'still holds the poison' if unwritten else f'is {actual[first]}'} and not {expected[first]}"
        )

    def _tolerances(self, expected: Array) -> tuple[float, float]:
        dtype = expected.dtype
        usual = _RTOL_BY_BYTES.get(dtype.itemsize // (1 + (dtype.kind == "c")), 1e-7) * _is_float(dtype)
        rtol = usual if self._rtol is None else self._rtol
        if self._atol is not None:
            return rtol, self._atol
        # A fixed atol would pass zeros in place of small values, such as a softmax's.
        sizes = np.abs(_widened(expected))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        return rtol, rtol * float(np.median(sizes)) if sizes.size else 0.0


def _operand(array: Any) -> Operand:
    if isinstance(array, rt.Buffer | np.ndarray):
        return array
    # A tensor that requires gradients, such as a layer's weight, would be read-only.
    return rt.from_dlpack(array.detach() if getattr(array, "requires_grad", False) else array)


def _address(operand: Operand) -> int:
    if not isinstance(operand, rt.Buffer):
        return operand.ctypes.data
    with operand.locked() if operand.movable else contextlib.nullcontext():
        return operand.ptr


def _read(operand: Operand) -> Array:
    return operand.numpy() if isinstance(operand, rt.Buffer) else operand.copy()


def _write(operand: Operand, values: Array) -> None:
    if isinstance(operand, rt.Buffer):
        rt.copy(operand, values)
    else:
        np.copyto(operand, values)


def _shaped_like(operand: Operand, values: object, source: str) -> Array:
    # NumPy cannot convert a tensor that is on a GPU, is bfloat16 or requires gradients.
    is_tensor = hasattr(values, "__dlpack__") and not isinstance(values, np.ndarray)
    array = _read(_operand(values)) if is_tensor else np.asarray(values)
    if array.dtype.kind in "OSU":
        raise TypeError(f"{source} must return numbers, not {type(values).__name__}")
    if array.ndim and array.size != np.prod(operand.shape):
        raise ValueError(f"{source} returned the shape {array.shape}, for a buffer of {operand.shape}")
    shaped = array.reshape(operand.shape) if array.ndim else np.broadcast_to(array, operand.shape)
    return shaped.astype(operand.dtype, order="C")


def _is_float(dtype: np.dtype[Any]) -> bool:
    """By name, as NumPy does not count bfloat16 or a float8 among its floats."""
    return "float" in dtype.name or "complex" in dtype.name


def _widened(array: Array) -> Array:
    if not _is_float(array.dtype):
        return array.astype(np.float64)
    return array.astype(np.float32) if array.itemsize < 4 else array


def _poison_for(expected: Array) -> Array:
    """Values that are wrong in every element."""
    if _is_float(expected.dtype):
        return np.where(np.isnan(_widened(expected)), np.float32(0), np.float32("nan")).astype(expected.dtype)
    if expected.dtype == bool:
        return np.asarray(~expected)
    return (~expected.reshape(-1).view(np.uint8)).view(expected.dtype).reshape(expected.shape)
