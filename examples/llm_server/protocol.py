"""The JSON of OpenAI's chat completions API: checking a request, and writing its answer."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from server_common.web import SURROGATE, Refusal

MAX_STOPS, MAX_STOP_LENGTH = 4, 256
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Features that this server lacks, each with the values that do not ask for it.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}


@dataclass(frozen=True)
class Query:
    """A request that has passed the checks."""

    messages: list[tuple[str, str]]
    max_tokens: int | None
    temperature: float
    top_p: float
    penalties: tuple[float, float]
    seed: int | None
    stops: list[str]
    stream: bool
    include_usage: bool


def _invalid(param: str, flaw: str) -> Refusal:
    return Refusal(400, "invalid_value", f"{param} {flaw}.", param)


def _text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise _invalid(param, "must be a string")
    if SURROGATE.search(value):
        raise _invalid(param, "has half a surrogate pair")
    return value


def _message(message: object, param: str) -> tuple[str, str]:
    if not isinstance(message, dict):
        raise _invalid(param, "must be an object with a role and a content")
    role, content = _text(message.get("role"), f"{param}.role"), message.get("content")
    if role not in ROLES:
        raise _invalid(f"{param}.role", f"must be one of {', '.join(ROLES)}")
    if not isinstance(content, list):
        return ROLES[role], _text(content, f"{param}.content")
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise _invalid(f"{param}.content", "can have only parts of the type text")
    return ROLES[role], "\n".join(_text(part.get("text"), f"{param}.content.text") for part in content)


def _number(fields: dict[str, Any], name: str, default: Any, kind: type, low: int, high: int) -> Any:
    value = fields.get(name)
    if value is None:
        return default
    if type(value) not in (int, kind) or not low <= value <= high:
        raise _invalid(name, f"must be {'an integer' if kind is int else 'a number'} from {low} to {high}")
    return value


def _flag(fields: dict[str, Any], name: str) -> bool:
    if not isinstance(fields.get(name), bool | None):
        raise _invalid(name, "must be true or false")
    return bool(fields.get(name))


def _stops(given: object) -> list[str]:
    stops = [] if given is None else given if isinstance(given, list) else [given]
    if len(stops) > MAX_STOPS or not all(0 < len(_text(stop, "stop")) <= MAX_STOP_LENGTH for stop in stops):
        raise _invalid("stop", f"can be up to {MAX_STOPS} strings, of 1 to {MAX_STOP_LENGTH} characters")
    return stops


def parse(fields: dict[str, Any]) -> Query:
    """Checks a request's fields."""
    messages, options = fields.get("messages"), fields.get("stream_options") or {}
    if not isinstance(messages, list) or not messages:
        raise _invalid("messages", "must be a list of at least one message")
    if not isinstance(options, dict):
        raise _invalid("stream_options", "must be an object")
    for name, harmless in UNSUPPORTED.items():
        if fields.get(name) not in (None, *harmless):
            raise Refusal(400, "unsupported_parameter", f"This server does not support {name}.", name)
    max_tokens = _number(fields, "max_tokens", None, int, 1, 2**31)
    presence, frequency = (
        _number(fields, f"{name}_penalty", 0, float, -2, 2) for name in ("presence", "frequency")
    )
    return Query(
        [_message(message, f"messages[{index}]") for index, message in enumerate(messages)],
        _number(fields, "max_completion_tokens", max_tokens, int, 1, 2**31),
        _number(fields, "temperature", 1, float, 0, 2),
        _number(fields, "top_p", 1, float, 0, 1),
        (presence, frequency),
        _number(fields, "seed", None, int, -(2**63), 2**64),
        _stops(fields.get("stop")),
        _flag(fields, "stream"),
        _flag(options, "include_usage"),
    )


class Reply:
    """Writes one request's answer, whole or in chunks."""

    def __init__(self, model: str, prompt_tokens: int) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._prompt_tokens = prompt_tokens
        self.tokens = 0
        self.finish_reason: str | None = None

    def _usage(self) -> dict[str, int]:
        total = self._prompt_tokens + self.tokens
        return {"prompt_tokens": self._prompt_tokens, "completion_tokens": self.tokens, "total_tokens": total}

    def whole(self, text: str) -> dict[str, Any]:
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self.finish_reason}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": self._usage()}

    def chunk(self, **delta: str) -> dict[str, Any]:
        """With no `delta`, the one that gives the reason for finishing."""
        reason = None if delta else self.finish_reason
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def usage_chunk(self) -> dict[str, Any]:
        return {**self._head, "object": "chat.completion.chunk", "choices": [], "usage": self._usage()}
