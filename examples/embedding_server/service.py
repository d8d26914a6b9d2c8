"""The web application: from HTTP to the pipeline and back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import numpy as np
import protocol
from checkpoint import Checkpoint
from numpy.typing import NDArray
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import rtcore as rt
from server_common import web
from server_common.web import Refusal

# How long a stop waits for batches whose clients have gone.
CLOSE_SECONDS = 2


def _check_ids(checkpoint: Checkpoint, index: int, tokens: list[int]) -> list[int]:
    """Some clients send ids from OpenAI's vocabularies, which would give a meaningless embedding."""
    first, last = checkpoint.tokenizer.encode("").ids
    size = checkpoint.config["vocab_size"]
    if (tokens[0], tokens[-1]) != (first, last) or not all(0 <= token < size for token in tokens):
        message = (
            f"input {index} is not from this model's tokenizer, whose ids are 0 to {size - 1}, start with "
            f"{first} and end with {last}. Send those, or text."
        )
        raise Refusal(400, "invalid_tokens", message, "input")
    return tokens


def _tokenize(checkpoint: Checkpoint, inputs: list[str | list[int]]) -> list[NDArray[np.int32]]:
    texts = []
    encodings = iter(checkpoint.tokenizer.encode_batch([item for item in inputs if isinstance(item, str)]))
    for index, item in enumerate(inputs):
        tokens = next(encodings).ids if isinstance(item, str) else _check_ids(checkpoint, index, item)
        if len(tokens) > checkpoint.max_tokens:
            message = f"input {index} has {len(tokens)} tokens, and this model takes {checkpoint.max_tokens}."
            raise Refusal(400, "context_length_exceeded", message, "input")
        # The kernels trust the ids, and one past the table would be a device fault.
        if max(tokens) >= checkpoint.config["vocab_size"]:
            raise Refusal(500, "tokenizer_mismatch", "The tokenizer has words that the model's weights lack.")
        texts.append(np.array(tokens, "int32"))
    return texts


def create_app(checkpoint: Checkpoint, pipe: rt.Pipeline) -> Starlette:
    """An ASGI application that serves the pipeline, and closes it when the server stops."""
    (dimensions,) = pipe.outputs["embedding"].shape
    answered = 0

    async def encode(texts: list[NDArray[np.int32]]) -> NDArray[np.float32]:
        if len(texts) == 1:  # it can share a batch with other clients' texts
            return (await pipe.infer(ids=texts[0]))["embedding"][np.newaxis]
        return (await pipe.run_async(ids=texts))["embedding"]

    async def embeddings(request: Request) -> Response:
        nonlocal answered
        fields, size = await web.read_request(request, checkpoint.name)
        query = protocol.parse(fields, dimensions)
        texts = await web.prepare(size, lambda: _tokenize(checkpoint, query.inputs))
        vectors = await web.while_connected(request, encode(texts))
        answered += len(texts)
        return JSONResponse(protocol.answer(query, vectors, checkpoint.name, sum(map(len, texts))))

    async def stats(request: Request) -> Response:
        """The pipeline counts in tokens, and clients and --buckets count in texts."""
        found, full = pipe.stats(), checkpoint.max_tokens
        counts = {
            "rows": answered,
            "padded_rows": found["padded_rows"] // full,
            "batches_by_bucket": {size // full: count for size, count in found["batches_by_bucket"].items()},
            "tokens": found["rows"],
            "padded_tokens": found["padded_rows"],
        }
        return JSONResponse({"device": str(pipe.device), **found, **counts})

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        with suppress(TimeoutError):
            await asyncio.wait_for(pipe.aclose(), CLOSE_SECONDS)

    routes = [Route("/v1/embeddings", embeddings, methods=["POST"]), Route("/stats", stats)]
    return web.create_app(checkpoint.name, routes, lifespan)
