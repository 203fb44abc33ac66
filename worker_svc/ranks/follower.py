"""Ranks 1 and up. The leader calls these methods from its own process."""

import gc
from dataclasses import replace

import numpy as np
import torch

from steeple.common.blocks import Pool
from worker_svc.adapters.lora import LoraWeights
from worker_svc.devices.pool import ImageDemand
from worker_svc.devices.warm_start import open_model
from worker_svc.host.followers import Rendezvous
from worker_svc.kv.memory import Bytes, DeviceMemory
from worker_svc.ranks.rank import open_rank
from worker_svc.settings import WorkerSettings
from worker_svc.step.adapter import Adapter
from worker_svc.step.batch import Batch


class Follower:
    def __init__(
        self, settings: WorkerSettings, images: ImageDemand, threads: int, rank: int, rendezvous: Rendezvous
    ) -> None:
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._device = open_rank(settings, open_model(settings), None, images, rank, rendezvous)
        self._memory = DeviceMemory(self._device.view_cache(), self._device.limits.max_num_seqs)
        self._adapters: dict[int, Adapter] = {}
        # A full collection of all that was imported would hold up every rank.
        gc.collect()
        gc.freeze()

    def warm_up(self) -> None:
        self._device.warm_up()

    def forward(self, batch: Batch, adapters: list[int | None]) -> None:
        """`adapters` has the number of each row's adapter, or None for the base. It is empty if no row has one."""
        if adapters:
            batch = replace(batch, adapters=tuple(None if each is None else self._adapters[each] for each in adapters))
        self._device.forward(batch)

    def add_adapter(self, number: int, weights: LoraWeights) -> None:
        self._adapters[number] = self._device.pack_adapter(weights)

    def release_adapter(self, number: int) -> None:
        self._adapters.pop(number, None)  # Its load may have failed before it came this far.

    def read_block(self, pool: Pool, block: int) -> Bytes:
        out = np.empty(self._memory.size(pool), np.uint8)
        self._memory.read(pool, block, out)
        return out

    def write_block(self, pool: Pool, block: int, data: Bytes) -> None:
        self._memory.write(pool, block, data)
