"""Which LoRA adapter each name leads to.

A worker declares those of its --lora-modules. The others are loaded and unloaded through a gateway. Like the claims to
the models' names, those changes are kept by gateways and workers, and handed to the next scheduler.
"""

from collections.abc import Iterable
from typing import NamedTuple

# Unloads are remembered, so that an outdated copy brings no adapter back.
MAX_PAST_UNLOADS = 1000


class Adapter(NamedTuple):
    """Mirrors the message."""

    name: str
    fingerprint: str = ""
    changed_at: int = 0
    revision: str = ""
    path: str = ""


class AdapterRegistry:
    def __init__(self) -> None:
        # By name, its last load or unload.
        self.changes: dict[str, Adapter] = {}
        # By worker, its declared adapters, and when it left. They are kept while it may be restarting.
        self._declared: dict[str, list[Adapter]] = {}
        self._left_at: dict[str, float] = {}

    def routes(self, revision: str) -> list[Adapter]:
        """The adapters that new requests can name on that revision, sorted by name."""
        declared = [
            (worker not in self._left_at, adapter.changed_at, adapter)
            for worker, adapters in self._declared.items()
            for adapter in adapters
            if adapter.revision == revision and not self._is_superseded(adapter)
        ]
        # Where workers differ, the one that started last wins, as in a rolling update. A load outranks them all.
        by_name = {adapter.name: adapter for _, _, adapter in sorted(declared)}
        by_name |= {name: each for name, each in self.changes.items() if each.fingerprint and each.revision == revision}
        return sorted(by_name.values())

    def join(self, worker_id: str, declared: list[Adapter]) -> None:
        self._left_at.pop(worker_id, None)
        if declared:
            self._declared[worker_id] = declared

    def leave(self, worker_id: str, now: float) -> None:
        if worker_id in self._declared:
            self._left_at.setdefault(worker_id, now)

    def expire(self, left_before: float) -> bool:
        """Forgets what was declared by the workers that left before then. Returns whether there were any."""
        gone = [worker for worker, when in self._left_at.items() if when <= left_before]
        for worker in gone:
            del self._left_at[worker], self._declared[worker]
        return bool(gone)

    def change(self, adapter: Adapter, wall_clock_ns: int) -> Adapter:
        """Records a load, or without a fingerprint an unload. It is later than all before, whatever the clocks say."""
        known = [*self.changes.values(), *(each for adapters in self._declared.values() for each in adapters)]
        adapter = adapter._replace(changed_at=max([wall_clock_ns, *(each.changed_at + 1 for each in known)]))
        self.recall([adapter])
        return adapter

    def recall(self, remembered: Iterable[Adapter]) -> None:
        for theirs in remembered:
            ours = self.changes.get(theirs.name)
            if ours is None or theirs.changed_at > ours.changed_at:
                self.changes[theirs.name] = theirs
        unloads = sorted((each.changed_at, name) for name, each in self.changes.items() if not each.fingerprint)
        for _, name in unloads[:-MAX_PAST_UNLOADS]:
            del self.changes[name]

    def _is_superseded(self, declared: Adapter) -> bool:
        change = self.changes.get(declared.name)
        return change is not None and change.changed_at > declared.changed_at
