"""The bandwidth of saxpy by size, with a hot and a cold cache. It draws the plot in docs/benchmarking.md.

Run it as a script, or with `rtcore bench`. It has no target.
"""

import sys

import numpy as np

import rtcore as rt
from rtcore import bench

SOURCE = """
extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""

suite = bench.Suite("saxpy", max_time=1)


@suite.case(n=[1 << shift for shift in range(10, 25, 2)], mode=["hot", "cold"])
def saxpy(device: rt.Device, n: int) -> bench.Work:
    kernel = device.compile(SOURCE)["saxpy"]
    x, y = device.upload(np.ones(n, "float32")), device.zeros(n, "float32")
    return bench.Work(
        lambda stream: stream.launch(kernel, n // 256, 256, 2.0, x, y, n),
        check=lambda: y.numpy() == 2,
        bytes=12 * n,
    )


if __name__ == "__main__":
    sys.exit(bool(suite.run().failures))
