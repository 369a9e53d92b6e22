"""The server's figures in Prometheus' format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorrt_llm._torch.engine import Engine

_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]
_GAUGES = {
    "num_requests_running": ("active_requests", "Requests that hold pages"),
    "num_requests_waiting": ("queued_requests", "Requests in the queue"),
    "kv_cache_max_blocks": ("pages", "Pages in the pool"),
    "kv_cache_used_blocks": ("used_pages", "Pages that running requests hold"),
    "kv_cache_reusable_blocks": ("reusable_pages", "Free pages that still hold a prefix"),
    "kv_cache_host_max_blocks": ("host_pages", "Pages in the host tier"),
    "kv_cache_host_used_blocks": ("used_host_pages", "Host pages that hold a prefix or a preempted sequence"),
    "kv_cache_utilization": ("utilization", "The share of the pool that running requests hold"),
    "kv_cache_hit_rate": ("hit_rate", "The share of all prompts' blocks that the cache already had"),
}
_COUNTERS = {
    "kv_cache_reused_blocks": ("reused_blocks", "Prompt blocks that the cache already had"),
    "kv_cache_missed_blocks": ("missed_blocks", "Prompt blocks that were computed"),
    "preemptions": ("preemptions", "Sequences that gave up their pages"),
}


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in table.items():
                yield family(f"trtllm_{name}", meaning, getattr(load, field))
        if transfers := self._engine.transfers:
            link = transfers.transceiver
            yield GaugeMetricFamily("trtllm_kv_transfer_blocks", "Pages kept for transfers", transfers.staged_pages)
            yield CounterMetricFamily("trtllm_kv_transfer_sent_bytes", "To other engines", link.bytes_sent)
            yield CounterMetricFamily("trtllm_kv_transfer_received_bytes", "From other engines", link.bytes_received)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"trtllm_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"trtllm_{name}", meaning, labels, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token")
        self.per_token = seconds("time_per_output_token", "A request's mean time between later tokens")
        self.latency = seconds("e2e_request_latency", "From a request's arrival to its end")
        self.requests = counter("requests", "Requests to generate, by how they ended", "outcome")
        for outcome in ("finished", "refused", "failed", "disconnected"):  # increase() misses a series' first sample.
            self.requests.labels(outcome)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests")
        self.generation_tokens = counter("generation_tokens", "Generated tokens of finished requests")

    def text(self) -> bytes:
        return generate_latest(self._registry)
