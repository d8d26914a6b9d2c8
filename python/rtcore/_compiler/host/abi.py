"""What generated code and the CPU backend agree on. src/backends/cpu/kernel_abi.h explains each part."""

from dataclasses import dataclass
from enum import IntEnum, IntFlag
from itertools import accumulate

from rtcore._compiler.host.syntax import Place

MAX_THREADS_PER_BLOCK = 1024
MAX_SHARED_BYTES = 227 * 1024
STACK_ALIGNMENT = 64  # of each call's local memory
STOPPED = -1  # what a routine returns when the checker has found a mistake

_POINTERS = "params shared local variables warp first_warp last_warp services"
_NUMBERS = (
    "nctaid.x nctaid.y nctaid.z ntid.x ntid.y ntid.z ctaid.x ctaid.y ctaid.z last_x dynamic_offset "
    "dynamic_bytes local_stride local_offset lanes others active waiting bypassed present barrier expected"
)
_TYPES = dict.fromkeys(_POINTERS.split(), "ptr") | dict.fromkeys(_NUMBERS.split(), "i32")
_OFFSETS = accumulate((8 if type == "ptr" else 4 for type in _TYPES.values()), initial=0)
# The offset and the type of each field of a Context.
CONTEXT = {name: (offset, type) for (name, type), offset in zip(_TYPES.items(), _OFFSETS, strict=False)}
CONTEXT_EXCHANGE, CONTEXT_MEMBERS, CONTEXT_BYTES = 192, 448, 576

WARP_TID, WARP_REGULAR, WARP_LANES, WARP_INDEX, WARP_BYTES = 0, 384, 396, 400, 448
ROW_BYTES = 256  # a service's operands are rows of one 64-bit number for each lane
MAX_ROWS = 12

BUILT_IN = ("vprintf", "malloc", "free", "__assertfail")

Service = IntEnum(
    "Service", "ATOMIC ROUNDED COLLECT MULTIPLY COPY CLOCK CHECK CHECK_STRIDED CHECK_ORDER", start=0
)
Stop = IntEnum("Stop", "BARRIER WARP YIELD CALL EXIT TRAP BREAKPOINT PART_OF_WARP ACCESS SLEEP", start=0)
Origin = IntEnum("Origin", "PARAMETER VARIABLE SHARED DYNAMIC_SHARED LOADED UNKNOWN", start=0)


class BarrierFlag(IntFlag):
    ALIGNED = 1
    ARRIVES = 2  # and does not wait
    VOTES = 4


class AccessFlag(IntFlag):
    WRITES = 1
    ATOMIC = 2  # or volatile
    ACQUIRES = 4
    RELEASES = 8
    SHARED = 16
    LOCAL = 32
    GLOBAL = 64
    SIZED = 128  # row 1 holds each lane's size
    UPDATES = 256  # an atomic that uses the old value
    POINTERS = 512  # what it reads may hold some
    ACCUMULATES = 1024  # an atomic that counts, sums or keeps an extreme, as opposed to a lock's


# The kinds of a frame's slots. Any other number is a vector's bytes for each lane.
SLOT_MASK, SLOT_SCALAR = 0, 0x100


@dataclass
class Site:
    """A place where a routine stops, or makes an access that the checker sees."""

    kind: Stop
    place: Place
    flags: int = 0
    size: int = 0
    stride: int = 0
    details: tuple[int, ...] = ()
    name: str = ""
