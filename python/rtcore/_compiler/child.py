"""Calls NVRTC in a new interpreter. It aborts when memory runs out, and then takes only that one with it."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from rtcore import _shortage
from rtcore._compiler import toolkit
from rtcore._errors import OutOfMemoryError

Result = TypeVar("Result")

# The first pickle makes the child find the same packages and the same NVRTC.
_PROGRAM = """
import ctypes, os, pickle, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
reply = open(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:], library = pickle.load(sys.stdin.buffer)
if library:
    ctypes.CDLL(library[0])
work = pickle.load(sys.stdin.buffer)
try:
    outcome = work()
except Exception as error:
    outcome = error
with reply:
    pickle.dump(outcome, reply)
"""


def call(work: Callable[[], Result], doing: str) -> Result:
    """`work` and its outcome must pickle. The child has this process's limits."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM],
        input=pickle.dumps((sys.path, toolkit.loaded_library())) + pickle.dumps(work),
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # each of NumPy's threads reserves address space
        capture_output=True,
        check=False,
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1].strip() if lines else f"status {done.returncode}"
        raise OutOfMemoryError(f"{doing}: NVRTC stopped ({cause}). {_shortage.of_address_space()}")
    outcome: Result | Exception = pickle.loads(done.stdout)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
