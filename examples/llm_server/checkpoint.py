"""Reads a Llama chat model from a folder or from the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

import rtcore as rt
from llm_server.chat import Chat
from llm_server.model import Llama
from server_common.hub import CheckpointError, find, find_optional, name_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _read_json(path: Path | None) -> dict[str, Any]:
    return {} if path is None else json.loads(path.read_bytes())


def _read_template(model: str, settings: dict[str, Any]) -> str:
    """The one that `transformers` would choose."""
    if path := find_optional(model, "chat_template.jinja"):
        return path.read_text("utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if not isinstance(template, str):
        raise CheckpointError(f"{model} has no chat template. Use a version of it that is tuned for chat.")
    return template


def _load_chat(model: str, config: dict[str, Any]) -> Chat:
    tokenizer = Tokenizer.from_str(find(model, "tokenizer.json").read_text("utf-8-sig"))
    if max(tokenizer.get_vocab().values()) >= config["vocab_size"]:
        raise ValueError("the tokenizer has words that the weights lack")
    settings = _read_json(find_optional(model, "tokenizer_config.json"))
    template = _read_template(model, settings)
    named = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and value is not None
    }
    generation = _read_json(find_optional(model, "generation_config.json"))
    ends = generation.get("eos_token_id", config.get("eos_token_id"))
    return Chat(name_of(model), tokenizer, template, named, set(ends) if isinstance(ends, list) else {ends})


def _open_weights(model: str) -> dict[str, Any]:
    """The open file that has each weight."""
    paths = [find_optional(model, "model.safetensors")]
    if paths == [None]:
        index = _read_json(find_optional(model, "model.safetensors.index.json"))
        paths = [
            find(model, file) for file in set(index.get("weight_map", {"": "model.safetensors"}).values())
        ]
    files = [safe_open(path, "numpy") for path in paths]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it is no dict)


def load(model: str, device: rt.Device, **sizes: int) -> tuple[Llama, Chat]:
    """`model` is a folder or a name on the hub, and `sizes` are as for `Llama`."""

    def weight(name: str) -> NDArray[Any]:
        if name not in files:
            raise ValueError(f"it has no weight {name}")
        return files[name].get_tensor(name)

    try:
        config = _read_json(find(model, "config.json"))
        chat, files = _load_chat(model, config), _open_weights(model)
        return Llama(device, config, weight, **sizes), chat
    except (CheckpointError, rt.Error):
        raise
    except Exception as error:
        raise CheckpointError(f"{model} cannot be used: {type(error).__name__}: {error}") from error
