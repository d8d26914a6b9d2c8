"""Changing a graph's parameter, and swapping the blocks of a cache, on the null driver.

It exits with status 1 if a target is missed.
"""

import statistics
import sys
from collections.abc import Iterator
from functools import partial

import interleaved
import null_driver
import ratios
from ratios import Row

import rtcore as rt

NODES, LAYERS, BLOCKS = 50, 32, 9
SOURCE = 'extern "C" __global__ void scale(float* x, float factor) { *x *= factor; }'


def timed(statements: dict[str, str], names: dict[str, object], quick: bool) -> dict[str, float]:
    cases = {name: partial(interleaved.repeated(code, names), 10) for name, code in statements.items()}
    return {name: statistics.median(ns) for name, ns in interleaved.sample(cases, 0 if quick else 2).items()}


def parameters(quick: bool) -> Iterator[Row]:
    gpu = rt.device("cuda")
    s, scale, x = gpu.stream(), gpu.compile(SOURCE)["scale"], gpu.empty(1, "float32")
    factor, data = rt.Parameter(1.0), rt.Parameter(x)

    def capture(*first: object) -> rt.Graph:
        with s.capture() as graph:
            s.launch(scale, 1, 1, *first)
            for _ in range(NODES - 1):
                s.launch(scale, 1, 1, x, 1.0)
        return graph

    names = {"step": capture(data, factor).instantiate(), "plain": capture(x, 1.0).instantiate()}
    statements = {
        "exe.set of a scalar": "step.set(factor, 2.0)",
        "exe.set of a buffer": "step.set(data, x)",
        "peer": "plain.update(capture(x, 2.0))",
    }
    times = timed(statements, names | {"factor": factor, "data": data, "x": x, "capture": capture}, quick)
    peer = times.pop("peer")
    for name, ns in times.items():
        yield ratios.row(name, ns, f"a capture and an update of {NODES} nodes", peer, times=0.1)


def transfers(quick: bool) -> Iterator[Row]:
    gpu = rt.device("cuda")
    s, cache, host = gpu.stream(), gpu.empty((LAYERS, 64, 4096)), gpu.pinned((LAYERS, BLOCKS, 4096))
    pairs = [
        (host[layer, block], cache[layer, 7 * block]) for layer in range(LAYERS) for block in range(BLOCKS)
    ]
    names = {"s": s, "pairs": pairs, "host": host, "cache": cache}
    names |= {"to": range(BLOCKS), "start": range(0, 7 * BLOCKS, 7)}
    statements = {
        "copy_many": "s.copy_many(pairs)",
        "copy_rows": "s.copy_rows(host, to, cache, start, axis=1)",
        "peer": "for pair in pairs: s.copy(*pair)",
    }
    times = timed(statements, names, quick)
    for name in ("copy_many", "copy_rows"):
        with null_driver.counting() as calls:
            interleaved.repeated(statements[name], names)(100)
        count = round(null_driver.charged(calls) / 100)
        label = f"{name} of {len(pairs)} blocks: {count} driver call"
        row = ratios.row(label, times[name], f"{len(pairs)} copies, each a driver call", times["peer"])
        yield row | {"target": "1 call", "met": count == 1}


if __name__ == "__main__":
    null_driver.enter()
    sys.exit(ratios.main(__doc__, {"parameters": parameters, "transfers": transfers}))
