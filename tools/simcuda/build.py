"""Builds the simulated driver, compiling only what has changed. Needs only g++ and cuda.h."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parent
CHECKOUT = SOURCES.parent.parent
DRIVER = "lib/libcuda.so.1"
RECORDER = "libsimcuda_ptx_recorder.so"

_COMPILE = [
    "-std=c++17",
    "-fPIC",
    "-pthread",
    "-ffp-contract=off",
    "-fno-semantic-interposition",
    "-Wall",
    "-Wextra",
]
_WHEEL_HEADERS = "nvidia/cu13/include"
_LINK = ["-shared", "-pthread", "-Wl,-z,nodelete", "-Wl,-Bsymbolic", "-ldl"]


def _vector_flags():
    """The interpreter works on 32 lanes at a time, so it gains much from wide vectors."""
    with open("/proc/cpuinfo") as processors:
        features = next((line.split() for line in processors if line.startswith("flags")), [])
    return [f"-m{name}" for name in ("avx2", "fma") if name in features]


# The sources of a unit are compiled as one file, because most of a small file's time goes on its headers.
# So their private names must differ. A source belongs to the first unit with a pattern that matches it.
_UNITS = {
    "driver": (DRIVER, ["driver/*.cpp"], ["-O1", "-fvisibility-inlines-hidden"]),
    "interpreter": (DRIVER, ["kernels/ops_*.cpp", "kernels/machine.cpp"], ["-O2", *_vector_flags()]),
    "loader": (DRIVER, ["kernels/*.cpp"], ["-O1"]),
    "recorder": (RECORDER, ["nvrtc_shim/*.cpp"], ["-O0"]),
}


class BuildError(Exception):
    pass


def _import_paths(python):
    script = "import os, sys; sys.stdout.buffer.write(b'\\0'.join(map(os.fsencode, sys.path)))"
    try:
        answer = subprocess.run([python, "-c", script], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return []
    return [os.fsdecode(path) for path in answer.stdout.split(b"\0") if path]


def _header_candidates(command):
    if os.environ.get("SIMCUDA_HEADERS"):
        yield Path(os.environ["SIMCUDA_HEADERS"])
    program = Path(shutil.which(command) or command).absolute()
    pythons = [program] if program.name.startswith("python") else []
    pythons += [program.parent / "python"] if (program.parent.parent / "pyvenv.cfg").exists() else []
    pythons += [shutil.which("python"), shutil.which("python3"), CHECKOUT / ".venv/bin/python"]
    for python in filter(None, pythons):
        # Looking beside the interpreter first saves starting it.
        yield from Path(python).parent.parent.glob(f"lib/python3*/site-packages/{_WHEEL_HEADERS}")
        yield from (Path(path, _WHEEL_HEADERS) for path in _import_paths(python))
    for toolkit in filter(
        None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    ):
        yield Path(toolkit, "include")


def find_headers(command):
    """Returns the folder of the cuda.h that `command`'s Python, or failing that another, has installed."""
    for folder in _header_candidates(command):
        if (folder / "cudaTypedefs.h").is_file() and _header_version(folder) >= 13000:
            return folder.resolve()
    raise BuildError(
        "cannot find CUDA 13's cuda.h in the command's Python, the python on PATH or the checkout's .venv; "
        "install rtcore, or 'cuda-toolkit[cudart]>=13,<14', in one of them"
    )


def _header_version(folder):
    with open(folder / "cuda.h", "rb") as header:
        found = re.search(rb"#define CUDA_VERSION (\d+)", header.read(1 << 16))
    return int(found[1]) if found else 0


def _write_tables(headers, folder):
    """Lists the driver's functions and statuses, so that those not simulated still have their names."""
    typedefs = (headers / "cudaTypedefs.h").read_text(errors="replace")
    symbols = {(name, int(version)) for name, version in re.findall(r"\*PFN_(cu\w+?)_v(\d+)\)", typedefs)}
    (folder / "symbols.inc").write_text("".join(f'SYMBOL("{n}", {v})\n' for n, v in sorted(symbols)))

    header = (headers / "cuda.h").read_text(errors="replace")
    rows = []
    for name, value in re.findall(r"^\s*(CUDA_SUCCESS|CUDA_ERROR_\w+)\s*=\s*(\d+)", header, re.MULTILINE):
        words = name.removeprefix("CUDA_").removeprefix("ERROR_").replace("_", " ").lower()
        rows.append(f'{{{value}, "{name}", "{words if int(value) else "no error"}"}},\n')
    (folder / "statuses.inc").write_text("".join(rows))


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _local_inputs(source, seen):
    """Adds the digest of a source file, and of each of our headers that it reaches, to `seen`."""
    if source not in seen and source.is_file():
        text = source.read_bytes()
        seen[source] = hashlib.sha256(text).hexdigest()
        for name in re.findall(rb'^#include "(.+?)"', text, re.MULTILINE):
            _local_inputs(Path(os.path.normpath(source.parent / name.decode())), seen)
    return seen


def _compiler(arguments, output, source=""):
    """Runs the compiler, and puts its output in place only when it is whole."""
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    partial = output.with_name(output.name + ".partial")
    try:
        result = subprocess.run(
            [*compiler, *arguments, "-o", partial], input=source, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise BuildError(f"cannot run {compiler[0]}; install g++ or set CXX") from None
    sys.stderr.write(result.stderr)
    if result.returncode != 0:
        raise BuildError(f"{compiler[0]} could not build {output.name}")
    partial.replace(output)


class _Unit(NamedTuple):
    target: str
    sources: list[Path]
    flags: list[str]


def _plan(folder):
    """Maps each object file, named for its inputs, to its unit."""
    objects, taken = {}, set()
    for name, (target, patterns, flags) in _UNITS.items():
        sources = sorted({source for pattern in patterns for source in SOURCES.glob(pattern)} - taken)
        taken.update(sources)
        inputs = {}
        for source in sources:
            _local_inputs(source, inputs)
        if sources:
            key = _digest(_COMPILE, flags, list(inputs.values()))
            objects[folder / "objects" / f"{name}-{key}.o"] = _Unit(target, sources, _COMPILE + flags)
    return objects


def build(headers, root):
    """Brings the build under `root` up to date, and returns the folder that holds DRIVER and RECORDER."""
    folder = root / f"cuda-{_header_version(headers)}"
    objects = _plan(folder)
    stamp, state = folder / "stamp", _digest(_LINK, [path.name for path in objects])

    def up_to_date():
        return stamp.exists() and stamp.read_text() == state and (folder / DRIVER).exists()

    if up_to_date():
        return folder
    for needed in ("objects", "lib"):
        (folder / needed).mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if up_to_date():
            return folder
        stamp.unlink(missing_ok=True)
        missing = [path for path in objects if not path.exists()]
        count = sum(len(objects[path].sources) for path in missing)
        print(f"simulate: building the simulated driver ({count} files)", file=sys.stderr, flush=True)
        _write_tables(headers, folder)

        def compile_one(path):
            _, sources, flags = objects[path]
            text = "".join(f'#include "{source.relative_to(SOURCES)}"\n' for source in sources)
            folders = ["-isystem", headers, "-I", folder, "-iquote", SOURCES]
            _compiler([*flags, *folders, "-c", "-x", "c++", "-"], path, text)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for job in [pool.submit(compile_one, path) for path in missing]:
                job.result()
        for target in {unit.target for unit in objects.values()}:
            inputs = [path for path, unit in objects.items() if unit.target == target]
            _compiler([*inputs, *_LINK, f"-Wl,-soname,{Path(target).name}"], folder / target)
        for old in set((folder / "objects").iterdir()) - set(objects):
            old.unlink()
        stamp.write_text(state)
    return folder
