"""Each public module lists its names, and everything public says what it is for."""

import importlib
import inspect
import pkgutil

import pytest

import rtcore as rt
from project.support import python

PUBLIC = ["rtcore", "rtcore.bench", "rtcore.pjrt"]


def public_members(cls):
    """Methods and properties, by the class of rtcore's that defines each. Stored fields are left out."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if not name.startswith("_") and owner.__module__.partition(".")[0] == "rtcore":
            member = vars(owner)[name]
            is_field = inspect.ismemberdescriptor(member) or name in getattr(cls, "_fields", ())
            if not is_field and (callable(member) or hasattr(member, "__get__")):
                yield name, member


def docstring_of(thing):
    """A method that overrides another may share its docstring, as `help` has it."""
    return thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)


def test_no_other_module_looks_public():
    visible = {module.name for module in pkgutil.iter_modules(rt.__path__) if not module.name.startswith("_")}
    assert visible == {"bench", "capi", "pjrt"}
    for name in PUBLIC[1:]:
        inside = pkgutil.iter_modules(getattr(importlib.import_module(name), "__path__", []))
        assert not [module.name for module in inside if not module.name.startswith("_")]


@pytest.mark.parametrize("name", PUBLIC)
def test_all_lists_exactly_the_public_names(name):
    # In a new process, where no submodule has been imported by chance.
    script = f"from {name} import *\nimport {name} as m\nprint(*(n for n in dir(m) if n[0] != '_'))"
    visible = set(python("-c", script).stdout.split()) - {"annotations", "bench", "capi", "pjrt"}
    listed = [each for each in importlib.import_module(name).__all__ if each != "__version__"]
    assert sorted(listed) == sorted(visible)


@pytest.mark.parametrize("name", PUBLIC)
def test_everything_public_has_a_docstring(name):
    module = importlib.import_module(name)
    things = {name: module} | {each: getattr(module, each) for each in module.__all__}
    for each in module.__all__:
        if inspect.isclass(cls := getattr(module, each)):
            things |= {f"{each}.{member}": thing for member, thing in public_members(cls)}
    assert len(things) > len(module.__all__) + 1
    # A named tuple's or a dataclass's made-up docstring is only its signature.
    missing = [
        label
        for label, thing in things.items()
        if (docstring_of(thing) or f"{label}(").startswith(f"{label}(")
    ]
    assert not missing, " ".join(missing)
