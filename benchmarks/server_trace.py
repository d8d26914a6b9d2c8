"""A seeded, made-up sequence of allocations in the manner of a language-model server.

Weights last for good. Each request has a cache that is replaced by a larger one as its text grows, and a
few small tables. Activations last for part of one step. Some finished caches are kept for a while, as
shared prefixes are. The load rises and then falls, which leaves holes. Every buffer is movable.
"""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import rtcore as rt

HIDDEN = 2048
LAYERS = 4
CACHE_BYTES_PER_TOKEN = 24 << 10
CACHE_GROWTH_TOKENS = 64
KEPT_PREFIXES = 24
STEPS = 1500


def forward(stream: rt.Stream, rows: int) -> rt.Buffer:
    """Allocates and frees as transformer layers do, and returns the last one's output."""

    def written(width: int) -> rt.Buffer:
        buffer = stream.empty((rows, width), "float16", semantic="activations", movable=True)
        stream.fill(buffer, 0)
        return buffer

    state = written(HIDDEN)
    for _ in range(LAYERS):
        with written(3 * HIDDEN), written(HIDDEN):
            state = written(HIDDEN)
        with written(4 * HIDDEN):
            state = written(HIDDEN)
    return state


@dataclass
class Request:
    tokens: int
    final_tokens: int
    cache: rt.Buffer
    tables: list[rt.Buffer]


class Server:
    def __init__(self, stream: rt.Stream, seed: int) -> None:
        self.stream, self.random = stream, random.Random(seed)
        widths = (1, HIDDEN, 3 * HIDDEN, 4 * HIDDEN, 4 * HIDDEN) * LAYERS
        self.weights = [self.allocate(2 * HIDDEN * width) for width in widths]
        self.requests: list[Request] = []
        self.prefixes: deque[rt.Buffer] = deque(maxlen=KEPT_PREFIXES)

    def allocate(self, nbytes: int) -> rt.Buffer:
        return self.stream.empty(nbytes, movable=True)

    def cache_for(self, tokens: int) -> rt.Buffer:
        return self.allocate((tokens + CACHE_GROWTH_TOKENS) * CACHE_BYTES_PER_TOKEN)

    def admit(self) -> int:
        prompt = min(8192, 1 + int(self.random.lognormvariate(5.5, 1.1)))
        answer = 1 + int(self.random.expovariate(1 / 200))
        tables = [self.allocate(self.random.randrange(64, 1 << bits)) for bits in (10, 14, 18)]
        self.requests.append(Request(prompt, prompt + answer, self.cache_for(prompt), tables))
        return prompt

    def used_bytes(self) -> int:
        held = [buffer for request in self.requests for buffer in (request.cache, *request.tables)]
        return sum(buffer.nbytes for buffer in (*self.weights, *self.prefixes, *held))

    def run(self) -> Iterator[int]:
        """Gives the most bytes in use during each step."""
        for step in range(STEPS):
            arrival_rate = 0.9 if STEPS // 4 < step < STEPS * 2 // 3 else 0.2
            rows = len(self.requests) + (self.admit() if self.random.random() < arrival_rate else 0)
            forward(self.stream, rows)
            yield self.used_bytes() + 2 * rows * 6 * HIDDEN
            for request in self.requests:
                request.tokens += 1
                if request.tokens * CACHE_BYTES_PER_TOKEN > request.cache.nbytes:
                    request.cache = self.cache_for(request.tokens)
                if request.tokens == request.final_tokens and self.random.random() < 0.2:
                    self.prefixes.append(request.cache)
            self.requests = [request for request in self.requests if request.tokens < request.final_tokens]
