"""The CPU device and the CUDA device, which share no code, agree on random kernels.

RTCORE_TEST_KERNELS sets how many there are.
"""

import itertools
import os

import numpy as np
import pytest
from host.random_kernels import GRID, HEAD, INPUT_WORDS, OUTPUT_ROWS, Kernel

import rtcore as rt
from rtcore._compiler.host import codegen, function

BATCH = 10
BATCHES = range(int(os.environ.get("RTCORE_TEST_KERNELS", 50)) // BATCH)
INPUT = (
    np.random.default_rng(0).integers(0, 1 << 32, INPUT_WORDS, "uint32")
    >> np.arange(INPUT_WORDS, dtype="uint32") % 32
)


def output_of(module, kernel):
    device = module.device
    out = device.zeros((OUTPUT_ROWS, GRID * kernel.threads), "uint32")
    number = np.uint32(34 + kernel.count % 2)
    device.default_stream.launch(module[kernel.name], GRID, kernel.block, device.upload(INPUT), out, number)
    return out.numpy()


def without(prefix):
    """This processor, less some of its instructions."""
    features = frozenset(each for each in codegen.processor().features if not each.startswith(prefix))
    flags = codegen.processor().flags.replace("+" + prefix, "-" + prefix)
    return codegen.processor()._replace(features=features, flags=flags)


def test_a_kernel_that_llvm_did_not_finish_compiling(cpu, cuda):
    kernel = Kernel(3308)
    ours, theirs = (output_of(device.load(HEAD + str(kernel)), kernel) for device in (cpu, cuda))
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("batch", BATCHES)
def test_random_kernels(cpu, cuda, batch, monkeypatch):
    monkeypatch.setenv("RTCORE_CACHE_SIZE", "0")
    if batch % 5 == 1:
        older = without("avx512")
        monkeypatch.setattr(codegen, "processor", lambda: older)
    kernels = [Kernel(seed) for seed in range(batch * BATCH, (batch + 1) * BATCH)]
    text = HEAD + "".join(map(str, kernels))
    ours, theirs = cpu.load(text), cuda.load(text)
    for kernel in kernels:
        expected = output_of(theirs, kernel)
        assert np.array_equal(output_of(ours, kernel), expected), str(kernel)
        if batch % 5 == 2:
            with rt.check_kernels():
                assert np.array_equal(output_of(ours, kernel), expected), str(kernel)


@pytest.mark.parametrize("batch", BATCHES)
def test_random_kernels_in_their_version_for_whole_warps(cpu, cuda, batch, monkeypatch):
    monkeypatch.setenv("RTCORE_CACHE_SIZE", "0")
    monkeypatch.setattr(function, "_SHORT_KERNEL", 1 << 20)
    kernels = (Kernel(seed, cooperates=False) for seed in itertools.count(batch * 100))
    kernels = list(itertools.islice((each for each in kernels if each.block[0] % 32 == 0), BATCH))
    text = HEAD + "".join(map(str, kernels))
    ours, theirs = cpu.load(text), cuda.load(text)
    for kernel in kernels:
        assert np.array_equal(output_of(ours, kernel), output_of(theirs, kernel)), str(kernel)
