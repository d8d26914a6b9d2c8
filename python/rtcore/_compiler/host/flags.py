"""The host compiler's arguments for each step of a build."""

from collections.abc import Sequence

from rtcore._compiler.host import machine

_CODE_GENERATION = (
    "-fvisibility=hidden",
    "-ffunction-sections",
    "-fdata-sections",
    "-fstack-usage",
    "-fno-asynchronous-unwind-tables",
    "-fno-stack-protector",
    "-fno-threadsafe-statics",
    "-fcheck-new",
    "-fsanitize=return",
    # GPU code casts between float* and float4* freely.
    "-fno-strict-aliasing",
    # A GPU has neither errno nor floating-point traps. Nothing here changes a result, as -ffast-math would.
    "-fno-math-errno",
    "-fno-trapping-math",
    # printf("a\n") must not become the C library's buffered puts.
    "-fno-builtin-printf",
)
_GCC = (
    "-fwhole-program",
    "-fno-gnu-unique",
    # NVRTC has accepted the source already, and it is the more lenient of the two.
    "-fpermissive",
    "-Wno-narrowing",
    "-fno-aggressive-loop-optimizations",
    "-fno-isolate-erroneous-paths-dereference",
    "-fmax-errors=20",
    # Each pair of a written buffer and another is tested for overlap before a vector loop.
    "--param=vect-max-version-for-alias-checks=64",
)
_CLANG = (
    "-Wno-everything",
    "-fno-strict-float-cast-overflow",
    # Lanes often shuffle a variable that only one has set. Clang would conclude that all of them set it.
    "-ftrivial-auto-var-init=pattern",
    "-fno-addrsig",
    "-fbracket-depth=4096",
)
# See lockstep.h.
_GCC_LOCKSTEP = ("--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0")
_CLANG_LOCKSTEP = (
    *("-mllvm", "-tsan-distinguish-volatile=1"),
    *("-mllvm", "-tsan-instrument-func-entry-exit=0"),
    *("-mllvm", "-tsan-instrument-atomics=0"),
    *("-mllvm", "-tsan-instrument-memintrinsics=0"),
)

LINK = (
    "-shared",
    "-nodefaultlibs",
    "-Wl,--gc-sections,--no-undefined,--as-needed,--strip-debug,-Bsymbolic",
    "-Wl,-z,noexecstack,-z,norelro",
)
LIBRARIES = ("-lm", "-lgcc", "-lc")


def preprocess(options: Sequence[str]) -> list[str]:
    return [*_language(options), "-E", "-nostdinc"]


def compile_to_assembly(
    options: Sequence[str], *, clang: bool, lockstep: bool, checks: Sequence[str]
) -> list[str]:
    """`checks` names sanitizers, whose handlers are in gpu_arithmetic.h."""
    flags = [*_language(options), "-S", *_processor(), *_CODE_GENERATION, *(_CLANG if clang else _GCC)]
    flags.append("-ffp-contract=off" if _value(options, "fmad") == "false" else "-ffp-contract=fast")
    if machine.architecture() == "x86_64":
        flags.append("-fcf-protection=none")  # a shadow stack cannot follow a switch of fibers
    flags += [f"-fsanitize={check}" for check in checks]
    if lockstep:
        flags += ["-fsanitize=thread", *(_CLANG_LOCKSTEP if clang else _GCC_LOCKSTEP)]
    return flags


def _processor() -> list[str]:
    if not machine.features():
        return []
    if machine.architecture() != "x86_64":
        return ["-mcpu=native"]
    # `if (i < n)` costs a branch for each vector. Processors older than this feature slow down for wide ones.
    return ["-march=native", *(["-mprefer-vector-width=512"] if "avx512_vbmi2" in machine.features() else [])]


def _language(options: Sequence[str]) -> list[str]:
    # The prelude needs C++17.
    standard = {"c++20": "c++20", "c++23": "c++2b"}.get(_value(options, "std"), "c++17")
    return [f"-std={standard}", "-O3", "-fPIC", "-w", "-fno-exceptions", "-fno-rtti"]


def _value(options: Sequence[str], name: str) -> str:
    """The last value given to one of NVRTC's options."""
    pairs = (option.lstrip("-").replace(" ", "=").partition("=") for option in reversed(options))
    return next((value for key, _, value in pairs if key == name), "")
