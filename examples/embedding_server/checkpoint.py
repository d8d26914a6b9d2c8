"""Reads a sentence-transformers BERT model from a folder or from the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "sentence_bert_config.json", "tokenizer.json", "model.safetensors")


class CheckpointError(Exception):
    """The model cannot be found, read or run by this encoder."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's settings, weights and tokenizer."""

    name: str
    config: dict[str, Any]
    max_tokens: int
    weights: dict[str, NDArray[np.float32]]
    tokenizer: CompiledTokenizer


def _find(model: str, file: str) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if not (folder / file).is_file():
            raise CheckpointError(f"{folder} has no {file}. A model's folder needs {', '.join(FILES)}.")
        return folder / file
    if model.startswith((".", "/", "~")):
        raise CheckpointError(f"There is no folder {folder}.")
    try:
        return Path(hf_hub_download(model, file))
    except Exception as error:
        raise CheckpointError(
            f"{model} is not a folder, and the hub did not give its {file}: {error}"
        ) from error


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
    config_file, sentence_file, tokenizer_file, weights_file = (_find(model, file) for file in FILES)
    try:
        config = json.loads(config_file.read_bytes())
        _check_config(config)
        max_tokens = min(
            json.loads(sentence_file.read_bytes())["max_seq_length"], config["max_position_embeddings"]
        )
        tokenizer = Tokenizer.from_str(tokenizer_file.read_text("utf-8-sig"))
        tokenizer.padding = tokenizer.truncation = None
        weights = {
            name: array.astype("float32", copy=False) for name, array in load_file(weights_file).items()
        }
        name = Path(model).expanduser().resolve().name if Path(model).expanduser().is_dir() else model
        return Checkpoint(name, config, max_tokens, weights, tokenizer.compile())
    except Exception as error:
        raise CheckpointError(f"{model} cannot be used: {type(error).__name__}: {error}") from error
