"""The scratch memory of Triton's hidden parameters."""

from dataclasses import replace

import rtcore as rt
from rtcore._compiler.signature import TritonInfo


def test_it_is_sized_by_programs_and_not_by_blocks(dev):
    plain = dev.compiler.compile('extern "C" __global__ void k(int* scratch) {}')
    info = replace(plain._kernel("k"), parameters=(), block=(32, 1, 1), triton=TritonInfo(2, ((256, 1),)))
    program = rt.Program(
        binary=plain.binary, arch=plain.arch, name="k", kernels=[info], target=plain._target, ptx=plain._ptx
    )
    kernel, upstream = dev.load(program)["k"], dev.allocator
    dev.allocator = tracker = rt.TrackingAllocator(upstream)
    try:
        dev.default_stream.launch(kernel, 3, None)
    finally:
        dev.allocator = upstream
    assert tracker.usage().peak_bytes == 3 * 256
