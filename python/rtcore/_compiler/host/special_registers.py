"""The values of special registers, such as %tid.x."""

from rtcore._compiler.host import abi
from rtcore._compiler.host.ir import WARP
from rtcore._compiler.host.linear import Integer, Linear, Part
from rtcore._compiler.host.runtime import Runtime
from rtcore._compiler.host.strides import HALF
from rtcore._compiler.host.syntax import UnsupportedPtxError

_LANE_MASKS = {
    "eq": lambda lane: 1 << lane,
    "lt": lambda lane: (1 << lane) - 1,
    "le": lambda lane: (2 << lane) - 1,
    "gt": lambda lane: -(2 << lane),
    "ge": lambda lane: -(1 << lane),
}
# A launch without clusters has one block in each.
_CONSTANTS = {
    **dict.fromkeys(("smid", "gridid", "cluster_ctaid", "cluster_ctarank"), 0),
    **dict.fromkeys(("nsmid", "cluster_nctaid", "cluster_nctarank"), 1),
    **dict.fromkeys(("envreg1", "envreg2"), 0),  # only a cooperative launch has an address there
    "nwarpid": abi.MAX_THREADS_PER_BLOCK // WARP,
}
_SYNONYMS = {"clusterid": "ctaid", "nclusterid": "nctaid"}


def read(runtime: Runtime, register: str, whole_warps: bool) -> Integer:
    builder = runtime.builder
    name, _, axis = register[1:].partition(".")
    name = _SYNONYMS.get(name, name)
    if axis in ("x", "y", "z") and name in ("ntid", "ctaid", "nctaid"):
        return runtime.fixed(f"{name}.{axis}")
    zero = builder.constant("i32", 0)
    if axis in ("x", "y", "z") and name == "tid":
        index = "xyz".index(axis)
        first = abi.WARP_TID + index * 4 * WARP
        if whole_warps:
            start = runtime.warp_field(first)
            return Linear(start, _lane_numbers(runtime)) if axis == "x" else start
        low, high = runtime.warp_field(first), runtime.warp_field(first + 4 * HALF)
        regular = runtime.warp_field(abi.WARP_REGULAR + 4 * index).compare("ne", 0)
        return Linear(
            zero, Part(lambda: runtime.warp_field(first, WARP), int(axis == "x"), low, high, regular)
        )
    if name == "laneid":
        return Linear(zero, _lane_numbers(runtime))
    if name.startswith("lanemask_") and (mask := _LANE_MASKS.get(name[9:])):
        return builder.vector("i32", [mask(lane) for lane in range(WARP)])
    if name == "warpid":
        return runtime.warp_field(abi.WARP_INDEX)
    if name in _CONSTANTS:
        return builder.constant("i32", _CONSTANTS[name])
    if name == "dynamic_smem_size":
        return runtime.fixed("dynamic_bytes")
    if name == "total_smem_size":
        return runtime.fixed("dynamic_offset") + runtime.fixed("dynamic_bytes")
    if name in ("clock", "clock_hi", "clock64", "globaltimer", "globaltimer_lo", "globaltimer_hi"):
        runtime.call(abi.Service.CLOCK, 0, zero, ())
        return runtime.row(0, 64, 0) >> (32 if name.endswith("_hi") else 0)
    raise UnsupportedPtxError(f"the register {register[:200]}")


def _lane_numbers(runtime: Runtime) -> Part:
    low, high = (runtime.builder.constant("i32", lane) for lane in (0, HALF))
    return Part(runtime.lane_numbers, 1, low, high, runtime.builder.constant("i1", 1))
