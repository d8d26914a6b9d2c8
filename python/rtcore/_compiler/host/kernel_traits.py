"""Reads from a kernel's PTX what running it on the CPU takes."""

import math
import re
from dataclasses import dataclass
from typing import Literal

MAX_THREADS_PER_BLOCK = 1024

Schedule = Literal["vector", "serial", "fibers"]  # as in launch.h

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.S)
_HEAD = re.compile(r"\.(entry|func)\s+(?:\.attribute\([^()]*\)\s*)?(?:\([^()]*\)\s*)?([\w$%]+)[^{;]*\{")
_BRACE = re.compile(r"[{}]")
_WORD = re.compile(r"[\w$]+")
_THREAD_LIMIT = re.compile(r"\.(?:maxntid|reqntid)\s+([\d,\s]+)")
_SHARED = re.compile(r"\.shared\s+\.align\s+(\d+)\s+\.[a-z]+(\d+)\s+([\w$]+)(?:\[(\d+)\])?\s*;")
_INDIRECT_CALL = re.compile(r"\.callprototype|\.calltargets")
_VOLATILE = re.compile(r"\b(?:ld|st)\.volatile\b")
_WAITS = re.compile(
    r"\b(?:bar|barrier|shfl|vote|match|redux|activemask|nanosleep)\."
    # What follows may poll for another thread of the block.
    r"|\bld\.[\w.]*\b(?:cv|acquire|relaxed)\b"
    r"|\batom\.[\w.]*\b(?:cas|exch)\b"
    r"|\batom\.[^;]*,\s*(?:0|-1)\s*;"
)
# Local arrays count because all the iterations of the loop over threads would share one.
_ORDERED = re.compile(r"\b(?:atom|red|membar|fence|call|trap)\b|\.(?:shared|local)\b|%clock")
_BOUND_CHECK = re.compile(r"\bsetp\.[lg][te]\.([su](?:32|64))\b")
# Spelled so that no macro of the user's changes them.
_INDEX_TYPES = {"s32": "decltype(0)", "u32": "decltype(0u)", "s64": "decltype(0l)", "u64": "decltype(0ul)"}


@dataclass(frozen=True)
class Traits:
    schedule: Schedule
    index_type: str  # of its first bound check; it affects only speed
    uses_volatile: bool
    max_threads_per_block: int
    static_shared_bytes: int
    code: str  # the PTX of the kernel and of all that it may call


def read(ptx: str) -> dict[str, Traits]:
    """The traits of each kernel, by symbol."""
    code = _COMMENT_OR_STRING.sub(" ", ptx)
    kernels: dict[str, str] = {}
    functions: dict[str, str] = {}
    for head in _HEAD.finditer(code):
        (kernels if head[1] == "entry" else functions)[head[2]] = code[head.start() : _end(code, head.end())]
    shared = [
        (name, int(alignment), int(bits) // 8 * int(count or 1))
        for alignment, bits, name, count in _SHARED.findall(code)
    ]
    return {symbol: _traits(body, functions, shared) for symbol, body in kernels.items()}


def _traits(body: str, functions: dict[str, str], shared: list[tuple[str, int, int]]) -> Traits:
    code = _with_callees(body, functions)
    words = set(_WORD.findall(code))
    shared_bytes = 0
    for name, alignment, nbytes in shared:
        if name in words:
            shared_bytes += -shared_bytes % alignment + nbytes

    uses_volatile = bool(_VOLATILE.search(code))
    schedule: Schedule = "vector"
    if uses_volatile or _WAITS.search(code):
        schedule = "fibers"
    elif _ORDERED.search(code):
        schedule = "serial"

    limit = _THREAD_LIMIT.search(body)
    threads = math.prod(map(int, limit[1].split(","))) if limit else MAX_THREADS_PER_BLOCK
    check = _BOUND_CHECK.search(body)
    index_type = _INDEX_TYPES[check[1] if check else "s32"]
    threads = min(threads, MAX_THREADS_PER_BLOCK)
    return Traits(schedule, index_type, uses_volatile, threads, shared_bytes, code)


def _with_callees(body: str, functions: dict[str, str]) -> str:
    reached, unvisited = [body], dict(functions)
    for text in reached:
        words = set(unvisited if _INDIRECT_CALL.search(text) else _WORD.findall(text))
        reached += [unvisited.pop(name) for name in list(unvisited) if name in words]
    return "\n".join(reached)


def _end(code: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    return len(code)
