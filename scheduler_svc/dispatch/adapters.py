"""Keeps one worker's LoRA adapters in step with those that the fleet serves."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import count

import structlog

from scheduler_svc.core.adapters import Adapter
from steeple.v1 import worker_pb2 as pb

log = structlog.get_logger()

# An adapter that has lost its name is kept this long after its last use, for requests that are on their way.
RELEASE_SECONDS = 10.0
# A worker tries again after this long, since a shared disk may lag.
RETRY_SECONDS = 10.0


@dataclass
class Load:
    path: str
    # What the files must hold, if that is known.
    expected: str
    # Once it has ended, one of these.
    fingerprint: str = ""
    error: str = ""


class WorkerAdapters:
    def __init__(
        self, worker_id: str, listed: Collection[pb.Adapter], send: Callable[[pb.ExecuteRequest], None]
    ) -> None:
        self.held = {adapter.fingerprint for adapter in listed}
        # By fingerprint, why it could not read a served adapter.
        self.errors: dict[str, str] = {}
        self._worker_id = worker_id
        self._declared = {adapter.fingerprint for adapter in listed if adapter.name}
        self._send = send
        self._loads: dict[int, Load] = {}
        self._ids = count(1)
        self._retry_at: dict[str, float] = {}  # By path, since several may hold the same weights.
        self._unused_since: dict[str, float] = {}

    def load(self, path: str, expected: str = "") -> Load:
        load_id = next(self._ids)
        self._loads[load_id] = Load(path, expected)
        self._send(pb.ExecuteRequest(adapter_loads=[pb.AdapterLoad(id=load_id, path=path, fingerprint=expected)]))
        return self._loads[load_id]

    def receive(self, news: pb.AdapterNews, now: float) -> None:
        if (load := self._loads.pop(news.id, None)) is None:
            raise ValueError(f"it reported the adapter load {news.id}, which nobody asked for")
        load.fingerprint = news.fingerprint
        load.error = news.error
        if news.fingerprint:
            self.held.add(news.fingerprint)
            self.errors.pop(news.fingerprint, None)
            self._unused_since.pop(news.fingerprint, None)
        elif load.expected and load.expected not in self.held:  # Another path may have given it meanwhile.
            if self.errors.get(load.expected) != news.error:
                log.error("adapter_missing", worker=self._worker_id, cause=news.error)
            self.errors[load.expected] = news.error
            self._retry_at[load.path] = now + RETRY_SECONDS

    def load_missing(self, served: Iterable[Adapter], now: float) -> None:
        in_hand = self.held | {load.expected for load in self._loads.values()}
        for adapter in served:
            if adapter.path and adapter.fingerprint not in in_hand and now >= self._retry_at.get(adapter.path, now):
                in_hand.add(adapter.fingerprint)
                self.load(adapter.path, adapter.fingerprint)

    def release_unused(self, in_use: Collection[str], now: float) -> bool:
        """Returns whether it released any."""
        unused = self.held.difference(self._declared, in_use)
        self._unused_since = {each: self._unused_since.get(each, now) for each in unused}
        due = [each for each, since in self._unused_since.items() if now - since >= RELEASE_SECONDS]
        if not due or self._loads:  # A load may turn out to be one of them, and its news could cross the release.
            return False
        self.held.difference_update(due)
        self._send(pb.ExecuteRequest(adapter_releases=due))
        return True
