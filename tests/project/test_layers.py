"""Each layer imports only from those below it, in Python, Cython and C++ alike."""

import ast
import re

import pytest

from project.support import CHECKOUT

PACKAGE, SOURCES = CHECKOUT / "python/rtcore", CHECKOUT / "src"

# From the bottom up: the entries of src/, and of the package. docs/architecture.md says what each is for.
LAYERS = {
    "table": ["src/include"],
    "backends": ["src/backends"],
    "errors": ["_errors", "_shortage", "_native"],
    "base": ["src/base"],
    "memory": ["src/memory"],
    "interop": ["src/interop"],
    "operations": ["src/ops"],
    "devices and streams": ["src/_rt", "src/shortcuts"],
    "Cython interface": ["src/capi", "capi"],
    "compiler": ["_compiler"],
    "Python layer": ["_core"],
    "public names": ["__init__"],
    "clients": ["src/serving", "src/instrument", "src/pjrt", "_serving", "_observe", "bench", "pjrt"],
    "command line": ["_cli", "__main__"],
}
MAY_NAME_CUDA = ("src/backends", "_compiler", "_core", "bench", "_cli")

COMPILED = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".pyx", ".pxd", ".pxi"))
INTERPRETED = sorted(PACKAGE.rglob("*.py"))


def unit_of(path):
    if path in COMPILED:
        return "src/" + path.relative_to(SOURCES).parts[0].partition(".")[0]
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


EXTENSIONS = {"_" + path.stem.lstrip("_"): unit_of(path) for path in COMPILED if path.suffix != ".pxi"}
EXTENSIONS["_cpu"] = "src/backends"
UNITS = {unit_of(path) for path in INTERPRETED}


def height(unit):
    for index, units in enumerate(LAYERS.values()):
        if unit in units:
            return index
    pytest.fail(f"{unit} has no layer: add it to LAYERS")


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
    ours = [name for name in names if name[0] == "rtcore"]
    return {
        EXTENSIONS[name[2]] if name[1] == "_native" else name[1] if name[1] in UNITS else "__init__"
        for name in ours
    }


def test_every_form_of_import_is_seen():
    cython = "from a cimport b, c as d\ncimport e.f\ndef g():\n    from h import (\n  i,  # j\n  k,\n)\n"
    assert list(cython_imports(cython)) == ["a.b", "a.c", "e.f", "h.i", "h.k"]
    source = (
        "import a.b\nif TYPE_CHECKING:\n    import c\ndef f():\n    from .. import d\n    from .e import g"
    )
    assert list(python_imports(ast.parse(source), ("p", "q"))) == ["a.b", "p.d", "p.q.e.g"]


def test_nothing_imports_from_a_layer_above():
    upward = [
        f"{path.relative_to(CHECKOUT)} imports {used}"
        for path in COMPILED + INTERPRETED
        for used in units_used_by(path) | {unit_of(path)}
        if height(used) > height(unit_of(path))
    ]
    assert not upward


def test_only_the_python_layer_names_a_backend():
    users = {unit_of(path) for path in COMPILED + INTERPRETED if units_used_by(path) & {"src/backends"}}
    assert users == {"_core"}


def test_the_compiled_front_knows_no_vendor():
    for path in COMPILED + INTERPRETED:
        if not unit_of(path).startswith(MAY_NAME_CUDA):
            assert not [name for name in imports_of(path) if name.split(".")[0] == "cuda"], path


def test_backends_see_only_the_table():
    # The CPU backend also shares its kernels' calling convention with the compiler, and how to idle.
    shared = {"rtcore/backend.h", "rtcore/cpu_kernel.h", "yielding.h"}
    for path in (SOURCES / "backends").glob("*/*"):
        if path in COMPILED:
            assert units_used_by(path) <= {"src/include"}, path
        elif path.suffix in (".cpp", ".h"):
            for header in re.findall(r'^#include "(.+)"', path.read_text("utf-8"), re.MULTILINE):
                assert header in shared or ("/" not in header and (path.parent / header).exists()), path


def test_an_extension_is_assembled_from_its_own_folder():
    included = set()
    for path in COMPILED:
        for name in re.findall(r'^\s*include "(.+)"', path.read_text("utf-8"), re.MULTILINE):
            assert path.suffix == ".pyx", path
            assert "/" not in name or (path.name == "_rt.pyx" and name.startswith("ops/")), path
            included.add(path.parent / name)
    assert included == {path for path in COMPILED if path.suffix == ".pxi"}


def test_few_files_lie_loose():
    assert len([path for folder in (SOURCES, PACKAGE) for path in folder.iterdir() if path.is_file()]) <= 16
