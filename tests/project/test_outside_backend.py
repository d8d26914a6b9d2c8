"""A backend in plain C, found through its entry point, built against today's header and a frozen one."""

import os
import re
from pathlib import Path

import pytest

import rtcore as rt
from project.support import CHECKOUT, build_outside, python, run

FROZEN = sorted((CHECKOUT / "tests/project/frozen").glob("abi-*"))
ROUND_TRIP = """
import numpy as np, rtcore as rt
assert rt.device_counts()["plain"] == 1
dev = rt.device("plain")
first, second, seen = dev.stream(), dev.stream(), []
x, y = dev.upload(np.arange(4, dtype="int16")), dev.empty(4, "int16")
with first.timer() as timer:
    first.fill(x[2:], 300)
second.wait(first)
second.copy(y, x)
second.call(seen.append, "called")
second.synchronize()
print(dev.attributes.name, y.numpy().tolist(), seen, timer.ms >= 0)
try:
    first.begin_capture()
except rt.UnsupportedError:
    print("no graphs")
"""


def path_with(site):
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)]))


@pytest.mark.timeout(600)
def test_it_passes_the_conformance_tests_for_what_it_supports(tmp_path):
    site = build_outside("plain_backend", tmp_path)
    options = ["--device", "plain", "-q", "-rfE", "-p", "no:cacheprovider", "--basetemp", tmp_path / "tests"]
    output = python(
        "-m", "pytest", "tests/conformance", *options, cwd=CHECKOUT, timeout=580, PYTHONPATH=path_with(site)
    ).stdout
    # Guards against passing by skipping.
    assert int(re.search(r"(\d+) passed", output)[1]) >= 400, output


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda folder: folder.name)
def test_it_still_works_when_built_against_a_frozen_header(frozen, tmp_path):
    site = build_outside("plain_backend", tmp_path, PLAIN_BACKEND_INCLUDE=frozen)
    output = python("-c", ROUND_TRIP, PYTHONPATH=path_with(site)).stdout
    assert output == "Plain C device [0, 1, 300, 300] ['called'] True\nno graphs\n"


def layout_checks(header):
    """C that holds each constant, and each member's place and type, to those of `header` under old_ names."""
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.S)
    checks = [f"(int){name} == (int)OLD_{name}" for name in re.findall(r"\b(RT_\w+) =", text)]
    checks.append("RT_BACKEND_ABI == OLD_RT_BACKEND_ABI")
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.S):
        checks.append(f"sizeof({struct}) {'>=' if struct == 'rt_backend' else '=='} sizeof(old_{struct})")
        for declaration in body.split(";")[:-1]:
            slot = re.findall(r"\(\*(\w+)\)", declaration)[:1]
            for member in slot or re.findall(r"(\w+)(?:\[\w+\])?\s*(?:,|$)", declaration):
                checks.append(f"offsetof({struct}, {member}) == offsetof(old_{struct}, {member})")
            # The old declaration, read with today's struct names, must have today's type.
            member = (slot or re.findall(r"(\w+)(?:\[\w+\])?\s*$", declaration))[0]
            old, new = f"((struct {{ {declaration}; }}*)0)->{member}", f"(({struct}*)0)->{member}"
            checks.append(f"__builtin_types_compatible_p(__typeof__({old}), __typeof__({new}))")
    old_header = re.sub(r"\bRT(?=_|CORE_)", "OLD_RT", re.sub(r"\brt_", "old_rt_", text))
    typedefs = re.findall(r"^typedef [^{;]+;", text, re.M)  # C11 lets a typedef be repeated only unchanged
    asserts = [f'_Static_assert({check}, "{" ".join(check.split())}");' for check in checks]
    return "\n".join(["#include <rtcore/backend.h>", old_header, *typedefs, *asserts])


def compile_against(include, frozen, folder, status):
    (folder / "layout.c").write_text(layout_checks((frozen / "rtcore/backend.h").read_text()))
    run("cc", "-std=c11", "-fsyntax-only", "-I", include, folder / "layout.c", status=status)


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda folder: folder.name)
def test_the_header_has_only_grown(frozen, tmp_path):
    compile_against(rt.get_include(), frozen, tmp_path, status=0)


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("} rt_backend;", "void (*later)(void);\n} rt_backend;", 0),
        ("    rt_query stream_query;", "void (*earlier)(void);\nrt_query stream_query;", 1),
        ("(*device_count)(int* count)", "(*device_count)(long* count)", 1),
        ("(*rt_task)(void* argument,", "(*rt_task)(int argument,", 1),
        ("RT_NOT_READY = 600", "RT_NOT_READY = 601", 1),
        ("} rt_device_info;", "uint64_t more;\n} rt_device_info;", 1),
    ],
)
def test_the_comparison_tells_growth_from_breakage(old, new, status, tmp_path):
    header = Path(rt.get_include(), "rtcore/backend.h").read_text()
    assert old in header
    (tmp_path / "rtcore").mkdir()
    (tmp_path / "rtcore/backend.h").write_text(header.replace(old, new))
    compile_against(tmp_path, FROZEN[0], tmp_path, status)
