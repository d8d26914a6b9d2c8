"""The parts of OpenAI's HTTP API that every endpoint has: bodies, errors, hang-ups and the model list."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import rtcore as rt

Result = TypeVar("Result")

MAX_BODY_BYTES = 1 << 20
# A larger body is tokenized on another thread, so as not to hold up the event loop.
INLINE_BODY_BYTES = 4096
CLIENT_CLOSED_REQUEST = 499
SURROGATE = re.compile(r"[\ud800-\udfff]")


class Refusal(Exception):
    """A request that is not answered, with its HTTP status and its cause."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @staticmethod
    def of(error: rt.Error) -> "Refusal":
        if isinstance(error, rt.OverloadedError):
            return Refusal(429, "overloaded", "The queue is full. Try again later.")
        return Refusal(503, "device_failed", str(error))

    def body(self) -> dict[str, Any]:
        """The error object to send."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        message = SURROGATE.sub("\ufffd", str(self))  # it may quote the request
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def _check_model(wanted: object, model: str) -> None:
    if not (isinstance(wanted, str) and wanted.split("/")[-1] == model.split("/")[-1]):
        raise Refusal(404, "model_not_found", f"This server has only the model {model}.", "model")


async def read_request(request: Request, model: str) -> tuple[dict[str, Any], int]:
    """The fields of a JSON body that asks for this model or for none, and the body's size."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise Refusal(413, "body_too_large", f"The body is larger than {MAX_BODY_BYTES} bytes.")
    try:
        fields = json.loads(body)
    except RecursionError:
        raise Refusal(400, "invalid_json", "The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "invalid_json", "The body must be a JSON object.")
    if fields.get("model") is not None:
        _check_model(fields["model"], model)
    return fields, len(body)


async def prepare(body_bytes: int, function: Callable[[], Result]) -> Result:
    """Does work whose time grows with the body's size."""
    return function() if body_bytes <= INLINE_BODY_BYTES else await asyncio.to_thread(function)


async def while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Cancels `work` if the client hangs up, which gives its place to another."""
    task, hangup = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, hangup], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hangup.cancel()


def create_app(
    model: str, routes: Sequence[Route], lifespan: Callable[[Starlette], AbstractAsyncContextManager[None]]
) -> Starlette:
    """An ASGI application with these routes and GET /v1/models, whose every error is in OpenAI's form."""
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "local"}

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [entry]})

    async def one_model(request: Request) -> Response:
        if not request.path_params["name"]:  # just a trailing slash
            return await models(request)
        _check_model(request.path_params["name"], model)
        return JSONResponse(entry)

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=CLIENT_CLOSED_REQUEST)
        if isinstance(error, HTTPException):
            known = ", ".join(f"{min(route.methods or ())} {route.path}" for route in routes)
            refusal = Refusal(error.status_code, "unknown_route", f"{error.detail}. This server has {known}.")
            return JSONResponse(refusal.body(), refusal.status, error.headers)
        refusal = error if isinstance(error, Refusal) else Refusal.of(error)
        headers = {"Retry-After": "1"} if refusal.status == 429 else None
        return JSONResponse(refusal.body(), refusal.status, headers)

    routes = [*routes, Route("/v1/models", models)]
    handlers = dict.fromkeys([Refusal, HTTPException, ClientDisconnect, rt.Error], explain)
    every_route = [*routes, Route("/v1/models/{name:path}", one_model)]
    return Starlette(routes=every_route, exception_handlers=handlers, lifespan=lifespan)
