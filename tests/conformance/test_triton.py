"""Triton's kernels run, with the checks that our own have."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import triton_kernels
from triton_kernels import compiled, load

import rtcore as rt
from rtcore._compiler.signature import TritonInfo


@pytest.mark.parametrize("name", ["add", "softmax", "layer_norm"])
def test_it_agrees_with_numpy(dev, name):
    getattr(triton_kernels, f"check_{name}")(dev)


def test_a_matmul_agrees_with_numpy_on_the_cpu(cpu):
    """The simulator has no tensor cores. tests/hardware runs it on a GPU."""
    triton_kernels.check_matmul(cpu)


@pytest.mark.parametrize(("name", "options"), [("add", {"num_ctas": 2}), ("tiled_copy", {})])
def test_the_cpu_lacks_clusters_and_tma(cpu, name, options):
    with pytest.raises(rt.UnsupportedError, match=r"clusters|TMA"):
        load(cpu, name, **options)


def test_a_bad_launch_is_refused_and_queues_nothing(dev):
    add, stream = load(dev, "add"), dev.stream()
    x, out = dev.upload(np.ones(64, "float32")), dev.zeros(64, "float32")
    for error, message, block, arguments, options in [
        (ValueError, "argument 1.*16", None, (x[1:], x, out, 1, 32), {}),
        (ValueError, "argument 5.*multiple of 16", None, (x, x, out, 1, 33), {}),
        (TypeError, "argument 2.*int32", None, (x, x.view("int32"), out, 1, 32), {}),
        (TypeError, "argument 5.*float", None, (x, x, out, 1, 32.0), {}),
        (TypeError, "takes 5 arguments", None, (x, x, out, 1, 32, None, None), {}),
        (ValueError, "128", 64, (x, x, out, 1, 32), {}),
        (ValueError, "cluster", None, (x, x, out, 1, 32), {"cluster": 1}),
    ]:
        with pytest.raises(error, match=message):
            stream.launch(add, 1, block, *arguments, **options)
    assert not out.numpy().any()


def test_only_its_writes_race(dev):
    add, first, second = load(dev, "add"), dev.stream(), dev.stream()
    x, out, other = (dev.zeros(16, "float32") for _ in range(3))
    dev.synchronize()
    with rt.check_races():
        first.launch(add, 1, None, x, x, out, 1, 16)
        second.launch(add, 1, None, x, x, other, 1, 16)
        with pytest.raises(rt.RaceError):
            second.launch(add, 1, None, x, x, out, 1, 16)


# Triton uses scratch memory only for TMA, which runs nowhere but on a GPU. This kernel is laid out alike.
SCRATCH = """
extern "C" __global__ void k(int* out, int* scratch, void* unused) {
    int program = blockIdx.y * gridDim.x + blockIdx.x;
    volatile int* own = scratch + 64 * program;
    own[threadIdx.x] = program;
    __syncthreads();
    out[program] = own[63] + (size_t)scratch % 1024 + (size_t)unused;
}"""


@pytest.mark.parametrize("captured", [False, True])
def test_each_program_gets_scratch_memory(dev, captured):
    plain = dev.compiler.compile(SCRATCH)
    info, hidden = plain._kernel("k"), TritonInfo(1, ((256, 1024), (0, 1)))
    info = replace(info, parameters=info.parameters[:1], block=(64, 1, 1), triton=hidden)
    program = rt.Program(
        binary=plain.binary, arch=plain.arch, name="k", kernels=[info], target=plain._target, ptx=plain._ptx
    )
    kernel, stream, out = dev.load(program)["k"], dev.stream(), dev.zeros(6, "int32")
    with rt.check_kernels():
        if captured:
            with stream.capture() as graph:
                stream.launch(kernel, (3, 2), None, out)
            graph.instantiate().launch(stream)
        else:
            stream.launch(kernel, (3, 2), None, out)
        assert out.numpy().tolist() == list(range(6))


SERVER = """
import sys
sys.modules["triton"] = None
import numpy as np, rtcore as rt
dev = rt.device(sys.argv[1])
x = dev.upload(np.ones(16, "float32"))
dev.default_stream.launch(dev.load(sys.argv[2])["add"], 1, None, x, x, x, 2, 16)
assert (x.numpy() == 3).all()
"""


def test_a_saved_program_runs_without_triton(dev, tmp_path):
    rt.Program.from_triton(compiled("add", triton_kernels.capability(dev, "add"))).save(tmp_path / "add.rtc")
    subprocess.run([sys.executable, "-c", SERVER, str(dev), tmp_path / "add.rtc"], check=True, timeout=120)
