"""Has NVRTC record the PTX behind each cubin, so that the simulated driver can run that cubin.

`scripts/simulate` puts this folder on PYTHONPATH. Nothing is loaded until the program itself asks
cuda.pathfinder for NVRTC, which is how every version of cuda.bindings 13 finds it.
"""

import os
import sys


def _attach_recorder(handle):
    import ctypes

    attach = ctypes.PyDLL(os.environ["SIMCUDA_NVRTC_SHIM"]).simcuda_record_ptx_from
    attach.argtypes = [ctypes.c_void_p]
    attach.restype = ctypes.c_char_p
    if problem := attach(handle):
        raise RuntimeError(f"simcuda cannot record PTX from NVRTC: {problem.decode()}")


def _wrap_loader(pathfinder):
    load = pathfinder.load_nvidia_dynamic_lib

    def load_nvidia_dynamic_lib(libname, *args, **kwargs):
        library = load(libname, *args, **kwargs)
        if libname == "nvrtc":
            _attach_recorder(library._handle_uint)
        return library

    pathfinder.load_nvidia_dynamic_lib = load_nvidia_dynamic_lib


class _PathfinderHook:
    """Lets the usual finders locate cuda.pathfinder, and wraps its loader once it is imported."""

    def find_spec(self, name, path=None, target=None):
        if name != "cuda.pathfinder":
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                if module.__name__ == name:
                    _wrap_loader(module)

            spec.loader.exec_module = exec_module
        return spec


def _run_hidden_sitecustomize():
    """Imports the sitecustomize that Python would have found without this one."""
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if os.environ.get("SIMCUDA_NVRTC_SHIM"):
    if "cuda.pathfinder" in sys.modules:
        _wrap_loader(sys.modules["cuda.pathfinder"])
    else:
        sys.meta_path.insert(0, _PathfinderHook())
_run_hidden_sitecustomize()
