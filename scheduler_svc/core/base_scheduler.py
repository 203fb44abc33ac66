"""What the cores of decoders and of encoders share: how much may wait, for how long, and how a request ends."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Generic, TypeVar

from scheduler_svc.core.config import Config, Limits
from scheduler_svc.core.image_files import ImageFiles
from scheduler_svc.core.replicas.base import AnyReplica, RequestT
from scheduler_svc.core.request import End
from scheduler_svc.core.tenants import Share, Tenant

ReplicaT = TypeVar("ReplicaT", bound=AnyReplica)
# However many tenants there are, the queue holds at most this many times its limits.
MAX_FULLNESS = 2


class NeverFitsError(Exception):
    pass


class QueueFullError(Exception):
    pass


class BaseScheduler(ABC, Generic[RequestT, ReplicaT]):
    # Each kind has a queue of its own, with `add`, `shares`, `num_tokens`, `tokens_by_share`, a length and an order.
    waiting: Any

    def __init__(self, config: Config) -> None:
        self.config = config
        self.replicas: dict[str, ReplicaT] = {}
        self.image_files = ImageFiles()

    @abstractmethod
    def add_worker(self, worker_id: str, limits: Limits) -> ReplicaT: ...

    @abstractmethod
    def remove_worker(self, replica: ReplicaT, now: float) -> list[RequestT]:
        """Its requests go back to the queue. One that has proved to be what kills workers is ended, and returned."""

    def submit(self, requests: Collection[RequestT]) -> None:
        """Queues all of them or none. One that an earlier scheduler had accepted is never refused."""
        new = [request for request in requests if not request.timeline.num_migrations]
        for request in new:
            if self.replicas and not any(replica.can_serve(request) for replica in self.replicas.values()):
                raise NeverFitsError(self._why_unservable(request, max(r.capacity for r in self.replicas.values())))
        if new:
            num_tokens = sum(request.prompt_len + request.num_generated for request in new)
            self._check_room(new[0].call.tenant, len(new), num_tokens)
            self._check_room_for_images(new)
        for request in requests:
            if request.images:
                self.image_files.add(request)
            self.waiting.add(request)

    def finish(self, request: RequestT, end: End, now: float, error: str = "") -> None:
        """Ends a request in any state. Doing so again changes nothing."""
        if request.end is None:
            request.end = end
            request.error = error
            request.timeline.ended = now
            request.timeline.end_wait(now)
            self._release(request)
            if request.images:
                self.image_files.remove(request)

    def drain(self, replica: ReplicaT) -> None:
        replica.draining = True

    def can_hand_over(self, replica: ReplicaT) -> bool:
        """Whether a draining worker may go: it has no requests, or others can serve them."""
        return replica.draining and all(map(self._servable, replica.requests))

    def expire(self, now: float) -> list[RequestT]:
        """Ends and returns the requests that are past their deadline, or have had no worker for too long."""
        running: list[Any] = [request for replica in self.replicas.values() for request in replica.requests]
        requests = list(dict.fromkeys(request for request in (*running, *self.waiting) if not request.end))
        stranded = self._stranded().difference(running)
        timeout = self.config.worker_timeout
        for request in requests:
            if request.deadline is not None and now >= request.deadline:
                self.finish(request, End.DEADLINE, now, "the deadline passed")
            elif request not in stranded:
                request.unservable_since = None
            elif request.unservable_since is None:
                request.unservable_since = now
            elif now - request.unservable_since >= timeout:
                self.finish(request, End.NO_WORKER, now, f"no worker could take the request for {timeout:g} s")
        return [request for request in requests if request.end]

    @abstractmethod
    def _release(self, request: RequestT) -> None:
        """Takes a request that has ended out of the queue, or off its worker."""

    @abstractmethod
    def _why_unservable(self, request: RequestT, capacity: int) -> str: ...

    def _stranded(self) -> set[RequestT]:
        """The waiting requests that no worker would accept."""
        return {request for request in self.waiting if not self._servable(request)}

    def _servable(self, request: RequestT) -> bool:
        return any(replica.accepts(request) for replica in self.replicas.values())

    def _check_room(self, tenant: Tenant, num_new: int, num_tokens: int) -> None:
        max_requests = self.config.max_waiting_requests
        max_tokens = self.config.max_waiting_tokens
        if num_new > max_requests or num_tokens > max_tokens:
            raise NeverFitsError(
                f"{num_new} choices of {num_tokens} tokens in all exceed the whole queue, which holds "
                f"{max_requests} requests and {max_tokens} tokens"
            )
        queue = self.waiting
        fullness = max((len(queue) + num_new) / max_requests, (queue.num_tokens + num_tokens) / max_tokens)
        if fullness <= 1:
            return
        # A tenant that fills the queue must not keep out one that is within an equal part of it.
        share = queue.shares.by_name.get(tenant.name) or Share()
        own_requests = share.num_waiting + num_new
        own_tokens = queue.tokens_by_share[share] + num_tokens
        num_tenants = len(queue.tokens_by_share) + (not share.num_waiting)
        if max(own_requests / max_requests, own_tokens / max_tokens) > 1 / num_tenants or fullness > MAX_FULLNESS:
            raise QueueFullError(f"the queue is full: {len(queue)} requests of {queue.num_tokens} tokens are waiting")

    def _check_room_for_images(self, new: list[RequestT]) -> None:
        limit = self.config.max_waiting_image_bytes
        num_bytes, num_added = self.image_files.sizes(new)
        if num_bytes > limit:
            raise NeverFitsError(f"images of {num_bytes} bytes in all exceed the whole queue, which holds {limit}")
        if num_added and self.image_files.num_bytes + num_added > limit:
            raise QueueFullError(f"the queue is full: its requests have {self.image_files.num_bytes} bytes of images")


AnyScheduler = BaseScheduler[Any, Any]
