"""The model runner. Each step of a plan is prepare, forward and sample, and the plan then reports its result.

A plan is one step, unless it is a burst: decodes that go on for as many steps as fit in its time.
On a GPU, sampling is asynchronous. A step is queued, its tokens feed the next step on the device, and the slots hold
placeholders for them until they have been copied back. After its steps, a plan may spend some time on encoding images.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from steeple.v1.worker_pb2 import ExecuteRequest, ExecuteResponse
from worker_svc.devices import Device, QueuingDevice
from worker_svc.engine.image_encoder import ImageEncoder
from worker_svc.engine.image_table import ImageTable
from worker_svc.engine.plan_result import PlanResult
from worker_svc.engine.queued_step import QueuedStep
from worker_svc.engine.slot_table import SlotTable
from worker_svc.kv.kept_cache import KeptCache
from worker_svc.rows import Row, forward
from worker_svc.sampling.sampler import Sampler
from worker_svc.speculation.speculator import Speculator
from worker_svc.step.slot import Slot
from worker_svc.vision import VisionModel

# With nothing to run, the scheduler polls for compiled grammars with empty plans. A new request waits no longer.
GRAMMAR_WAIT_SECONDS = 0.01


class Runner:
    """Lives as long as the worker's gRPC stream from one scheduler."""

    def __init__(
        self,
        device: Device,
        sampler: Sampler,
        speculator: Speculator | None,
        may_go_on: Callable[[int], bool],
        cache: KeptCache,
        vision: VisionModel[Any] | None = None,
    ) -> None:
        """`may_go_on` can end the burst, or the idle encoding, of the plan with that number."""
        self._images = ImageEncoder(vision, device, cache.image_features) if vision else None
        self._table = SlotTable(device.limits, sampler.grammars, ImageTable(self._images), cache)
        self._device = device
        self._sampler = sampler
        self._speculator = speculator
        self._may_go_on = may_go_on
        self._queuing = device if isinstance(device, QueuingDevice) else None
        # The last step, while its tokens have yet to reach the host.
        self._queued: QueuedStep | None = None

    @torch.no_grad()
    def launch(self, plan: ExecuteRequest) -> ExecuteResponse | PlanResult:
        """vLLM's execute_model. Returns the response, or a pending one while the last step is still queued on a GPU."""
        self._read_all_but_the_last_step()
        decoding, chunks = self._table.apply(plan)
        images = self._images if self._images and self._images.has_work and plan.encode_seconds > 0 else None
        outcome: ExecuteResponse | PlanResult
        if decoding or chunks:
            outcome = self._run_steps(plan, decoding, chunks)
        else:
            self._table.wait_for_a_grammar(0 if images else GRAMMAR_WAIT_SECONDS)
            outcome = ExecuteResponse(step=plan.step, compiling=self._table.compiling, num_steps=0)
        return self._encode(images, plan, outcome) if images else outcome

    def _encode(
        self, images: ImageEncoder, plan: ExecuteRequest, outcome: ExecuteResponse | PlanResult
    ) -> ExecuteResponse:
        """Begins once the device has run all the steps, so that their time and the tower's are told apart."""
        may_go_on = partial(self._may_go_on, plan.step)
        response = outcome if isinstance(outcome, ExecuteResponse) else outcome.result()
        self._wait()
        may_go_on()  # Asking lets earlier plans' results out, which must not wait for the tower.
        started = perf_counter()
        response.encoded.extend(images.run(plan.encode_seconds, not plan.slots, may_go_on))
        response.encode_seconds = perf_counter() - started
        return response

    def _run_steps(self, plan: ExecuteRequest, decoding: list[Slot], chunks: list[Row]) -> ExecuteResponse | PlanResult:
        result = PlanResult(plan.step, decoding + [row.slot for row in chunks if row.num_logits], self._queued)
        if any(slot.adapter for slot in decoding):  # Rows that are side by side share one read of their adapter.
            decoding = sorted(decoding, key=lambda slot: slot.adapter.fingerprint if slot.adapter else "")
        step_began = perf_counter()
        deadline = step_began + plan.burst_seconds

        while rows := self._prepare_decodes(decoding, may_draft=not chunks) + chunks:
            logits = forward(self._device, rows)
            self._sample(logits, [row for row in rows if row.num_logits], result)
            if self._speculator:
                self._speculator.follow(rows, self._read_all_but_the_last_step)
            result.num_steps += 1

            # A burst ends with any of its requests, which should hear of that and give up its slot.
            if chunks or any(row.slot.is_finished for row in rows):
                break
            now = perf_counter()
            if now + (now - step_began) > deadline or not self._may_go_on(plan.step):
                break
            step_began = now
            self._read_all_but_the_last_step()

        return result.report(self._queued, self._table.compiling)

    def _prepare_decodes(self, slots: list[Slot], may_draft: bool) -> list[Row]:
        """A row for each slot that has room, with draft tokens where speculative decoding is likely to pay."""
        speculator = self._speculator if may_draft else None
        if speculator and self._queued and speculator.looks_promising([slot for slot in slots if slot.room > 0]):
            self._wait()  # A draft follows from the last token.
        slots = [slot for slot in slots if slot.room > 0]
        if speculator is None or self._queued:
            return list(map(Row.decode, slots))
        # Rows of one token go first, where a device expects the rows for its decode kernel.
        return sorted(map(Row.decode, slots, speculator.propose(slots)), key=lambda row: row.num_logits > 1)

    def _sample(self, logits: Tensor, rows: list[Row], result: PlanResult) -> None:
        """Where it can, it leaves the tokens on the device, so that the next step is launched without a wait."""
        if self._queuing and not any(row.num_logits > 1 or self._sampler.needs_host(row.slot) for row in rows):
            slots = [row.slot for row in rows]
            sampled = self._sampler.sample_on_device(logits, slots)[:2] if slots else ()
            if sampled:
                self._queuing.feed(sampled[0])
            self._queued = QueuedStep(slots, self._queuing.read_back(sampled), self._queued)
        else:
            self._wait()
            self._sample_and_verify(logits, rows, result)

    def _sample_and_verify(self, logits: Tensor, rows: list[Row], result: PlanResult) -> None:
        """Samples position by position, as without drafts. Accepts draft tokens until one differs from the sample."""
        firsts = accumulate((row.num_logits for row in rows), initial=0)
        # For each row that has another token to sample: its slot, its unchecked drafts, and where those logits are.
        active = [(row.slot, row.drafts, first) for row, first in zip(rows, firsts, strict=False)]
        result.drafted.update({slot: len(drafts) for slot, drafts, _ in active if drafts})
        while active:
            own = logits if len(active) == len(logits) else logits[[place for _, _, place in active]]
            tokens, details = self._sampler.sample(own, [slot for slot, _, _ in active])
            checked = active
            active = []
            for index, (slot, drafts, place) in enumerate(checked):
                slot.set_token(len(slot.tokens), tokens[index], details.get(index))
                if drafts and drafts[0] == tokens[index]:
                    result.accepted[slot] += 1
                    if not slot.has_ended:
                        active.append((slot, drafts[1:], place + 1))

    def _wait(self) -> None:
        if self._queued:
            self._queued.wait()
            self._queued = None

    def _read_all_but_the_last_step(self) -> None:
        """The device can fill in the placeholders of its last step only."""
        if self._queued:
            self._queued.read_previous()
