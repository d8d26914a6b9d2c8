"""What GET /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from llm_server.engine import Engine

_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]
_COUNTS = {
    "steps": "Steps queued on the device.",
    "processed_tokens": "Tokens that went into those steps, from prompts and from answers.",
    "generated_tokens": "Tokens of answers.",
    "swaps": "Times that a sequence was swapped out to the host.",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "llm_requests", "Requests that have ended.", ["outcome"], registry=self.registry
        )
        options = {"buckets": _SECONDS, "registry": self.registry}
        self.first_token = Histogram(
            "llm_first_token_seconds", "From a request to its first token.", **options
        )
        self.next_token = Histogram("llm_next_token_seconds", "From one token to the next.", **options)

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        for name, meaning in _COUNTS.items():
            yield CounterMetricFamily(f"llm_{name}", meaning, engine.counts[name])
        swapped = sum(sequence.swapped is not None for sequence in engine.running)
        sequences = GaugeMetricFamily("llm_sequences", "Sequences in the engine.", labels=["state"])
        sequences.add_metric(["waiting"], len(engine.waiting))
        sequences.add_metric(["running"], len(engine.running) - swapped)
        sequences.add_metric(["swapped"], swapped)
        yield sequences
        yield GaugeMetricFamily("llm_cache_blocks", "Blocks of the KV cache.", len(engine.model.cache))
        yield GaugeMetricFamily("llm_cache_free_blocks", "Those that are free.", len(engine.free_blocks))
