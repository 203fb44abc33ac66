"""Rank 0. To the rest of the worker, all the ranks are this one device."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import cast

import torch
from torch import Tensor

from steeple.common.blocks import Pool
from steeple.v1.scheduler_pb2 import TimedStep
from worker_svc.adapters.lora import LoraWeights
from worker_svc.adapters.sharding import AdapterShard
from worker_svc.devices import CacheView, QueuingDevice
from worker_svc.devices.cuda.gpu import share_gpus
from worker_svc.devices.pool import ImageDemand
from worker_svc.host.followers import Channel, Followers
from worker_svc.kv.memory import Bytes, DeviceMemory, Memory
from worker_svc.models.cached_checkpoint import AnyCheckpoint
from worker_svc.models.sharding import check_divides
from worker_svc.models.spec import Shard
from worker_svc.ranks.follower import Follower
from worker_svc.ranks.rank import RankDevice, open_rank
from worker_svc.settings import WorkerSettings
from worker_svc.step.adapter import Adapter
from worker_svc.step.batch import Batch
from worker_svc.step.pending import Pending


def open_leader(
    settings: WorkerSettings, checkpoint: AnyCheckpoint, draft: AnyCheckpoint | None, images: ImageDemand
) -> "Leader":
    size = settings.tensor_parallel_size
    check_divides(checkpoint.spec, size, bool(checkpoint.quantization))
    environments = share_gpus(size)[1:] if settings.device == "cuda" else [{}] * (size - 1)
    followers = Followers(
        partial(Follower, settings, images, torch.get_num_threads()), environments, settings.log_level
    )
    own = open_rank(settings, checkpoint, draft, images, 0, followers.rendezvous)
    shards = [AdapterShard(checkpoint.spec, Shard(rank, size)) for rank in range(size) if settings.serves_adapters]
    return (QueuingLeader if isinstance(own, QueuingDevice) else Leader)(own, followers, shards)


@dataclass(frozen=True, eq=False)
class _ShardedAdapter:
    fingerprint: str
    number: int  # By which the followers know their parts. The same weights may be loaded twice.
    own: Adapter


class Leader:
    def __init__(self, own: RankDevice, followers: Followers, adapter_shards: Sequence[AdapterShard]) -> None:
        self.limits = own.limits
        self.max_microbatch_tokens = own.max_microbatch_tokens
        self.precision = own.precision
        self._own = own
        self._followers = followers
        self._adapter_shards = adapter_shards
        self._adapter_numbers = count()
        # Any thread may drop the last reference to an adapter. The followers hear of it before the next batch.
        self._released: deque[int] = deque()

    def warm_up(self) -> list[TimedStep]:
        self._followers.send("warm_up")
        return self._own.warm_up()

    def forward(self, batch: Batch) -> Tensor:
        adapters = cast(tuple[_ShardedAdapter | None, ...], batch.adapters or ())
        relayed = _for_followers(batch)  # It may wait for the GPU, and meanwhile an idle follower has not hung.
        with self._followers.stepping():
            while self._released:
                self._followers.send("release_adapter", self._released.popleft())
            self._followers.send("forward", relayed, [each and each.number for each in adapters])
            own_adapters = tuple(each and each.own for each in adapters)
            return self._own.forward(replace(batch, adapters=own_adapters or None))

    def pack_adapter(self, weights: LoraWeights) -> Adapter:
        own = self._own.pack_adapter(self._adapter_shards[0].of(weights))
        adapter = _ShardedAdapter(weights.fingerprint, next(self._adapter_numbers), own)
        weakref.finalize(adapter, self._released.append, adapter.number)
        for rank in self._followers.ranks:
            shard = self._adapter_shards[rank].of(weights)
            self._followers.ask(rank, Channel.ADAPTERS, "add_adapter", adapter.number, shard)
        return adapter

    def view_cache(self) -> CacheView:
        """Only rank 0's heads."""
        return self._own.view_cache()

    def other_caches(self) -> list[Memory]:
        size = DeviceMemory(self.view_cache(), self.limits.max_num_seqs).size  # All ranks have as many heads.
        return [_FollowerMemory(self._followers, rank, size) for rank in self._followers.ranks]


class QueuingLeader(Leader):
    def feed(self, tokens: Tensor) -> None:
        """The other ranks get them inside the next pass."""
        cast(QueuingDevice, self._own).feed(tokens)

    def read_back(self, tensors: Sequence[Tensor]) -> Pending[list[Tensor]]:
        return cast(QueuingDevice, self._own).read_back(tensors)


class _FollowerMemory:
    def __init__(self, followers: Followers, rank: int, size: Callable[[Pool], int]) -> None:
        self._ask = partial(followers.ask, rank, Channel.BLOCKS)
        self._size = size

    def size(self, pool: Pool) -> int:
        return self._size(pool)

    def read(self, pool: Pool, block: int, out: Bytes) -> None:
        out[:] = self._ask("read_block", pool, block)

    def write(self, pool: Pool, block: int, data: Bytes) -> None:
        self._ask("write_block", pool, block, data)


def _for_followers(batch: Batch) -> Batch:
    # A copy, since a view would be pickled with all of its image.
    images = batch.images and batch.images._replace(features=batch.images.features.to("cpu", copy=True))
    return replace(batch, images=images, adapters=None)
