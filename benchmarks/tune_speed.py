"""How long bench.tune takes to find the best of 50 configurations, beside a suite that measures them all.

Both start with an empty compile cache. Exits with status 1 if tuning takes over half the suite's time, or if
the suite finds tuning's choice slower than its own best.
"""

import argparse
import os
import secrets
import sys
import tempfile
import time

import rtcore as rt
from rtcore import bench

TARGET = 0.5
N = 256
AXES = {"rows": [1, 2, 4, 8, 16], "unroll": [1, 4], "block": [16, 32, 64, 128, 256]}
SOURCE = """
extern "C" __global__ void matmul(const float* a, const float* b, float* c) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * ROWS;
    float sums[ROWS] = {};
    for (int k = 0; k < N; k += UNROLL)
        for (int u = 0; u < UNROLL; u++)
            for (int r = 0; r < ROWS; r++) sums[r] += a[(first + r) * N + k + u] * b[(k + u) * N + column];
    for (int r = 0; r < ROWS; r++) c[(first + r) * N + column] = sums[r];
}
"""


def new_case():
    """With a source that no cache has seen."""
    source = f"{SOURCE}const int unique_{secrets.token_hex(8)} = 0;"

    def matmul(device: rt.Device, rows: int, unroll: int, block: int) -> bench.Work:
        options = [f"-DN={N}", f"-DROWS={rows}", f"-DUNROLL={unroll}"]
        kernel = device.compile(source, options=options)["matmul"]
        a, b, c = (device.empty((N, N), "float32") for _ in range(3))
        return bench.Work(
            lambda stream: stream.launch(kernel, (N // block, N // rows), block, a, b, c),
            inputs=dict.fromkeys((a, b), lambda random: random.random((N, N))),
            outputs=[c],
            reference=lambda a, b: a @ b,
        )

    return matmul


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: RTCORE_DEVICE, else the first GPU, else the CPU")
    parser.add_argument("--max-time", type=float, default=1.0, help="seconds for each configuration")
    arguments = parser.parse_args()
    device = rt.device(arguments.device)
    print(f"On {device} ({device.attributes.name})")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["RTCORE_CACHE_DIR"] = cache
        began = time.perf_counter()
        tuning = bench.tune(new_case(), AXES, device=device, max_time=arguments.max_time)
        tuned = time.perf_counter()
        suite = bench.Suite(max_time=arguments.max_time)
        suite.case(**AXES)(new_case())
        results = suite.run(device, table=False)
        ended = time.perf_counter()
    best, chosen = min(results, key=lambda result: result.median_ms), results.find("matmul", **tuning.best)
    share, gap = (tuned - began) / (ended - tuned), bench.compare(best, chosen)
    print(f"The suite took {ended - tuned:.1f} s for {len(results)} configurations; its best is {best.label}")
    print(f"Tuning took {tuned - began:.1f} s, a share of {share:.2f} (target: {TARGET})")
    print(f"It reported {len(tuning.ties)} tie(s). Its choice against that best, in the suite: {gap}")
    return 0 if share <= TARGET and gap.verdict != "slower" else 1


if __name__ == "__main__":
    sys.exit(main())
