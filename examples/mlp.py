"""Serves a small neural network from one graph: upload, a kernel per layer, download.

With no arguments it makes up a network and its inputs. To run your own:

    np.savez("weights.npz", w0=..., b0=..., w1=..., b1=...)
    np.save("inputs.npy", rows)

Layer k computes x @ wk + bk, so wk has the shape (inputs, outputs). All but the last end in a ReLU.
"""

import argparse
import itertools
import re
import statistics
import sys
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

import rtcore as rt

DENSE = """
extern "C" __global__ void dense(const float* x, const float* w, const float* b, float* y,
                                 int rows, int inputs, int outputs, bool relu) {
    size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    size_t row = i / outputs, column = i % outputs;
    if (row >= rows) return;
    float sum = b[column];
    for (size_t k = 0; k < inputs; k++) sum += x[row * inputs + k] * w[k * outputs + column];
    y[i] = relu && sum < 0 ? 0 : sum;
}"""
BLOCK = 128


class Layer(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray


class Network:
    """A request for up to `batch` rows, captured once and then replayed."""

    def __init__(self, dev: rt.Device, layers: list[Layer], batch: int) -> None:
        dense = dev.compile(DENSE)["dense"]
        uploaded = [(dev.upload(layer.weights), dev.upload(layer.bias)) for layer in layers]
        self.request = dev.pinned((batch, layers[0].weights.shape[0]), "float32")
        self.response = dev.pinned((batch, layers[-1].weights.shape[1]), "float32")
        self.request.array[:] = 0
        self.stream = stream = dev.stream()

        # The graph owns the weights, the temporaries and the kernel from here on.
        with stream.capture() as graph:
            x = stream.empty(self.request.shape, "float32")
            stream.copy(x, self.request)
            for depth, (weights, bias) in enumerate(uploaded, 1):
                inputs, outputs = weights.shape
                y = stream.empty((batch, outputs), "float32")
                grid = (batch * outputs + BLOCK - 1) // BLOCK
                relu = depth < len(layers)
                stream.launch(dense, grid, BLOCK, x, weights, bias, y, batch, inputs, outputs, relu)
                x = y
            stream.copy(self.response, x)
        self.nodes = [node.kind for node in graph.nodes]
        self.step = graph.instantiate()

    def run(self, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """The scores of one batch, and the device's time for it in milliseconds."""
        self.request.array[: len(rows)] = rows
        with self.stream.timer() as timer:
            self.step.launch(self.stream)
        self.stream.synchronize()
        return self.response.array[: len(rows)].copy(), timer.ms


def agrees_with_numpy(layers: list[Layer], rows: np.ndarray, scores: np.ndarray) -> bool:
    """Whether the scores are as close to a float64 result as float32's rounding allows."""
    exact, allowed = rows.astype("float64"), np.zeros(rows.shape)
    single = np.finfo("float32")
    for depth, (weights, bias) in enumerate(layers, 1):
        rounding = (len(weights) + 1) * (single.eps * (abs(exact) @ abs(weights) + abs(bias)) + single.tiny)
        allowed = allowed @ abs(weights) + rounding
        exact = exact @ weights + bias
        if depth < len(layers):
            exact = np.maximum(exact, 0)
    return bool((abs(scores - exact) <= allowed).all())


class InputError(Exception):
    """A file that cannot be used, and why."""


def read(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
                raise InputError(f"{path} is not a NumPy file. Write it with np.save or np.savez.")
            file.seek(0)
            found = np.load(file, allow_pickle=False)
            return found if isinstance(found, np.ndarray) else dict(found)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path} declares more data than fits in memory") from None
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(f"{path} holds Python objects. Save each array of numbers by itself.") from None
        raise InputError(f"{path} is damaged or cut short: {error}") from None


def to_float32(array: object, what: str) -> np.ndarray:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise InputError(f"{what} must hold real numbers, not {getattr(array, 'dtype', 'other data')}")
    if array.size == 0:
        raise InputError(f"{what} is empty: its shape is {array.shape}")
    with np.errstate(over="ignore"):
        converted = array.astype("float32")
    if not np.isfinite(converted).all():
        place = tuple(np.argwhere(~np.isfinite(converted))[0].tolist())
        raise InputError(f"{what} has {array[place]} at {list(place)}, which is not a finite float32")
    return converted


def load_layers(path: Path) -> list[Layer]:
    arrays = read(path)
    if not isinstance(arrays, dict):
        raise InputError(f"{path} holds one array. Save the weights with np.savez(path, w0=..., b0=...).")
    names: dict[tuple[str, int], str] = {}
    for name in arrays:
        match = re.fullmatch(r"([wb])_?([0-9]{1,6})", name.lower())
        if match is None:
            raise InputError(f"{path} has an array named {name!r}. Name them w0, b0, w1, b1 and so on.")
        if (first := names.setdefault((match[1], int(match[2])), name)) != name:
            raise InputError(f"{path} has both {first} and {name}, which name the same array")

    layers: list[Layer] = []
    numbers = [number for _, number in names] or [0]
    for number in range(min(1, *numbers), max(numbers) + 1):
        for part in "wb":
            if (part, number) not in names:
                raise InputError(f"{path} has no {part}{number}")
        w, b = names["w", number], names["b", number]
        weights, bias = to_float32(arrays[w], f"{w} in {path}"), to_float32(arrays[b], f"{b} in {path}")
        if weights.ndim != 2:
            raise InputError(f"{w} in {path} must have the shape (inputs, outputs), not {weights.shape}")
        if bias.shape not in (weights.shape[1:], (1, weights.shape[1])):
            hint = f" Transpose {w} if it is (outputs, inputs)." if bias.size == len(weights) else ""
            raise InputError(f"{b} in {path} has the shape {bias.shape}, but {w} has {weights.shape}.{hint}")
        if layers and len(weights) != layers[-1].bias.size:
            given = layers[-1].bias.size
            raise InputError(f"{w} in {path} takes {len(weights)} inputs, but the layer before gives {given}")
        layers.append(Layer(weights, bias.ravel()))
    return layers


def load_rows(path: Path, width: int) -> np.ndarray:
    found = read(path)
    if isinstance(found, dict):
        if len(found) != 1:
            raise InputError(f"{path} holds {len(found)} arrays. Save the inputs alone, with np.save.")
        (found,) = found.values()
    rows = np.atleast_2d(to_float32(found, str(path)))
    if rows[0].size != width:
        raise InputError(f"{path} has the shape {found.shape}, but the network takes rows of {width} values")
    return rows.reshape(len(rows), width)


def made_up_layers(random: np.random.Generator) -> list[Layer]:
    return [
        Layer(
            random.normal(0, inputs**-0.5, (inputs, outputs)).astype("float32"),
            random.normal(0, 0.1, outputs).astype("float32"),
        )
        for inputs, outputs in itertools.pairwise([64, 128, 64, 10])
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights", type=Path, metavar="FILE.npz")
    parser.add_argument("--inputs", type=Path, metavar="FILE.npy", help="one row for each prediction")
    parser.add_argument("--output", type=Path, metavar="FILE.npy", help="where to save the scores")
    parser.add_argument("--device", help="such as cuda:1 or cpu; by default a GPU if there is one")
    parser.add_argument("--batch", type=int, default=16, help="rows in a request (default: 16)")
    options = parser.parse_args()
    if not 1 <= options.batch <= 65536:
        parser.error("--batch must be from 1 to 65536")
    if options.inputs and not options.weights:
        parser.error("--inputs needs --weights")
    return options


def main() -> None:
    options = parse_arguments()
    random = np.random.default_rng(0)
    layers = load_layers(options.weights) if options.weights else made_up_layers(random)
    width = len(layers[0].weights)
    rows = load_rows(options.inputs, width) if options.inputs else random.random((256, width), "float32")

    dev = rt.device(options.device)
    batch = min(options.batch, len(rows))
    network = Network(dev, layers, batch)
    network.run(rows[:batch])  # the first launch also sends the graph to the device
    parts, times = zip(*(network.run(rows[i : i + batch]) for i in range(0, len(rows), batch)), strict=True)
    scores = np.concatenate(parts)

    sizes = " -> ".join(map(str, [width, *(layer.bias.size for layer in layers)]))
    print(f"Device:   {dev} ({dev.attributes.name})")
    print(f"Network:  {sizes}, {'from ' + str(options.weights) if options.weights else 'random weights'}")
    print(f"Inputs:   {len(rows)} x {width}, {'from ' + str(options.inputs) if options.inputs else 'random'}")
    print(f"Graph:    {len(network.nodes)} nodes ({', '.join(network.nodes)})")
    print(f"Requests: {len(times)} of up to {batch} rows, median {statistics.median(times):.3f} ms by events")
    if not np.isfinite(scores).all():
        raise InputError("the scores overflow float32. Scale the inputs or the weights down.")
    if not agrees_with_numpy(layers, rows, scores):
        sys.exit("mlp: the scores differ from NumPy's")
    print("Check:    the scores match NumPy's")
    more = " ..." if len(rows) > 16 else ""
    if scores.shape[1] > 1:
        print(f"Classes:  {' '.join(map(str, scores[:16].argmax(axis=1)))}{more}")
    else:
        print(f"Scores:   {' '.join(f'{score:.4g}' for score in scores[:16, 0])}{more}")
    if options.output:
        with options.output.open("wb") as file:
            np.save(file, scores)


if __name__ == "__main__":
    try:
        main()
    except (InputError, OSError, ValueError, rt.Error) as error:
        sys.exit(f"mlp: {error}")
