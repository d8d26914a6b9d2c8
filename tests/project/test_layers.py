"""Each layer imports only from those below it, in Python, Cython and C++ alike."""

import ast
import graphlib
import re
from fnmatch import fnmatch

import pytest

from project.support import CHECKOUT

PACKAGE, SOURCES = CHECKOUT / "python/rtcore", CHECKOUT / "src"

# From the bottom up, by the name that follows "rtcore.". docs/architecture.md says what each is for.
LAYERS = {
    "table": ["_backend"],
    "backends": ["_cpu", "_cuda*"],
    "ground": [
        "_errors",
        "_shortage",
        "_process",
        "_device",
        "_waiting",
        "_janitor",
        "_signal",
        "_handoff",
        "_observing",
        "_interrupts",
        "_current",
        "_poller",
        "_postponing",
    ],
    "lifetimes": ["_lifetime", "_timeline", "_host_arrays"],
    "memory": [
        "_memory",
        "*_allocator",
        "_arena",
        "_pool",
        "_tracking",
        "_scratch",
        "_temporaries",
        "_compaction",
    ],
    "buffers and kernels": ["_buffer", "_arguments", "_kernel"],
    "streams": [
        "_callback",
        "_event",
        "_graph",
        "_journal",
        "_transfer",
        "_rt",
        "_shortcuts",
        "_foreign",
        "_dlpack",
        "_milestone",
    ],
    "Cython interface": ["capi"],
    "compiler": ["_compiler"],
    "Python layer": ["_core"],
    "public names": ["__init__"],
    "clients": [
        "_observe",
        "_insight",
        "_serving",
        "_request",
        "_scheduler",
        "_gate",
        "bench",
        "pjrt",
        "_pjrt*",
    ],
    "command line": ["_cli", "__main__"],
}
MAY_NAME_CUDA = ("_cuda", "_compiler", "_core", "bench", "_cli")

COMPILED = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".pyx", ".pxd"))
INTERPRETED = sorted(PACKAGE.rglob("*.py"))


def unit_of(path):
    return path.stem if path in COMPILED else path.relative_to(PACKAGE).parts[0].removesuffix(".py")


UNITS = {unit_of(path) for path in COMPILED + INTERPRETED} | {"_cpu"}


def height(unit):
    for index, patterns in enumerate(LAYERS.values()):
        if any(fnmatch(unit, pattern) for pattern in patterns):
            return index
    pytest.fail(f"rtcore.{unit} has no layer: add it to LAYERS")


def python_imports(node, package):
    """Dotted names, leaving out those imported only for annotations."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = package[: len(package) + 1 - node.level] if node.level else ()
        yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
    annotations_only = isinstance(node, ast.If) and re.fullmatch(
        r"[\w.]*TYPE_CHECKING", ast.unparse(node.test)
    )
    for child in node.orelse if annotations_only else ast.iter_child_nodes(node):
        yield from python_imports(child, package)


def cython_imports(text):
    text = re.sub(r'(?s:""".*?""")|#.*', "", text)
    for module, names in re.findall(r"^\s*(?:from (\S+) )?c?import (\([^)]*\)|.*)", text, re.MULTILINE):
        for name in filter(str.strip, names.strip("()").split(",")):
            yield f"{module}.{name.split()[0]}".removeprefix(".")


def imports_of(path):
    text = path.read_text("utf-8")
    if path in COMPILED:
        return set(cython_imports(text))
    return set(python_imports(ast.parse(text), path.parent.relative_to(PACKAGE.parent).parts))


def units_used_by(path):
    names = [f"{name}.".split(".") for name in imports_of(path)]
    return {name[1] if name[1] in UNITS else "__init__" for name in names if name[0] == "rtcore"}


def test_every_form_of_import_is_seen():
    cython = "from a cimport b, c as d\ncimport e.f\ndef g():\n    from h import (\n  i,  # j\n  k,\n)\n"
    assert list(cython_imports(cython)) == ["a.b", "a.c", "e.f", "h.i", "h.k"]
    source = (
        "import a.b\nif TYPE_CHECKING:\n    import c\ndef f():\n    from .. import d\n    from .e import g"
    )
    assert list(python_imports(ast.parse(source), ("p", "q"))) == ["a.b", "p.d", "p.q.e.g"]


def test_nothing_imports_from_a_layer_above():
    upward = [
        f"{path.relative_to(CHECKOUT)} imports rtcore.{used}"
        for path in COMPILED + INTERPRETED
        for used in units_used_by(path) | {unit_of(path)}
        if height(used) > height(unit_of(path))
    ]
    assert not upward


def test_compiled_modules_form_no_cycle():
    graph = {}
    for path in COMPILED:
        graph.setdefault(path.stem, set()).update(units_used_by(path) - {path.stem})
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("_backend") < order.index("_lifetime") < order.index("_buffer") < order.index("_rt")


def test_only_the_python_layer_names_a_backend():
    users = {unit_of(path) for path in COMPILED + INTERPRETED if units_used_by(path) & {"_cpu", "_cuda"}}
    assert users == {"_core"}


def test_the_compiled_front_knows_no_vendor():
    for path in COMPILED + INTERPRETED:
        if not unit_of(path).startswith(MAY_NAME_CUDA):
            assert not [name for name in imports_of(path) if name.split(".")[0] == "cuda"], path


def test_backends_see_only_the_table():
    # The CPU backend also shares its kernels' calling convention with the compiler.
    shared = {"rtcore/backend.h", "rtcore/cpu_kernel.h"}
    for path in (SOURCES / "backends").glob("*/*"):
        if path in COMPILED:
            own = {part.stem for part in path.parent.glob("*.pxd")}
            assert units_used_by(path) - own <= {"_backend"}, path
        elif path.suffix in (".cpp", ".h"):
            for header in re.findall(r'^#include "(.+)"', path.read_text("utf-8"), re.MULTILINE):
                assert header in shared or ("/" not in header and (path.parent / header).exists()), path


def test_no_cython_file_is_stitched_into_another():
    assert not [path for path in COMPILED if re.search(r"^\s*include ['\"]", path.read_text("utf-8"), re.M)]
