"""Words a compiler's log as an exception."""

import re

from rtcore._compiler import packages
from rtcore._compiler.arch import CPU, GpuArch
from rtcore._errors import CompileError, UnsupportedError

_SHOWN_LINES = 40
_SHOWN_COLUMNS = 400
_ERROR = re.compile(
    r"(?:^|[:;] +|^ptxas +)(?:catastrophic |fatal |internal |command-line )?(?:error|fatal)\b", re.I
)
_MISSING_HEADER = re.compile(r'(?:cannot|could not) open source file "([^"\n]+)"')
_HOST_CODE = re.compile(r"host (?:functions|variables) are not allowed in JIT mode")
_HOST_LAMBDA = re.compile(r"annotation on lambda is not allowed")
_NOT_FOR_NVRTC = re.compile(r"/cccl/.*#error directive|nvrtc: error: unrecognized option")
_NO_HALF_ARITHMETIC = re.compile(
    r'(?:no suitable con\w+ (?:exists|function)|no instance of constructor|no operator ".*\n *operand types)'
    r".*\b(?:__)?(?:half|nv_bfloat16)2?\b"
)
_LACKED_BY_CPU = "error: the CPU device does not support "
# Below sm_90 the toolkit's headers leave these names out, and ptxas refuses the instructions.
_HOPPER_FEATURE = re.compile(
    r'(?:identifier|has no member) "(?:__cluster\w+|this_cluster|cluster_group|cp_async_bulk\w*'
    r'|fence_proxy_async\w*|barrier_arrive_tx|barrier_expect_tx|memcpy_async_tx)"'
    r"|__cluster_dims__ is not supported|requires \.target sm_90 or higher"
)
_HINTS = (
    (_MISSING_HEADER, "Give a missing header in headers=, or its folder in include_dirs=."),
    (_HOST_LAMBDA, "A lambda in device code needs no __device__."),
    (re.compile(r"^kernels=", re.M), 'Each entry of kernels= names one instance, such as "axpy<float>".'),
    (
        _NO_HALF_ARITHMETIC,
        "For a file that includes PyTorch's headers, the operators and conversions of 16-bit floats are off, "
        "as in PyTorch's builds. To have them, pass the options "
        + " ".join(f"-U{macro}" for macro in packages.TORCH_HALF_MACROS),
    ),
    (
        re.compile(
            r"'(?:wgmma|setmaxnreg|tensormap\.replace)[^\n]*not supported on \.target '(?:sm|compute)_90'"
            r"|(?:before|only_supported_on)_SM_90a"
        ),
        'This code needs the architecture sm_90a. Set dev.compiler.arch = "sm_90a", or use --arch sm_90a.',
    ),
)
_NEEDS_NVCC = (
    "Host code, and headers for it such as <vector>, need nvcc. "
    'Get it with pip install "rtcore[nvcc]", and leave frontend= at "auto".'
)


class UnsupportedCodeError(CompileError, UnsupportedError):
    """The code may be correct, but uses a feature that the target lacks."""


def is_for_nvcc(log: str) -> bool:
    """Whether NVRTC's errors are those that a correct source for nvcc gets."""
    return any(each.search(log) for each in (_MISSING_HEADER, _HOST_CODE, _HOST_LAMBDA, _NOT_FOR_NVRTC))


def hints(log: str, call: object) -> list[str]:
    """What to do about the errors in the log of `call`."""
    found = [hint for pattern, hint in _HINTS if pattern.search(log)]
    header = _MISSING_HEADER.search(log)
    if header and (package := packages.provider(header[1])):
        found[0] = f"{header[1]} is in the package {package}. Get it with: pip install {package}"
    if call != "nvcc" and (header or _HOST_CODE.search(log)):
        found.append(_NEEDS_NVCC)
    return found


def compile_error(name: str, log: str, arch: str = CPU, /, **status: object) -> CompileError:
    """The message shows the log from its first error on, since warnings before it can run to pages."""
    lines = log.strip().splitlines()
    first = next((i for i, line in enumerate(lines) if not line.startswith(" ") and _ERROR.search(line)), 0)
    shown = [_clip(line) for line in lines[first : first + _SHOWN_LINES]]
    if len(shown) < len(lines):
        shown.append(f"({len(lines) - len(shown)} more lines are in this error's .log)")
    shown += hints(log, status.get("call"))
    kind = UnsupportedCodeError if _LACKED_BY_CPU in log else CompileError
    gpu = GpuArch.parse(arch)
    if (gpu is None or gpu.number < 90) and _HOPPER_FEATURE.search(log):
        kind = UnsupportedCodeError
        shown.append(
            "This code needs a GPU of compute capability 9.0, as thread block clusters and TMA do, and was "
            f"compiled for {arch if gpu else 'the CPU device'}. Keep it inside #if __CUDA_ARCH__ >= 900."
        )
    return kind("\n".join([f"Cannot compile {name}:", *shown]), log=log, **status)


def _clip(line: str) -> str:
    return line if len(line) <= _SHOWN_COLUMNS else line[:_SHOWN_COLUMNS] + "..."
