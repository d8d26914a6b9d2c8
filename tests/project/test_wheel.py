"""What the installed wheel holds. `make test` installs it; scripts/install-check tries other installs."""

import platform
import re
from importlib import metadata
from pathlib import Path

import pytest

import rtcore as rt
from project.support import CHECKOUT, run

PACKAGE = Path(rt.__file__).parent
SYSTEM_LIBRARY = r"(libc|libm|libdl|librt|libpthread|libgcc_s|libstdc\+\+|ld-linux[\w-]*)\.so[.\d]*"


@pytest.fixture(scope="module")
def files():
    assert PACKAGE != CHECKOUT / "python/rtcore", "these tests need an installed wheel: run make test"
    return {str(path) for path in metadata.files("rtcore") if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def extensions(files):
    return [PACKAGE.parent / name for name in sorted(files) if ".so" in Path(name).suffixes]


def test_it_holds_the_package_and_what_others_build_against(files):
    package = CHECKOUT / "python"
    wanted = {
        str(path.relative_to(package)) for path in package.rglob("*") if path.suffix in (".py", ".pyi", ".h")
    }
    assert wanted | {"rtcore/py.typed", "rtcore/capi.pxd", "rtcore/include/rtcore/backend.h"} <= files
    assert Path(rt.get_include(), "rtcore/backend.h").is_file()


def test_pytest_finds_the_plugin(files, pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("pytest_rtcore")


def test_it_carries_no_test_driver(files, extensions):
    built = {"_" + path.stem.lstrip("_") for path in (CHECKOUT / "src").rglob("*.pyx")} | {"_cpu"}
    assert len(extensions) <= 16 and {path.parent.name for path in extensions} == {"_native"}
    assert sorted(path.name.partition(".")[0] for path in extensions) == sorted(built)
    for name in files:
        assert re.match(r"(pytest_)?rtcore/|rtcore-.*\.dist-info/|(\.\./)+bin/rtcore$", name)
        if name.startswith("rtcore/"):
            assert not re.search(rb"(?i)simcuda", (PACKAGE.parent / name).read_bytes()), name


def test_it_links_to_no_cuda_library(extensions):
    dynamic = run("readelf", "--dynamic", *extensions, LC_ALL="C").stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic))
    assert "libc.so.6" in needed
    assert not [name for name in needed if not re.fullmatch(SYSTEM_LIBRARY, name)]
    assert "RPATH" not in dynamic and "RUNPATH" not in dynamic


def test_it_runs_on_any_processor_of_its_architecture(extensions):
    for settings in ("CMakeLists.txt", "pyproject.toml"):
        assert not re.search(r"-m(arch|cpu)=", (CHECKOUT / settings).read_text())
    # AVX's instructions, and SVE's registers: the first things that -march=native brings.
    newer = {"x86_64": r"\tv[a-z0-9]+ +\S*%[xyz]mm", "aarch64": r"[\t {]z\d+\.[bhsd]"}[platform.machine()]
    for extension in extensions:
        code = run("objdump", "--disassemble", "--no-show-raw-insn", extension).stdout
        assert "\tret" in code
        assert not re.search(newer, code), extension
