from dataclasses import dataclass
from math import inf
from pathlib import Path

from scheduler_svc.core.config import Config
from steeple.common.settings import ServiceSettings, flag, port_flag, upstream_names

BURST_MS = 40
LONG_BURST_MS = 150
LONG_STEP_SECONDS = 0.15


@dataclass(frozen=True)
class SchedulerSettings(ServiceSettings):
    port: int = port_flag(50052, "gRPC port for gateways and workers.")
    enable_prefix_caching: bool = flag(True, "Prefix caching: reuse the KV blocks of shared prefixes.")
    long_prefill_token_threshold: int = flag(0, "Chunked prefill's cap on one request's tokens. 0 is off.", minimum=0)
    target_itl_ms: float | None = flag(
        None,
        "Longest inter-token latency that prefills may cause. 0 is off. [default: about 10 decode steps]",
        minimum=0,
    )
    max_burst_ms: float | None = flag(
        None,
        "Longest decoding before tokens are sent, within --target-itl-ms. "
        f"[default: {BURST_MS}, or up to {LONG_BURST_MS} for slow steps]",
        minimum=0,
        maximum=10_000,
    )
    interleave: bool = flag(
        True, "On Spyre, decode between prefill chunks.", aliases=upstream_names("CP_INTERLEAVE_STEPS")
    )
    perf_log_dir: Path | None = flag(None, "Folder for request_metrics.jsonl, each request's timings.")
    step_trace: Path | None = flag(None, "File of every step, for Perfetto.")
    max_waiting_requests: int = flag(Config.max_waiting_requests, "Most requests in each model's queue.", minimum=1)
    max_waiting_tokens: int = flag(Config.max_waiting_tokens, "Most prompt tokens in each model's queue.", minimum=1)
    max_waiting_image_bytes: int = flag(
        Config.max_waiting_image_bytes, "Most bytes of images that each model's unfinished requests have.", minimum=1
    )
    worker_timeout: float = flag(Config.worker_timeout, "Seconds to wait for a worker to exist.", minimum=0)
    step_timeout: float = flag(30.0, "Seconds beyond 10 expected steps until a worker counts as hung.", minimum=0.1)

    def core_config(self) -> Config:
        return Config(
            prefix_caching=self.enable_prefix_caching,
            interleave=self.interleave,
            long_prefill_token_threshold=self.long_prefill_token_threshold,
            target_itl_seconds=None if self.target_itl_ms is None else self.target_itl_ms / 1000,
            long_step_seconds=LONG_STEP_SECONDS,
            burst_seconds=self._burst_seconds(BURST_MS),
            long_burst_seconds=self._burst_seconds(LONG_BURST_MS),
            max_waiting_requests=self.max_waiting_requests,
            max_waiting_tokens=self.max_waiting_tokens,
            max_waiting_image_bytes=self.max_waiting_image_bytes,
            worker_timeout=self.worker_timeout,
        )

    def _burst_seconds(self, default_ms: float) -> float:
        asked_ms = default_ms if self.max_burst_ms is None else self.max_burst_ms
        return min(asked_ms, self.target_itl_ms or inf) / 1000
