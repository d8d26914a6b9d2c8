"""Records the PTX behind each cubin that Python has compiled, so that the simulated driver can run it.

`scripts/simulate` puts this folder on PYTHONPATH. Nothing is loaded until the program itself runs an
assembler, or asks cuda.pathfinder for NVRTC, which is how every version of cuda.bindings 13 finds it.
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


def _record_when_assembled(process, folder):
    """If the process is nvcc or ptxas, making a cubin of a PTX file, a wait for it records the pair."""
    if not isinstance(process.args, list | tuple):
        return
    program, *arguments = map(os.fsdecode, process.args)
    sources = [argument for argument in arguments if argument.endswith(".ptx")]
    if os.path.basename(program) not in ("nvcc", "ptxas") or len(sources) != 1 or "-o" not in arguments[:-1]:
        return
    paths = [os.path.join(folder, name) for name in (arguments[arguments.index("-o") + 1], sources[0])]

    def wait(timeout=None):
        from pathlib import Path

        from simcuda.nvrtc_shim import register_ptx

        status = type(process).wait(process, timeout)
        vars(process).pop("wait", None)
        if status == 0 and all(map(os.path.isfile, paths)):
            cubin, ptx = (Path(path).read_bytes() for path in paths)
            if cubin.startswith(b"\x7fELF"):
                register_ptx(cubin, ptx)
        return status

    process.wait = wait


def _wrap_popen(subprocess):
    import functools

    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def __init__(self, *args, **kwargs):
        start(self, *args, **kwargs)
        _record_when_assembled(self, os.fsdecode(kwargs.get("cwd") or ""))

    subprocess.Popen.__init__ = __init__


_WRAPPERS = {"cuda.pathfinder": _wrap_loader, "subprocess": _wrap_popen}


class _ImportHook:
    """Lets the usual finders locate those modules, and wraps each once it is imported."""

    def find_spec(self, name, path=None, target=None):
        if name not in _WRAPPERS:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                if module.__name__ == name:
                    _WRAPPERS[name](module)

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
    for _name in _WRAPPERS.keys() & sys.modules.keys():
        _WRAPPERS[_name](sys.modules[_name])
    sys.meta_path.insert(0, _ImportHook())
_run_hidden_sitecustomize()
