"""Carries messages between the streams and the core. Nothing here waits, so no peer can hold up another."""

import asyncio
from collections.abc import Mapping
from time import monotonic

import structlog

from scheduler_svc.core.plan import Output, Plan, Result
from scheduler_svc.core.replica import Replica
from scheduler_svc.core.request import End, Request
from scheduler_svc.core.scheduler import NeverFitsError, QueueFullError, Scheduler
from scheduler_svc.plan_encoder import PlanEncoder
from scheduler_svc.recorder import Recorder
from scheduler_svc.session import Session, Ticket, unpack
from steeple import errors
from steeple.v1 import inference_pb2 as public
from steeple.v1 import scheduler_pb2 as pb
from steeple.v1 import worker_pb2

log = structlog.get_logger()

FINISH_REASONS = {
    End.STOP: public.FINISH_REASON_STOP,
    End.LENGTH: public.FINISH_REASON_LENGTH,
    End.ABORT: public.FINISH_REASON_ABORT,
}
ERRORS = {
    End.DEADLINE: errors.DeadlineExceededError,
    End.NO_WORKER: errors.UnavailableError,
    End.INVALID: errors.InvalidRequestError,
    End.FAILED: errors.InternalError,
}
# A gateway that was only cut off may resume a request, which must then not have an abort record too.
ORPHAN_SECONDS = 5.0
# None ends the worker's stream.
PlanQueue = asyncio.Queue[worker_pb2.ExecuteRequest | None]


class Dispatcher:
    def __init__(self, core: Scheduler, recorder: Recorder) -> None:
        self.core = core
        self.tickets: dict[Request, Ticket] = {}
        self.plan_queues: dict[Replica, PlanQueue] = {}
        self._encoders: dict[Replica, PlanEncoder] = {}
        self._recorder = recorder
        self._by_key: dict[int, Request] = {}
        # Aborted because their gateway's stream broke, oldest first, with when that was.
        self._orphans: dict[Request, float] = {}

    def connect(self, replica: Replica) -> PlanQueue:
        self.plan_queues[replica], self._encoders[replica] = PlanQueue(), PlanEncoder(self.tickets)
        return self.plan_queues[replica]

    def disconnect(self, replica: Replica) -> None:
        del self.plan_queues[replica], self._encoders[replica]
        self.deliver(self.core.remove_worker(replica, monotonic()))

    def submit(self, session: Session, call: pb.Call) -> None:
        now = monotonic()
        tickets = unpack(call, session, now)
        try:
            self.core.submit([request for request in tickets if request.num_generated < request.max_tokens])
        except (NeverFitsError, QueueFullError) as error:
            refusal = errors.OverloadedError if isinstance(error, QueueFullError) else errors.InvalidRequestError
            for ticket in tickets.values():
                _fail(session.update(ticket.key), refusal(error))
            return
        for request, ticket in tickets.items():
            if earlier := self._by_key.get(ticket.key):
                self.core.finish(earlier, End.ABORT, now)
                self._forget(earlier)
            session.requests[ticket.key] = self._by_key[ticket.key] = request
            self.tickets[request] = ticket
            if request.num_generated >= request.max_tokens:
                # It ended under a lost scheduler, which still owed it a record.
                request.end, request.timeline.ended = End.LENGTH, request.timeline.last_token

    def end(self, session: Session, ending: pb.Ending) -> None:
        if (request := session.requests.get(ending.key)) is None:
            return
        last_token = request.timeline.last_token
        if ending.reason == public.FINISH_REASON_ABORT or last_token is None:
            self.core.finish(request, End.ABORT, monotonic())
            self._close(request, session.update(ending.key))
        else:
            end = End.STOP if ending.reason == public.FINISH_REASON_STOP else End.LENGTH
            self.core.finish(request, end, last_token)
            self._close(request, session.update(ending.key), end, ending.num_tokens)

    def end_session(self, session: Session) -> None:
        now = monotonic()
        for request in session.requests.values():
            self.core.finish(request, End.ABORT, now)
            self._orphans[request] = now

    def record_orphans(self, grace: float) -> None:
        for request in [request for request, since in self._orphans.items() if monotonic() - since >= grace]:
            self._close(request, pb.Update())

    def complete(self, replica: Replica, response: worker_pb2.ExecuteResponse) -> None:
        details, result = dict(response.details), decode_result(response)
        now = monotonic()
        if self._recorder.step_trace and replica.in_flight:
            self._recorder.step_trace.add(replica.id, replica.in_flight[0], replica.step_started, now)
        self.deliver(self.core.complete(replica, result, now), details)

    def deliver(self, outputs: list[Output], details: Mapping[int, worker_pb2.TokenDetail] | None = None) -> None:
        for request, token_ids, first in outputs:
            ticket, update = self.tickets[request], None
            for position, token_id in enumerate(token_ids, first):
                update = ticket.session.update(ticket.key, details.get(position) if details else None)
                update.token_id = token_id
            if request.end is None:
                continue
            if update is None or request.end in ERRORS:
                update = ticket.session.update(ticket.key)
            if ticket.awaits_ending and request.end in FINISH_REASONS:
                update.finish_reason = FINISH_REASONS[request.end]
            else:
                self._close(request, update)

    def dispatch(self) -> None:
        """Gives every worker the plans that it can take. One at a time in turn, so that none grabs the whole queue."""
        for _ in range(self.core.config.plans_in_flight):
            for replica, queue in self.plan_queues.items():
                if plan := self.core.plan(replica, monotonic()):
                    queue.put_nowait(self._encoders[replica].encode(plan))
        for replica, queue in self.plan_queues.items():
            if not replica.in_flight and self.core.can_hand_over(replica):
                queue.put_nowait(None)

    def hurry(self, num_new: int) -> None:
        for replica in self.core.workers_to_hurry(num_new):
            self.plan_queues[replica].put_nowait(worker_pb2.ExecuteRequest(hurry=True))

    def _close(self, request: Request, update: pb.Update, end: End | None = None, num_tokens: int = 0) -> None:
        """Writes the request's one record, and forgets it."""
        ticket = self._forget(request)
        end = end or request.end
        assert end is not None
        num_tokens = num_tokens or request.num_generated
        record = self._recorder.finished(request, end, num_tokens, ticket.traceparent, ticket.key, ticket.attempt)
        update.timings.CopyFrom(public.Timings(**record))
        if end in ERRORS:
            _fail(update, ERRORS[end](request.error))
        else:
            update.finish_reason = FINISH_REASONS[end]

    def _forget(self, request: Request) -> Ticket:
        ticket = self.tickets.pop(request)
        del self._by_key[ticket.key], ticket.session.requests[ticket.key]
        self._orphans.pop(request, None)
        return ticket


def encode_plan(plan: Plan, tickets: Mapping[Request, Ticket]) -> worker_pb2.ExecuteRequest:
    """A plan by itself, which counts on nothing that earlier plans sent."""
    return PlanEncoder(tickets).encode(plan)


def decode_result(response: worker_pb2.ExecuteResponse) -> Result:
    errors = {at: (End.INVALID if d.invalid else End.FAILED, d.error) for at, d in response.details.items() if d.error}
    return Result(
        response.step,
        list(response.token_ids),
        response.seconds,
        errors,
        set(response.compiling),
        list(response.yields),
        response.num_steps if response.HasField("num_steps") else 1,
        list(response.drafted),
        list(response.accepted),
    )


def _fail(update: pb.Update, error: errors.SteepleError) -> None:
    update.finish_reason = public.FINISH_REASON_ERROR
    update.error_code, update.error = error.code.value[0], str(error)
