"""A working object of each public class, a good value for each parameter, and bad ones for any."""

import contextlib
import functools
import inspect
import math
from pathlib import Path

import numpy as np
from pjrt.support import VECTOR, doubling

import rtcore as rt
from conformance import pipeline_model
from conformance.support import kernels, program
from rtcore import bench, pjrt

QUICK = {"max_samples": 1, "min_samples": 1, "warmup": 0, "gate": False}


def public(module):
    return {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}


def public_classes(*modules):
    return [each for module in modules for each in public(module).values() if inspect.isclass(each)]


def anything(*_, **__):
    return None


class Specimens:
    """`make(cls)` gives a new object, and `argument(call, name)` a value that the call accepts."""

    def __init__(self, dev):
        self.dev = dev
        self._allocator, self._parameter = dev.allocator, rt.Parameter(1)
        self._makers = {
            rt.Allocator: lambda: self._allocator,
            rt.Buffer: lambda: dev.empty(4, "int32"),
            rt.Compiler: lambda: rt.Compiler(dev.compiler.arch),
            rt.Device: lambda: dev,
            rt.Event: lambda: dev.default_stream.record(),
            rt.Executable: lambda: self.make(rt.Graph).instantiate(),
            rt.Graph: self._graph,
            rt.GraphRunner: lambda: rt.GraphRunner(
                dev.stream(), anything, inputs={"x": rt.Row(3, "int32")}, outputs={}, buckets=1, ahead=1
            ),
            rt.Kernel: lambda: self.make(rt.Module)["add"],
            rt.Module: lambda: dev.load(program(dev)),
            rt.Pipeline: lambda: pipeline_model.make(dev, buckets=(1,), depth=1),
            rt.PoolAllocator: lambda: rt.PoolAllocator(self._allocator, block_size=1 << 16),
            rt.Program: lambda: rt.Program.load(self._saved(program(dev), "program")),
            rt.Stream: dev.stream,
            rt.Timer: self._timer,
            rt.TrackingAllocator: lambda: rt.TrackingAllocator(self._allocator),
            bench.Comparison: lambda: self.make(bench.Comparisons)[0],
            bench.Comparisons: lambda: bench.compare(self.make(bench.Results), self.make(bench.Results)),
            bench.Result: lambda: bench.Result([1.0, 2.0, 3.0], name="good", params={"n": 1}),
            bench.Suite: self._suite,
            pjrt.Array: lambda: self._client.upload(np.ones(4, "float32")),
            pjrt.Device: lambda: self._client.devices[0],
            pjrt.Executable: lambda: self._client.load(self._serialized),
        }
        row, make = pipeline_model.row, self.make
        # By the parameter's name, or by "call.parameter" where that needs something else.
        self._arguments = {
            "args_per_device": lambda: [[make(pjrt.Array)]],
            "array": lambda: np.ones(4, "float32"),
            "block": lambda: 1,
            "box": lambda: (4,),
            "buffer": lambda: make(rt.Buffer),
            "buffers": lambda: [make(rt.Buffer), None],
            "code": lambda: 2,
            "comparisons": list,
            "device": lambda: dev,
            "dst": lambda: make(rt.Buffer),
            "dst_rows": lambda: [0],
            "dtype": lambda: "int32",
            "end": lambda: make(rt.Event),
            "event_or_stream": lambda: make(rt.Event),
            "fn": lambda: anything,
            "forward": lambda: anything,
            "graph": lambda: make(rt.Graph),
            "grid": lambda: 1,
            "handle": lambda: self._lasting[rt.Graph].handle,
            "handle_or_object": lambda: self._lasting[rt.Stream],
            "index": lambda: 0,
            "inputs": lambda: {"x": make(rt.Row)},
            "kernel": lambda: kernels(dev)["saxpy"],
            "key": lambda: 0,
            "library": lambda: "libm.so.6",
            "loader": lambda: anything,
            "name": lambda: "good",
            "nbytes": lambda: 0,
            "new": lambda: make(bench.Results),
            "obj": lambda: np.ones(4),
            "old": lambda: make(bench.Results),
            "outputs": lambda: {"y": make(rt.Row)},
            "pairs": lambda: [(make(rt.Buffer), make(rt.Buffer))],
            "parallelism": lambda: 2,
            "parameter": lambda: self._parameter,
            "path": lambda: Path("written"),
            "program": lambda: program(dev),
            "ptr": lambda: self._lasting[rt.Buffer].ptr,
            "reason": lambda: "a reason",
            "result": _driver_success,
            "results": lambda: [make(bench.Result)],
            "samples_ms": lambda: [1.0, 2.0],
            "serialized": lambda: self._serialized,
            "shape": lambda: 4,
            "src": lambda: make(rt.Buffer),
            "src_rows": lambda: [1],
            "stream": dev.stream,
            "task": lambda: anything,
            "types": lambda: "int*, int",
            "upstream": lambda: self._allocator,
            "value": lambda: 1,
            "Allocator.free.ptr": lambda: 0,
            "PoolAllocator.free.ptr": lambda: 0,
            "TrackingAllocator.free.ptr": lambda: 0,
            "Client.compile.program": lambda: doubling(VECTOR),
            "Comparison.ratio": lambda: 1.0,
            "Comparison.old": lambda: make(bench.Result),
            "Comparison.new": lambda: make(bench.Result),
            "Module.__getitem__.name": lambda: "add",
            "Program.binary": lambda: program(dev).binary,
            "Program.arch": lambda: program(dev).arch,
            "Program.load.path": lambda: self._saved(program(dev), "program"),
            "load.path": lambda: self._saved(make(bench.Results), "results"),
            "register_backend.kind": lambda: "spare",
            "source": lambda: "",
        }
        # What goes to *args or **options, or to an optional parameter whose default would be slow.
        self._extras = {
            "Device.upload": lambda: ((), {"alignment": None}),
            "Device.zeros": lambda: ((), {"alignment": None}),
            "Executable.__call__": lambda: ((make(pjrt.Array),), {}),
            "GraphRunner": lambda: ((), {"buckets": (1,), "ahead": 1}),
            "GraphRunner.submit": lambda: ((), {"x": row(0)[None]}),
            "Pipeline": lambda: ((), {"buckets": (1,), "depth": 1}),
            "Pipeline.infer": lambda: ((), {"x": row(0)}),
            "Pipeline.run": lambda: ((), {"x": row(0)[None]}),
            "Pipeline.run_async": lambda: ((), {"x": row(0)[None]}),
            "Stream.launch": lambda: (
                (1.0, dev.empty(4, "f4"), dev.empty(4, "f4"), 0),
                {},
            ),  # touches nothing
            "Suite.case": lambda: ((), {"n": [1]}),
            "Suite.run": lambda: ((), {"device": dev, "table": False, "progress": False, "calls": 1}),
            "Work": lambda: ((), {"calls": 1}),
            "measure": lambda: ((), {"device": dev, **QUICK}),
        }

    def make(self, cls):
        if cls in self._makers:
            return self._makers[cls]()
        if issubclass(cls, BaseException):
            return cls("a message")
        required = [each for each in parameters_of(cls.__name__, cls) if is_required(each)]
        return cls(**{each.name: self.argument(cls.__name__, each.name) for each in required})

    def argument(self, call, name):
        """A name with no entry gets None, so that a new call is still tried."""
        return self._arguments.get(f"{call}.{name}", self._arguments.get(name, anything))()

    def extras(self, call):
        return self._extras[call]() if call in self._extras else ((), {})

    def in_each_state(self, cls):
        """Functions by name, which make the class's objects: whole, closed, and never set up."""

        def closed():
            specimen = self.make(cls)
            specimen.close()
            return specimen

        def skipping_init():
            return type("Lazy", (cls,), {"__init__": anything})()

        states = {"whole": lambda: self.make(cls)}
        if not issubclass(cls, BaseException):
            with contextlib.suppress(TypeError):  # a class may refuse that outright
                cls.__new__(cls)
                states |= {"made by __new__": lambda: cls.__new__(cls), "without __init__": skipping_init}
        if hasattr(cls, "close"):
            states["closed"] = closed
        return states

    def bad_values(self, *modules):
        values = {label: eval(label, {"np": np, "Path": Path, "math": math}) for label in _PLAIN_VALUES}
        values["a list in itself"] = endless = []
        endless.append(endless)
        values["an object whose methods raise"] = _Raising()
        for cls in public_classes(*modules):
            if not issubclass(cls, BaseException):
                for state, make in self.in_each_state(cls).items():
                    values[f"a {cls.__module__}.{cls.__name__}, {state}"] = make()
        return values

    @functools.cached_property
    def _lasting(self):
        """The owners of the raw handles and addresses that are given out."""
        return {cls: self.make(cls) for cls in (rt.Buffer, rt.Graph, rt.Stream)}

    @functools.cached_property
    def _client(self):
        return pjrt.Client("cpu")

    @functools.cached_property
    def _serialized(self):
        return self._client.compile(doubling(VECTOR)).serialize()

    def _graph(self):
        stream = self.dev.stream()
        with stream.capture() as graph:
            stream.launch(kernels(self.dev)["add"], 1, 1, stream.empty(1, "int32"), self._parameter)
        return graph

    def _timer(self):
        with self.dev.stream().timer() as timer:
            return timer

    def _suite(self):
        suite = bench.Suite("good", **QUICK)
        suite.case("good")(lambda device: anything)
        return suite

    @staticmethod
    def _saved(specimen, name):
        if not Path(name).exists():
            specimen.save(name)
        return Path(name)


def _driver_success():
    from cuda.bindings.driver import CUresult

    return (CUresult.CUDA_SUCCESS,)


class _Raising:
    def _refuse(self, *_, **__):
        raise ArithmeticError("on purpose")

    __index__ = __float__ = __bool__ = __len__ = __iter__ = __fspath__ = __array__ = __dlpack__ = _refuse
    __eq__ = __lt__ = __gt__ = __hash__ = __call__ = _refuse


_PLAIN_VALUES = [
    *("None", "True", "object()", "object", "...", "1j", "1.5", "math.nan", "math.inf", "-math.inf", "1e308"),
    *("0", "-1", "2**31", "2**32", "2**62", "2**63", "2**64", "-(2**63)", "-(2**64)", "10**5000"),
    *("np.uint64(2**64 - 1)", "np.int8(-128)", "np.float32('nan')", "slice(2**64, -(2**64))"),
    *("''", "'x'", r"'\0'", r"'\udc80'", "'x' * 5000", "b''", "b'1234'", "bytearray(16)", "Path('a/b')"),
    *("()", "(None,)", "(-1, -1)", "(2**64, 0)", "(2**40, 2**40)", "[[None]]", "['x']", "{}", "{1: None}"),
    *("{'x': None}", "{1}", "iter([None])", "lambda: None"),
    *("np.zeros(())", "np.zeros((0, 3))", "np.zeros(8, '>i4')[::2]", "np.array([None])", "np.array(['x'])"),
]

# Compiled calls that do not describe themselves.
_SIGNATURES = {
    "Event.elapsed_time": lambda end: None,
    "Executable.__call__": lambda *arrays, device=None: None,
    "Executable.launch": lambda stream: None,
    "Parameter": lambda value: None,
    "PoolAllocator": lambda upstream, *, limit=None, block_size=None, max_idle=None: None,
    "Stream.copy": lambda dst, src: None,
    "TrackingAllocator": lambda upstream: None,
}


def parameters_of(call, function):
    with contextlib.suppress(ValueError):
        return list(inspect.signature(_SIGNATURES.get(call, function)).parameters.values())
    return list(inspect.signature(lambda *args: None).parameters.values())


def is_required(parameter):
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic
