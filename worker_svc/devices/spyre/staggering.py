"""Staggers work that takes much of the host's memory among a worker's ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog
import torch.distributed as dist

from worker_svc.settings import WorkerSettings

log = structlog.get_logger()


@contextmanager
def staggered(settings: WorkerSettings, rank: int, work: str) -> Iterator[None]:
    """Lets in --max-load-processes ranks at a time. None goes on until all have done the work."""
    ranks = settings.tensor_parallel_size
    if ranks == 1:
        yield
        return
    at_once = settings.max_load_processes or ranks
    for first in range(0, ranks, at_once):
        if first <= rank < first + at_once:
            log.info("rank_working", rank=rank, work=work)
            yield
        dist.barrier()
