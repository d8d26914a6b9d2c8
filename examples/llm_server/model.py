"""A Llama model's weights and KV cache on a device, and the order of its kernels."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import rtcore as rt

# As in llama.cu.
WARP = BLOCK_TOKENS = 32
SPLITS, SAMPLE_THREADS = 4, 256
TOKEN = rt.Row((), [("id", "i4"), ("position", "i4"), ("slot", "i4")], pad=(0, -1, 0))
_FLOATS = [(name, "f4") for name in ("temperature", "top_p", "presence", "frequency", "uniform")]
SAMPLE = rt.Row((), [("row", "i4"), *_FLOATS, ("index", "i4")], pad=(-1, 0, 0, 0, 0, 0, 0))


class Matrix(NamedTuple):
    pairs: rt.Buffer
    inputs: int
    outputs: int


class Layer(NamedTuple):
    first_norm: rt.Buffer
    qkv: Matrix
    mix: Matrix
    second_norm: rt.Buffer
    widen: Matrix
    narrow: Matrix


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def _check_config(config: Mapping[str, Any]) -> None:
    found = config.get("model_type"), config.get("hidden_act", "silu")
    if found != ("llama", "silu"):
        raise ValueError(f"the model must be a Llama with SiLU, not {found}")
    for name in ("attention_bias", "mlp_bias", "quantization_config"):
        if config.get(name):
            raise ValueError(f"the model has {name}, which these kernels lack")


def _rotations(config: Mapping[str, Any], head_size: int, context: int) -> NDArray[np.float32]:
    """The cosines and sines of the rotary embedding, for each position."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 10000))
    frequencies = float(theta) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":  # the longer a wave is, the more it is stretched
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise ValueError(f"the model scales its positions by {kind!r}, which these kernels lack")
    angles = np.outer(np.arange(context, dtype="float32"), frequencies.astype("float32"))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)


class Llama:
    """`weight(name)` gives an array by its name in `transformers`. A sequence has up to `context` tokens."""

    def __init__(
        self,
        device: rt.Device,
        config: Mapping[str, Any],
        weight: Callable[[str], NDArray[Any]],
        *,
        context: int,
        blocks: int,
        slots: int,
    ) -> None:
        _check_config(config)
        hidden, wide, heads = (
            config["hidden_size"],
            config["intermediate_size"],
            config["num_attention_heads"],
        )
        kv_heads, size = config.get("num_key_value_heads") or heads, config.get("head_dim") or hidden // heads
        if hidden % 2 or wide % 2 or size % 2 or heads % kv_heads:
            raise ValueError("the model's widths must be even, and its heads a multiple of its KV heads")
        self.device, self.slots, self.vocabulary = device, slots, config["vocab_size"]
        self.context = min(context, config["max_position_embeddings"], blocks * BLOCK_TOKENS)
        self.hidden, self.heads, self.kv_heads, self.epsilon = hidden, heads, kv_heads, config["rms_norm_eps"]
        bfloat16 = weight("model.layers.0.mlp.up_proj.weight").dtype.name == "bfloat16"

        def tensor(name: str, *shape: int) -> NDArray[Any]:
            array = weight(f"{name}.weight")
            if array.shape != shape:
                raise ValueError(f"the weight {name} has the shape {array.shape}, and not {shape}")
            return array

        def gain(name: str) -> rt.Buffer:
            return device.upload(tensor(name, hidden).astype("float32"))

        def matrix(inputs: int, parts: Mapping[str, int]) -> Matrix:
            """Several layers that have the same inputs, as one."""
            outputs = sum(parts.values())
            stacked = np.zeros((-(-outputs // WARP) * WARP, inputs), "bfloat16" if bfloat16 else "float32")
            np.concatenate(
                [tensor(name, rows, inputs) for name, rows in parts.items()], out=stacked[:outputs]
            )
            tiles = stacked.view("uint32" if bfloat16 else "uint64").reshape(-1, WARP, inputs // 2)
            pairs = np.ascontiguousarray(tiles.transpose(0, 2, 1))
            return Matrix(device.upload(pairs if bfloat16 else pairs.view("float32")), inputs, outputs)

        projections = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
        self.layers = [
            Layer(
                gain(f"{at}.input_layernorm"),
                matrix(hidden, {f"{at}.self_attn.{part}_proj": rows for part, rows in projections.items()}),
                matrix(heads * size, {f"{at}.self_attn.o_proj": hidden}),
                gain(f"{at}.post_attention_layernorm"),
                matrix(hidden, {f"{at}.mlp.gate_proj": wide, f"{at}.mlp.up_proj": wide}),
                matrix(wide, {f"{at}.mlp.down_proj": hidden}),
            )
            for at in (f"model.layers.{index}" for index in range(config["num_hidden_layers"]))
        ]
        self.words = matrix(hidden, {"model.embed_tokens": self.vocabulary})
        self.norm = gain("model.norm")
        tied = config.get("tie_word_embeddings")
        self.head = self.words if tied else matrix(hidden, {"lm_head": self.vocabulary})
        self.rotations = device.upload(_rotations(config, size, self.context))

        self.cache = device.zeros((blocks, len(self.layers), kv_heads, 2, BLOCK_TOKENS * size), "float32")
        self.latest = device.zeros(slots, "int32")  # the token that was last sampled for each slot
        self.seen = device.zeros((slots, self.vocabulary), "int32")  # for the penalties
        self.table = rt.Row(blocks_for(self.context), "int32")
        sizes = {"HIDDEN": hidden, "HEADS": heads, "KV_HEADS": kv_heads, "HEAD_SIZE": size}
        sizes |= {"LAYERS": len(self.layers), "TABLE_WIDTH": self.table.shape[0], "BFLOAT16": bfloat16}
        options = [f"-D{name}={value:d}" for name, value in sizes.items()]
        self.kernels = device.compile(Path(__file__).with_name("llama.cu"), options=options)

    def forward(
        self,
        stream: rt.Stream,
        n: int,
        tokens: rt.Buffer,
        tables: rt.Buffer,
        samples: rt.Buffer,
        chosen: rt.Buffer,
    ) -> None:
        """Adds `tokens` to the blocks that their rows of `tables` list, and chooses an id for each sample."""
        kernels, first, sampled = self.kernels, self.layers[0], min(n, self.slots)
        counts = stream.empty(2, "int32")
        widths = self.hidden, self.hidden, first.qkv.outputs, first.mix.inputs, first.widen.outputs
        state, normed, qkv, mixed, both = (stream.empty((n, width), "float32") for width in widths)
        gated = stream.empty((n, first.narrow.inputs), "float32")
        logits = stream.empty((sampled, self.vocabulary), "float32")

        def linear(matrix: Matrix, x: rt.Buffer, out: rt.Buffer, used: rt.Buffer, add: bool = False) -> None:
            tile = 1 if len(out) == 1 else 4 if len(out) <= 4 else 8
            grid, sizes = (-(-len(out) // tile), len(matrix.pairs)), (matrix.inputs, matrix.outputs)
            stream.launch(
                kernels[f"linear_{tile}"], grid, (WARP, SPLITS), x, matrix.pairs, used, *sizes, add, out
            )

        def norm(gain: rt.Buffer, rows: int, chosen_by: rt.Buffer | None, used: rt.Buffer) -> None:
            stream.launch(kernels["rms_norm"], rows, WARP, state, chosen_by, used, gain, self.epsilon, normed)

        stream.launch(kernels["count_rows"], 1, 1, tokens, samples, n, counts)
        stream.launch(kernels["embed"], n, WARP, tokens, self.latest, self.words.pairs, state)
        for index, layer in enumerate(self.layers):
            norm(layer.first_norm, n, None, counts)
            linear(layer.qkv, normed, qkv, counts)
            grid, paged = (n, self.heads + 2 * self.kv_heads), (qkv, tokens, tables)
            stream.launch(kernels["rotate_and_store"], grid, WARP, *paged, self.rotations, index, self.cache)
            stream.launch(
                kernels["attend"], (n, self.heads), (WARP, SPLITS), *paged, self.cache, index, mixed
            )
            linear(layer.mix, mixed, state, counts, add=True)
            norm(layer.second_norm, n, None, counts)
            linear(layer.widen, normed, both, counts)
            wide = layer.narrow.inputs
            stream.launch(kernels["swiglu"], (n, -(-wide // 256)), 256, both, counts, wide, gated)
            linear(layer.narrow, gated, state, counts, add=True)
        norm(self.norm, sampled, samples, counts[1:])
        linear(self.head, normed, logits, counts[1:])
        choice = samples, tokens, self.seen, self.latest, chosen
        stream.launch(kernels["sample"], sampled, SAMPLE_THREADS, logits, self.vocabulary, *choice)
