"""The web application: from HTTP to the engine and back."""

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import jinja2
import prometheus_client
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import rtcore as rt
from llm_server import protocol
from llm_server.chat import Chat, Decoder
from llm_server.engine import Engine, Sequence
from llm_server.metrics import Metrics
from server_common import web
from server_common.web import Refusal


def _to_sequence(query: protocol.Query, chat: Chat, context: int) -> Sequence:
    try:
        prompt = chat.encode(query.messages)
    except jinja2.TemplateError as error:
        raise Refusal(
            400, "invalid_value", f"The model refuses these messages: {error}", "messages"
        ) from None
    if not prompt:
        raise Refusal(400, "invalid_value", "These messages make an empty prompt.", "messages")
    max_tokens = query.max_tokens or max(context - len(prompt), 1)
    if len(prompt) + max_tokens > context:
        message = (
            f"The messages have {len(prompt)} tokens and the answer may have {max_tokens}, but this server's "
            f"context is {context} tokens."
        )
        raise Refusal(400, "context_length_exceeded", message, "messages")
    chance = random.Random(None if query.seed is None else query.seed % 2**64)  # it ignores a sign
    return Sequence(
        prompt, max_tokens, query.temperature, query.top_p, chance, chat.stop_tokens, query.penalties
    )


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


class _Completion:
    """The response to one request. Its sequence is in the engine for just as long as this is being sent."""

    def __init__(self, service: "_Service", query: protocol.Query, sequence: Sequence) -> None:
        self.service, self.query, self.sequence = service, query, sequence
        self.reply = protocol.Reply(service.chat.name, len(sequence.prompt))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect), self._counted(), self.service.engine.generating(self.sequence):
            if self.query.stream:
                headers = {"Cache-Control": "no-cache"}
                events = StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
                await web.while_connected(request, events.stream_response(send))
                return
            text = await web.while_connected(request, self._whole_text())
            await JSONResponse(self.reply.whole(text))(scope, receive, send)

    @contextmanager
    def _counted(self) -> Iterator[None]:
        outcome = "failed"
        try:
            yield
        except ClientDisconnect:
            outcome = "cancelled"
            raise
        except rt.OverloadedError:
            outcome = "rejected"
            raise
        finally:
            self.service.metrics.requests.labels(self.reply.finish_reason or outcome).inc()

    async def _pieces(self) -> AsyncIterator[str]:
        reply, metrics, latest = self.reply, self.service.metrics, time.perf_counter()
        decoder, ended = Decoder(self.service.chat.tokenizer, self.query.stops), False
        async for token in self.sequence:
            earlier, latest = latest, time.perf_counter()
            (metrics.next_token if reply.tokens else metrics.first_token).observe(latest - earlier)
            reply.tokens += 1
            ended = token in self.sequence.stop_tokens
            if not ended:
                yield decoder.add(token)
            if decoder.stopped:
                break
        yield decoder.finish()
        reply.finish_reason = "stop" if ended or decoder.stopped else "length"

    async def _whole_text(self) -> str:
        return "".join([piece async for piece in self._pieces()])

    async def _events(self) -> AsyncIterator[str]:
        yield _event(self.reply.chunk(role="assistant", content=""))
        try:
            async for piece in self._pieces():
                if piece:
                    yield _event(self.reply.chunk(content=piece))
        except rt.Error as error:  # the status has been sent
            yield _event(Refusal.of(error).body())
            return
        usage = _event(self.reply.usage_chunk()) if self.query.include_usage else ""
        yield f"{_event(self.reply.chunk())}{usage}data: [DONE]\n\n"


class _Service:
    def __init__(self, engine: Engine, chat: Chat) -> None:
        self.engine, self.chat, self.metrics = engine, chat, Metrics(engine)

    async def complete(self, request: Request) -> _Completion:
        fields, size = await web.read_request(request, self.chat.name)
        query, context = protocol.parse(fields), self.engine.model.context
        return _Completion(
            self, query, await web.prepare(size, lambda: _to_sequence(query, self.chat, context))
        )

    async def report(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _run_engine(self) -> None:
        try:
            await self.engine.run()
        except Exception:
            logging.exception("The engine has stopped, and every request will get status 503.")

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(self._run_engine())
        yield
        task.cancel()


def create_app(engine: Engine, chat: Chat) -> Starlette:
    """An ASGI application that runs the engine for as long as the server does."""
    service = _Service(engine, chat)
    routes = [
        Route("/v1/chat/completions", service.complete, methods=["POST"]),
        Route("/metrics", service.report),
    ]
    return web.create_app(chat.name, routes, service.lifespan)
