"""Continuous batching: which tokens go into each step, and which blocks of the cache each sequence has.

All work goes to one stream. So a block or a slot can be handed on at once, even if a step that uses it is
still queued: whatever its next owner queues comes after that step.
"""

import asyncio
import random
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import rtcore as rt
from llm_server.model import SAMPLE, TOKEN, Llama, blocks_for

LAST_SAMPLED = -1


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer. Together they must fit the model's context."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    chance: random.Random = field(default_factory=random.Random)
    stop_tokens: Collection[int] = ()
    penalties: tuple[float, float] = (0, 0)  # for presence and for frequency

    # The engine's
    answer: list[int] = field(default_factory=list)
    updates: asyncio.Queue[int | Exception | None] = field(default_factory=asyncio.Queue)
    queued: int = 0  # how many of its tokens have gone into steps
    slot: int = 0
    blocks: list[int] = field(default_factory=list)
    swapped: rt.Buffer | None = None  # its blocks' contents, while they are on the host

    async def __aiter__(self) -> AsyncIterator[int]:
        """The answer's tokens as they come. A stop token is the last."""
        while (update := await self.updates.get()) is not None:
            if isinstance(update, Exception):
                raise update
            yield update


class Engine:
    """Generates for many sequences at once, in steps of up to `step_tokens`, while a task awaits `run`."""

    def __init__(self, model: Llama, *, step_tokens: int, max_queue: int) -> None:
        if step_tokens < model.slots:
            raise ValueError(f"a step must have room for a token of each of {model.slots} sequences")
        self.model, self.step_tokens, self.max_queue = model, step_tokens, max_queue
        self.stream = model.device.stream()
        self.runner = rt.GraphRunner(
            self.stream,
            model.forward,
            inputs={"tokens": TOKEN, "tables": model.table, "samples": SAMPLE},
            outputs={"chosen": rt.Row((), "int32")},
            buckets=[size for size in (1, 4, 8, 32, 128, 512) if size < step_tokens] + [step_tokens],
        )
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self.free_blocks, self.free_slots = list(range(len(model.cache))), list(range(model.slots))
        self.counts: Counter[str] = Counter()
        self.failure: Exception | None = None
        self._arrival = asyncio.Event()

    @contextmanager
    def generating(self, sequence: Sequence) -> Iterator[None]:
        """The sequence runs until its answer is complete, or the block is left."""
        if not 0 < len(sequence.prompt) < len(sequence.prompt) + sequence.max_tokens <= self.model.context:
            raise ValueError(f"a prompt and its answer must have up to {self.model.context} tokens")
        if self.failure is not None:
            raise rt.Error(f"The engine has stopped: {self.failure}")
        self.waiting.append(sequence)
        try:
            self._admit()
            if len(self.waiting) > self.max_queue:
                raise rt.OverloadedError(f"{self.max_queue} requests are waiting already.")
            self._arrival.set()
            yield
        finally:
            self._remove(sequence)

    async def run(self) -> None:
        """Queues each step before it reads the one before, so that the device never waits for the host."""
        previous = None
        try:
            while True:
                self._arrival.clear()
                current = self._queue_step()
                if previous is not None:
                    await self._deliver(*previous)
                elif current is None:
                    await self._arrival.wait()
                previous = current
                await asyncio.sleep(0)  # clients get their turn even if every step is done already
        except Exception as error:
            self.failure = error
            for sequence in (*self.running, *self.waiting):
                sequence.updates.put_nowait(rt.Error(f"The engine has stopped: {error}"))
            raise

    def _queue_step(self) -> tuple[Awaitable[Any], list[Sequence]] | None:
        """Each sequence gets one token, and prompts share what is left. Returns the step, and who samples."""
        self._admit()
        tokens: list[tuple[int, int, int]] = []
        tables = np.zeros((self.step_tokens, *self.model.table.shape), "int32")
        samples, sampling, spare = [], [], self.step_tokens - len(self.running)
        for sequence in self.running:
            start, prompt = sequence.queued, sequence.prompt
            ids = prompt[start : start + 1 + spare] or [LAST_SAMPLED]
            end = start + len(ids)
            if end == len(prompt) + sequence.max_tokens or not self._reserve(sequence, end):
                continue
            tables[len(tokens) : len(tokens) + len(ids), : len(sequence.blocks)] = sequence.blocks
            tokens += [(id_, position, sequence.slot) for position, id_ in enumerate(ids, start)]
            sequence.queued, spare = end, spare - len(ids) + 1
            if end >= len(prompt):
                settings = sequence.temperature, sequence.top_p, *sequence.penalties
                samples.append((len(tokens) - 1, *settings, sequence.chance.random(), end - len(prompt)))
                sampling.append(sequence)
        if not tokens:
            return None
        samples += [SAMPLE.pad.item()] * (len(tokens) - len(samples))
        self.counts.update(steps=1, processed_tokens=len(tokens))
        step = self.runner.submit(
            tokens=np.array(tokens, TOKEN.dtype),
            tables=tables[: len(tokens)],
            samples=np.array(samples, SAMPLE.dtype),
        )
        return step, sampling

    async def _deliver(self, step: Awaitable[Any], sampling: list[Sequence]) -> None:
        for sequence, token in zip(sampling, (await step)["chosen"].tolist(), strict=False):
            if sequence not in self.running:  # it ended after this step was queued
                continue
            sequence.answer.append(token)
            sequence.updates.put_nowait(token)
            self.counts["generated_tokens"] += 1
            if token in sequence.stop_tokens or len(sequence.answer) == sequence.max_tokens:
                self._remove(sequence)

    def _admit(self) -> None:
        """Starts waiting sequences in order, while their prompts fit and nobody is swapped out."""
        while self.waiting and self.free_slots and all(each.swapped is None for each in self.running):
            if blocks_for(len(self.waiting[0].prompt)) > len(self.free_blocks):
                return
            self.running.append(sequence := self.waiting.popleft())
            sequence.slot = self.free_slots.pop()
            self._reserve(sequence, len(sequence.prompt))

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gets blocks for that many tokens, from younger sequences if need be. So the oldest always can."""
        needed = blocks_for(max(tokens, len(sequence.prompt))) - len(sequence.blocks)
        if needed > len(self.free_blocks):
            younger = [each for each in self.running[self.running.index(sequence) + 1 :] if each.blocks]
            if needed > len(self.free_blocks) + sum(len(each.blocks) for each in younger):
                return False
            while needed > len(self.free_blocks):
                self._swap_out(younger.pop())
        sequence.blocks += [self.free_blocks.pop() for _ in range(needed)]
        if sequence.swapped is not None:
            count = len(sequence.swapped)
            self.stream.copy_rows(self.model.cache, sequence.blocks[:count], sequence.swapped, range(count))
            sequence.swapped = None
        return True

    def _swap_out(self, sequence: Sequence) -> None:
        cache, count = self.model.cache, len(sequence.blocks)
        sequence.swapped = self.model.device.pinned((count, *cache.shape[1:]), cache.dtype)
        self.stream.copy_rows(sequence.swapped, range(count), cache, sequence.blocks)
        self.free_blocks += sequence.blocks
        sequence.blocks = []
        self.counts["swaps"] += 1

    def _remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.free_slots.append(sequence.slot)
            self.free_blocks += sequence.blocks
            sequence.blocks, sequence.swapped = [], None
            sequence.updates.put_nowait(None)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
