"""`rtcore info`."""

import argparse
import contextlib
import os
import shlex
from typing import Any

import rtcore as rt
from rtcore._cli.outcome import Status, open_device, show_json
from rtcore._core import backends
from rtcore.bench._clocks import Clock, ClockUnavailableError
from rtcore.bench._results import describe_device, describe_versions
from rtcore.bench._text import show, visible

SUMMARY = "show the devices, versions and compile cache, and why a backend is missing"

_NO_DRIVER = (
    "On a machine with an NVIDIA GPU, install driver 580 or later; in a container, pass the GPU in "
    "(docker run --gpus all). Without one, the CPU device runs the same programs."
)
_NO_GPU = "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it."
_NO_DEVICE = "Check its hardware and driver, or use another device."
_NO_NVRTC = (
    "NVRTC is missing, so nothing can be compiled here. Run: pip install 'cuda-toolkit[nvrtc]>=13,<14'"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require", metavar="DEVICE", help="exit with status 3 unless this device works")


def run(arguments: argparse.Namespace) -> Status:
    if arguments.require is not None:
        open_device(arguments.require)
    facts: dict[str, Any] = {
        "backends": [_describe_backend(kind) for kind in backends.kinds()],
        "versions": describe_versions(),
        "host_compiler": _describe_host_compiler(),
        "cache": _describe_cache(),
    }
    if arguments.json:
        show_json("info", facts)
    else:
        show("\n".join(map(visible, _lines(facts))))
    broken = any(backend["state"] == "broken" for backend in facts["backends"])
    return Status.UNAVAILABLE if broken and arguments.require is None else Status.OK


def _describe_backend(kind: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"kind": kind, "state": "ready", "reason": None, "advice": None, "devices": []}
    try:
        started = backends.start(kind)
    except rt.DeviceUnavailableError as error:
        return facts | {"state": "broken", "reason": str(error)}  # which says what to do
    if not started.devices:
        advice = (
            _NO_DEVICE if kind != "cuda" else _NO_DRIVER if "libcuda" in started.missing_reason else _NO_GPU
        )
        return facts | {"state": "missing", "reason": started.missing_reason, "advice": advice}
    for index in range(started.devices):
        try:
            facts["devices"].append(_describe_device(rt.device(f"{kind}:{index}")))
        except rt.Error as error:
            facts |= {"state": "broken", "reason": str(error)}
    return facts


def _describe_device(device: rt.Device) -> dict[str, Any]:
    facts = describe_device(device) | {"free_memory": device.memory_info()[0]}
    if device.kind == "cuda":
        try:
            with contextlib.closing(Clock(device)) as clock:
                facts["clock"] = {"top_mhz": clock.top_mhz, "problem": None}
        except ClockUnavailableError as error:
            facts["clock"] = {"top_mhz": None, "problem": str(error)}
    return facts


def _describe_host_compiler() -> dict[str, str | None]:
    """The one that nvcc uses."""
    from rtcore._compiler import nvcc

    try:
        return {"command": shlex.quote(nvcc.find_host_compiler()), "problem": None}
    except rt.CompileError as error:
        return {"command": None, "problem": str(error)}


def _describe_cache() -> dict[str, Any]:
    from rtcore._compiler import cache

    sizes, problem = [], None
    try:
        with os.scandir(cache.folder()) as entries:
            for entry in entries:
                if entry.name.endswith(".rtc"):
                    with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                        sizes.append(entry.stat().st_size)
    except FileNotFoundError:
        pass
    except OSError as error:
        problem = f"{error.strerror}. Set RTCORE_CACHE_DIR to another folder."
    facts = {"folder": cache.folder(), "programs": len(sizes), "bytes": sum(sizes)}
    return facts | {"limit_bytes": cache.limit(), "problem": problem}


def _lines(facts: dict[str, Any]) -> list[str]:
    lines = ["Devices"]
    for backend in facts["backends"]:
        for device in backend["devices"]:
            lines += _device_lines(device)
        if backend["reason"]:
            lines.append(f"  {backend['kind']:8} {backend['state']}: {backend['reason']}")
        if backend["advice"]:
            lines.append(f"{'':11}{backend['advice']}")
    lines.append("Versions")
    lines += [f"  {name:8} {version or 'not found'}" for name, version in facts["versions"].items()]
    lines.append(f"  {'c++':8} {facts['host_compiler']['command'] or facts['host_compiler']['problem']}")
    if facts["versions"]["nvrtc"] is None:
        lines.append(f"  {_NO_NVRTC}")
    cache = facts["cache"]
    use = f"{cache['programs']} program(s), {_size(cache['bytes'])} of {_size(cache['limit_bytes'])}"
    state = cache["problem"] or (use if cache["limit_bytes"] else "off (RTCORE_CACHE_SIZE=0)")
    return [*lines, "Compile cache", f"  {cache['folder']}", f"  {state}"]


def _device_lines(device: dict[str, Any]) -> list[str]:
    count = device["multiprocessor_count"]
    traits = [
        f"{count} core(s)"
        if device["id"].startswith("cpu:")
        else f"compute {device['compute_version']}, {count} multiprocessors",
        f"{_size(device['free_memory'])} free of {_size(device['total_memory'])}",
        f"{_size(device['l2_cache_size'])} of L2 cache",
    ]
    lines = [f"  {device['id']:8} {device['name']}", f"{'':11}{', '.join(traits)}"]
    if problem := device.get("clock", {}).get("problem"):
        lines.append(f"{'':11}Benchmarks cannot see throttling: {problem}.")
    return lines


def _size(nbytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.4g} {unit}"
    return f"{nbytes} bytes"
