"""The ranks of one worker: how they agree while they start, and their collectives in torch.distributed."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from worker_svc.host.followers import LOOPBACK, Rendezvous
from worker_svc.models.spec import WHOLE, Shard

T = TypeVar("T")

# Ranks wait for each other this long, since loading and compiling are slow. A lost rank is noticed by other means.
TIMEOUT = timedelta(minutes=60)


class Group:
    """Every rank must make the same calls, in the same order. For a worker that is ALONE they cost nothing."""

    def __init__(self, shard: Shard = WHOLE, rendezvous: Rendezvous | None = None, process_group: Any = None) -> None:
        self.shard = shard
        self.process_group = process_group
        self._rendezvous = rendezvous
        # A process group of one rank still runs its collectives, so that a single GPU can check them.
        self._is_alone = shard == WHOLE and process_group is None

    def gather_objects(self, value: T) -> list[T]:
        """Each rank's, once all have come this far. Only while they start."""
        return self._rendezvous.gather_objects(value) if self._rendezvous else [value]

    def decide(self, choose: Callable[[], T]) -> T:
        """Rank 0 chooses for all, once all have come this far."""
        self.gather_objects(None)
        chosen: Any = self.gather_objects(None if self.shard.rank else choose())[0]
        return chosen  # type: ignore[no-any-return]

    def all_gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""
        if self._is_alone:
            return x[None]
        gathered = x.new_empty(self.shard.size, *x.shape)
        if x.numel():  # Into a list, since the call for one tensor has another name in each version of torch.
            dist.all_gather(list(gathered.unbind()), x.contiguous(), self.process_group)
        else:  # gloo would return at once, and rank 0 must not end a step while another still writes to its cache.
            self.all_gather(x.new_zeros(1))
        return gathered

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._is_alone:
            return x
        if x.is_cpu:  # In the order of the ranks. gloo's own all-reduce gives a row other bits in another batch.
            return reduce(Tensor.add, self.all_gather(x).unbind())
        x = x.contiguous()
        dist.all_reduce(x, group=self.process_group)
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """Every rank's, side by side."""
        return self.all_gather(x).transpose(0, 1).flatten(1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, num_ranks: int) -> None:
        """In place. Each of `num_ranks` neighbours has an equal part of every row, and the norm is of the whole row."""
        mean_squares = self.all_gather(x.float().square().mean(1, keepdim=True))
        mean_square = mean_squares[self.shard.neighbours(num_ranks)].mean(0)
        x.copy_(x * (mean_square + eps).rsqrt() * weight)


ALONE = Group()


def join_group(shard: Shard, rendezvous: Rendezvous, backend: str) -> Group:
    """All of it stays on the loopback interface. torch's own server would listen on every address."""
    rendezvous.gather_objects(None)  # This wait for the slowest rank heeds signals, and torch's would not.
    os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(rendezvous.port))
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ.setdefault(name, loopback)
    # NCCL would map a graph's buffers into its peers, and those of the trial pass are freed to make room for the pool.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    is_master = shard.rank == 0
    store = dist.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, rendezvous.port, shard.size, is_master, TIMEOUT, master_listen_fd=rendezvous.listener
    )
    # With a device, NCCL makes its communicator now. It connects an algorithm at its first use, before any capture.
    device = torch.device("cuda", 0) if backend == "nccl" else None
    dist.init_process_group(
        backend, timeout=TIMEOUT, world_size=shard.size, rank=shard.rank, store=store, device_id=device
    )
    return Group(shard, rendezvous, dist.group.WORLD)
