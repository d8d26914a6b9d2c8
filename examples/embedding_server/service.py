"""The web application: from HTTP to the pipeline and back."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import numpy as np
import protocol
from checkpoint import Checkpoint
from numpy.typing import NDArray
from protocol import MAX_BODY_BYTES, Refusal
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import rtcore as rt

Result = TypeVar("Result")

# A larger body is tokenized on another thread, so as not to hold up the event loop.
INLINE_BODY_BYTES = 4096
CLIENT_CLOSED_REQUEST = 499


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(413, "body_too_large", f"The body is larger than {MAX_BODY_BYTES} bytes.")
    return bytes(body)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Cancels `work` if the client hangs up, which gives its place in the queue to another."""
    task, hangup = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, hangup], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hangup.cancel()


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


def _tokenize(
    checkpoint: Checkpoint, inputs: list[str | list[int]]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    ids, lengths = np.zeros((len(inputs), checkpoint.max_tokens), "int32"), np.zeros(len(inputs), "int32")
    encodings = iter(checkpoint.tokenizer.encode_batch([item for item in inputs if isinstance(item, str)]))
    for index, item in enumerate(inputs):
        tokens = next(encodings).ids if isinstance(item, str) else _check_ids(checkpoint, index, item)
        if len(tokens) > checkpoint.max_tokens:
            message = f"input {index} has {len(tokens)} tokens, and this model takes {checkpoint.max_tokens}."
            raise Refusal(400, "context_length_exceeded", message, "input")
        ids[index, : len(tokens)], lengths[index] = tokens, len(tokens)
    # The kernels trust the ids, and one past the table would be a device fault.
    if ids.max() >= checkpoint.config["vocab_size"]:
        raise Refusal(500, "tokenizer_mismatch", "The tokenizer has words that the model's weights lack.")
    return ids, lengths


def _explain(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_CLOSED_REQUEST)
    if isinstance(error, HTTPException):
        message = f"{error.detail}. This server has POST /v1/embeddings, GET /v1/models and GET /stats."
        error, headers = Refusal(error.status_code, "unknown_route", message), error.headers
    elif isinstance(error, rt.OverloadedError):
        error, headers = (
            Refusal(429, "overloaded", "The queue is full. Try again later."),
            {"Retry-After": "1"},
        )
    elif not isinstance(error, Refusal):
        error = Refusal(503, "device_failed", str(error))
    return JSONResponse(error.body(), error.status, headers)


def create_app(checkpoint: Checkpoint, pipe: rt.Pipeline) -> Starlette:
    """An ASGI application that serves the pipeline, and closes it when the server stops."""
    (dimensions,) = pipe.outputs["embedding"].shape

    async def encode(ids: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.float32]:
        if len(ids) == 1:  # it can share a batch with other clients' texts
            return (await pipe.infer(ids=ids[0], length=lengths[0]))["embedding"][np.newaxis]
        return (await pipe.run_async(ids=ids, length=lengths))["embedding"]

    async def embeddings(request: Request) -> Response:
        body = await _read_body(request)
        query = protocol.parse(body, checkpoint.name, dimensions)
        if len(body) <= INLINE_BODY_BYTES:
            ids, lengths = _tokenize(checkpoint, query.inputs)
        else:
            ids, lengths = await asyncio.to_thread(_tokenize, checkpoint, query.inputs)
        vectors = await _while_connected(request, encode(ids, lengths))
        return JSONResponse(protocol.answer(query, vectors, checkpoint.name, int(lengths.sum())))

    async def models(request: Request) -> Response:
        model = {"id": checkpoint.name, "object": "model", "created": 0, "owned_by": "local"}
        return JSONResponse({"object": "list", "data": [model]})

    async def stats(request: Request) -> Response:
        return JSONResponse({"device": str(pipe.device), **pipe.stats()})

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with pipe:
            yield

    routes = [
        Route("/v1/embeddings", embeddings, methods=["POST"]),
        Route("/v1/models", models),
        Route("/stats", stats),
    ]
    handlers = dict.fromkeys([Refusal, HTTPException, ClientDisconnect, rt.Error], _explain)
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)
