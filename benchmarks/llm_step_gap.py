"""How long the device waits between two decoding steps of examples/llm_server's engine.

A kernel reads the device's clock before each step's first kernel, and another after its last. So the gap
includes the copies of a step's inputs and outputs. It is set beside the gap when the host reads each step
before it queues the next. The model has random weights, so nothing is downloaded.
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import rtcore as rt

sys.path += [str(Path(__file__).resolve().parents[1] / folder) for folder in ("examples", "tools")]
import random_llama

from llm_server.engine import Engine, Sequence
from llm_server.model import Llama, blocks_for

CLIENTS = (1, 8)
STAMP = """
extern "C" __global__ void stamp(int* count, long long* times, int size) {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (*count < size) times[(*count)++] = now;
}"""


class StampedLlama(Llama):
    def __init__(self, device: rt.Device, config: dict[str, Any], steps: int) -> None:
        slots = max(CLIENTS)
        sizes = {"context": steps + 1, "blocks": slots * blocks_for(steps + 1), "slots": slots}
        super().__init__(device, config, random_llama.weights(config).__getitem__, **sizes)
        self.stamp = device.compile(STAMP)["stamp"]
        self.count, self.times = device.zeros(1, "int32"), device.zeros((steps, 2), "int64")

    def forward(self, stream: rt.Stream, n: int, *buffers: rt.Buffer) -> None:
        stream.launch(self.stamp, 1, 1, self.count, self.times, 2 * len(self.times))
        super().forward(stream, n, *buffers)
        stream.launch(self.stamp, 1, 1, self.count, self.times, 2 * len(self.times))


class SerialEngine(Engine):
    """Makes a round trip to the host for each token."""

    async def run(self) -> None:
        while current := self._queue_step():
            await self._deliver(*current)


async def measure(engine: Engine, model: StampedLlama, clients: int) -> dict[str, float]:
    async def client() -> None:
        with engine.generating(sequence := Sequence([1], len(model.times))):
            async for _ in sequence:
                pass

    engine.stream.fill(model.count, 0)
    together, running = asyncio.gather(*(client() for _ in range(clients))), asyncio.create_task(engine.run())
    try:
        await together
    finally:
        running.cancel()
    await engine.stream
    times = model.times.numpy()
    starts, ends = (times - times[0, 0]).T / 1e3  # a float cannot hold the clock itself exactly
    gaps = starts[1:] - ends[:-1]
    return {
        "step_us": np.median(ends - starts),
        "gap_us": np.median(gaps),
        "gap_p99_us": np.percentile(gaps, 99),
    }


async def compare(model: StampedLlama) -> list[dict[str, float]]:
    engines = [kind(model, step_tokens=max(CLIENTS), max_queue=0) for kind in (Engine, SerialEngine)]
    rows = []
    for clients in CLIENTS:
        ours, serial = [await measure(engine, model, clients) for engine in engines]
        rows.append({"clients": clients, **ours, "serial_gap_us": serial["gap_us"]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args()
    device = rt.device(arguments.device)
    name = device.attributes.name
    simulated = "Simulated" in name
    model = StampedLlama(device, *((random_llama.TINY, 4) if simulated else (random_llama.SMALL, 100)))
    rows = asyncio.run(compare(model))
    if arguments.json:
        print(json.dumps({"version": 1, "device": name, "figures": rows}, indent=2))
        return
    print(f"{'A tiny model' if simulated else 'A model of 135M float32 weights'} on {name}\n")
    print("clients     step us  gap us, p50     p99  with a round trip   ratio")
    for row in rows:
        print(
            f"{row['clients']:7}{row['step_us']:12.1f}{row['gap_us']:13.1f}{row['gap_p99_us']:8.1f}"
            f"{row['serial_gap_us']:19.1f}{row['gap_us'] / max(row['serial_gap_us'], 1e-3):8.2f}"
        )
    if simulated:
        print("SIMULATED: this is a rehearsal. The times are the simulator's, and say nothing about a GPU.")


if __name__ == "__main__":
    main()
