from dataclasses import dataclass
from math import inf
from pathlib import Path

from scheduler_svc.core.config import Config
from steeple.common.settings import ServiceSettings, flag, port_flag, upstream_names


@dataclass(frozen=True)
class SchedulerSettings(ServiceSettings):
    port: int = port_flag(50052, "gRPC port for gateways and workers.")
    enable_prefix_caching: bool = flag(True, "Reuse the KV blocks of prompts that start alike.")
    long_prefill_token_threshold: int = flag(0, "Most prompt tokens for one request in a step. 0 is off.", minimum=0)
    target_itl_ms: float | None = flag(
        None,
        "Longest pause that prefills may cause in running streams. 0 is off. [default: 10 decode steps]",
        minimum=0,
    )
    max_burst_ms: float = flag(
        40.0, "How long a worker may decode before it sends the tokens. 0 sends each step's.", minimum=0, maximum=10_000
    )
    interleave: bool = flag(
        True, "On Spyre, put a decode step between two prefill chunks.", aliases=upstream_names("CP_INTERLEAVE_STEPS")
    )
    perf_log_dir: Path | None = flag(None, "Folder in which to append each request's timings to request_metrics.jsonl.")
    step_trace: Path | None = flag(None, "File in which to record every step, for Perfetto.")
    max_waiting_requests: int = flag(Config.max_waiting_requests, "Most requests in each model's queue.", minimum=1)
    max_waiting_tokens: int = flag(Config.max_waiting_tokens, "Most prompt tokens in each model's queue.", minimum=1)
    worker_timeout: float = flag(
        Config.worker_timeout, "Seconds that a request waits for a worker to exist.", minimum=0
    )
    step_timeout: float = flag(
        30.0, "Seconds beyond 10 times a step's expected time after which its worker counts as hung.", minimum=0.1
    )

    def core_config(self) -> Config:
        return Config(
            prefix_caching=self.enable_prefix_caching,
            interleave=self.interleave,
            long_prefill_token_threshold=self.long_prefill_token_threshold,
            target_itl_seconds=None if self.target_itl_ms is None else self.target_itl_ms / 1000,
            burst_seconds=min(self.max_burst_ms, self.target_itl_ms or inf) / 1000,
            max_waiting_requests=self.max_waiting_requests,
            max_waiting_tokens=self.max_waiting_tokens,
            worker_timeout=self.worker_timeout,
        )
