"""Turns what a user gives `device.load` into a program that is whole and fits the device.

The driver takes a bare pointer with no length, and would read past the end of a truncated binary.
"""

import os
from collections.abc import Iterable

from rtcore._compiler import container, elf, fatbin, names, ptx, text
from rtcore._compiler.arch import CPU, GpuArch
from rtcore._compiler.program import UNLISTED, Program, read_binary
from rtcore._errors import CompileError, UnsupportedError

_PTX_VERSION = "ptx"  # a key of Program._target
_FOREIGN_FORMATS = {
    b"MZ": "a Windows executable",
    b"\xcf\xfa\xed\xfe": "a macOS binary",
    b"!<arch>\n": "a static library",
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "gzip data",
    b"\x28\xb5\x2f\xfd": "Zstandard data",
    b"BC\xc0\xde": "LLVM bitcode",
    b"\xed\x43\x4e\x7f": "LTO IR, which has to be linked first",
    b"\x03\x02\x23\x07": "SPIR-V",
    b"__CLANG_OFFLOAD_BUNDLE__": "a Clang offload bundle",
    b"\x80\x04\x95": "a pickle; unpickle it first",
    b"\x80\x05\x95": "a pickle; unpickle it first",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself",
}


def read_program(source: object, device_arch: str) -> Program:
    """`device_arch` is "cpu" or the GPU's own "sm_XY".

    Where the names in a fatbin are compressed, the program lists no kernels until `_with_symbols`.
    """
    if isinstance(source, Program):
        return _checked(source, f"The program {source.name}", device_arch)
    data, origin, name = _read(source)
    if not data:
        raise UnsupportedError(f"{origin} is empty")
    if container.MAGIC.startswith(data[:4]):
        return _checked(Program._from_bytes(data, origin), origin, device_arch)
    program = _from_binary(data, origin, name, device_arch)
    return _for_cpu(program, origin) if device_arch == CPU else program


def _read(source: object) -> tuple[bytes, str, str]:
    """Gives the bytes, what to call them in an error, and a name for the module."""
    if isinstance(source, str) and ("\n" in source or "__global__" in source):
        return text.encode(source), "The text", "module"
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        return read_binary(path), path, os.path.splitext(os.path.basename(path))[0]
    try:
        view = memoryview(source)  # type: ignore[arg-type]
    except TypeError:
        kind = type(source).__name__
        advice = ". Give it to rt.Program.from_triton first." if kind == "CompiledKernel" else ""
        raise TypeError(f"load() takes a Program, a path or bytes, not {kind}{advice}") from None
    with view:
        if view.nbytes > container.MAX_BYTES:
            raise UnsupportedError(f"The binary is larger than the limit of {container.MAX_BYTES >> 30} GiB")
        return view.tobytes(), "The binary", "module"


def _checked(program: Program, origin: str, device_arch: str) -> Program:
    if device_arch == CPU:
        return _for_cpu(program, origin)
    if program.arch == CPU:
        raise _other_architecture(origin, program.arch, device_arch)
    if _from_binary(program.binary, origin, program.name, device_arch).binary != program.binary:
        raise container.damaged(origin, "its PTX is not plain text that ends in a NUL")
    return program


def _for_cpu(program: Program, origin: str) -> Program:
    """Native code that fits this processor is used as it is. Anything else is translated from its PTX."""
    from rtcore._compiler import host

    if program.arch != CPU:
        return host.from_ptx(program, program._ptx or _ptx_in(program, origin))
    if not (misfit := host.machine.misfit(program)):
        elf.check_complete(program.binary, origin)
        return program
    if program._ptx is None:
        raise UnsupportedError(f"{program.name} {misfit}. Compile it again from its source.")
    return host.from_ptx(program, program._ptx)


def _ptx_in(program: Program, origin: str) -> str:
    data = program.binary
    if data.startswith(fatbin.MAGIC):
        data = bytes(_best_image(fatbin.read_images(data, origin), origin, CPU).content or b"")
    if data.startswith(elf.MAGIC):
        raise _other_architecture(origin, program.arch, CPU)
    return _parse_ptx(data, origin)[0][:-1].decode(errors="surrogateescape")


def _from_binary(data: bytes, origin: str, name: str, device_arch: str) -> Program:
    target = {}
    kernels: Iterable[str] = ()
    variables: Iterable[str] = ()
    if elf.MAGIC.startswith(data[:4]):
        cubin = elf.read_cubin(data, origin)
        arch, kernels, variables = cubin.arch, cubin.kernels, cubin.variables
        _check_fits([arch], origin, device_arch)
    elif fatbin.MAGIC.startswith(data[:4]):
        image = _best_image(fatbin.read_images(data, origin), origin, device_arch)
        arch, part = image.arch, f"The {image.arch} image in {origin}"
        if arch.virtual:
            target[_PTX_VERSION] = "{}.{}".format(*image.version)
        if image.content is None:
            target[UNLISTED] = "compressed"
        else:
            inner = (
                _parse_ptx(bytes(image.content), part)[1]
                if arch.virtual
                else elf.read_cubin(bytes(image.content), part)
            )
            kernels, variables = inner.kernels, inner.variables
    else:
        data, module, arch = _parse_ptx(data, origin)
        kernels, variables = module.kernels, module.variables
        _check_fits([arch], origin, device_arch)
    return Program(
        binary=data,
        arch=str(arch),
        name=name,
        kernels=names.name_kernels(kernels),
        variables=names.name_variables(variables),
        target=target,
    )


def _parse_ptx(data: bytes, origin: str) -> tuple[bytes, ptx.Module, GpuArch]:
    """Gives the text as the driver wants it, ending in a NUL, and what it declares."""
    try:
        # The NUL that ends PTX would pass for half a UTF-16 character.
        plain = data.rstrip(b"\0")
        code = text.decode(data if b"\0" in plain else plain, origin, container.MAX_BYTES)
    except CompileError:
        code = ""
    if ptx.version(code) is None:
        raise _foreign(data, code, origin)
    module = ptx.parse(code)
    if not module.complete:
        raise UnsupportedError(
            f"{origin} is truncated PTX: it stops in the middle of a statement or a kernel"
        )
    if module.target is None:
        raise UnsupportedError(f"{origin} is truncated or damaged PTX: it has no valid .target")
    return text.encode(code) + b"\0", module, module.target


def _foreign(data: bytes, code: str, origin: str) -> UnsupportedError:
    if "__global__" in code or "#include" in code:
        return UnsupportedError(f"{origin} is source code. Give it to compile() instead of load().")
    known = next((what for magic, what in _FOREIGN_FORMATS.items() if data.startswith(magic)), None)
    found = f"it is {known}" if known else f"it starts with {data[:16]!r}"
    return UnsupportedError(f"{origin} is not a saved program, a cubin, a fatbin or PTX: {found}")


def _best_image(images: list[fatbin.Image], origin: str, device_arch: str) -> fatbin.Image:
    """As the driver chooses: machine code before PTX, and the newest architecture first."""
    if not images:
        raise UnsupportedError(
            f"{origin} is a fatbin with no cubin and no PTX in it. LTO IR has to be linked first."
        )
    fitting = _check_fits([image.arch for image in images], origin, device_arch)
    if device_arch == CPU:
        # The oldest PTX is the least likely to need what only a GPU has.
        readable = [image for image in images if image.arch in fitting and image.content is not None]
        if not readable:
            raise UnsupportedError(
                f"The PTX in {origin} is compressed, and the CPU device cannot read it. "
                "Load the PTX itself, or make the fatbin with --compress=false."
            )
        return min(readable, key=lambda image: image.arch.number)
    best = max(fitting, key=lambda arch: (not arch.virtual, arch.number))
    return next(image for image in images if image.arch == best)


def _check_fits(archs: list[GpuArch], origin: str, device_arch: str) -> list[GpuArch]:
    device = GpuArch.parse(device_arch)
    fitting = [arch for arch in archs if (arch.runs_on(device) if device else arch.virtual)]
    if not fitting:
        raise _other_architecture(origin, ", ".join(dict.fromkeys(map(str, archs))), device_arch)
    return fitting


def _other_architecture(origin: str, built_for: str, device_arch: str) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} was compiled for {built_for}, and this device's architecture is {device_arch}. "
        f'Compile its source for "{device_arch}".'
    )


def explain_load_error(program: Program, status_name: str, driver_version: int, jit_log: str = "") -> str:
    """Says why the driver would not load a program. `driver_version` is as cuDriverGetVersion gives it."""
    major, minor = driver_version // 1000, driver_version % 1000 // 10
    driver = f"CUDA {major}.{minor}"
    cause = status_name.removeprefix("CUDA_ERROR_")
    if cause == "UNSUPPORTED_PTX_VERSION":
        version = _ptx_version(program)
        # PTX 9.x comes with CUDA 13.x.
        made_by = f" (CUDA 13.{version[2:]})" if version.startswith("9.") else ""
        newest = f" (PTX 9.{minor})" if major == 13 else ""
        why = (
            f"it holds PTX {version}{made_by}, and the driver supports only {driver}{newest}. "
            "Compile a cubin for this device's own architecture, use an older toolkit, or upgrade the driver."
        )
    else:
        why = {
            "NO_BINARY_FOR_GPU": f"it was compiled for {program.arch}, which this GPU cannot run. "
            "Compile it for this device's architecture.",
            "INVALID_PTX": "its PTX does not compile.",
            "JIT_COMPILER_NOT_FOUND": "the driver's PTX compiler is not installed. Load a cubin instead.",
            "JIT_COMPILATION_DISABLED": "CUDA_DISABLE_PTX_JIT forbids compiling PTX. Load a cubin instead.",
            "INVALID_IMAGE": f"it is damaged, or comes from a toolkit too new for a {driver} driver.",
            "INVALID_SOURCE": f"it is damaged, or comes from a toolkit too new for a {driver} driver.",
            "NOT_FOUND": "it uses a symbol that it does not define. Link it, or compile without -rdc.",
            "OUT_OF_MEMORY": "the device has no memory left for its code and variables.",
        }.get(cause, f"it was compiled for {program.arch}, and the driver supports {driver}.")
    message = f"The driver refused {program.name} with {status_name}: {why}"
    log = jit_log.strip("\0 \n")
    return f"{message}\n{log}" if log else message


def _ptx_version(program: Program) -> str:
    version = ptx.version(program.binary.decode("latin-1"))
    return "{}.{}".format(*version) if version else program._target.get(_PTX_VERSION, "of an unknown version")
