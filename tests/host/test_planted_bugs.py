"""Twenty typical mistakes, each made in a kernel of the conformance tests, and the checker's findings."""

import re

import numpy as np
import pytest

import rtcore as rt
from conformance.kernels import FOLDER, Kernels
from conformance.test_cuda_c_algorithms import INSTANCES

SYNC = "__syncthreads();"


def floats(*shape):
    return np.random.default_rng(shape).uniform(1, 2, shape).astype("float32")


def ints(*shape, dtype="int32"):
    return np.random.default_rng(shape).integers(0, 200, shape).astype(dtype)


# The grid, the block, the dynamic shared memory and the arguments.
LAUNCHES = {
    "tree_sum": (4, 128, 512, floats(500), floats(4), 500),
    "warp_sum": (2, 64, 0, floats(500), floats(1), 500),
    "last_block_sum": (4, 128, 0, floats(500), floats(4), floats(1), 500),
    "scan_blocks": (4, 128, 0, ints(500), ints(4), 500),
    "add_block_offsets": (4, 128, 0, ints(500), ints(4), 500),
    "histogram": (2, 96, 0, ints(500, dtype="uint8"), ints(256, dtype="uint32"), 500),
    "matmul": ((2, 2), (16, 16), 0, floats(20, 40), floats(40, 30), floats(20, 30), 20, 30, 40),
    "transpose<float>": ((2, 2), (32, 8), 0, floats(40, 50), floats(50, 40), 40, 50),
    "softmax": (3, 128, 0, floats(3, 200), floats(3, 200), 200),
    "layer_norm": (3, 128, 0, floats(3, 200), floats(200), floats(200), floats(3, 200), 200, 1e-5),
    "bitonic_sort<int>": (2, 64, 256, ints(2, 64)),
}
# The kernel, its right text, the wrong text, and the kind of finding.
BUGS = {
    "no bound check": ("tree_sum", "i < n ? x[i] : 0", "x[i]", "out-of-bounds"),
    "no barrier after loading": ("tree_sum", f": 0;\n    {SYNC}", ": 0;", "race"),
    "no barrier in a loop": ("tree_sum", f"stride];\n        {SYNC}", "stride];", "race"),
    "a barrier in a branch": ("tree_sum", f"stride];\n        {SYNC}", f"stride], {SYNC}", "barrier"),
    "a first stride of the whole block": ("tree_sum", "blockDim.x / 2", "blockDim.x", "out-of-bounds"),
    "one element too many": ("warp_sum", "i < n", "i <= n", "out-of-bounds"),
    "a plain sum in global memory": ("warp_sum", "atomicAdd(total, sum)", "*total += sum", "race"),
    "no fence before the counter": ("last_block_sum", "__threadfence();", "", None),  # its sums are volatile
    "no barrier after one warp's scan": ("scan_blocks", f": 0);\n    {SYNC}", ": 0);", "race"),
    "an index of -1": ("add_block_offsets", "blockIdx.x > 0 && ", "", "out-of-bounds"),
    "bins that are not cleared": ("histogram", "local[bin] = 0", "", "uninitialized"),
    "a plain sum in shared memory": (
        "histogram",
        "atomicAdd(&local[bytes[i]], 1)",
        "++local[bytes[i]]",
        "race",
    ),
    "a tile overwritten too soon": ("matmul", f"[tx];\n        {SYNC}", "[tx];", "race"),
    "the wrong leading dimension": ("matmul", "(start + ty) * n", "(start + ty) * k", "out-of-bounds"),
    "a tile the size of the block": ("transpose<float>", "tile[32][33]", "tile[8][33]", "out-of-bounds"),
    "sums of absent warps": ("softmax", "lane < blockDim.x / warpSize ?", "true ?", "uninitialized"),
    "no offset for the row": ("softmax", "y += blockIdx.x * cols;", "", "race"),
    "a reduction's array reused": ("layer_norm", f"{SYNC}\n    if (lane == 0)", "if (lane == 0)", "race"),
    "vectors at any offset": ("layer_norm", "float4*>(x)[i]", "float4*>(x + i)[0]", "misaligned"),
    "both partners swap": ("bitonic_sort<int>", "partner > t && ", "", "race"),
}


def namespace_of(bug):
    return re.sub(r"\W", "_", bug)


@pytest.fixture(scope="module")
def kernels(cpu):
    head, *parts = (FOLDER / "algorithms.cu").read_text().split("\n\n")
    source, instances = head, []
    for bug, (kernel, right, wrong, _) in BUGS.items():
        name = kernel.partition("<")[0]
        text = "\n".join(part for part in parts if "__global__" not in part or f" {name}(" in part)
        assert text.count(right) == 1, bug
        source += f"\nnamespace {namespace_of(bug)} {{\n{text.replace(right, wrong)}\n}}"
        instances += [f"{namespace_of(bug)}::{kernel}"] * (name != kernel)
    return Kernels(cpu, cpu.compile(source, kernels=instances))


def finding_in(kernels, name, prefix=""):
    grid, block, shared, *arguments = LAUNCHES[name]
    arguments = [np.copy(each) if isinstance(each, np.ndarray) else each for each in arguments]
    try:
        with rt.check_kernels():
            kernels.run(prefix + name, grid, block, *arguments, shared=shared)
    except rt.KernelError as error:
        return error


@pytest.mark.parametrize("name", LAUNCHES)
def test_nothing_is_found_without_the_bugs(cpu, name):
    assert finding_in(Kernels.from_file(cpu, "algorithms.cu", INSTANCES), name) is None


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug(kernels, bug):
    name, _, _, kind = BUGS[bug]
    found = finding_in(kernels, name, f"{namespace_of(bug)}::")
    assert (found and found.kind) == kind, found
