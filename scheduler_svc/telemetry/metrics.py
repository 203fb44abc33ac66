"""The scheduler's Prometheus metrics. Gauges and counters are read off the cores when scraped, so steps pay nothing."""

import collections
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from scheduler_svc.core.base_scheduler import AnyScheduler
from scheduler_svc.core.replicas.base import AnyReplica
from steeple.v1.inference_pb2 import Timings

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
DURATIONS = [field.name for field in Timings.DESCRIPTOR.fields if field.name.endswith("_seconds")]
TTFT = "time_to_first_token_seconds"
TTFT_PHASES = "gateway_time", "queued_time", "restore", "image_encode", "prefill_time"
# Name, help, and how to read it. A name that ends in _total is a counter.
PER_MODEL: list[tuple[str, str, Callable[[AnyScheduler], int]]] = [
    ("waiting_requests", "Requests that no worker has yet.", lambda core: len(core.waiting)),
    ("waiting_tokens", "Their tokens.", lambda core: core.waiting.num_tokens),
    ("waiting_image_bytes", "The image files of unfinished requests.", lambda core: core.image_files.num_bytes),
    ("workers", "Attached workers.", lambda core: len(core.replicas)),
]
PER_WORKER: list[tuple[str, str, Callable[[AnyReplica], int]]] = [
    ("running_requests", "Requests prefilling or decoding.", lambda r: r.num_requests - r.num_paused),
    ("paused_requests", "Requests that sat out the last decode.", lambda r: r.num_paused),
    ("kv_used_blocks", "KV blocks that requests hold.", lambda r: r.cache.usage.used_blocks),
    ("kv_total_blocks", "KV blocks that requests can hold.", lambda r: r.cache.usage.total_blocks),
    ("kv_used_window_blocks", "Window pool blocks that requests hold.", lambda r: r.cache.usage.used_window_blocks),
    ("kv_total_window_blocks", "Blocks in the window pool.", lambda r: r.cache.usage.total_window_blocks),
    ("kv_used_snapshots", "State snapshots that requests hold.", lambda r: r.cache.usage.used_snapshots),
    ("kv_total_snapshots", "State snapshots in the pool.", lambda r: r.cache.usage.total_snapshots),
    ("pending_images", "Images that have yet to be encoded.", lambda r: len(r.images.pending)),
    ("image_cache_used_tokens", "Tokens of the images that requests hold.", lambda r: r.images.num_held_tokens),
    ("image_cache_total_tokens", "Tokens that the image cache has room for.", lambda r: r.images.capacity),
    ("encoded_images_total", "Images encoded.", lambda r: r.images.num_encoded),
    ("steps_total", "Steps run.", lambda r: r.totals.num_steps),
    ("prompt_tokens_total", "Prompt tokens admitted.", lambda r: r.totals.prompt_tokens),
    ("cached_tokens_total", "Prompt tokens that the prefix cache saved.", lambda r: r.totals.cached_tokens),
    ("generated_tokens_total", "Tokens generated.", lambda r: r.totals.generated_tokens),
    ("draft_tokens_total", "Draft tokens checked.", lambda r: r.totals.draft_tokens),
    ("accepted_tokens_total", "Draft tokens that proved right.", lambda r: r.totals.accepted_tokens),
    ("preemptions_total", "Requests preempted.", lambda r: r.totals.num_preemptions),
    ("migrations_total", "Requests taken over from a lost worker.", lambda r: r.totals.num_migrations),
    ("restored_tokens_total", "Tokens loaded from the KV store.", lambda r: r.totals.restored_tokens),
    ("handoffs_total", "Requests handed to decode workers.", lambda r: r.totals.num_handoffs),
    ("store_writes_total", "Blocks and snapshots written to the KV store.", lambda r: r.totals.store_writes),
    ("dropped_store_writes_total", "Those that were reused first.", lambda r: r.totals.dropped_store_writes),
    ("store_errors_total", "The KV store's failures, delays and damaged entries.", lambda r: r.totals.store_errors),
]
# Name, help, and its field of the timing record. Those of a prompt count only with its first choice.
PER_TENANT_PROMPT = [
    ("prompt_tokens", "Prompt tokens, computed or cached.", "num_prefilled_tokens"),
    ("cached_tokens", "Those that the prefix cache saved.", "num_cached_tokens"),
]
PER_TENANT_CHOICE = [
    ("generated_tokens", "Tokens generated.", "num_generation_tokens"),
    ("worker_seconds", "Its part of the workers' steps.", "worker_time_seconds"),
]


class Metrics:
    def __init__(self, registry: CollectorRegistry, dropped_records: Callable[[], int]) -> None:
        self._models: dict[AnyScheduler, str] = {}
        self._dropped_records = dropped_records
        self._finished = Counter("steeple_requests", "Requests ended.", ["model", "finish_reason"], registry=registry)
        self._recomputed = Counter("steeple_recomputed_tokens", "Tokens computed again.", ["model"], registry=registry)
        self._histograms = {
            name: Histogram(f"steeple_{name}", "From the timing record.", ["model"], buckets=BUCKETS, registry=registry)
            for name in (*DURATIONS, TTFT)
        }
        counter = partial(Counter, labelnames=["tenant"], namespace="steeple_tenant", registry=registry)
        self._prompts = counter("requests", "Prompts ended.")
        self._refusals = counter("refusals", "Calls refused by the tenant's limits or a full queue.")
        self._per_prompt = {field: counter(name, text) for name, text, field in PER_TENANT_PROMPT}
        self._per_choice = {field: counter(name, text) for name, text, field in PER_TENANT_CHOICE}
        self._tenants: set[str] = set()
        registry.register(self)  # type: ignore[arg-type, unused-ignore]

    def watch(self, core: AnyScheduler, model: str) -> None:
        self._models[core] = model
        # A rate misses whatever a series counted before its first scrape, so each starts at 0.
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(model, reason)
        for metric in (self._recomputed, *self._histograms.values()):
            metric.labels(model)

    def forget(self, core: AnyScheduler) -> None:
        del self._models[core]

    def watch_tenant(self, tenant: str) -> None:
        if tenant not in self._tenants:
            self._tenants.add(tenant)
            for metric in (self._prompts, self._refusals, *self._per_prompt.values(), *self._per_choice.values()):
                metric.labels(tenant)

    def count_refusal(self, tenant: str) -> None:
        self.watch_tenant(tenant)
        self._refusals.labels(tenant).inc()

    def observe(self, record: dict[str, Any]) -> None:
        model = record["model"] or ""
        self._finished.labels(model, record["finish_reason"]).inc()
        for name in DURATIONS:
            if record[name] is not None:
                self._histograms[name].labels(model).observe(record[name])
        if record["num_generation_tokens"]:
            self._histograms[TTFT].labels(model).observe(sum(record[f"{name}_seconds"] or 0 for name in TTFT_PHASES))
        self._recomputed.labels(model).inc(record["num_recomputed_tokens"])
        tenant = record["tenant"] or ""
        usage = self._per_choice
        if not record["choice"]:
            self._prompts.labels(tenant).inc()
            usage = usage | self._per_prompt
        for field, counter in usage.items():
            counter.labels(tenant).inc(record[field])

    def collect(self) -> Iterator[Metric]:
        """Runs on the scraper's thread, so it copies what it iterates over."""
        cores = list(self._models.items())
        for name, description, read_core in PER_MODEL:
            gauge = GaugeMetricFamily(f"steeple_{name}", description, labels=["model"])
            # With no model, a series without a name says so: an alert on 0 workers must still fire.
            for model in sorted({model for _, model in cores}) or [""]:
                gauge.add_metric([model], sum(read_core(core) for core, its_model in cores if its_model == model))
            yield gauge
        yield CounterMetricFamily(
            "steeple_dropped_records", "Records that the disk did not take.", self._dropped_records()
        )
        for name, description, read in PER_WORKER:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"steeple_{name}", description, labels=["model", "worker"])
            for core, model in cores:
                for worker, replica in core.replicas.copy().items():
                    family.add_metric([model, worker], read(replica))
            yield family
        yield from self._tenant_gauges([core for core, _ in cores])

    def _tenant_gauges(self, cores: list[AnyScheduler]) -> Iterator[Metric]:
        running = collections.Counter[str]()
        waiting = collections.Counter[str]()
        for core in cores:
            requests = {request for replica in core.replicas.copy().values() for request in replica.requests}
            running.update(request.call.tenant.name for request in requests)
            waiting.update({name: share.num_waiting for name, share in core.waiting.shares.by_name.copy().items()})
        for name, counts in (("running", running), ("waiting", waiting)):
            gauge = GaugeMetricFamily(f"steeple_tenant_{name}_requests", f"Its {name} requests.", labels=["tenant"])
            for tenant in self._tenants.copy():
                gauge.add_metric([tenant], counts[tenant])
            yield gauge
