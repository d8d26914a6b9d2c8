"""The lifetime tests must fail when the holds are taken out, or they show nothing.

The product has no switch for that. Instead a subprocess overwrites one entry in the method tables that
Cython makes for its classes.
"""

import inspect

import pytest

import simcuda
from conformance import test_lifetimes as lifetimes
from conformance.support import TESTS, run_test

# Each method, by its declaration, that takes a kind of hold away when it just returns 0.
NO_WORK_IS_PENDING = ("_base", "Resource", "pending")
EXECUTABLES_OWN_NOTHING = ("_rt", "Executable", "adopt_contents")


def make_return_zero(source_folder, module, class_name, method):
    """Replaces a cdef method, in its class and in each subclass that inherits it."""
    import ctypes
    import importlib
    import re
    from pathlib import Path

    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def declared_methods(cls):
        text = next(Path(source_folder).rglob(cls.__module__.rpartition(".")[2] + ".pxd")).read_text()
        body = re.search(rf"^cdef class {cls.__name__}\b.*:\n((?:(?: .*)?\n)*)", text, re.MULTILINE)[1]
        return re.findall(r"^ +cdef [^(#\n]*?(\w+)\(self", body, re.MULTILINE)

    def family(cls):
        return [cls, *(member for subclass in cls.__subclasses__() for member in family(subclass))]

    base = getattr(importlib.import_module(f"rtcore._native.{module}"), class_name)
    methods = [name for cls in reversed(base.__mro__[:-1]) for name in declared_methods(cls)]
    slot = list(dict.fromkeys(methods)).index(method)
    tables = [unwrap(cls.__pyx_vtable__, None) for cls in family(base)]
    original = tables[0][slot]
    for table in tables:
        if table[slot] == original:
            table[slot] = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


def end_at_a_failure_behind_a_gate():
    """Opening the gate would run a callback that has been freed, which can do anything, even hang."""
    import os
    import traceback

    from conformance.support import Gate

    def leave(gate, kind, error, trace):
        if error is None:
            return gate.open()
        traceback.print_exception(error)
        os._exit(1)

    Gate.__exit__ = leave


@pytest.mark.parametrize(
    ("mutation", "test", "arguments"),
    [
        (NO_WORK_IS_PENDING, "test_a_queued_copy_owns_its_source", {"kind": "pinned", "way": "del"}),
        (NO_WORK_IS_PENDING, "test_queued_work_owns_its_destination", {"operation": "fill"}),
        (NO_WORK_IS_PENDING, "test_a_queued_launch_owns_its_views_kernel_and_module", {"way": "close"}),
        (NO_WORK_IS_PENDING, "test_a_queued_call_owns_its_function_and_arguments", {}),
        (NO_WORK_IS_PENDING, "test_a_queued_launch_owns_what_an_update_replaced", {}),
        (EXECUTABLES_OWN_NOTHING, "test_an_executable_owns_what_its_graph_used", {"way": "del"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lifetime_test_fails_without_the_holds(dev, mutation, test, arguments):
    if dev.kind != "cpu" and not (dev.kind == "cuda" and simcuda.active()):
        pytest.skip("only the CPU and the simulated GPU are sure to show a use of freed memory")
    mutate = f"make_return_zero({str(TESTS.parent / 'src')!r}, *{mutation!r})\nprint('mutated', flush=True)"
    helpers = inspect.getsource(make_return_zero) + inspect.getsource(end_at_a_failure_behind_a_gate)
    done = run_test(
        getattr(lifetimes, test),
        {"dev": dev, **arguments},
        before=f"{helpers}end_at_a_failure_behind_a_gate()\n{mutate}",
        env={
            "SIMCUDA_LEDGER": "",
            "MALLOC_PERTURB_": 165,
        },  # so that freed memory changes even if nothing reuses it
        check=False,
    )
    assert done.stdout.startswith("mutated"), done.stderr
    assert done.returncode != 0
    failed = f"in {test}" in done.stderr and "AssertionError" in done.stderr
    assert failed or "which was freed" in done.stderr or "Fatal Python error" in done.stderr, done.stderr
