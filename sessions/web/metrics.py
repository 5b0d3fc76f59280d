"""The Prometheus metrics of GET /metrics."""

from collections.abc import Callable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from sessions.engine.base import Engine
from sessions.records import Reply
from sessions.service import Service

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_RATES = (1, 2, 5, 10, 20, 50, 100, 200, 500)


class Metrics:
    """Counts requests, tokens and latencies."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"sessions_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"sessions_{name}", meaning, registry=registry, buckets=buckets)

        self._requests = counter("requests", "Requests answered.", "method", "route", "status")
        self._prompt = counter(
            "prompt_tokens", "Prompt tokens, by KV cache tier, or computed by prefill.", "source"
        )
        self._generated = counter("generated_tokens", "Tokens sampled.")
        self._drafted = counter("drafted_tokens", "Tokens drafted by speculative decoding.")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were accepted.")
        self._first_text = histogram(
            "first_text_seconds",
            "Time from joining the engine's queue to the first text.",
            _SECONDS,
        )
        self._rate = histogram("tokens_per_second", "The rate of each reply.", _RATES)
        for source in ("slot", "ram", "disk", "computed"):
            self._prompt.labels(source)

    def watch(self, service: Service) -> None:
        pool = service.pool

        def engines() -> list[Engine]:
            return [chat.engine for chat in pool.loaded_chat_models().values()]

        def waiting() -> int:
            for_a_load = sum(len(model.waiting) for model in pool.models)
            for_a_slot = sum(engine.waiting for engine in engines())
            return service.queue.waiting + for_a_load + for_a_slot

        def gauge(name: str, meaning: str, read: Callable[[], int]) -> None:
            Gauge(f"sessions_{name}", meaning, registry=self._registry).set_function(read)

        gauge(
            "generating",
            "Completions that hold a slot or run on the upstream.",
            lambda: sum(engine.generating for engine in engines()),
        )
        gauge(
            "waiting",
            "Completions that wait for their conversation, their model or a slot.",
            waiting,
        )
        gauge(
            "loaded_models",
            "Models that are loaded.",
            lambda: sum(model.state == "loaded" for model in pool.models),
        )

    def count_request(self, method: str, route: str, status: int) -> None:
        self._requests.labels(method, route, status).inc()

    def count_reply(self, reply: Reply) -> None:
        finished = reply.finished
        self._prompt.labels(finished.tier).inc(finished.cached_tokens)
        self._prompt.labels("computed").inc(reply.prompt_tokens - finished.cached_tokens)
        for each in reply.completions:
            self._generated.inc(each.tokens)
            self._drafted.inc(each.drafted)
            self._accepted.inc(each.accepted)
        self._rate.observe(finished.tokens_per_second)
        if finished.first_text_seconds is not None:
            self._first_text.observe(finished.first_text_seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
