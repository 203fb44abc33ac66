"""The order in which the inputs of an encoder's jobs leave the queue."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from scheduler_svc.core.encoder_job import EncoderJob
from scheduler_svc.core.queue.ranked import RankedQueue
from scheduler_svc.core.queue.shares import Shares, in_fair_order
from scheduler_svc.core.tenants import Share

# Small jobs of this many tokens in all may go ahead of the round-robin before it moves on by one input.
EXPRESS_TOKENS = 512


class JobRank(NamedTuple):
    priority: int
    # False for a small job, which goes first.
    is_round_robin: bool
    place: int


class JobLine(RankedQueue[EncoderJob, JobRank]):
    """One tenant's jobs. They are served round-robin, an input at a time. Small ones, such as a query, go first."""

    def __init__(self) -> None:
        super().__init__()
        self._places = count()
        # The tokens of the small jobs that have gone first since the round-robin last moved.
        self._express_tokens = 0

    def __iter__(self) -> Iterator[EncoderJob]:
        """In the order in which they are served. Other jobs' priority keeps the oldest waiting only for so long."""
        if self.ranked and (overdue := self.overdue) and overdue.priority > self.ranked[0].priority:
            yield overdue
        yield from self.ranked

    def add(self, job: EncoderJob, size: int) -> None:
        is_round_robin = self._express_tokens + size > EXPRESS_TOKENS
        self._express_tokens += 0 if is_round_robin else size
        self.put(job, JobRank(job.priority, is_round_robin, next(self._places)))

    def move_on(self, job: EncoderJob) -> None:
        """The job has had its turn."""
        if job is self.oldest:
            self.overtakes = 0
        if self.ranks[job].is_round_robin:
            self._express_tokens = 0
            self.put(job, JobRank(job.priority, True, next(self._places)))


class EncoderQueue:
    def __init__(self) -> None:
        self.shares = Shares()
        self.num_tokens = 0
        self.tokens_by_share: Counter[Share] = Counter()
        self._lines: dict[Share, JobLine] = {}  # An empty one is deleted.
        self._num_jobs = 0

    def __len__(self) -> int:
        return self._num_jobs

    def __iter__(self) -> Iterator[EncoderJob]:
        return (job for line in self._lines.values() for job in line.ranked)

    def turns(self, is_wanted: Callable[[EncoderJob], bool]) -> Iterator[EncoderJob]:
        """The wanted job whose input is next, again and again. The caller takes that input, or stops."""

        def jobs_of(share: Share) -> Iterator[EncoderJob]:
            while job := next(filter(is_wanted, self._lines.get(share, ())), None):
                yield job

        return in_fair_order(self._lines, jobs_of)

    def add(self, job: EncoderJob) -> None:
        share = job.share = self.shares.join(job.call.tenant, self._lines.keys)
        if share not in self._lines:
            self._lines[share] = JobLine()
        size = job.tokens_to_do
        self._lines[share].add(job, size)
        self._num_jobs += 1
        self._count(share, size)

    def remove(self, job: EncoderJob) -> None:
        share = job.share
        if share in self._lines and job in self._lines[share].ranks:
            self._lines[share].remove(job)
            self._num_jobs -= 1
            self._count(share, -job.tokens_to_do)
            share.num_waiting -= 1
            if not share.num_waiting:
                del self._lines[share], self.tokens_by_share[share]

    def take(self, job: EncoderJob) -> int:
        """Takes the job's next input off the queue, and returns its index."""
        index = job.todo.popleft()
        job.share.charge(job.lengths[index])
        self._count(job.share, -job.lengths[index])
        self._lines[job.share].move_on(job)
        if not job.todo:
            self.remove(job)
        return index

    def count_step(self, jobs: list[EncoderJob]) -> None:
        """Each step that serves a tenant without its oldest job overtakes that job."""
        for share in {job.share for job in jobs} & self._lines.keys():
            self._lines[share].overtakes += 1

    def _count(self, share: Share, num_tokens: int) -> None:
        self.num_tokens += num_tokens
        self.tokens_by_share[share] += num_tokens
