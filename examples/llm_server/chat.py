"""From messages to tokens, and from tokens back to text."""

import datetime
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Chat:
    """A model's name, tokenizer and chat template. `named` has the template's `bos_token` and its kin."""

    def __init__(
        self, name: str, tokenizer: Tokenizer, template: str, named: Mapping[str, Any], stop_tokens: set[int]
    ) -> None:
        self.name, self.tokenizer, self.stop_tokens = name, tokenizer, stop_tokens
        tokenizer.no_padding()
        tokenizer.no_truncation()
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }
        self._template = environment.from_string(template, {**named, **helpers})
        special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        self._special = re.compile(f"(?=({'|'.join(map(re.escape, special)) or '(?!)'})).", re.DOTALL)

    def encode(self, messages: Sequence[tuple[str, str]]) -> list[int]:
        """The prompt for these roles and contents, or a `jinja2.TemplateError` if the model refuses them.

        A special token's name in a message stays text: the prompt is cut inside it, and encoded in pieces.
        """
        cut = uuid.uuid4().hex
        marked = [
            {"role": role, "content": self._special.sub(rf"\g<0>{cut}", text)} for role, text in messages
        ]
        pieces = self._template.render(messages=marked, add_generation_prompt=True).split(cut)
        encodings = self.tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
        return [id_ for encoding in encodings for id_ in encoding.ids]


class Decoder:
    """Turns an answer into text token by token, and ends it before the first of the `stops`."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stops, self._stream = tokenizer, stops, DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._decoded = 0
        self._held = ""  # it may be the start of a stop

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._ids.append(token)
        return self._release(self._stream.step(self._tokenizer, token) or "")

    def finish(self) -> str:
        """The rest, with a replacement character for one that was left incomplete."""
        return (
            ""
            if self.stopped
            else self._release(self._tokenizer.decode(self._ids)[self._decoded :]) + self._held
        )

    def _release(self, new: str) -> str:
        text, self._decoded = self._held + new, self._decoded + len(new)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]
