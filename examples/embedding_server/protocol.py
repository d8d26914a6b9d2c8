"""The JSON of OpenAI's embeddings API: checking a request, and writing its answer."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from server_common.web import SURROGATE, Refusal

MAX_INPUTS = 256


@dataclass(frozen=True)
class Query:
    """A request that has passed the checks."""

    inputs: list[str | list[int]]  # texts, or their token ids
    as_base64: bool


def _is_ids(given: object) -> bool:
    return isinstance(given, list) and all(type(item) is int for item in given)


def _check_inputs(given: object) -> list[str | list[int]]:
    if given == []:
        raise Refusal(400, "empty_input", "input is an empty list.", "input")
    inputs = [given] if isinstance(given, str) or _is_ids(given) else given
    if not isinstance(inputs, list):
        message = "input must be a string or a list of token ids, or a list of those."
        raise Refusal(400, "invalid_input", message, "input")
    if len(inputs) > MAX_INPUTS:
        message = f"input has {len(inputs)} texts, and a request can have {MAX_INPUTS}."
        raise Refusal(400, "too_many_inputs", message, "input")
    for index, item in enumerate(inputs):
        if item in ("", []):
            kind = "string" if item == "" else "list"
            raise Refusal(400, "empty_input", f"input {index} is an empty {kind}.", "input")
        if isinstance(item, str):
            if SURROGATE.search(item):
                raise Refusal(400, "invalid_input", f"input {index} has half a surrogate pair.", "input")
        elif not _is_ids(item):
            message = f"input {index} is neither a string nor a list of token ids."
            raise Refusal(400, "invalid_input", message, "input")
    return inputs


def parse(fields: dict[str, Any], dimensions: int) -> Query:
    """Checks a request's fields against the model that is served."""
    if "input" not in fields:
        raise Refusal(400, "missing_input", "The body has no input.", "input")
    if fields.get("dimensions") not in (None, dimensions):
        raise Refusal(
            400, "invalid_dimensions", f"This model has only {dimensions} dimensions.", "dimensions"
        )
    if fields.get("encoding_format") not in (None, "float", "base64"):
        raise Refusal(400, "invalid_format", "encoding_format must be float or base64.", "encoding_format")
    return Query(_check_inputs(fields["input"]), fields.get("encoding_format") == "base64")


def answer(query: Query, embeddings: NDArray[np.float32], model: str, tokens: int) -> dict[str, Any]:
    """The body of a response."""

    def encode(row: NDArray[np.float32]) -> object:
        return base64.b64encode(row.astype("<f4").tobytes()).decode() if query.as_base64 else row.tolist()

    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": i, "embedding": encode(row)} for i, row in enumerate(embeddings)
        ],
        "model": model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
