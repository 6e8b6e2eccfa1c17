"""Prometheus metrics."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.request import Observer

# From a small model's token on a GPU to a paged model's long prefill.
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics(Observer, Collector):
    def __init__(self, describe: Callable[[], dict[str, Any]]) -> None:
        """`describe` gives `ready`, and once there is an engine, its description and its `adapters`."""
        self._describe, self.registry = describe, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tierserve_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"tierserve_{name}_seconds", meaning, labels, registry=self.registry, buckets=_SECONDS)

        self._requests = counter("http_requests", "HTTP requests that have ended", "route", "status")
        self._broken_streams = counter("stream_errors", "Streams that ended in an error event")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts, cached ones included")
        self._cached_tokens = counter("cached_prompt_tokens", "Prompt tokens found in the prefix cache")
        self._generated_tokens = counter("generated_tokens", "Tokens generated")
        self._duration = histogram("http_request", "From a request's arrival to its last byte", "route")
        self._queue_time = histogram("queue", "From a sequence's acceptance to its first step")
        self._first_token = histogram("time_to_first_token", "From a sequence's acceptance to its first token")
        self._per_token = histogram("time_per_token", "Between one sequence's tokens, observed at each step")

    def answered(self, route: str, status: int, seconds: float, *, failed_midway: bool) -> None:
        self._requests.labels(route, status).inc()
        self._duration.labels(route).observe(seconds)
        self._broken_streams.inc(failed_midway)

    def began(self, prompt_tokens: int, cached_tokens: int, queue_seconds: float, first_token_seconds: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._cached_tokens.inc(cached_tokens)
        self._queue_time.observe(queue_seconds)
        self._first_token.observe(first_token_seconds)

    def generated(self, tokens: int, seconds: float | None) -> None:
        self._generated_tokens.inc(tokens)
        if tokens and seconds is not None:
            self._per_token.observe(seconds / tokens)

    def collect(self) -> Iterator[Metric]:
        """What the engine counts for itself, read at each scrape."""
        facts = self._describe()
        yield GaugeMetricFamily("tierserve_ready", "1 while requests are accepted", facts["ready"])
        if "memory" in facts:
            yield from _load(facts)
            yield from _memory(facts["memory"], facts["placement"])
            drafts = facts["drafts"] or {"guessed": 0, "accepted": 0}
            for name, meaning, value in (
                ("draft_tokens", "Tokens guessed by speculation", drafts["guessed"]),
                ("accepted_draft_tokens", "Guessed tokens that were right", drafts["accepted"]),
                ("preemptions", "Sequences that gave up their KV cache to older ones", facts["preemptions"]),
                ("paged_bytes", "Bytes of weights read from disk for steps", facts["memory"]["bytes_read"]),
                (
                    "uploaded_bytes",
                    "Bytes of weights sent to a GPU for steps",
                    facts["memory"].get("bytes_uploaded", 0),
                ),
            ):
                yield CounterMetricFamily(f"tierserve_{name}", meaning, value)


def _load(facts: dict[str, Any]) -> Iterator[Metric]:
    """Also under vLLM's and TGI's names, which gateways and autoscalers look for."""
    blocks, adapters = facts["kv_blocks"], facts["adapters"]
    for names, meaning, value in (
        (
            ("tierserve_sequences_waiting", "vllm:num_requests_waiting", "tgi_queue_size"),
            "Sequences accepted but not in the latest step",
            facts["waiting"],
        ),
        (
            ("tierserve_sequences_running", "vllm:num_requests_running", "tgi_batch_current_size"),
            "Sequences in the latest step",
            facts["running"],
        ),
        (
            ("tierserve_kv_usage_ratio", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
            "Share of the KV cache's limit that requests hold, from 0 to 1",
            min(1, blocks["used"] / max(blocks["limit"], 1)),
        ),
    ):
        yield from (GaugeMetricFamily(name, meaning, value) for name in names)
    sizes = {"block_size": blocks["tokens_each"], "num_gpu_blocks": blocks["limit"]}
    yield _labelled("vllm:cache_config_info", "The KV cache's blocks", sizes, 1)
    # Every adapter is always loaded. The value is a time, by which a gateway picks the latest.
    loaded = {"max_lora": len(adapters), "running_lora_adapters": ",".join(adapters), "waiting_lora_adapters": ""}
    yield _labelled("vllm:lora_requests_info", "Adapters that are ready", loaded, time.time())


def _memory(memory: dict[str, Any], placement: dict[str, int]) -> Iterator[Metric]:
    weights = GaugeMetricFamily("tierserve_weight_bytes", "Where the weights are now", labels=["place"])
    for place, size in placement.items():
        weights.add_metric([place], size)
    yield weights
    for name, meaning in {"used": "held by requests", "cached": "kept for later prompts", "limit": "at most"}.items():
        yield GaugeMetricFamily(f"tierserve_kv_{name}_bytes", f"KV cache {meaning}", memory[f"kv_{name}_bytes"])


def _labelled(name: str, meaning: str, labels: dict[str, Any], value: float) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=list(labels))
    gauge.add_metric([str(label) for label in labels.values()], value)
    return gauge
