"""Reads a sentence-transformers BERT model from a folder or from the Hugging Face hub."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from server_common.hub import CheckpointError, find, name_of

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "sentence_bert_config.json", "tokenizer.json", "model.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    """A model's settings, weights and tokenizer."""

    name: str
    config: dict[str, Any]
    max_tokens: int
    weights: dict[str, NDArray[np.float32]]
    tokenizer: Tokenizer


def _check_config(config: dict[str, Any]) -> None:
    found = (
        config.get("model_type"),
        config.get("hidden_act"),
        config.get("position_embedding_type", "absolute"),
    )
    if found != ("bert", "gelu", "absolute"):
        raise ValueError(f"the encoder is BERT with GELU and absolute positions, not {found}")
    hidden = config["hidden_size"]
    if hidden % 128 or config["intermediate_size"] % 128 or hidden % (8 * config["num_attention_heads"]):
        raise ValueError("the layers' widths must be multiples of 128, and a head's of 8")


def load(model: str = DEFAULT_MODEL) -> Checkpoint:
    """`model` is a folder that holds FILES, or else a name on the hub."""
    config_file, sentence_file, tokenizer_file, weights_file = (find(model, file) for file in FILES)
    try:
        config = json.loads(config_file.read_bytes())
        _check_config(config)
        max_tokens = min(
            json.loads(sentence_file.read_bytes())["max_seq_length"], config["max_position_embeddings"]
        )
        tokenizer = Tokenizer.from_str(tokenizer_file.read_text("utf-8-sig"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        weights = {
            name: array.astype("float32", copy=False) for name, array in load_file(weights_file).items()
        }
        return Checkpoint(name_of(model), config, max_tokens, weights, tokenizer)
    except Exception as error:
        raise CheckpointError(f"{model} cannot be used: {type(error).__name__}: {error}") from error
