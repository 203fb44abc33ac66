"""What the scheduler knows of any worker, be it a decoder or an encoder."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from scheduler_svc.core.cache.image_cache import ImageCache
from scheduler_svc.core.cache.kv_cache_manager import KvCacheManager
from scheduler_svc.core.config import Limits
from scheduler_svc.core.encoder_job import EncoderJob, EncoderPlan
from scheduler_svc.core.plan import Plan
from scheduler_svc.core.request import Request
from scheduler_svc.core.step_cost import StepCost, Work

RequestT = TypeVar("RequestT", Request, EncoderJob)
PlanT = TypeVar("PlanT", Plan, EncoderPlan)


@dataclass
class Totals:
    """Since the worker attached. Named as in the WorkerStatus message."""

    num_steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    num_preemptions: int = 0
    num_migrations: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    restored_tokens: int = 0
    num_handoffs: int = 0
    store_writes: int = 0
    dropped_store_writes: int = 0
    store_errors: int = 0


class BaseReplica(ABC, Generic[RequestT, PlanT]):
    def __init__(self, worker_id: str, limits: Limits, capacity: int, cache: KvCacheManager) -> None:
        self.id = worker_id
        self.limits = limits
        self.capacity = capacity
        self.cache = cache
        self.images = ImageCache(limits.image_cache_tokens)
        self.cost = StepCost()
        self.totals = Totals()
        self.draining = False
        self.in_flight: deque[PlanT] = deque()
        self.num_plans = 0
        self.last_result = float("-inf")

    @property
    @abstractmethod
    def requests(self) -> list[RequestT]:
        """All that the worker has."""

    @property
    def num_requests(self) -> int:
        return len(self.requests)

    @property
    def num_paused(self) -> int:
        return 0

    @property
    def step_started(self) -> float:
        return max(self.in_flight[0].issued, self.last_result)

    @property
    def step_seconds(self) -> float:
        """What one step of the plan that it is running should take."""
        return self.cost.predict(self.work(self.in_flight[0]))

    @property
    def expected_seconds(self) -> float:
        """For that whole plan."""
        return self.step_seconds + self.in_flight[0].burst_seconds

    def work(self, plan: PlanT) -> Work:
        return plan.work()

    def can_serve(self, request: RequestT) -> bool:
        return request.capacity_needed <= self.capacity

    def accepts(self, request: RequestT) -> bool:
        return self.can_serve(request) and not self.draining


AnyReplica = BaseReplica[Any, Any]
