"""The host's processor, and whether it can run a program that was built on another."""

import functools
import os
import re

from rtcore import _shortage
from rtcore._compiler.program import Program
from rtcore._native._base import reraise_interrupt

KERNEL_ABI = 2  # as in src/backends/cpu/kernel_abi.h
_FIRST_ABI = 1  # of programs that a C++ compiler built, which carry no PTX

# Of the features that Linux lists, those whose instructions a compiler may use unasked.
_INSTRUCTION_SET = re.compile(
    r"sse.*|ssse3|pni|avx.*|fma4?|f16c|bmi[12]|abm|popcnt|movbe|gfni|adx|cx16|lahf_lm|xop|tbm|apx"
    r"|asimd.*|sve.*|fphp|atomics|i?lrcpc|bf16|i8mm|sha3|flagm2?|frint|fcma|cssc|mops"
)
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")


def architecture() -> str:
    return os.uname().machine


@functools.cache
def _first_processor() -> dict[str, str]:
    fields = {}
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                fields[key.strip()] = value.strip()
    except OSError as error:
        reraise_interrupt(error)
        _shortage.reraise("The processor's features cannot be read", error)
    return fields


@functools.cache
def features() -> frozenset[str]:
    """Empty where /proc is not mounted. Code is then built for any processor of the architecture."""
    fields = _first_processor()
    listed = fields.get("flags") or fields.get("Features", "")
    return frozenset(filter(_INSTRUCTION_SET.fullmatch, listed.split()))


@functools.cache
def identity() -> str:
    model = (_first_processor().get(key, "") for key in _MODEL_FIELDS)
    return " ".join([architecture(), *model, *sorted(features())])


def target() -> dict[str, str]:
    """What a program records of the machine it was built for."""
    return {"abi": str(KERNEL_ABI), "machine": architecture(), "features": " ".join(sorted(features()))}


def misfit(program: Program) -> str:
    """Why the program's native code cannot run here. Empty if it can."""
    built_for = program._target
    if built_for.get("abi") not in (str(_FIRST_ABI), str(KERNEL_ABI)):
        return "was built by another version of rtcore"
    if built_for.get("machine") != architecture():
        return f"was built for {built_for.get('machine')} processors, and this one is {architecture()}"
    if missing := set(built_for.get("features", "").split()) - features():
        return f"was built for a processor with {', '.join(sorted(missing))}, which this one lacks"
    return ""
