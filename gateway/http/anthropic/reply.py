"""The reply of /v1/messages."""

from gateway.http.common.blocks import Block, BlockReply, named_event, parse_arguments
from gateway.http.common.body import Json
from steeple.errors import SteepleError
from steeple.results import fields_of
from steeple.v1 import inference_pb2 as pb

# Nothing checks it, but some clients do not send thinking back unless it has one.
SIGNATURE = "unsigned"
_STOP_REASONS = {
    pb.FINISH_REASON_STOP: "end_turn",
    pb.FINISH_REASON_LENGTH: "max_tokens",
    pb.FINISH_REASON_TOOL_CALLS: "tool_use",
}
# The type of a kind's deltas, and the field with their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    ID_HEADERS = ("x-request-id", "request-id")

    def _start(self) -> bytes:
        # What the cache saved is known only at the end.
        usage = {"input_tokens": self._generation.choices[0].request.prompt_len, "output_tokens": 0}
        return named_event("message_start", {"message": self._message() | {"usage": usage}})

    def _open(self, block: Block) -> bytes:
        return named_event("content_block_start", {"index": block.index, "content_block": _content(block)})

    def _delta(self, block: Block, piece: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return named_event("content_block_delta", {"index": block.index, "delta": {"type": kind, field: piece}})

    def _close(self, block: Block) -> bytes:
        return named_event("content_block_stop", {"index": block.index})

    def last_events(self) -> bytes:
        return named_event("message_delta", {"delta": self._stop()} | self._totals()) + named_event("message_stop", {})

    def error_events(self, error: SteepleError) -> bytes:
        return named_event("error", self._body.error_json(error))

    def _whole(self) -> Json:
        return self._message() | self._stop() | self._totals()

    def _message(self) -> Json:
        return {
            "id": f"msg_{self._generation.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.model_name,
            "content": [_content(block) for block in self._blocks],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _stop(self) -> Json:
        reason = _STOP_REASONS[self._latest.finish_reason]
        string = self._latest.stop_string
        if string and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": string}
        if reason == "max_tokens" and self._latest.usage.completion_tokens < self._requests[0].params.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self) -> Json:
        usage = self._latest.usage
        counts = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Here, the three kinds of input add up.
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
        return {"usage": counts, "timings": fields_of(self._latest.timings)}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if not isinstance(arguments := parse_arguments(block.text), dict):
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
