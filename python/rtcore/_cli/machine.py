"""The suite that `rtcore bench` runs when it is given no file."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import rtcore as rt
from rtcore import bench

SIZES = [4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]
# Each is (target, source).
DIRECTIONS = {
    "pinned-to-device": ("device", "pinned"),
    "device-to-pinned": ("pinned", "device"),
    "device-to-device": ("device", "device"),
    "pageable-to-device": ("device", "pageable"),
    "device-to-pageable": ("pageable", "device"),
}
_NODES = [1, 10, 100]
_SOURCE = 'extern "C" __global__ void nothing() {}'

Queue = Callable[[rt.Stream], object]


def suite() -> bench.Suite:
    suite = bench.Suite("rtcore bench", max_time=0.25, warmup=0.01)

    @functools.cache
    def kernel(device: rt.Device) -> rt.Kernel:
        try:
            return device.compile(_SOURCE)["nothing"]
        except (rt.CompileError, rt.UnsupportedError) as error:
            raise bench.Skip(str(error)) from None

    # The copies share their memory, as all benchmarks of a suite are alive at once.
    @functools.cache
    def memory(device: rt.Device, kind: str, _role: str) -> rt.Buffer | NDArray[np.uint8]:
        if kind == "pageable":
            return np.empty(max(SIZES), np.uint8)
        block: rt.Buffer = device.pinned(max(SIZES)) if kind == "pinned" else device.empty(max(SIZES))
        return block

    @suite.case(mode=["host", "hot", "graph"])
    def launch(device: rt.Device) -> Queue:
        nothing = kernel(device)
        return lambda stream: stream.launch(nothing, 1, 1)

    @suite.case("launch and wait", mode="host")
    def launch_and_wait(device: rt.Device) -> bench.Work:
        return _then_wait(launch(device))

    @suite.case(mode=["host", "hot"], nodes=_NODES)
    def graph(device: rt.Device, nodes: int) -> Queue:
        stream, queue = device.stream(), launch(device)
        with stream.capture() as captured:
            for _ in range(nodes):
                queue(stream)
        replay: Queue = captured.instantiate().launch
        return replay

    @suite.case("graph and wait", mode="host", nodes=_NODES)
    def graph_and_wait(device: rt.Device, nodes: int) -> bench.Work:
        return _then_wait(graph(device, nodes))

    @suite.case(direction=DIRECTIONS, bytes=SIZES)
    def copy(device: rt.Device, direction: tuple[str, str], bytes: int) -> bench.Work:
        target = memory(device, direction[0], "target")[:bytes]
        source = memory(device, direction[1], "source")[:bytes]
        rt.copy(source, _pattern(bytes))
        rt.copy(target, np.zeros(bytes, np.uint8))

        def copied_correctly() -> bool:
            return np.array_equal(
                target.numpy() if isinstance(target, rt.Buffer) else target, _pattern(bytes)
            )

        # A GPU's copy with pageable memory waits for its stream.
        gate = device.kind == "cpu" or "pageable" not in direction
        return bench.Work(
            lambda stream: stream.copy(target, source), bytes=bytes, check=copied_correctly, gate=gate
        )

    return suite


def _pattern(nbytes: int) -> NDArray[np.uint8]:
    return np.tile(np.arange(1, 252, dtype=np.uint8), nbytes // 251 + 1)[:nbytes]


def _then_wait(queue: Queue) -> bench.Work:
    def round_trip(stream: rt.Stream) -> None:
        queue(stream)
        stream.synchronize()

    return bench.Work(round_trip, gate=False, calls=1)
