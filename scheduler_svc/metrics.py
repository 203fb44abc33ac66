"""The scheduler's Prometheus metrics. Gauges and counters are read off the core when scraped, so steps pay nothing."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from scheduler_svc.core.replica import Replica
from scheduler_svc.core.scheduler import Scheduler
from steeple.v1.inference_pb2 import Timings

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
DURATIONS = [field.name for field in Timings.DESCRIPTOR.fields if field.name.endswith("_seconds")]
FIRST_TOKEN = "time_to_first_token_seconds"
# Name, help, and how to read it. A name that ends in _total is a counter.
PER_WORKER: list[tuple[str, str, Callable[[Replica], int]]] = [
    ("running_requests", "Requests prefilling or decoding.", lambda r: r.num_requests - r.num_paused),
    ("paused_requests", "Requests that sat out the last decode.", lambda r: r.num_paused),
    ("kv_used_blocks", "KV blocks that requests hold.", lambda r: r.pool.num_used),
    ("kv_total_blocks", "KV blocks that requests can hold.", lambda r: r.pool.num_usable),
    ("steps_total", "Steps run.", lambda r: r.totals.num_steps),
    ("prompt_tokens_total", "Prompt tokens admitted.", lambda r: r.totals.prompt_tokens),
    ("cached_tokens_total", "Prompt tokens that the prefix cache saved.", lambda r: r.totals.cached_tokens),
    ("generated_tokens_total", "Tokens generated.", lambda r: r.totals.generated_tokens),
    ("draft_tokens_total", "Draft tokens checked.", lambda r: r.totals.draft_tokens),
    ("accepted_tokens_total", "Draft tokens that proved right.", lambda r: r.totals.accepted_tokens),
    ("preemptions_total", "Requests preempted.", lambda r: r.totals.num_preemptions),
    ("migrations_total", "Requests taken over from a lost worker.", lambda r: r.totals.num_migrations),
]


class Metrics:
    def __init__(self, registry: CollectorRegistry, core: Scheduler, dropped_records: Callable[[], int]) -> None:
        self._core, self._dropped_records = core, dropped_records
        self._finished = Counter("steeple_requests", "Requests ended.", ["finish_reason"], registry=registry)
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(reason)
        self._histograms = {
            name: Histogram(f"steeple_{name}", "From the timing record.", buckets=BUCKETS, registry=registry)
            for name in (*DURATIONS, FIRST_TOKEN)
        }
        registry.register(self)  # type: ignore[arg-type, unused-ignore]

    def observe(self, record: dict[str, Any]) -> None:
        self._finished.labels(record["finish_reason"]).inc()
        for name in DURATIONS:
            if record[name] is not None:
                self._histograms[name].observe(record[name])
        if record["num_generation_tokens"]:
            phases = "gateway_time_seconds", "queued_time_seconds", "prefill_time_seconds"
            self._histograms[FIRST_TOKEN].observe(sum(record[name] for name in phases))

    def collect(self) -> Iterator[Metric]:
        """Runs on the scraper's thread, so it copies what it iterates over."""
        replicas, waiting = list(self._core.replicas.values()), self._core.waiting
        yield GaugeMetricFamily("steeple_waiting_requests", "Requests that no worker has yet.", len(waiting))
        yield GaugeMetricFamily("steeple_waiting_tokens", "Their tokens.", waiting.num_tokens)
        yield GaugeMetricFamily("steeple_workers", "Attached workers.", len(replicas))
        yield CounterMetricFamily(
            "steeple_dropped_records", "Records that the disk did not take.", self._dropped_records()
        )
        for name, description, read in PER_WORKER:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"steeple_{name}", description, labels=["worker"])
            for replica in replicas:
                family.add_metric([replica.id], read(replica))
            yield family
