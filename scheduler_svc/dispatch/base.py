"""What the dispatchers of decoders and of encoders share: a request's way in, its end, and its one record."""

import asyncio
from abc import ABC, abstractmethod
from time import monotonic
from typing import Generic

from scheduler_svc.core.base_scheduler import BaseScheduler, NeverFitsError, QueueFullError, ReplicaT
from scheduler_svc.core.quotas import Quotas, RateLimitError
from scheduler_svc.core.replicas.base import RequestT
from scheduler_svc.core.request import End
from scheduler_svc.dispatch.session import IMAGE_HASH_BYTES, GatewaySession, RequestContext
from scheduler_svc.telemetry.recorder import Recorder
from scheduler_svc.telemetry.timing_log import Labels, timing_record
from steeple import errors
from steeple.common.logs import trace_id_of
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1 import worker_pb2

FINISH_REASONS = {
    End.STOP: public.FINISH_REASON_STOP,
    End.LENGTH: public.FINISH_REASON_LENGTH,
    End.ABORT: public.FINISH_REASON_ABORT,
}
ERRORS = {
    End.DEADLINE: errors.DeadlineExceededError,
    End.CANCELLED: errors.CancelledError,
    End.NO_WORKER: errors.UnavailableError,
    End.INVALID: errors.InvalidRequestError,
    End.FAILED: errors.InternalError,
}
# A gateway that was only cut off may resume a request, which must then not have an abort record too.
ORPHAN_SECONDS = 5.0
# None ends the worker's stream.
PlanQueue = asyncio.Queue[worker_pb2.ExecuteRequest | None]


class BaseDispatcher(ABC, Generic[RequestT, ReplicaT]):
    """Serves one revision of a model. Nothing here waits, so no peer can hold up another."""

    def __init__(
        self, core: BaseScheduler[RequestT, ReplicaT], quotas: Quotas, recorder: Recorder, model: str, revision: str
    ) -> None:
        self.core: BaseScheduler[RequestT, ReplicaT] = core
        self.contexts: dict[RequestT, RequestContext] = {}
        self.plan_queues: dict[ReplicaT, PlanQueue] = {}
        self._quotas = quotas
        self._recorder = recorder
        self._model = model
        self._revision = revision
        self._by_key: dict[int, RequestT] = {}
        # Aborted because their gateway's stream broke, oldest first, with when that was.
        self._orphans: dict[RequestT, float] = {}

    @abstractmethod
    def submit(self, session: GatewaySession, call: pb.Call) -> None:
        """Queues the call or refuses it."""

    @abstractmethod
    def _send_plans(self) -> None:
        """Gives every worker the plans that it can take."""

    @abstractmethod
    def complete(self, replica: ReplicaT, response: worker_pb2.ExecuteResponse) -> None:
        """Applies the result of the worker's oldest plan, or news of its KV store or its adapters."""

    def dispatch(self) -> None:
        """Sends plans, and ends the streams of the draining workers that may leave."""
        self._send_plans()
        for replica, queue in self.plan_queues.items():
            if replica.draining and not replica.in_flight and self.core.can_hand_over(replica):
                queue.put_nowait(None)

    def hurry(self, num_new: int) -> None:
        """Only a decoder has bursts to cut short."""

    def connect(self, replica: ReplicaT, listing: worker_pb2.CacheListing) -> None:
        self.plan_queues[replica] = PlanQueue()

    def disconnect(self, replica: ReplicaT) -> None:
        del self.plan_queues[replica]
        self._close_all(self.core.remove_worker(replica, monotonic()))

    def expire(self) -> None:
        self._close_all(self.core.expire(monotonic()))

    def end(self, session: GatewaySession, ending: pb.Ending) -> None:
        request = self._by_key.get(ending.key)
        if request is None or self.contexts[request].session is not session:
            return
        last_token = request.timeline.last_token
        if ending.withdrawn:
            self._drop(request)
        elif ending.reason == public.FINISH_REASON_ABORT or last_token is None:
            self.core.finish(request, End.ABORT, monotonic())
            self._close(request, session.update(ending.key))
        else:
            end = End.STOP if ending.reason == public.FINISH_REASON_STOP else End.LENGTH
            self.core.finish(request, end, last_token)
            self._close(request, session.update(ending.key), end, ending.num_tokens)

    def cancel(self, request: RequestT) -> None:
        self.core.finish(request, End.CANCELLED, monotonic(), "the request was cancelled, by its tenant or an admin")
        self._close_all([request])

    def end_session(self, session: GatewaySession) -> None:
        now = monotonic()
        for request, context in self.contexts.items():
            if context.session is session:
                self.core.finish(request, End.ABORT, now)
                self._orphans[request] = now
                # Only its record waits. Its client is probably trying another gateway already.
                self._quotas.close(request.call)

    def record_orphans(self, grace: float) -> None:
        for request in [request for request, since in self._orphans.items() if monotonic() - since >= grace]:
            self._close(request, pb.Update())

    def _admit(self, contexts: dict[RequestT, RequestContext], to_queue: list[RequestT]) -> None:
        """They are of one call. If a scheduler has had it before, it is neither refused nor charged again."""
        now = monotonic()
        first = next(iter(contexts))
        tenant = first.call.tenant
        is_new = not first.timeline.num_migrations
        num_tokens = sum(request.prompt_len for request, context in contexts.items() if is_new and not context.choice)
        try:
            if is_new:
                self._quotas.check(tenant, num_tokens, now)
            self.core.submit(to_queue)
        except (NeverFitsError, QueueFullError, RateLimitError) as error:
            self._refuse(contexts, error)
            return
        self._quotas.open(first.call, len(contexts), now)
        self._quotas.charge(tenant, num_tokens, now)
        self._recorder.metrics.watch_tenant(tenant.name)
        for request, context in contexts.items():
            if earlier := self._by_key.get(context.key):
                self._drop(earlier)
            self._by_key[context.key] = request
            self.contexts[request] = context

    def _refuse(self, contexts: dict[RequestT, RequestContext], error: Exception) -> None:
        refusal = errors.InvalidRequestError if isinstance(error, NeverFitsError) else errors.OverloadedError
        if refusal is errors.OverloadedError:
            self._recorder.metrics.count_refusal(next(iter(contexts)).call.tenant.name)
        for context in contexts.values():
            update = context.session.update(context.key)
            _fail(update, refusal(error))
            if isinstance(error, RateLimitError):
                update.retry_after_seconds = error.retry_after
                update.rate_limits.update(error.headers)

    def _close_all(self, requests: list[RequestT]) -> None:
        for request in requests:
            context = self.contexts[request]
            self._close(request, context.session.update(context.key))

    def _close(self, request: RequestT, update: pb.Update, end: End | None = None, num_tokens: int = 0) -> None:
        """Writes the request's one record, and forgets it."""
        context = self._forget(request)
        end = end or request.end
        assert end is not None
        labels = Labels(
            trace_id_of(context.traceparent),
            context.key,
            context.attempt,
            self._model,
            self._revision,
            context.adapter_name,
            context.choice,
        )
        record = timing_record(request, end, 0 if context.prompt_only else num_tokens or request.num_generated, labels)
        self._recorder.write(record, request.timeline, context.traceparent)
        update.timings.CopyFrom(public.Timings(**record))
        if end in ERRORS:
            _fail(update, ERRORS[end](request.error))
            update.invalid_image = request.invalid_image[:IMAGE_HASH_BYTES]
        else:
            update.finish_reason = FINISH_REASONS[end]

    def _drop(self, request: RequestT) -> None:
        """It goes on as another submission, which will get the record."""
        self.core.finish(request, End.ABORT, monotonic())
        self._forget(request)

    def _forget(self, request: RequestT) -> RequestContext:
        context = self.contexts.pop(request)
        del self._by_key[context.key]
        if self._orphans.pop(request, None) is None:
            self._quotas.close(request.call)
        return context


def parse_errors(response: worker_pb2.ExecuteResponse) -> dict[int, tuple[End, str]]:
    return {at: parse_failure(detail) for at, detail in response.details.items() if detail.error}


def parse_failure(failed: worker_pb2.TokenDetail | worker_pb2.EncodedImage) -> tuple[End, str]:
    return End.INVALID if failed.invalid else End.FAILED, failed.error


def _fail(update: pb.Update, error: errors.SteepleError) -> None:
    update.finish_reason = public.FINISH_REASON_ERROR
    update.error_code = error.code.value[0]
    update.error = str(error)
