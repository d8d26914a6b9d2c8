"""The encoder's weights on a device, and the order of its kernels."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from checkpoint import Checkpoint, CheckpointError
from numpy.typing import NDArray

import rtcore as rt

# As in encoder.cu.
WARP = 32
TILE_ROWS, TILE_COLUMNS = 12, 128


class Affine(NamedTuple):
    """A linear layer's matrix, as (outputs / 32, inputs, 32), or a layer norm's gain; and the bias."""

    weight: rt.Buffer
    bias: rt.Buffer


class Layer(NamedTuple):
    """One transformer block."""

    qkv: Affine
    mix: Affine
    first_norm: Affine
    widen: Affine
    narrow: Affine
    second_norm: Affine


class Encoder:
    """Turns texts' token ids into embeddings of unit length."""

    def __init__(self, device: rt.Device, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self.device = device
        self.hidden, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.wide, self.epsilon = config["intermediate_size"], config["layer_norm_eps"]
        self.vocabulary = config["vocab_size"]
        options = [f"-DHIDDEN={self.hidden}", f"-DHEADS={self.heads}"]
        self.kernels = device.compile(Path(__file__).with_name("encoder.cu"), options=options)

        def tensor(name: str, *shape: int) -> NDArray[Any]:
            array = checkpoint.weights.get(name)
            if array is None or array.shape != shape:
                raise CheckpointError(f"{checkpoint.name} has no weight {name} of the shape {shape}.")
            return array

        def linear(names: list[str], inputs: int, outputs: int) -> Affine:
            weight = np.concatenate([tensor(f"{name}.weight", outputs, inputs) for name in names])
            bias = np.concatenate([tensor(f"{name}.bias", outputs) for name in names])
            return Affine(
                device.upload(weight.reshape(-1, WARP, inputs).transpose(0, 2, 1)), device.upload(bias)
            )

        def norm(name: str) -> Affine:
            return Affine(
                *(device.upload(tensor(f"{name}.LayerNorm.{part}", hidden)) for part in Affine._fields)
            )

        hidden, wide = self.hidden, self.wide
        positions = tensor("embeddings.position_embeddings.weight", config["max_position_embeddings"], hidden)
        types = tensor("embeddings.token_type_embeddings.weight", config["type_vocab_size"], hidden)
        self.words = device.upload(tensor("embeddings.word_embeddings.weight", self.vocabulary, hidden))
        self.positions = device.upload(positions + types[0])
        self.norm = norm("embeddings")
        self.layers = [
            Layer(
                linear([f"{at}.attention.self.{part}" for part in ("query", "key", "value")], hidden, hidden),
                linear([f"{at}.attention.output.dense"], hidden, hidden),
                norm(f"{at}.attention.output"),
                linear([f"{at}.intermediate.dense"], hidden, wide),
                linear([f"{at}.output.dense"], wide, hidden),
                norm(f"{at}.output"),
            )
            for at in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"]))
        ]

    def forward(
        self, stream: rt.Stream, n: int, ids: rt.Buffer, ids_offsets: rt.Buffer, embedding: rt.Buffer
    ) -> None:
        """Queues the encoder for up to `n` tokens. The texts beyond the batch's have no tokens."""
        kernels, starts, texts = self.kernels, ids_offsets, len(embedding)
        cores = self.device.attributes.multiprocessor_count
        warps = min(n, 16 * cores)
        tiles = min(-(-n // TILE_ROWS), cores)
        groups = min(-(-n // WARP), cores, 16)

        tokens = starts[texts:]
        state, mixed, update = (stream.empty((n, self.hidden), "float32") for _ in range(3))
        wide = stream.empty((n, max(3 * self.hidden, self.wide)), "float32")

        def linear(layer: Affine, x: rt.Buffer, out: rt.Buffer, gelu: bool = False) -> None:
            depth, columns = layer.weight.shape[1], len(layer.bias)
            grid = (tiles, columns // TILE_COLUMNS)
            stream.launch(kernels["linear"], grid, TILE_COLUMNS, x, *layer, out, tokens, depth, columns, gelu)

        def add_and_norm(norm: Affine) -> None:
            stream.launch(kernels["add_and_norm"], warps, WARP, state, update, tokens, *norm, self.epsilon)

        tables = (self.words, self.positions, *self.norm, self.epsilon)
        stream.launch(kernels["embed"], warps, WARP, ids, starts, texts, *tables, state)
        for layer in self.layers:
            linear(layer.qkv, state, wide)
            stream.launch(kernels["attend"], (groups, self.heads, texts), WARP, wide, starts, mixed)
            linear(layer.mix, mixed, update)
            add_and_norm(layer.first_norm)
            linear(layer.widen, state, wide, gelu=True)
            linear(layer.narrow, wide, update)
            add_and_norm(layer.second_norm)
        stream.launch(kernels["pool"], texts, WARP, state, starts, embedding)

    def pipeline(self, **options: Any) -> rt.Pipeline:
        """A pipeline from `ids` to `embedding`. It takes `buckets`, `max_rows`, `depth` and `max_queue`."""
        return rt.Pipeline(
            self.device,
            self.forward,
            inputs={"ids": rt.Ragged((), "int32")},
            outputs={"embedding": rt.Row(self.hidden, "float32")},
            **options,
        )
