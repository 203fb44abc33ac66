"""The ranks of one worker as threads of this process, each with a real device and its own shard."""

import threading
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from tests.support.engine import image_demand
from worker_svc.adapters.sharding import AdapterShard
from worker_svc.devices.choice import open_device
from worker_svc.devices.cpu.ops import Replay
from worker_svc.devices.group import Group
from worker_svc.kv.pace import in_thread
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.models.spec import Shard
from worker_svc.settings import WorkerSettings

TIMEOUT = 300


class ThreadGroup(Group):
    """Only the rank that has the baton runs, since neither compiling kernels nor Triton's interpreter bears threads."""

    def __init__(self, shard, shared, barrier, baton):
        super().__init__(shard)
        self._shared, self._barrier, self._baton = shared, barrier, baton

    def gather_objects(self, value):
        with self._waiting():
            self._shared[self.shard.rank] = value
            self._barrier.wait()
            gathered = list(self._shared)
            self._barrier.wait()
        return gathered

    def all_gather(self, x):
        return torch.stack(self.gather_objects(x.clone()))

    def all_reduce(self, x):
        return super().all_reduce(x.cpu()).to(x.device)

    @contextmanager
    def _waiting(self):
        self._baton.release()
        try:
            yield
        finally:
            self._baton.acquire()


class ShardedAdapter:
    def __init__(self, fingerprint, parts):
        self.fingerprint, self.parts = fingerprint, parts


class Ranks:
    """Acts as one device, and checks that every rank computes the same logits."""

    def __init__(self, folder, size, vision=None, open_one=open_device, **options):
        defaults = {"num_kv_blocks": 33, "device": "cpu", "max_model_len": 512, "tensor_parallel_size": size}
        settings = WorkerSettings(model=str(folder), **defaults | options)
        checkpoint = open_checkpoint(settings)
        self._spec, self._size = checkpoint.spec, size
        self._baton = threading.Lock()
        group = partial(ThreadGroup, shared=[None] * size, baton=self._baton)
        barrier = threading.Barrier(size, timeout=TIMEOUT)

        def open_rank(rank):
            shard = Shard(rank, size)
            own = group(shard, barrier=barrier)
            return open_one(settings, checkpoint.sharded(shard), draft=None, images=image_demand(vision), group=own)

        with patch("worker_svc.devices.cpu.program.compute_threads", return_value=1):
            self.devices = self._on_every_rank(open_rank, self._baton)
        self.limits = self.devices[0].limits
        self.max_microbatch_tokens = self.devices[0].max_microbatch_tokens

    def forward(self, batch):
        def forward(rank):
            adapters = batch.adapters and tuple(each and each.parts[rank] for each in batch.adapters)
            return self.devices[rank].forward(replace(batch, adapters=adapters))

        is_tuned = isinstance(self.devices[0].forward, Replay)  # Such ranks wait for each other in their kernels.
        first, *others = self._on_every_rank(forward, nullcontext() if is_tuned else self._baton)
        assert all(torch.equal(first, other) for other in others)
        return first

    def pack_adapter(self, weights):
        shards = (AdapterShard(self._spec, Shard(rank, self._size)).of(weights) for rank in range(self._size))
        parts = [device.pack_adapter(shard) for device, shard in zip(self.devices, shards, strict=True)]
        return ShardedAdapter(weights.fingerprint, parts)

    def _on_every_rank(self, work, turn):
        def run(rank):
            with turn, torch.no_grad():
                return work(rank)

        return [call.result(TIMEOUT) for call in [in_thread(partial(run, rank)) for rank in range(self._size)]]
