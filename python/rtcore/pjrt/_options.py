"""A client's options. Plugins read them without looking at their type, and abort on the wrong one."""

import os
import warnings
from collections.abc import Mapping

import numpy as np

Value = bool | int | float | bytes | list[int]

# The CPU plugin starts threads for each.
MAX_CPU_DEVICES = 256


def _integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def _int64(value: object, name: str) -> int:
    number = _integer(value, name)
    if not -(1 << 63) <= number < 1 << 63:
        raise OverflowError(f"{name} does not fit in 64 bits")
    return number


def count(value: object, name: str, most: int, limit: str = "") -> int:
    number = _integer(value, name)
    if not 1 <= number <= most:
        raise ValueError(f"{name} must be from 1 to {most}{limit}, not {number}")
    return number


def _value(value: object, name: str) -> Value:
    if name == "cpu_device_count":
        return count(value, name, MAX_CPU_DEVICES)
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, (int, np.integer)):
        return _int64(value, name)
    if isinstance(value, (float, np.floating)):
        return float(value)
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsencode(value)
    if isinstance(value, (list, tuple, range)):
        return [_int64(item, f"each item of {name}") for item in value]
    raise TypeError(
        f"option {name} must be a bool, int, float, string or list of ints, not {type(value).__name__}"
    )


def encode(options: Mapping[str, object]) -> dict[bytes, Value]:
    return {name.encode(): _value(value, name) for name, value in options.items()}


def warn_of_ignored(options: Mapping[str, object], library: str, version: tuple[int, int]) -> None:
    """The plugin of `xla-cpu-pjrt` 0.0.1 has one option, and passes over a misspelt one without a word."""
    ignored = [name for name in options if name != "cpu_device_count"]
    if ignored and (library, version) == ("xla_cpu_pjrt.so", (0, 81)):
        message = f"The CPU plugin ignores {', '.join(ignored)}. Its only option is cpu_device_count."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
