"""One choice of a call. It remembers enough to be submitted again, to another scheduler."""

from array import array
from datetime import UTC, datetime
from time import monotonic

from gateway.link.open_call import add_times
from gateway.output.processor import OutputProcessor, Responses
from gateway.prompt.choice_request import ChoiceRequest
from gateway.prompt.vocabulary import Vocabulary
from steeple.common.logs import trace_id_of
from steeple.v1 import inference_pb2 as pb
from steeple.v1.scheduler_pb2 import Call, Ending, Resumption, Submission, Update


class Choice:
    def __init__(self, index: int, request: ChoiceRequest, vocabulary: Vocabulary, arrived: float) -> None:
        self.index = index
        self.request = request
        # Generation sets these: the key that names it to schedulers, and what follows the request id in its record.
        self.key = 0
        self.id_suffix = ""
        # Why it ended, once it has. The scheduler needs this to write the timing record.
        self.ending: Ending | None = None
        self._vocabulary = vocabulary
        self._arrived = arrived
        self._output = array("i")
        self._processor = OutputProcessor(request, vocabulary)
        self._history: Resumption | None = None

    @property
    def num_generated(self) -> int:
        return len(self._output)

    def submit(self, deadline: float | None) -> Submission:
        """What a scheduler needs to run it. After a failover, that includes the tokens generated so far."""
        request = self.request
        submission = Submission(
            key=self.key,
            id_suffix=self.id_suffix,
            seed=request.seed,
            wants_prompt_logprobs=request.index_in_prompt == 0 and request.sampling.HasField("prompt_logprobs"),
            output_ids=self._output,
            choice=request.index_in_prompt,
        )
        self._history = add_times(submission, self._history, self._arrived, deadline)
        return submission

    def own_timings(self, call: Call) -> pb.Timings:
        """What this gateway saw of a choice that has ended, for when no scheduler gives its record."""
        seen = self._history
        assert seen is not None and self.ending is not None
        decode = seen.last_token_seconds - seen.first_token_seconds
        waited = call.waited_seconds
        gaps = self.num_generated - 1
        return pb.Timings(
            schema_version=1,
            timestamp=datetime.now(UTC).isoformat(timespec="microseconds"),
            request_id=call.request_id + self.id_suffix,
            trace_id=trace_id_of(call.traceparent),
            finish_reason="stop" if self.ending.reason == pb.FINISH_REASON_STOP else "length",
            num_prompt_tokens=self.request.prompt_len,
            num_generation_tokens=self.num_generated,
            num_images=len(self.request.images),
            max_tokens_param=self.request.max_tokens,
            e2e_latency_seconds=seen.last_token_seconds,
            gateway_time_seconds=max(0, seen.submitted_seconds - waited),
            queued_time_seconds=min(waited, seen.submitted_seconds),
            prefill_time_seconds=seen.first_token_seconds - seen.submitted_seconds,
            decode_time_seconds=decode,
            inference_time_seconds=seen.last_token_seconds - seen.submitted_seconds,
            mean_time_per_output_token_seconds=decode / gaps if gaps else None,
            num_migrations=seen.count,
            key=f"{self.key:016x}",
            attempt=seen.count,
            model=self._vocabulary.model.name,
            revision=self._vocabulary.model.revision,
            tenant=call.tenant.name or None,
            adapter=call.adapter.name or None,
            num_prefilled_tokens=self.request.prompt_len,
            choice=self.request.index_in_prompt,
        )

    def apply(self, update: Update) -> Responses:
        """What the client is to be told, of which the last response may be empty. Sets `ending` once it has ended."""
        responses = [pb.GenerateResponse()]
        if self.ending is None and self.request.prompt_only:
            self.ending = Ending(key=update.key, reason=pb.FINISH_REASON_LENGTH)
        elif self.ending is None:
            has_token = update.HasField("token_id")
            stopped = has_token and self._processor.add_token(update.token_id, responses)
            if stopped or update.finish_reason:
                stopped = stopped or self._processor.add_last_bytes(responses)
                reason = pb.FINISH_REASON_STOP if stopped else update.finish_reason
                self._processor.flush(reason, responses)
                self.ending = Ending(key=update.key, reason=reason, num_tokens=self.num_generated + has_token)
            if has_token:
                self._record_token(update, responses[-1])
        if update.HasField("timings"):
            self._add_totals(update.timings, responses[-1])
        return responses

    def _record_token(self, update: Update, response: pb.GenerateResponse) -> None:
        self._output.append(update.token_id)
        response.token_ids.append(update.token_id)
        assert self._history is not None
        self._history.last_token_seconds = monotonic() - self._arrived
        if self.num_generated == 1:
            self._history.first_token_seconds = self._history.last_token_seconds
        if update.HasField("detail") and update.detail.HasField("logprobs"):
            self._vocabulary.add_pieces(update.detail.logprobs)
            response.logprobs.append(update.detail.logprobs)

    def _add_totals(self, timings: pb.Timings, response: pb.GenerateResponse) -> None:
        assert self.ending is not None
        has_called = self._processor.has_calls and self.ending.reason == pb.FINISH_REASON_STOP
        response.finish_reason = pb.FINISH_REASON_TOOL_CALLS if has_called else self.ending.reason
        response.stop_string = self._processor.stop_string
        response.timings.CopyFrom(timings)
        response.usage.prompt_tokens = self.request.prompt_len
        response.usage.completion_tokens = self.num_generated
        response.usage.cached_tokens = timings.num_cached_tokens
        response.usage.reasoning_tokens = self._processor.num_reasoning_tokens
