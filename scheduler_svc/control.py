"""What operators and tenants ask of a running fleet: its requests, the end of one, and changes to its adapters."""

from collections.abc import Iterator
from heapq import nsmallest
from time import monotonic, time_ns

import structlog

from scheduler_svc.core.adapters import Adapter
from scheduler_svc.core.encoder_job import EncoderJob
from scheduler_svc.core.request import Request
from scheduler_svc.dispatch.decoder import Dispatcher
from scheduler_svc.dispatch.session import RequestContext
from scheduler_svc.revisions import Revision, Revisions
from steeple.common.waiting import wait_until
from steeple.errors import InvalidRequestError, RequestNotFoundError, UnavailableError
from steeple.v1 import inference_pb2 as public

log = structlog.get_logger()

MAX_LISTED_REQUESTS = 1000
# Of one revision.
MAX_ADAPTERS = 1024
LOAD_SECONDS = 300.0

Unfinished = tuple[Revision, Request | EncoderJob, RequestContext]


def activity(revisions: Revisions, tenant: str | None) -> public.GetActivityResponse:
    now = monotonic()
    unfinished = list(_unfinished(revisions, tenant))
    tenants: dict[str, public.TenantStatus] = {}
    for _, request, _ in unfinished:
        owner = request.call.tenant
        if owner.name not in tenants:
            tenants[owner.name] = public.TenantStatus(name=owner.name, weight=request.share.weight)
        if _is_queued(request):
            tenants[owner.name].num_waiting += 1
        else:
            tenants[owner.name].num_running += 1
            tenants[owner.name].tokens_per_second += _speed(request, now)
    listed = nsmallest(
        MAX_LISTED_REQUESTS, unfinished, key=lambda each: (_is_queued(each[1]), each[1].timeline.arrived)
    )
    return public.GetActivityResponse(
        tenants=[tenants[name] for name in sorted(tenants)], requests=[_request_status(*each, now) for each in listed]
    )


def cancel(revisions: Revisions, request_id: str, tenant: str | None) -> int:
    """Ends every call with that id, or with a choice of that id. Returns how many choices they had left."""
    unfinished = list(_unfinished(revisions, tenant))
    calls = {request.call for _, request, context in unfinished if context.call_id == request_id}
    calls = calls or {request.call for _, request, _ in unfinished if request.id == request_id}
    if not calls:
        raise RequestNotFoundError(f"no unfinished request has the id {request_id!r}")
    if len(owners := {call.tenant.name for call in calls}) > 1:
        raise InvalidRequestError(f"the tenants {sorted(owners)} all use that id, so the tenant must be given")
    doomed = [(revision, request) for revision, request, _ in unfinished if request.call in calls]
    for revision, request in doomed:
        revision.dispatcher.cancel(request)
    return len(doomed)


async def load_adapter(revisions: Revisions, adapter: Adapter, replaces: bool) -> Adapter:
    """The name changes only if every worker that stays has read the same weights."""
    dispatcher = next((each.dispatcher for each in revisions if each.id == adapter.revision), None)
    if not isinstance(dispatcher, Dispatcher):
        raise UnavailableError("the model has no worker that could read the adapter")
    _check_name(revisions, adapter, replaces)
    workers = dispatcher.adapters
    loads = {replica: worker.load(adapter.path) for replica, worker in workers.items() if not replica.draining}

    def have_ended() -> bool:
        return all(load.fingerprint or load.error or replica not in workers for replica, load in loads.items())

    if not await wait_until(have_ended, LOAD_SECONDS):
        raise UnavailableError(f"the workers did not read the adapter in {LOAD_SECONDS:g} s")
    if error := next((load.error for load in loads.values() if load.error), None):
        raise InvalidRequestError(error)
    fingerprints = {load.fingerprint for load in loads.values() if load.fingerprint}
    if not fingerprints:
        raise UnavailableError("the model has no worker that could read the adapter")
    if len(fingerprints) > 1:
        raise InvalidRequestError("the workers found different weights at that path; they need the same --lora-dir")
    _check_name(revisions, adapter, replaces)  # Another load may have ended meanwhile.
    adapter = revisions.adapters.change(adapter._replace(fingerprint=fingerprints.pop()), time_ns())
    log.info("adapter_loaded", adapter=adapter.name, fingerprint=adapter.fingerprint, revision=adapter.revision)
    return adapter


def _check_name(revisions: Revisions, adapter: Adapter, replaces: bool) -> None:
    names = {each.name for each in revisions.adapters.routes(adapter.revision)}
    if adapter.name in names and not replaces:
        message = f"the adapter {adapter.name!r} is loaded; load_inplace replaces it"
        raise InvalidRequestError(message, param="lora_name")
    if len(names | {adapter.name}) > MAX_ADAPTERS:
        raise InvalidRequestError(f"the model has {MAX_ADAPTERS} adapters already, which is the limit")


def unload_adapter(revisions: Revisions, name: str) -> Adapter:
    log.info("adapter_unloaded", adapter=name)
    return revisions.adapters.change(Adapter(name), time_ns())


def _unfinished(revisions: Revisions, tenant: str | None) -> Iterator[Unfinished]:
    for revision in revisions:
        for request, context in revision.dispatcher.contexts.items():
            if request.end is None and tenant in (None, request.call.tenant.name):
                yield revision, request, context


def _request_status(
    revision: Revision, request: Request | EncoderJob, context: RequestContext, now: float
) -> public.RequestStatus:
    return public.RequestStatus(
        request_id=request.id,
        tenant=request.call.tenant.name,
        model=context.adapter_name or revision.name,
        phase=_phase(request),
        worker=None if _is_queued(request) else request.timeline.worker,
        num_prompt_tokens=request.prompt_len,
        num_prefilled_tokens=request.timeline.num_prefilled_tokens,
        num_generation_tokens=request.num_generated,
        age_seconds=now - request.timeline.arrived,
        tokens_per_second=_speed(request, now),
    )


def _phase(request: Request | EncoderJob) -> public.RequestPhase:
    if isinstance(request, EncoderJob):
        return public.REQUEST_PHASE_QUEUED if request.timeline.scheduled is None else public.REQUEST_PHASE_PREFILL
    if request.sequence is None:
        return public.REQUEST_PHASE_PREPARING if request.preparation else public.REQUEST_PHASE_QUEUED
    has_token = len(request.tokens) > request.sequence.admitted_len
    return public.REQUEST_PHASE_DECODE if has_token else public.REQUEST_PHASE_PREFILL


def _is_queued(request: Request | EncoderJob) -> bool:
    return _phase(request) == public.REQUEST_PHASE_QUEUED


def _speed(request: Request | EncoderJob, now: float) -> float:
    timeline = request.timeline
    if _phase(request) not in (public.REQUEST_PHASE_PREFILL, public.REQUEST_PHASE_DECODE):
        return 0.0
    if timeline.first_token is None:
        num_tokens = timeline.num_prefilled_tokens - timeline.num_cached_tokens
        seconds = now - (timeline.scheduled or now)
    else:
        num_tokens = request.num_generated - 1
        seconds = (timeline.last_token or now) - timeline.first_token
    return num_tokens / seconds if seconds > 0 else 0.0
