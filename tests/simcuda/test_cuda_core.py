"""NVIDIA's cuda.core, unmodified, on the simulator: a client that knows nothing of it."""

import numpy as np
from driver.support import own_process

import simcuda

SOURCE = "template <class T> __global__ void scale(T* x, T by) { x[threadIdx.x] *= by; }"


@own_process
def test_streams_events_memory_launch_and_graph_capture():
    from cuda import core

    for ordinal in range(2):
        device = core.Device(ordinal)
        device.set_current()
        first, second = device.create_stream(), device.create_stream()
        pinned = core.LegacyPinnedMemoryResource().allocate(256)
        values = np.from_dlpack(pinned).view(np.float32)
        values[:] = np.arange(64)
        program = core.Program(SOURCE, "c++", core.ProgramOptions(arch=f"sm_{device.arch}"))
        scale = program.compile("cubin", name_expressions=["scale<float>"]).get_kernel("scale<float>")
        shape, timed = core.LaunchConfig(grid=1, block=64), core.EventOptions(timing_enabled=True)

        start = first.record(options=timed)
        data = device.allocate(256, stream=first)
        data.copy_from(pinned, stream=first)
        second.wait(first)
        core.launch(second, shape, scale, data, np.float32(2))
        data.copy_to(pinned, stream=second)
        end = second.record(options=timed)
        end.sync()
        assert end.is_done
        assert end - start > 0
        np.testing.assert_array_equal(values, 2 * np.arange(64))

        builder = device.create_graph_builder().begin_building()
        core.launch(builder, shape, scale, data, np.float32(3))
        data.copy_to(pinned, stream=builder)
        graph = builder.end_building().complete()
        graph.upload(first)
        graph.launch(first)
        graph.launch(first)
        first.sync()
        np.testing.assert_array_equal(values, 18 * np.arange(64))

        own_pool = core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions(max_size=1 << 21))
        filled = own_pool.allocate(256, stream=first)
        filled.fill(0, stream=first)
        filled.copy_to(pinned, stream=first)
        device.sync()
        assert not values.any()
        for resource in (filled, data, pinned, graph, builder, first, second):
            resource.close()
    assert simcuda.take_violations() == []
