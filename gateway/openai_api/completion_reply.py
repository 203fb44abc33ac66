"""The reply of /v1/completions."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from gateway.openai_api.bodies import CompletionBody
from gateway.openai_api.replies import Json, Reply, token_text
from steeple.v1 import inference_pb2 as pb


class _TextOffsets:
    """Where each token starts in the text. Tokens that share a character share an offset."""

    def __init__(self) -> None:
        self._utf8, self._length = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def advance(self, piece: bytes) -> int:
        start = self._length
        self._length += len(self._utf8.decode(piece))
        return start


class CompletionReply(Reply):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    _body: CompletionBody

    @cached_property
    def _text_offsets(self) -> dict[int, _TextOffsets]:
        """By choice."""
        return defaultdict(_TextOffsets)

    def _content(self, response: pb.GenerateResponse, first: bool) -> Json:
        vocabulary, request = self._vocabulary, self._requests[response.index // self._per_prompt]
        text, echoed = response.text, []
        if first and self._body.echo:
            echoed = list(self._generation.choices[response.index].order.prompt.ids)
            text = (request.text or b"".join(map(vocabulary.piece, echoed)).decode(errors="replace")) + text
        logprobs = None if self._body.logprobs is None else self._logprobs(response, request, echoed)
        return {"text": text, "logprobs": logprobs}

    def _logprobs(self, response: pb.GenerateResponse, request: pb.GenerateRequest, echoed: Sequence[int]) -> Json:
        vocabulary = self._vocabulary
        # Nothing predicts the prompt's first token.
        opening = [pb.TokenLogprob(token_id=token, piece=vocabulary.piece(token)) for token in echoed[:1]]
        entries = [*response.prompt_logprobs, *response.logprobs]
        tokens = opening + [entry.chosen for entry in entries]
        # Special tokens are in the text only where the prompt spelled them.
        hidden = (
            token.token_id in vocabulary.special_ids
            and (place >= len(echoed) or (request.HasField("text") and token_text(token) not in request.text))
            for place, token in enumerate(tokens)
        )
        offsets = self._text_offsets[response.index]
        return {
            "tokens": [token_text(token) for token in tokens],
            "token_logprobs": [None] * len(opening) + [entry.chosen.logprob for entry in entries],
            "top_logprobs": [None] * len(opening) + [_alternatives(entry) for entry in entries],
            "text_offset": [offsets.advance(b"" if skip else t.piece) for t, skip in zip(tokens, hidden, strict=True)],
        }


def _alternatives(entry: pb.Logprobs) -> dict[str, float]:
    """With the chosen token among them. Of tokens that read alike, the likeliest counts."""
    top: dict[str, float] = {}
    for token in (*entry.top, entry.chosen):
        top.setdefault(token_text(token), token.logprob)
    return top
