"""A call to an embedder or a reranker, and a plan that runs some of its inputs."""

from collections import deque
from dataclasses import dataclass, field

from scheduler_svc.core.request import BaseRequest
from scheduler_svc.core.step_cost import Work, attention_pairs
from scheduler_svc.core.timeline import Timeline


@dataclass(slots=True, eq=False)
class EncoderJob(BaseRequest):
    """One call. Its inputs may run in any steps, on any workers."""

    id: str
    # Each input's tokens; 0 for one that an earlier scheduler has answered.
    lengths: list[int]
    # The tokens of all inputs, answered or not.
    prompt_len: int
    timeline: Timeline

    # Unanswered inputs that a worker was running when it died, and how many more have died with each alone.
    suspects: dict[int, int] = field(default_factory=dict)
    # The inputs that no worker has.
    todo: deque[int] = field(init=False)
    num_unanswered: int = field(init=False)
    capacity_needed: int = field(init=False)

    # As the timing record has them.
    max_tokens = num_generated = 0

    def __post_init__(self) -> None:
        self.todo = deque(index for index, length in enumerate(self.lengths) if length)
        self.num_unanswered = len(self.todo)
        self.capacity_needed = max(self.lengths)
        self.timeline.num_prefilled_tokens = self.prompt_len - sum(self.lengths)

    @property
    def tokens_to_do(self) -> int:
        return sum(self.lengths[index] for index in self.todo)


@dataclass(slots=True)
class EncoderPlan:
    step: int
    issued: float
    inputs: list[tuple[EncoderJob, int]] = field(default_factory=list)
    has_suspect: bool = False
    burst_seconds = 0

    @property
    def jobs(self) -> list[EncoderJob]:
        return list(dict.fromkeys(job for job, _ in self.inputs))

    def work(self) -> Work:
        lengths = [job.lengths[index] for job, index in self.inputs]
        return Work(prefill_tokens=sum(lengths), prefill_pairs=sum(attention_pairs(0, n) for n in lengths))
