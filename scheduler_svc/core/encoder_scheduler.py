"""The core of an embedder or a reranker. With no cache and no decode, a step is just some whole inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from scheduler_svc.core.base_scheduler import BaseScheduler
from scheduler_svc.core.cache.kv_cache_manager import KvCacheManager
from scheduler_svc.core.config import Config, Limits
from scheduler_svc.core.encoder_job import EncoderJob, EncoderPlan
from scheduler_svc.core.queue.encoder_queue import EncoderQueue
from scheduler_svc.core.replicas.base import BaseReplica
from scheduler_svc.core.request import FATAL_STRIKES, End

# A step's inputs are expected to take this long at most, since a query waits for the two steps in flight.
STEP_SECONDS = 0.04
# No plan is queued behind a step as long as this, which gains little from it.
LONG_STEP_SECONDS = 1.5 * STEP_SECONDS


class EncoderReplica(BaseReplica[EncoderJob, EncoderPlan]):
    @property
    def requests(self) -> list[EncoderJob]:
        # Copied first, since the metrics ask from another thread.
        return list(dict.fromkeys(job for plan in list(self.in_flight) for job in plan.jobs))


class EncoderScheduler(BaseScheduler[EncoderJob, EncoderReplica]):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.waiting: EncoderQueue = EncoderQueue()

    def add_worker(self, worker_id: str, limits: Limits) -> EncoderReplica:
        no_cache = KvCacheManager(replace(limits, num_blocks=1), prefix_caching=False)  # Only the padding block.
        self.replicas[worker_id] = EncoderReplica(worker_id, limits, limits.max_model_len, no_cache)
        return self.replicas[worker_id]

    def remove_worker(self, replica: EncoderReplica, now: float) -> list[EncoderJob]:
        del self.replicas[replica.id]
        lost = [(job, index) for plan in replica.in_flight for job, index in plan.inputs if not job.end]
        jobs = list(dict.fromkeys(job for job, _ in lost))
        for job in jobs:
            self.waiting.remove(job)
        for job, index in reversed(lost):
            job.todo.appendleft(index)
            job.suspects.setdefault(index, 0)
        for job in jobs:
            job.timeline.num_migrations += 1
            self.waiting.add(job)
        if lost and replica.in_flight[0].has_suspect:
            ((job, index),) = lost
            job.suspects[index] += 1
            if 1 + sum(job.suspects.values()) >= FATAL_STRIKES:
                error = f"{FATAL_STRIKES} workers in a row were lost while running this request's input {index}"
                self.finish(job, End.FAILED, now, error)
                return [job]
        return []

    def plans(self, now: float) -> Iterator[tuple[EncoderReplica, EncoderPlan]]:
        """All that the workers can take. Idle ones go first, so that a query waits for no step if it need not."""
        for depth in range(self.config.plans_in_flight):
            for replica in self.replicas.values():
                if self.waiting and len(replica.in_flight) == depth and (plan := self._plan(replica, now)):
                    yield replica, plan

    def complete(
        self, replica: EncoderReplica, step: int, seconds: float, errors: Mapping[int, tuple[End, str]], now: float
    ) -> dict[EncoderJob, dict[int, int]]:
        """Retires the oldest plan. For each job with news: its answered inputs, and their places in the plan."""
        if not replica.in_flight or step != replica.in_flight[0].step:
            raise ValueError(f"the result of step {step} is out of order")
        plan = replica.in_flight.popleft()
        work = plan.work()
        replica.last_result = now
        replica.cost.observe(work, seconds)
        replica.totals.num_steps += 1
        replica.totals.prompt_tokens += work.prefill_tokens
        news: dict[EncoderJob, dict[int, int]] = {}
        for place, (job, index) in enumerate(plan.inputs):
            if job.end:
                continue
            if job not in news:
                job.timeline.num_prefill_chunks += 1
            news.setdefault(job, {})[index] = place
            job.num_unanswered -= 1
            job.timeline.num_prefilled_tokens += job.lengths[index]
            job.timeline.worker_seconds += seconds * job.lengths[index] / work.prefill_tokens
            job.suspects.pop(index, None)
            if place in errors:
                self.finish(job, errors[place][0], now, f"input {index}: {errors[place][1]}")
            elif not job.num_unanswered:
                self.finish(job, End.STOP, now)
        return news

    def _plan(self, replica: EncoderReplica, now: float) -> EncoderPlan | None:
        if replica.in_flight and (replica.in_flight[0].has_suspect or replica.expected_seconds > LONG_STEP_SECONDS):
            return None
        plan = EncoderPlan(replica.num_plans + 1, now)
        limits = replica.limits
        num_tokens = 0
        seconds = 0.0
        for job in islice(self.waiting.turns(partial(self._is_for, replica)), limits.max_num_seqs):
            length = job.lengths[job.todo[0]]
            num_tokens += length
            # A step of a fixed shape takes as long half empty as full.
            seconds += 0 if limits.fixed_shapes else replica.cost.chunk_seconds(0, length)
            if plan.inputs and (num_tokens > limits.max_num_batched_tokens or seconds > STEP_SECONDS):
                break
            if job.todo[0] in job.suspects:
                # It runs with nothing else on its worker, so that another death can be nobody else's doing.
                if not (plan.inputs or replica.in_flight):
                    plan.has_suspect = True
                    plan.inputs.append((job, self.waiting.take(job)))
                break
            plan.inputs.append((job, self.waiting.take(job)))
        if not plan.inputs:
            return None
        for job in plan.jobs:
            job.timeline.worker = replica.id
            if job.timeline.scheduled is None:
                job.timeline.scheduled = now
        self.waiting.count_step(plan.jobs)
        replica.in_flight.append(plan)
        replica.num_plans += 1
        return plan

    def _is_for(self, replica: EncoderReplica, job: EncoderJob) -> bool:
        """A worker that is leaving still finishes the jobs that have begun and that no other can take."""
        if replica.accepts(job):
            return True
        return replica.can_serve(job) and job.timeline.scheduled is not None and not self._servable(job)

    def _release(self, request: EncoderJob) -> None:
        self.waiting.remove(request)

    def _why_unservable(self, request: EncoderJob, capacity: int) -> str:
        return f"an input's {request.capacity_needed} tokens exceed the {capacity} that a worker can hold"
