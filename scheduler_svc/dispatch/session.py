"""One gateway's stream: its requests on the way in, and their updates on the way out."""

import asyncio
import hashlib
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from scheduler_svc.core.encoder_job import EncoderJob
from scheduler_svc.core.request import ImageSpan, Request, cache_scope
from scheduler_svc.core.tenants import Call, Tenant
from scheduler_svc.core.timeline import Timeline
from steeple.results import fields_of
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1.worker_pb2 import EncoderInput, Sampling, TokenDetail

# A gateway this far behind is cut off. It then submits its open streams again.
MAX_PENDING_UPDATES = 200_000
MAX_PENDING_BYTES = 64 << 20
# A message is closed at either size, far below what the link takes. The gateway serves its clients between two.
UPDATES_PER_MESSAGE = 1024
BYTES_PER_MESSAGE = 1 << 20
# A gateway names an image by this many bytes. The core's name for it may go on with a hash of its cache scope.
IMAGE_HASH_BYTES = hashlib.sha256().digest_size


class GatewaySession:
    def __init__(self, model_timeout: float = 0.0) -> None:
        self.model_timeout = model_timeout
        self.outbox = pb.SessionResponse()
        self.has_news = asyncio.Event()
        self.overflowed = asyncio.Event()
        self.sending = False
        # Only details and outputs are counted, since the rest of an update is small.
        self._outbox_bytes = 0
        # Closed messages, which go before the outbox. They wait as bytes, which take a fifth of the memory.
        self._backlog: deque[bytes] = deque()
        # The revisions that it has been told of, and those that are yet to be sent, each in a message of its own.
        self._told: set[str] = set()
        self._untold: deque[pb.Model] = deque()
        self._calls: WeakValueDictionary[int, Call] = WeakValueDictionary()

    def call_of(self, message: pb.Call) -> Call:
        """One object for all the messages of a call."""
        tenant = Tenant(**fields_of(message.tenant)) if message.HasField("tenant") else Tenant()
        if not message.key:  # During an upgrade, from a gateway that does not name its calls yet.
            return Call(tenant)
        return self._calls.setdefault(message.key, Call(tenant))

    def update(self, key: int, detail: TokenDetail | None = None) -> pb.Update:
        """A new entry in the outbox, to be filled in before the next one is made."""
        if len(self.outbox.updates) >= UPDATES_PER_MESSAGE or self._outbox_bytes >= BYTES_PER_MESSAGE:
            self._backlog.append(self._take_outbox().SerializeToString())
            too_many = len(self._backlog) * UPDATES_PER_MESSAGE > MAX_PENDING_UPDATES
            if too_many or sum(map(len, self._backlog)) > MAX_PENDING_BYTES:
                self.overflowed.set()
        self.has_news.set()
        update = self.outbox.updates.add(key=key)
        if detail is not None:
            update.detail.CopyFrom(detail)
            self._outbox_bytes += detail.ByteSize()
        return update

    def add_outputs(self, key: int, outputs: dict[int, bytes]) -> pb.Update:
        update = self.update(key)
        update.outputs.update(outputs)
        self._outbox_bytes += sum(map(len, outputs.values()))
        return update

    def tell(self, capacity: pb.Capacity, models: list[pb.Model]) -> None:
        """`models` are those that the capacity lists."""
        self._untold.extend(model for model in models if model.revision not in self._told)
        self._told = {model.revision for model in models}
        self.outbox.capacity.CopyFrom(capacity)
        self.has_news.set()

    async def next_message(self) -> pb.SessionResponse:
        self.sending = False
        await self.has_news.wait()
        self.sending = True
        if self._untold:
            return pb.SessionResponse(model=self._untold.popleft())
        if self._backlog:
            return pb.SessionResponse.FromString(self._backlog.popleft())
        self.has_news.clear()
        return self._take_outbox()

    def _take_outbox(self) -> pb.SessionResponse:
        message = self.outbox
        self.outbox = pb.SessionResponse()
        self._outbox_bytes = 0
        return message


@dataclass(frozen=True, slots=True)
class RequestContext:
    """What the dispatcher knows of a request and the core need not."""

    session: GatewaySession
    key: int
    # One object for all choices of a call, so it is never changed. Its seed is not the choice's.
    sampling: Sampling
    awaits_ending: bool
    traceparent: str
    seed: int = 0
    # How many schedulers had it before.
    attempt: int = 0
    # Only a call to an encoder has these.
    inputs: Sequence[EncoderInput] = ()
    # The request's id without any suffix, and which of its prompt's choices it is.
    call_id: str = ""
    choice: int = 0
    adapter_name: str = ""
    prompt_only: bool = False


def unpack_requests(call: pb.Call, session: GatewaySession, now: float) -> dict[Request, RequestContext]:
    """A request for each choice. They all refer to one copy of the call's options."""
    sampling = Sampling()
    sampling.CopyFrom(call.sampling)  # A reference would keep the whole message alive.
    # Each read of a protobuf field makes a new object.
    stop_token_ids = frozenset(sampling.stop_token_ids)
    cache_salt = call.cache_salt
    grammar = sampling.grammar
    adapter = call.adapter.fingerprint
    owner = session.call_of(call)
    shared = RequestContext(session, 0, sampling, call.awaits_ending, call.traceparent, call_id=call.request_id)
    shared = replace(shared, adapter_name=call.adapter.name, prompt_only=call.prompt_only)
    # A scope keeps cached features apart as it does blocks, or the time to an answer would tell who has sent an image.
    scope = cache_scope(owner.tenant, cache_salt)
    suffix = hashlib.sha256(scope).digest() if scope else b""
    image_files = {file.hash + suffix: file.data for file in call.images}
    contexts = {}
    for prompt in call.prompts:
        prompt_ids = array("i", prompt.tokens.ids)
        images = tuple(ImageSpan(s.hash + suffix, s.start, s.end, s.num_tokens, s.columns) for s in prompt.images)
        for choice in prompt.choices:
            request = Request(
                call.request_id + choice.id_suffix,
                prompt_ids + array("i", choice.output_ids),
                len(prompt_ids),
                prompt.max_tokens,
                _timeline(choice, call.waited_seconds, now),
                stop_token_ids=stop_token_ids,
                open_ended=call.open_ended,
                call=owner,
                priority=call.priority,
                cache_salt=cache_salt,
                adapter=adapter,
                grammar=grammar,
                wants_prompt_logprobs=choice.wants_prompt_logprobs,
                deadline=_deadline(choice, now),
                images=images,
                image_files=image_files,
            )
            if choice.output_ids:
                request.timeline.num_prefilled_tokens = len(prompt_ids)
            attempt = choice.resumption.count
            contexts[request] = replace(shared, key=choice.key, seed=choice.seed, attempt=attempt, choice=choice.choice)
    return contexts


def unpack_job(call: pb.Call, session: GatewaySession, now: float) -> tuple[EncoderJob, RequestContext]:
    submission = call.job.submission
    inputs = call.job.inputs
    lengths = [len(each.token_ids) for each in inputs]
    timeline = _timeline(submission, call.waited_seconds, now)
    job = EncoderJob(
        call.request_id,
        lengths,
        call.job.num_tokens,
        timeline,
        call=session.call_of(call),
        priority=call.priority,
        deadline=_deadline(submission, now),
    )
    attempt = submission.resumption.count
    return job, RequestContext(
        session, submission.key, call.sampling, False, call.traceparent, attempt=attempt, inputs=inputs, call_id=job.id
    )


def _deadline(submission: pb.Submission, now: float) -> float | None:
    return now + submission.timeout_seconds if submission.HasField("timeout_seconds") else None


def _timeline(submission: pb.Submission, waited: float, now: float) -> Timeline:
    timeline = Timeline(arrived=now - submission.elapsed_seconds, queued=now)
    if submission.HasField("resumption"):
        earlier = submission.resumption
        timeline.num_migrations = earlier.count
        timeline.queued = timeline.arrived + earlier.submitted_seconds
        if submission.output_ids:
            # When it left the lost scheduler's queue is unknown, so that wait counts as prefill.
            timeline.scheduled = timeline.queued
            timeline.first_token = timeline.arrived + earlier.first_token_seconds
            timeline.last_token = timeline.arrived + earlier.last_token_seconds
    # Waiting for a scheduler or a worker is no work of the gateway's, although it happened there.
    timeline.queued = max(timeline.arrived, timeline.queued - waited)
    return timeline
