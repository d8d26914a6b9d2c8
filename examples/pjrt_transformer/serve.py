"""Runs the transformer block that export.py wrote, in a process that never imports JAX.

python serve.py FOLDER
"""

import argparse
import asyncio
import sys
from pathlib import Path

import numpy as np

from rtcore import pjrt

TOLERANCE = 1e-5


class Model:
    """The program is compiled and the weights are uploaded once; a request moves only its own data."""

    def __init__(self, folder: Path) -> None:
        self.client = pjrt.Client("cpu", cpu_device_count=1)
        self.block = self.client.compile(folder / "block.mlir")
        with np.load(folder / "weights.npz") as stored:
            self.weights = [self.client.upload(stored[name]) for name in stored.files]

    async def infer(self, x: np.ndarray) -> np.ndarray:
        (y,) = self.block(*self.weights, self.client.upload(x))
        return await y.numpy_async()


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs an exported transformer block without JAX.")
    parser.add_argument("folder", type=Path, help="where export.py wrote it")
    folder = parser.parse_args().folder
    if not (folder / "block.mlir").is_file():
        parser.error(f"{folder} holds no block.mlir; run export.py first")
    with np.load(folder / "sample.npz") as sample:
        x, expected = sample["x"], sample["y"]

    y = asyncio.run(Model(folder).infer(x))

    difference = np.abs(y - expected).max()
    print(f"Output {y.dtype}{list(y.shape)}, largest difference from JAX: {difference:.1e}")
    print(f"JAX imported: {any(name in sys.modules for name in ('jax', 'jaxlib'))}")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
