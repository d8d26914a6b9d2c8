"""A client's options. Plugins read them without looking at their type, and abort on the wrong one."""

import operator
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

Value = bool | int | float | bytes | list[int]

# The CPU plugin starts threads for each.
MAX_CPU_DEVICES = 256


def _integer(value: Any, name: str) -> int:
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not -(1 << 63) <= operator.index(value) < 1 << 63:
        raise OverflowError(f"{name} does not fit in 64 bits")
    return operator.index(value)


def count(value: object, name: str, most: int, limit: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}{limit}, not {value}")
    return int(value)


def _value(value: object, name: str) -> Value:
    if name == "cpu_device_count":
        return count(value, name, MAX_CPU_DEVICES)
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, (int, np.integer)):
        return _integer(value, name)
    if isinstance(value, (float, np.floating)):
        return float(value)
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsencode(value)
    if isinstance(value, (list, tuple, range)):
        return [_integer(item, f"each item of {name}") for item in value]
    raise TypeError(
        f"option {name} must be a bool, int, float, string or list of ints, not {type(value).__name__}"
    )


def encode(options: Mapping[str, object]) -> dict[bytes, Value]:
    return {name.encode(): _value(value, name) for name, value in options.items()}
