"""Edits the compiler's assembly where a CPU would kill the process and a GPU would not."""

import itertools
import re

_DIVISION = re.compile(r"^\t(i?)div([bwlq])\t([^#\n]+).*$", re.M)
_WIDE_DIVISION = re.compile(r"^\t(?:callq?|jmp)\t\*?__u?(?:div|mod|divmod)ti[34]\b", re.M)
_ALIGNED_MOVE = re.compile(r"^\t(v?mov(?:dq)?)a(ps|pd|32|64|)\t", re.M)
_CONSTANT_SECTION = re.compile(r'^\t\.section\t\.rodata(?!\.(?:str|cst))(\.[^,\n]+)?(?:,"a(G?)"(.*))?$', re.M)
_QUOTIENT_AND_REMAINDER = {
    "b": ("%al", "%ah"),
    "w": ("%ax", "%dx"),
    "l": ("%eax", "%edx"),
    "q": ("%rax", "%rdx"),
}


def finish(assembly: str, architecture: str, frame_bytes: int) -> str:
    if architecture == "x86_64":
        # A pointer cast to float4* need not be aligned here, and checking would cost the vector loops.
        assembly = _ALIGNED_MOVE.sub(r"\t\1u\2\t", _guard_divisions(assembly))
    # The user can copy into a `const __constant__` variable.
    assembly = _CONSTANT_SECTION.sub(_writable_section, assembly)
    return (
        f"{assembly}\n\t.data\n\t.p2align 3\n\t.globl rtcore_frame_bytes\n\t.hidden rtcore_frame_bytes\n"
        f"rtcore_frame_bytes:\n\t.quad {frame_bytes}\n"
    )


def frame_bytes(stack_usage: str) -> int:
    """Bounds any chain of calls without recursion, from the report of -fstack-usage."""
    return sum(int(line.rsplit("\t", 2)[1]) for line in stack_usage.splitlines() if line.count("\t") >= 2)


def _writable_section(match: re.Match[str]) -> str:
    suffix, group, rest = match[1] or "", match[2] or "", match[3] or ""
    return f'\t.section\t.data.constant{suffix},"aw{group}"{rest}'


def _guard_divisions(assembly: str) -> str:
    """x86 traps on x / 0 and on INT_MIN / -1. The first now gives all ones, and the second wraps."""
    numbers = itertools.count()

    def guard(match: re.Match[str]) -> str:
        signed, size, divisor = match[1], match[2], match[3].strip()
        quotient, remainder = _QUOTIENT_AND_REMAINDER[size]
        label = f".Lrtcore_division{next(numbers)}"
        special_cases = {0: f"mov{size} {quotient}, {remainder}; mov{size} $-1, {quotient}"}
        if signed:
            special_cases[-1] = f"neg{size} {quotient}; mov{size} $0, {remainder}"
        lines = [
            f"\tcmp{size} ${value}, {divisor}; jne {label}_{case}; {result}; jmp {label}\n{label}_{case}:"
            for case, (value, result) in enumerate(special_cases.items())
        ]
        return "\n".join([*lines, match[0], f"{label}:"])

    # 128-bit division is a call. A divisor of zero, in %rcx:%rdx, becomes one.
    wide_guard = r"\tmovq %rcx, %rax; orq %rdx, %rax; cmpq $1, %rax; adcq $0, %rdx\n\g<0>"
    return _WIDE_DIVISION.sub(wide_guard, _DIVISION.sub(guard, assembly))
