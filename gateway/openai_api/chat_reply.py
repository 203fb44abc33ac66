"""The reply of /v1/chat/completions."""

from collections import Counter
from functools import cached_property

from gateway.http_front.body import Json
from gateway.openai_api.bodies import ChatBody
from gateway.openai_api.replies import Reply, token_text
from steeple.v1 import inference_pb2 as pb


class ChatReply(Reply):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatBody

    @cached_property
    def _num_calls(self) -> Counter[int]:
        """By choice."""
        return Counter()

    def _content(self, response: pb.GenerateResponse, first: bool) -> Json:
        # The role comes with the first token, so that no client mistakes an earlier chunk for it.
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = response.text or (None if response.tool_calls else "")
        if response.reasoning and self._body.include_reasoning is not False:
            # Clients know it by one name or the other.
            message["reasoning"] = message["reasoning_content"] = response.reasoning
        for call in response.tool_calls:
            entry: Json = {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            if self._body.stream:
                entry["index"] = self._num_calls[response.index]
            message.setdefault("tool_calls", []).append(entry)
            self._num_calls[response.index] += 1
        entries = (
            _logprob(entry.chosen) | {"top_logprobs": [_logprob(token) for token in entry.top]}
            for entry in response.logprobs
        )
        return {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": entries} if response.logprobs else None,
        }


def _logprob(token: pb.TokenLogprob) -> Json:
    return {"token": token_text(token), "logprob": token.logprob, "bytes": list(token.piece)}
