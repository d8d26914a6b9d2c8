"""Brings compiler options to one spelling, so that the rest of the compiler can read them."""

import os
from collections.abc import Iterable, Sequence

# Options whose value may be the next word, with the prefix that joins it.
_OPTIONS_WITH_VALUES = {
    "-I": "-I",
    "--include-path": "-I",
    "-isystem": "-I",
    "--system-include": "-I",
    "-D": "-D",
    "--define-macro": "-D",
    "-U": "-U",
    "--undefine-macro": "-U",
    "-include": "--pre-include=",
    "--pre-include": "--pre-include=",
    "-std": "--std=",
    "--std": "--std=",
    "-Xptxas": "--ptxas-options=",
    "--ptxas-options": "--ptxas-options=",
    "-maxrregcount": "--maxrregcount=",
    "--maxrregcount": "--maxrregcount=",
    "-Werror": "--warning-as-error=",
    "--Werror": "--warning-as-error=",
    "--warning-as-error": "--warning-as-error=",
    "-dopt": "--dopt=",
    "--dopt": "--dopt=",
    **{
        dashes + name: f"--{name}="
        for name in ("ftz", "prec-div", "prec-sqrt", "fmad", "diag-suppress", "diag-warn", "diag-error")
        for dashes in ("-", "--")
    },
    **{flag: f"{flag}=" for flag in ("-rdc", "--relocatable-device-code", "-Ofc", "--Ofast-compile")},
}
_ARCHITECTURE = {"arch", "gpu-architecture", "gencode", "generate-code", "code", "gpu-code"}
# nvcc's, for things that are always done. nvcc's -O is for host code only.
_IGNORED = {"O2", "O3", "expt-relaxed-constexpr", "expt-extended-lambda", "extended-lambda"}
_UNLOADABLE = {"dlto", "dlink-time-opt", "optix-ir", "fdevice-syntax-only"}
# These read or write files that the cache cannot follow.
_UNCACHEABLE = {"pch", "create-pch", "use-pch", "time", "fdevice-time-trace", "use-bundled-headers"}
_NOT_FOR_PROBES = {"warning-as-error", "diag-error", "time", "fdevice-time-trace", "w", "disable-warnings"}
# These choose the debugging information, and how far the code is optimised.
_BUILD_MODE = {"G", "device-debug", "lineinfo", "generate-line-info", "dopt", "Ofc", "Ofast-compile"}

PRE_INCLUDE = "--pre-include="


def normalize(options: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Gives the options, one word each, and apart from them the include folders that they name."""
    kept: list[str] = []
    folders: list[str] = []
    words = (option.strip() for option in options)
    for word in words:
        if not word:
            continue
        option = _joined(word, words)
        if _stem(option) in _ARCHITECTURE:
            raise ValueError(f"The option {word!r} sets the architecture. Set the compiler's .arch instead.")
        if _stem(option) in _UNLOADABLE:
            raise ValueError(f"With the option {word!r} the compiler writes nothing that a device can load")
        if option.startswith("-I"):
            folders.append(option[2:])
        elif option.startswith(PRE_INCLUDE) and os.path.isfile(option.removeprefix(PRE_INCLUDE)):
            kept.append(PRE_INCLUDE + os.path.abspath(option.removeprefix(PRE_INCLUDE)))
        elif _stem(option) not in _IGNORED:
            kept.append(option)
    return tuple(kept), tuple(folders)


def cacheable(options: Iterable[str]) -> bool:
    return not any(_stem(option) in _UNCACHEABLE or "options-file" in option for option in options)


def is_debug_build(options: Iterable[str]) -> bool:
    return any(_stem(option) in ("G", "device-debug") for option in options)


def is_optimised(options: Sequence[str]) -> bool:
    return not _debugs_unoptimised(options) and not any(
        _stem(option) in ("Ofc", "Ofast-compile") and not option.endswith("=0") for option in options
    )


def optimised(options: Sequence[str]) -> tuple[str, ...]:
    """The options for a compile of the same preprocessed source, which is only read for its paths."""
    macros = ["-D__CUDACC_DEBUG__=1"] if _debugs_unoptimised(options) else []
    return (*macros, *for_probes(option for option in options if _stem(option) not in _BUILD_MODE))


def _debugs_unoptimised(options: Sequence[str]) -> bool:
    return is_debug_build(options) and "--dopt=on" not in options


def for_probes(options: Iterable[str]) -> list[str]:
    """The options for a compile that only asks about types."""
    kept = (option for option in options if _stem(option) not in _NOT_FOR_PROBES)
    return ["--disable-warnings", *("--std=c++11" if option == "--std=c++03" else option for option in kept)]


def for_debugging(options: Iterable[str]) -> list[str]:
    """The options for a compile that is only read for its debugging information."""
    return ["-G", *for_probes(option for option in options if _stem(option) not in _BUILD_MODE)]


def split_macros(options: Iterable[str]) -> tuple[list[str], str]:
    """Gives the other options, and -D and -U as directives.

    NVRTC applies these options to its built-in header too, which -DT=float breaks. The macros that are
    meant for that header stay options.
    """
    others: list[str] = []
    macros: list[str] = []
    for option in options:
        is_late = is_macro(option) and not option[2:].startswith(("__", "CUDA_", "NDEBUG"))
        (macros if is_late else others).append(option)
    return others, directives(macros)


def is_macro(option: str) -> bool:
    return option.startswith(("-D", "-U"))


def directives(macros: Iterable[str]) -> str:
    """Turns -D and -U options into the text of a header."""
    lines = []
    for option in macros:
        name, equals, value = option[2:].partition("=")
        lines.append(f"#undef {name}" if option[1] == "U" else f"#define {name} {value if equals else 1}")
    # The blank line keeps a value that ends in a backslash from swallowing the next directive.
    return "".join(f"{line}\n\n" for line in lines)


def _stem(option: str) -> str:
    return option.lstrip("-").replace(" ", "=").partition("=")[0]


def _joined(word: str, following: Iterable[str]) -> str:
    if not word.startswith("-"):
        raise ValueError(f"{word!r} is not an option: options start with a dash")
    for flag, prefix in _OPTIONS_WITH_VALUES.items():
        if word == flag:
            value = next(iter(following), "")
        elif word.startswith((flag + "=", flag + " ")):
            value = word[len(flag) + 1 :].strip()
        else:
            continue
        if not value:
            raise ValueError(f"The option {flag} needs a value")
        return prefix + value
    return word
