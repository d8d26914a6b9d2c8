"""Exports a transformer block from JAX, for serve.py to run without it.

    python export.py FOLDER

writes the program, its weights, and a sample input with the output that JAX computes for it.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

BATCH, TOKENS, WIDTH, HEADS = 2, 32, 128, 4

Weights = dict[str, np.ndarray]


def initial_weights(random: np.random.Generator) -> Weights:
    def dense(inputs: int, outputs: int) -> np.ndarray:
        return random.normal(0, inputs**-0.5, (inputs, outputs))

    weights = {
        "attention_gain": random.normal(1, 0.1, WIDTH),
        "attention_in": dense(WIDTH, 3 * WIDTH),
        "attention_out": dense(WIDTH, WIDTH),
        "mlp_gain": random.normal(1, 0.1, WIDTH),
        "mlp_in": dense(WIDTH, 4 * WIDTH),
        "mlp_out": dense(4 * WIDTH, WIDTH),
    }
    return {name: value.astype("float32") for name, value in weights.items()}


def layer_norm(x: jax.Array, gain: np.ndarray) -> jax.Array:
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain


def block(weights: Weights, x: jax.Array) -> jax.Array:
    """Causal self-attention and an MLP, each normalised first and added to its input."""
    projected = layer_norm(x, weights["attention_gain"]) @ weights["attention_in"]
    q, k, v = (part.reshape(BATCH, TOKENS, HEADS, -1) for part in jnp.split(projected, 3, axis=-1))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    attention = jax.nn.softmax(jnp.where(jnp.tri(TOKENS, dtype=bool), scores, -jnp.inf))
    x = x + jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ weights["attention_out"]
    return x + jax.nn.gelu(layer_norm(x, weights["mlp_gain"]) @ weights["mlp_in"]) @ weights["mlp_out"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Exports a transformer block from JAX.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    jax.config.update("jax_platforms", "cpu")
    random = np.random.default_rng(0)
    weights, x = initial_weights(random), random.normal(size=(BATCH, TOKENS, WIDTH)).astype("float32")

    # Without keep_unused, an argument that the function ignores would be missing from the program.
    jitted = jax.jit(block, keep_unused=True)
    # As text, since JAX's bytecode may be newer than the plugin.
    text = jax.export.export(jitted)(weights, x).mlir_module()

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "block.mlir").write_text(text, "utf-8")
    # The program takes the leaves of the arguments, in this order.
    np.savez(folder / "weights.npz", *jax.tree.leaves(weights))
    np.savez(folder / "sample.npz", x=x, y=jitted(weights, x))
    print(f"Exported to {folder} with JAX {jax.__version__}")


if __name__ == "__main__":
    main()
