"""Finding the file of an installed plugin by name, without importing its package, which may import JAX."""

import os
import re
import sys
from pathlib import Path

from rtcore.pjrt._errors import Code, PjrtUnavailableError, make_error

# Plugins install themselves into these namespace packages.
_NAMESPACES = ("xla_plugins", "jax_plugins")
_PACKAGES = {"cpu": "'rtcore[pjrt]'", "cuda": "'jax[cuda13]'"}


def _installed() -> dict[str, Path]:
    """By folder name without its affixes: xla_cpu_pjrt is "cpu", and xla_cuda13 is "cuda13"."""
    found: dict[str, Path] = {}
    for entry in sys.path:
        for namespace in _NAMESPACES:
            libraries = Path(entry, namespace).glob("*/*.so")
            # A package may hold helpers too, and the plugin is by far the largest.
            for library in sorted(filter(Path.is_file, libraries), key=lambda path: -path.stat().st_size):
                name = library.parent.name.lower().removeprefix("xla_").removesuffix("_pjrt")
                found.setdefault(name, library)
    return found


def locate(plugin: str | os.PathLike[str]) -> str:
    """A bare word is a name; anything else is a path."""
    if not isinstance(plugin, (str, os.PathLike)):
        raise TypeError(f"plugin must be a name or a path, not {type(plugin).__name__}")
    if not isinstance(plugin, str) or not re.fullmatch(r"[\w-]*", plugin):
        return os.fsdecode(plugin)
    name, installed = plugin.lower().replace("-", "_"), _installed()
    versions = sorted(known for known in installed if re.fullmatch(rf"{name}\d+", known))
    if name in installed or versions:
        return str(installed[name if name in installed else versions[-1]])
    advice = f"Run pip install {_PACKAGES[name]}" if name in _PACKAGES else "Install its package"
    raise make_error(
        PjrtUnavailableError,
        Code.NOT_FOUND,
        f"No PJRT plugin named {plugin!r} is installed (found: {', '.join(sorted(installed)) or 'none'}). "
        f"{advice}, or give the path of its library.",
    )
