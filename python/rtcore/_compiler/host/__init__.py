"""Builds CUDA C for the CPU device with the host's C++ compiler."""

import functools
import os
from collections.abc import Iterable

from rtcore import _shortage
from rtcore._compiler.host import machine, toolchain
from rtcore._compiler.host.machine import check_loadable
from rtcore._compiler.program import Program
from rtcore._compiler.request import Request
from rtcore._compiler.toolkit import stamp

__all__ = ["build", "check_loadable", "fingerprint"]


def build(request: Request) -> tuple[Program, Iterable[str]]:
    """The program, and the files it depends on beyond what the source includes."""
    from rtcore._compiler.host.pipeline import build_program  # a cache hit does not need it

    return build_program(request), ()


def fingerprint() -> str:
    """Everything outside the request that can change the output."""
    return "\n".join([toolchain.identity(), machine.identity(), _own_files()])


@functools.cache
def _own_files() -> str:
    stamps = []
    _shortage.require("The compiler's own files cannot be listed", descriptors=1)  # walk would find none
    for folder, subfolders, files in os.walk(os.path.dirname(__file__)):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        stamps += [stamp(os.path.join(folder, name)) for name in sorted(files)]
    return " ".join(stamps)
