"""The reply of /v1/responses. Each block is an output item."""

import uuid
from collections import defaultdict
from itertools import count

from gateway.http.common.blocks import Block, BlockReply, named_event
from gateway.http.common.body import Json
from gateway.http.responses.body import ResponsesBody
from gateway.http.responses.custom_input import InputStream
from gateway.link.generation import Generation
from steeple.errors import OverloadedError, SteepleError
from steeple.results import fields_of
from steeple.v1 import inference_pb2 as pb

# For reasoning, text and each type of tool: how its items' ids begin, and the events that carry its text.
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_DEFAULTS: Json = {
    **dict.fromkeys(("error", "incomplete_details", "usage")),
    **{name: [] for name in ("output", "tools")},
    "store": False,
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
}


class ResponsesReply(BlockReply):
    _body: ResponsesBody

    def __init__(self, body: ResponsesBody, requests: list[pb.GenerateRequest], generation: Generation) -> None:
        super().__init__(body, requests, generation)
        self._sequence = count()
        # By block. Clients tell a conversation's items apart by id, and a caller may repeat its request's id.
        self._unique: dict[int, str] = defaultdict(lambda: uuid.uuid4().hex)
        # By block, for the calls of custom tools.
        self._inputs: dict[int, InputStream] = defaultdict(InputStream)

    def _kind(self, block: Block) -> str:
        return self._body.origin_of(block.name).type if block.kind == "call" else block.kind

    def _start(self) -> bytes:
        content = {"response": self._response("in_progress", **self._body.echoed)}
        return self._event("created", content) + self._event("in_progress", content)

    def _open(self, block: Block) -> bytes:
        events = self._event("output_item.added", {"output_index": block.index, "item": self._item(block, done=False)})
        if block.kind != "call":
            events += self._event("content_part.added", self._place(block) | {"part": _part(block)})
        return events

    def _delta(self, block: Block, piece: str) -> bytes:
        if self._kind(block) == "custom":
            piece = self._inputs[block.index].feed(piece)
        return self._text_event(block, "delta", {"delta": piece}) if piece else b""

    def _close(self, block: Block) -> bytes:
        item = self._item(block)
        if self._kind(block) == "custom":
            rest = item["input"][self._inputs[block.index].length :]
            events = self._text_event(block, "delta", {"delta": rest}) if rest else b""
            events += self._text_event(block, "done", {"input": item["input"]})
        elif block.kind == "call":
            events = self._text_event(block, "done", {"name": item.get("name"), "arguments": block.text})
        else:
            events = self._text_event(block, "done", {"text": block.text})
            events += self._event("content_part.done", self._place(block) | {"part": _part(block)})
        return events + self._event("output_item.done", {"output_index": block.index, "item": item})

    def last_events(self) -> bytes:
        response = self._whole()
        return self._event(response["status"], {"response": response})

    def error_events(self, error: SteepleError) -> bytes:
        # The specification has the error's fields in the event itself, but OpenAI's clients raise on `error`.
        nested = self._body.error_json(error)
        fields = {name: nested["error"][name] for name in ("message", "code", "param")}
        event = named_event("error", fields | nested | {"sequence_number": next(self._sequence)})
        code = "rate_limit_exceeded" if isinstance(error, OverloadedError) else "server_error"
        # It may have failed for want of memory, so this echoes nothing of the request.
        return event + self._event("failed", {"response": self._response("failed", error=fields | {"code": code})})

    def _whole(self) -> Json:
        usage = self._latest.usage
        is_cut_short = self._latest.finish_reason == pb.FINISH_REASON_LENGTH
        return self._response(
            "incomplete" if is_cut_short else "completed",
            **self._body.echoed,
            incomplete_details={"reason": "max_output_tokens"} if is_cut_short else None,
            output=[self._item(block) for block in self._blocks],
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            timings=fields_of(self._latest.timings),
        )

    def _response(self, status: str, **known: object) -> Json:
        content = {
            "id": f"resp_{self._generation.request_id}",
            "object": "response",
            "created_at": self._created,
            "model": self._generation.model_name,
            "status": status,
        }
        return content | _DEFAULTS | known

    def _item(self, block: Block, done: bool = True) -> Json:
        status = "completed" if block.complete else "incomplete"
        item = {"id": self._item_id(block), "status": status if done else "in_progress"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._body.origin_of(block.name).call_fields(block.text)
        content = [_part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{self._unique[block.index]}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str, content: Json) -> bytes:
        if self._kind(block) not in _EVENTS:  # A search for tools comes only as a whole item.
            return b""
        if block.kind == "text":
            content["logprobs"] = []
        return self._event(f"{_EVENTS[self._kind(block)]}.{stage}", self._place(block) | content)

    def _event(self, name: str, content: Json) -> bytes:
        return named_event(f"response.{name}", content | {"sequence_number": next(self._sequence)})


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
