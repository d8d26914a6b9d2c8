"""Sources as people have them run on every device. Each kernel `k` writes one int."""

import pytest

KERNEL = "\n__global__ void k(int* o) { *o = %s; }\n"
PROGRAM = """
#include <thrust/count.h>
#include <thrust/execution_policy.h>
#include <vector>
void declared(int* o);
constexpr int twice(int v) { return 2 * v; }
__global__ void k(int* o) { *o = twice(thrust::count(thrust::seq, o, o + 1, 0)); }
int main() { std::vector<int> v; k<<<1, 1>>>(v.data()); }
"""
SOURCES = {
    "a program with Thrust": (PROGRAM, ["--expt-relaxed-constexpr"], 2),
    "the tensor map type": ("#include <cuda.h>" + KERNEL % "sizeof(CUtensorMap)", [], 128),
    "one's own tensor map type": (
        "#include <cuda.h>\nstruct CUtensorMap { char c[3]; };" + KERNEL % "sizeof(CUtensorMap)",
        [],
        3,
    ),
}


@pytest.mark.parametrize("case", SOURCES)
def test_it_compiles_and_runs(dev, case):
    source, options, expected = SOURCES[case]
    module, out = dev.compile(source, options=options), dev.zeros(1, "int32")
    dev.default_stream.launch(module["k"], 1, 1, out)
    assert (list(module), out.numpy()[0]) == (["k"], expected)
