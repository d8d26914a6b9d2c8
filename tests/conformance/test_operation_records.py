"""Every call that queues work describes itself, once, to whatever observes."""

import contextlib
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest

import rtcore as rt
from conformance.support import kernels
from rtcore._native import _base
from rtcore._observe import races

# Each public method, with a call of it and the kind of its record. A new method must go here or below.
RECORDED = {
    "Stream.launch": ("work", lambda o: o.s.launch(o.add, 1, 4, o.x, 1)),
    "Stream.copy": ("work", lambda o: o.s.copy(o.y, o.x)),
    "Stream.copy_many": ("work", lambda o: o.s.copy_many([(o.y, o.x)])),
    "Stream.copy_rows": ("work", lambda o: o.s.copy_rows(o.y, [1], o.x, [2])),
    "Stream.fill": ("work", lambda o: o.s.fill(o.x, 1)),
    "Stream.call": ("work", lambda o: o.s.call(len, o.x)),
    "Stream.parallel": ("work", lambda o: o.s.parallel(max, 2)),
    "Stream.record": ("record", lambda o: o.s.record()),
    "Stream.wait": ("order", lambda o: o.s.wait(o.event)),
    "Stream.query": ("wait", lambda o: o.s.query()),
    "Stream.synchronize": ("wait", lambda o: o.s.synchronize()),
    "Stream.begin_capture": ("begin-capture", lambda o: o.s.begin_capture()),
    "Stream.end_capture": ("end-capture", lambda o: o.capturing.end_capture()),
    "Device.synchronize": ("wait", lambda o: o.s.device.synchronize()),
    "Event.query": ("wait", lambda o: o.event.query()),
    "Event.synchronize": ("wait", lambda o: o.event.synchronize()),
    "Event.elapsed_time": ("wait", lambda o: o.event.elapsed_time(o.event)),
    "Buffer.query": ("wait", lambda o: o.x.query()),
    "Buffer.synchronize": ("wait", lambda o: o.x.synchronize()),
    "Graph.instantiate": ("instantiate", lambda o: o.graph.instantiate()),
    "Executable.launch": ("graph", lambda o: o.executable.launch(o.s)),
    "Executable.upload": ("upload", lambda o: o.executable.upload(o.s)),
    "Executable.update": ("update", lambda o: o.executable.update(o.graph)),
    "Executable.set": ("set", lambda o: o.executable.set(o.amount, 3)),
}
# These touch no bytes and order nothing, or are made of the calls above.
UNRECORDED = {
    rt.Stream: "capture close empty scratch timer",
    rt.Device: "activate compile deactivate empty event load memory_info pin pinned pointers stream "
    "tensor_map upload wrap wrap_stream zeros",
    rt.Event: "close",
    rt.Buffer: "close lock locked numpy transpose unlock view",
    rt.Graph: "adopt close to_dot",
    rt.Executable: "close",
}


class Objects:
    def __init__(self, dev):
        self.s, self.capturing, self.add = dev.stream(), dev.stream(), kernels(dev)["add"]
        self.x, self.y = dev.zeros(4, "int32"), dev.zeros(4, "int32")
        self.event, self.amount = self.s.record(), rt.Parameter(2)
        with self.s.capture() as self.graph:
            self.s.launch(self.add, 1, 4, self.y, self.amount)
        self.executable = self.graph.instantiate()


@contextlib.contextmanager
def observed():
    def observer(operation, proceed):
        seen.append(operation)
        return proceed()

    seen = []
    _base.add_observer(observer)
    try:
        yield seen
    finally:
        _base.remove_observer(observer)


def test_every_public_method_has_a_record_or_a_reason():
    for cls, exempt in UNRECORDED.items():
        methods = {name for name, _ in inspect.getmembers(cls, inspect.isroutine) if not name.startswith("_")}
        assert {f"{cls.__name__}.{name}" for name in methods - set(exempt.split())} == {
            name for name in RECORDED if name.startswith(f"{cls.__name__}.")
        }


@pytest.mark.parametrize("name", RECORDED)
def test_a_call_is_described_once(cpu, name):
    (kind, call), objects = RECORDED[name], Objects(cpu)
    if name == "Stream.end_capture":
        objects.capturing.begin_capture()
    with observed() as seen:
        call(objects)
    objects.s.close()
    assert [(each.name, each.kind) for each in seen] == [(name, kind)]


@pytest.mark.parametrize("name", [name for name, (kind, _) in RECORDED.items() if kind == "work"])
def test_work_is_in_the_captures_log_and_in_a_trace(cpu, name, tmp_path):
    call, objects = RECORDED[name][1], Objects(cpu)
    with objects.s.capture() as graph:
        call(objects)
    with rt.trace(tmp_path / "trace.json"), observed() as seen:
        call(objects)
    (operation,) = seen
    assert [entry[:2] for entry in graph._capture_log.entries] == [(operation.label, operation.node)]
    assert [node.kind for node in graph.nodes] == [operation.node]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert operation.label in [event.get("name") for event in events]


def test_accesses_give_the_bytes_and_who_writes_them(dev):
    s, x, host = dev.stream(), dev.zeros(8, "int32"), np.zeros(8, "int32")
    with observed() as seen:
        s.copy(x[2:6], host[::2])
        s.launch(kernels(dev)["twice"], 1, 2, x[:2], x[6:])
    (target, source), (module, read, written) = (operation.accesses for operation in seen)
    assert (target.start, target.stop, target.writes, target.exact) == (8, 24, True, True)
    start = host.ctypes.data
    assert (source.memory, source.start, source.stop, source.exact) == (None, start, start + 28, False)
    assert [(each.start, each.stop, each.writes) for each in (read, written)] == [
        (0, 8, False),
        (24, 32, True),
    ]
    assert module.writes is None and read.memory is written.memory is target.memory


def test_the_race_checker_knows_every_kind():
    stub = Path(_base.__file__).with_name("_base.pyi").read_text()
    kinds = re.findall(r'^    "([\w-]+)",', stub.partition("_Kind: ")[2].partition("\n]")[0], re.MULTILINE)
    assert set(kinds) == set(races._HANDLERS) >= {kind for kind, _ in RECORDED.values()}
