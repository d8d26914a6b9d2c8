"""Makes every Python process of the check write its stacks on SIGURG, even while native code has the GIL.

Other programs ignore that signal. The stacks go to a file, since a test may be reading its child's stderr.
"""

import faulthandler
import importlib.machinery
import importlib.util
import os
import signal
import sys


def _run_next_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    later = sys.path[sys.path.index(here) + 1 :] if here in sys.path else []
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in later if path != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if _stacks := os.environ.get("GPU_CHECK_STACKS"):
    faulthandler.register(signal.SIGURG, os.open(_stacks, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))
_run_next_sitecustomize()
