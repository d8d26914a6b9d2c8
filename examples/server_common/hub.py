"""Finds a model's files in a folder or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError


class CheckpointError(Exception):
    """The model cannot be found, read or run by this server."""


def find_optional(model: str, file: str) -> Path | None:
    """`model` is a folder, or else a name on the hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / file if (folder / file).is_file() else None
    if model.startswith((".", "/", "~")):
        raise CheckpointError(f"There is no folder {folder}.")
    try:
        return Path(hf_hub_download(model, file))
    except EntryNotFoundError:
        return None
    except Exception as error:
        message = f"{model} is not a folder, and the hub did not give its {file}: {error}"
        raise CheckpointError(message) from error


def find(model: str, file: str) -> Path:
    path = find_optional(model, file)
    if path is None:
        offline = "" if Path(model).expanduser().is_dir() else ", or the hub cannot be reached"
        raise CheckpointError(f"{model} has no {file}{offline}.")
    return path


def name_of(model: str) -> str:
    """What clients call it."""
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.is_dir() else model
