"""Refusing programs that would crash a plugin, hang it, or make it compute something else without a word."""

import math
import os
import re
import signal
import sys
from collections.abc import Iterator

import numpy as np

from rtcore._native import _pjrt_trial
from rtcore._native._base import reraise_interrupt
from rtcore.pjrt import _elements, _programs
from rtcore.pjrt._errors import Code, PjrtCompileError, PjrtUnsupportedError, make_error

# MLIR's parser recurses, and would overflow a small thread's stack.
MAX_NESTING = 200

# Group 1 is the name of an operation in the generic syntax, the only kind of string that is kept.
_STRING_OR_COMMENT = re.compile(rb'"(?:((?:stable|m)hlo\.\w+)"(?=\s*\(\s*%)|(?:[^"\\\n]++|\\.)*+"?)|//.*')
_NOT_STRUCTURE = re.compile(rb"->|[<>]=")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"()[]{}<>"))
_DEPTH_CHANGE = bytes.maketrans(b"([{<>}])", b"\x01" * 4 + b"\xff" * 4)

_FEEDS = rb"infeed|outfeed"
_COLLECTIVES = rb"all_reduce|all_gather|all_to_all|reduce_scatter|collective_permute|collective_broadcast"
_DECLARED_REPLICAS = re.compile(rb"mhlo\.num_replicas\s*=\s*(\d{1,9})")
_GROUPS = re.compile(rb"replica_groups\s*=\s*dense<([^>]*)>\s*:\s*tensor<(\d{1,9})x(\d{1,9})x")
_RESIZING = re.compile(rb"hlo\.(?:all_gather|reduce_scatter)\b")
# The types inside a reduction's body are scalars, and do not match.
_FIRST_SHAPES = re.compile(rb"\(\s*tensor<((?:\d{1,18}x)++)[^()]*+\)\s*->\s*\(?\s*tensor<((?:\d{1,18}x)+)")
_PAIRS = re.compile(rb"source_target_pairs\s*=\s*dense<([\d\s,\[\]]*)>")

# It ended well, or from outside.
_NOT_CRASHES = (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
_TRIAL = """
import _imp, sys
class spec:
    name, origin, loader, parent, submodule_search_locations = "_pjrt_trial", sys.argv[1], None, "", None
trial = _imp.create_dynamic(spec)
_imp.exec_dynamic(trial)
trial.read_and_exit(bytes.fromhex(sys.argv[2]), sys.stdin.buffer.read(), bytes.fromhex(sys.argv[3]))
"""


def _nesting(text: bytes) -> int:
    changes = _NOT_STRUCTURE.sub(b"", text).translate(_DEPTH_CHANGE, _NOT_BRACKETS)
    depths = np.cumsum(np.frombuffer(changes, np.int8))
    return int((depths - np.minimum.accumulate(np.minimum(depths, 0))).max(initial=0))


def _find_operation(code: bytes, names: bytes) -> str | None:
    if not code.startswith(_programs.BYTECODE_MAGIC):
        pattern = rb"hlo\.(%b)\b"
    else:
        pattern = rb"\0(%b)_v\d+\0" if _programs.portable_version(code) else rb"\0(%b)\0"
    found = re.search(pattern % names, code)
    return found[1].decode() if found else None


def _replicas_in_shapes(text: bytes) -> Iterator[int]:
    """A collective over all replicas names no groups, but a gather or scatter resizes by their number."""
    position = 0
    while operation := _RESIZING.search(text, position):
        shapes = _FIRST_SHAPES.search(text, operation.end())
        if shapes is None:
            return
        sizes = [
            math.prod(map(int, dims.split(b"x")[:-1][: _elements.MAX_DIMENSIONS])) for dims in shapes.groups()
        ]
        yield max(sizes) // max(min(sizes), 1)
        position = shapes.end()


def _replicas_named(text: bytes) -> int:
    counts = [int(count) for count in _DECLARED_REPLICAS.findall(text)]
    counts += _replicas_in_shapes(text)
    # Groups of unequal sizes are padded with -1.
    counts += [int(groups) * int(size) - ids.count(b"-1") for ids, groups, size in _GROUPS.findall(text)]
    counts += [int(end) + 1 for pairs in _PAIRS.findall(text) for end in re.findall(rb"\d{1,9}", pairs)]
    return max(counts, default=1)


def check_contents(code: bytes, num_replicas: int) -> None:
    """XLA checks a program's replicas unless there is one. Then it aborts, or gives wrong values."""
    is_text = not code.startswith(_programs.BYTECODE_MAGIC)
    if is_text:
        code = _STRING_OR_COMMENT.sub(rb"\1", code)
        if _nesting(code) > MAX_NESTING:
            message = f"The program's brackets nest more than {MAX_NESTING} deep."
            raise make_error(PjrtCompileError, Code.INVALID_ARGUMENT, message)
    if feed := _find_operation(code, _FEEDS):
        message = f"The program has an {feed}, which nothing would serve. Use arguments and results instead."
        raise make_error(PjrtUnsupportedError, Code.UNIMPLEMENTED, message)
    if is_text and (named := _replicas_named(code)) > num_replicas:
        raise ValueError(f"the program is written for {named} replicas, but num_replicas is {num_replicas}")
    if not is_text and num_replicas == 1 and (collective := _find_operation(code, _COLLECTIVES)):
        raise ValueError(
            f"the program has a collective ({collective}), but num_replicas is 1; "
            "pass it as text if it is written for one replica"
        )


def check_readable(plugin: os.PathLike[str], code: bytes) -> None:
    """Has a CPU plugin read the program in another process, since damaged bytecode or recursion can crash it.

    It is asked for two replicas on one device, which it refuses after reading and before compiling.
    """
    import subprocess

    if not os.path.basename(sys.executable or "").startswith("python"):
        return  # embedded, or frozen into an application
    arguments = [_pjrt_trial.__file__, os.fsencode(plugin).hex(), _programs.options(2).hex()]
    try:
        trial = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _TRIAL, *arguments],
            input=code,
            capture_output=True,
            env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"},
        )
    except OSError as error:
        reraise_interrupt(error)
        return
    if trial.stdout.startswith(b"reading\n") and trial.returncode not in _NOT_CRASHES:
        log = trial.stderr.decode("utf-8", "replace").strip()
        raise PjrtCompileError(
            f"The program crashes the plugin as it is read (status {trial.returncode}, in a trial process). "
            "It is damaged, or has recursion, a function without a body or an impossible shape. "
            f"Export it again.\n{log[:500]}".strip(),
            log=log,
            code=int(Code.INVALID_ARGUMENT),
            name=Code.INVALID_ARGUMENT.name,
        )
