"""What a worker keeps from one scheduler to the next: its prefix cache, its images' features and its adapters."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from steeple.v1.worker_pb2 import CacheListing, ExecuteRequest, ImageFile
from worker_svc.adapters.registry import AdapterRegistry
from worker_svc.kv.directory import Directory
from worker_svc.kv.news import Notify

if TYPE_CHECKING:
    from torch import Tensor

    from worker_svc.kv.connector import Connector
    from worker_svc.step.slot import Slot

# How long a worker that is stopping waits for its last writes.
FLUSH_SECONDS = 5.0


class KeptCache:
    def __init__(self, connector: "Connector | None" = None, adapters: AdapterRegistry | None = None) -> None:
        self.adapters = adapters or AdapterRegistry()
        self.image_features: dict[bytes, Tensor] = {}
        self._directory = Directory()
        self._connector = connector

    def attach(self, notify: Notify) -> CacheListing:
        """Begins a scheduler's stream, once the last plan of the one before has run."""
        if self._connector:
            self._connector.attach(notify)
        images = [ImageFile(hash=each, num_tokens=len(features)) for each, features in self.image_features.items()]
        return CacheListing(pools=self._directory.listing(), images=images)

    def apply(self, plan: ExecuteRequest, released: Iterable[list[int]], slots: Mapping[int, "Slot"]) -> None:
        """Must come before the plan's steps. `released` are the blocks of each request that it has let go."""
        used = self._directory.apply(plan)
        for blocks in released:
            used += self._directory.touch(blocks)
        if self._connector:
            self._connector.apply(plan, slots)
            if used:
                self._connector.writer.add(used)

    def flush(self) -> None:
        if self._connector:
            self._connector.writer.flush(FLUSH_SECONDS)
