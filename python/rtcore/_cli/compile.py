"""`rtcore compile`."""

import argparse
from pathlib import Path

import rtcore as rt
from rtcore._cli.outcome import CommandError, Status, check_output, open_device, show_json, show_log
from rtcore.bench._files import write
from rtcore.bench._text import show, visible

SUMMARY = "compile CUDA C++ into a program that dev.load reads on a machine with no compiler"

# A file with one of these names gets the bare binary, which needs such an architecture.
_ARCH_PREFIXES = {".cubin": "sm_", ".ptx": "compute_"}
_UNSUPPORTED_SUFFIXES = (".fatbin", ".so", ".o", ".cu", ".cuh", ".h")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the source")
    add("--arch", help="sm_90 or the like, compute_90 for PTX, or cpu (default: this machine's device)")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="where to write it (default: the source's name with .rtc, here)",
    )
    for flags, name, metavar, meaning in [
        (["-k", "--kernel"], "kernels", "INSTANCE", "a template instance to build, such as 'axpy<float>'"),
        (["-D"], "macros", "NAME[=VALUE]", "define a macro"),
        (["-I"], "include_dirs", "FOLDER", "search this folder for headers"),
        (["--option"], "options", "OPTION", "pass an option to the compiler: --option=--use_fast_math"),
    ]:
        add(*flags, dest=name, metavar=metavar, action="append", default=[], help=f"{meaning} (repeatable)")
    add(
        "--frontend",
        choices=("auto", "nvrtc", "nvcc"),
        default="auto",
        help="the C++ compiler (default: NVRTC, and then nvcc for a file that NVRTC rejects)",
    )
    add("--name", help="the program's name (default: the source's)")


def run(arguments: argparse.Namespace) -> Status:
    source = Path(arguments.file)
    source.stat()
    output = f"{source.stem}.rtc" if arguments.output is None else arguments.output
    check_output(output, arguments.file)
    suffix = Path(output).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise CommandError(f"rtcore writes no {suffix} files: use .rtc, or .cubin or .ptx for a bare binary")
    try:
        compiler = open_device(None).compiler if arguments.arch is None else rt.Compiler(arguments.arch)
        if not compiler.arch.startswith(_ARCH_PREFIXES.get(suffix, "")):
            raise CommandError(
                f"a {suffix} file needs --arch {_ARCH_PREFIXES[suffix]}90 or the like, not {compiler.arch}"
            )
        program = compiler.compile(
            source,
            name=arguments.name,
            kernels=arguments.kernels,
            options=[*(f"-D{macro}" for macro in arguments.macros), *arguments.options],
            include_dirs=arguments.include_dirs,
            frontend=arguments.frontend,
        )
    except ValueError as error:
        raise CommandError(str(error)) from None
    except rt.CompileError as error:
        if not error.log:  # no compiler ran
            missing = "C++ compiler" in str(error) or "is not installed" in str(error)
            raise CommandError(str(error), Status.UNAVAILABLE if missing else Status.BAD_INPUT) from None
        from rtcore._compiler.diagnostics import hints

        log = "\n".join([error.log.rstrip(), *hints(error.log, error.call)])
        raise CommandError(f"{source} does not compile", Status.FAILED, log) from None
    if suffix in _ARCH_PREFIXES:
        write(output, program.binary.removesuffix(b"\0") if suffix == ".ptx" else program.binary)
    else:
        program.save(output)
    show_log(program.log)
    if arguments.json:
        facts = {name: getattr(program, name) for name in ("name", "arch", "kernels", "variables", "log")}
        show_json("compile", {"output": output, **facts})
    else:
        kernels = ", ".join(program.kernels) or "none (name template instances with --kernel)"
        show(visible(f"Wrote {output} for {program.arch}. Kernels: {kernels}"))
    return Status.OK
