"""Buffers, modules and kernels by value, for `pickle` and `copy.deepcopy`.

Stored pickles name this module and its `restore_` functions, so those must stay. Each takes the version of
its format first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rtcore._core import registry
from rtcore._core.buffer import Buffer, copy
from rtcore._core.module import Kernel, Module
from rtcore._errors import ClosedError, UnsupportedError
from rtcore._native import _rt

if TYPE_CHECKING:
    from rtcore._compiler.program import Program
    from rtcore._compiler.signature import KernelInfo
    from rtcore._core.device import Device

VERSION = 1

Reduced = tuple[Callable[..., object], tuple[object, ...]]


def _device(version: int, name: str) -> Device:
    if version != VERSION:
        raise UnsupportedError(
            f"The pickle is in format version {version}, and this rtcore reads "
            f"version {VERSION}. Upgrade rtcore."
        )
    return registry.device(name)


def restore_buffer(
    version: int, device: str, pinned: bool, shape: tuple[int, ...], dtype: np.dtype[Any], data: bytes
) -> Buffer:
    place = _device(version, device)
    buffer = (place.pinned if pinned else place.empty)(shape, dtype)
    copy(buffer, data)
    return buffer


def restore_module(version: int, device: str, program: Program) -> Module:
    return _device(version, device).load(program)


def reduce(value: Buffer | Module | Kernel) -> Reduced:
    if value.closed:
        raise ClosedError(f"A closed {type(value).__name__.lower()} cannot be copied or pickled.")
    if isinstance(value, Buffer):
        _rt.check_has_values(value)
        data = value.numpy().tobytes()
        return restore_buffer, (VERSION, str(value.device), value._pinned, value.shape, value.dtype, data)
    if isinstance(value, Module):
        return restore_module, (VERSION, str(value.device), value._program)
    module, info = value.module, value._info
    # Kernels share their module, and so its variables, unless it is closed or they have types of their own.
    if not module.closed and module[info.symbol]._info == info:
        return operator.getitem, (module, info.symbol)
    return restore_kernel, (VERSION, str(module.device), _with_only(module._program, info), info.symbol)


def _with_only(program: Program, info: KernelInfo) -> Program:
    return type(program)(
        binary=program.binary,
        arch=program.arch,
        name=program.name,
        kernels=[info],
        variables=program._variable_infos,
        target=program._target,
        ptx=program._ptx,
    )


def restore_kernel(version: int, device: str, program: Program, symbol: str) -> Kernel:
    return restore_module(version, device, program)[symbol]
