"""What a blocking wait on CUDA does about kernels' printf output."""

import pytest

import simcuda
from conformance.support import Gate, isolated, kernels, needs_simulator, run_python

GREET = r'extern "C" __global__ void greet() { printf("hello\n"); }'


@pytest.mark.parametrize("arch", ["sm", "compute"])
def test_output_has_appeared_when_a_wait_returns(cuda, arch):
    source = """
        import os, re, sys
        import rtcore as rt
        from driver.support import Gpu, compile_cuda

        dev = rt.device("cuda")
        stream = dev.stream()
        image = compile_cuda(sys.argv[1], f"{sys.argv[2]}_{Gpu(dev.index).architecture}")
        if sys.argv[2] == "compute":  # NVRTC may be newer than the driver
            image = re.sub(rb"[.]version .*", b".version 9.0", image)
        module = dev.load(image)
        stream.launch(module["greet"], 1, 1)
        stream.synchronize()
        os.write(1, b"after\\n")
    """
    assert run_python(source, GREET, arch).stdout == "hello\nafter\n"


@needs_simulator
@isolated
def test_waits_flush_only_once_a_kernel_can_print_and_never_wait_for_other_work(cuda):
    stream, stalled, nothing = cuda.stream(), cuda.stream(), kernels(cuda)["nothing"]

    def flushes():
        with Gate(stalled), simcuda.counting_calls() as calls:
            stream.launch(nothing, 1, 1)
            stream.synchronize()
        return calls["cuStreamSynchronize"]

    assert flushes() == 0
    module = cuda.compile(GREET)
    assert flushes() == 1
    module.close()
