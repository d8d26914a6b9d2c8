"""What a launch costs the host for a Triton kernel, and with each launch option.

It runs on the null driver, and exits with status 1 if a target is missed.
"""

import os
import statistics
import sys
from collections.abc import Iterator, Mapping
from functools import partial

import contenders
import interleaved
import null_driver
import ratios
import triton
import triton.language as tl
from contenders import N
from ratios import Row
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import rtcore as rt

BATCH = 2000
TRITON_TARGET = 1.1
# rtcore's keywords, and cuda.core's for the same launch. Its grid counts clusters.
OPTIONS = {
    "cluster=2": {"grid": 1, "cluster": 2},
    "cooperative=True": {"grid": 2, "is_cooperative": True},
    "pdl=True": {"grid": 2, "programmatic_stream_serialization": True},
}

Case = tuple[str, Mapping[str, object]]  # a statement, and the names that it uses


@triton.jit
def saxpy(a, x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(y + at, at < n) + a * tl.load(x + at, at < n), at < n)


def compared(name: str, ours: Case, peer: str, theirs: Case, quick: bool, times: float = 1) -> Row:
    cases = {"ours": ours, "theirs": theirs}
    runs = {key: partial(interleaved.repeated(*case), BATCH) for key, case in cases.items()}
    samples = interleaved.sample(runs, 0 if quick else 1.5)
    peer_ns = statistics.median(samples["theirs"])
    ours_ns = peer_ns * interleaved.share(samples["ours"], samples["theirs"])
    return ratios.row(name, ours_ns, peer, peer_ns, times=times)


def triton_launch(quick: bool) -> Iterator[Row]:
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns unless it is set
    own = contenders.rtcore()
    signature = {"a": "fp32", "x": "*fp32", "y": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    promises = {(position,): [["tt.divisibility", 16]] for position in (1, 2, 3)}
    source = ASTSource(saxpy, signature, {"BLOCK": N}, promises)
    program = rt.Program.from_triton(triton.compile(source, target=GPUTarget("cuda", 90, 32)))
    names = {**own.names, "kernel": rt.device("cuda").load(program)["saxpy"]}
    yield compared(
        "launch a Triton kernel, 4 arguments",
        (f"launch(kernel, 1, None, 2.0, x, y, {N})", names),
        "the same in CUDA C++",
        (own.idioms[contenders.LAUNCH][0], own.names),
        quick,
        TRITON_TARGET,
    )


def launch_options(quick: bool) -> Iterator[Row]:
    from cuda import core

    own, peer = contenders.rtcore(), contenders.cuda_core()
    for keyword, settings in OPTIONS.items():
        names = {**peer.names, "shape": core.LaunchConfig(block=N, **settings)}
        yield compared(
            f"launch with {keyword}, 4 arguments",
            (f"launch(kernel, 2, {N}, 2.0, x, y, {N}, {keyword})", own.names),
            "cuda.core",
            ("launch(stream, shape, kernel, c_a, x_address, y_address, c_n)", names),
            quick,
        )


if __name__ == "__main__":
    null_driver.enter()
    sys.exit(ratios.main(__doc__, {"triton": triton_launch, "options": launch_options}))
