"""Turns one worker's plans into messages. The options of a call go to it once, however many choices it runs."""

from collections.abc import Mapping
from typing import Any

from scheduler_svc.core.plan import Plan
from scheduler_svc.core.request import Request
from scheduler_svc.dispatch.session import RequestContext
from steeple.common.logs import trace_id_of
from steeple.v1.worker_pb2 import ExecuteRequest, ImageSpan, Sampling


class PlanSerializer:
    def __init__(self, contexts: Mapping[Request, RequestContext]) -> None:
        self._contexts = contexts
        # The options that the worker has, by slot.
        self._sent: dict[int, Sampling] = {}

    def serialize(self, plan: Plan) -> ExecuteRequest:
        message = ExecuteRequest(
            step=plan.step,
            releases=plan.releases,
            slots=plan.slots,
            starts=plan.starts,
            counts=plan.counts,
            samples=plan.samples,
            num_decodes=plan.num_decodes,
            new_block_slots=plan.new_block_slots,
            new_blocks=plan.new_blocks,
            new_window_blocks=plan.new_window_blocks,
            new_snapshots=plan.new_snapshots,
            burst_seconds=plan.burst_seconds,
            image_releases=plan.image_releases,
            encode_seconds=plan.encode_seconds,
        )
        for file in plan.images:
            message.images.add(hash=file.hash, data=file.data, num_tokens=file.num_tokens)
        for cached in plan.published:
            message.published.add(**cached._asdict())
        for load in plan.loads:
            message.loads.add(**load._asdict())
        for handoff in plan.handoffs:
            message.handoffs.add(**handoff._asdict())
        for slot in plan.releases:
            self._sent.pop(slot, None)
        for slot, request in plan.preparations:
            options = self._options(slot, self._contexts[request].sampling)
            message.preparations.add(slot=slot, output_ids=request.tokens[request.prompt_len :], **options)
        for admission in plan.admissions:
            request = admission.request
            context = self._contexts[request]
            message.admissions.add(
                slot=admission.slot,
                request_id=request.id,
                token_ids=admission.token_ids,
                prompt_len=request.prompt_len,
                shared_blocks=admission.shared_blocks,
                shared_window_blocks=admission.shared_window_blocks,
                snapshot=admission.snapshot,
                num_partial_tokens=admission.num_partial_tokens,
                max_len=admission.max_len,
                adapter=request.adapter,
                trace_id=trace_id_of(context.traceparent),
                seed=context.seed,
                skips_prompt_logprobs=not request.wants_prompt_logprobs,
                images=[ImageSpan(**image._asdict()) for image in request.images],
                **self._options(admission.slot, context.sampling),
            )
        return message

    def _options(self, slot: int, sampling: Sampling) -> dict[str, Any]:
        """The field that gives the slot its sampling options: in full, or as the slot that has them already."""
        holder = next((other for other, sent in self._sent.items() if sent is sampling), None)
        self._sent[slot] = sampling
        return {"sampling": sampling} if holder is None else {"same_as_slot": holder}
