"""One client call to an embedder or a reranker: its inputs, and the outputs that have come so far."""

import struct
from collections.abc import Iterator, Sequence
from math import hypot, isfinite
from typing import NamedTuple

from gateway.limits.call_context import CallContext
from gateway.limits.threads import stop_if_caller_left
from gateway.link.open_call import OpenCall, add_times, error_in
from steeple.errors import InternalError
from steeple.v1.inference_pb2 import Timings
from steeple.v1.scheduler_pb2 import Call, Model, Resumption, Update
from steeple.v1.worker_pb2 import EncoderInput

FLOAT_BYTES = 4
OVERHEAD_BYTES_PER_INPUT = 128


class Encoded(NamedTuple):
    # Little-endian float32, for each input in order.
    outputs: list[bytes]
    timings: Timings
    # The one revision that they all come from.
    model: Model

    @property
    def size(self) -> int:
        return sum(len(output) + OVERHEAD_BYTES_PER_INPUT for output in self.outputs)

    def vectors(self, dimensions: int) -> Iterator[bytes]:
        """Each as little-endian float32, and cut to `dimensions` unless that is 0."""
        for output in self.outputs:
            stop_if_caller_left()
            values = floats(output)
            if 0 < dimensions < len(values):
                values = values[:dimensions]
                length = (self.model.encoder.normalizes and hypot(*values)) or 1
                yield struct.pack(f"<{dimensions}f", *[value / length for value in values])
            else:
                yield output

    def scores(self) -> tuple[float, ...]:
        return floats(b"".join(self.outputs))

    def ranking(self, top_n: int) -> list[tuple[int, float]]:
        """Each document's index and score, best first. Equal ones keep their order."""
        return sorted(enumerate(self.scores()), key=lambda entry: -entry[1])[: top_n or None]


def floats(data: bytes) -> tuple[float, ...]:
    values = struct.unpack(f"<{len(data) // FLOAT_BYTES}f", data)
    if not isfinite(sum(values)):
        raise InternalError("the model's output is not finite; its numbers may have overflowed")
    return values


class Encoding(OpenCall):
    def __init__(self, call: Call, inputs: Sequence[EncoderInput], model: Model, context: CallContext) -> None:
        """Copies the inputs, so a large call is made on a thread."""
        super().__init__(call, context.deadline)
        call.job.inputs.extend(inputs)
        call.job.num_tokens = sum(len(each.token_ids) for each in inputs)
        self._model = model
        self._arrived = context.arrived
        self._outputs = [b""] * len(inputs)
        self._timings: Timings | None = None
        self._history: Resumption | None = None

    @property
    def has_unread(self) -> bool:
        return self._timings is not None

    @property
    def size(self) -> tuple[int, int]:
        return 1, self.call.job.num_tokens

    @property
    def bytes_held(self) -> int:
        """About what its tokens and its outputs take."""
        bytes_per_input = FLOAT_BYTES * self._model.encoder.dimensions + OVERHEAD_BYTES_PER_INPUT
        return 4 * self.call.job.num_tokens + bytes_per_input * len(self._outputs)

    def take_keys(self, keys: Iterator[int]) -> None:
        self.call.job.submission.key = key = next(keys)
        self.keys = {key}

    def submissions(self) -> list[Call]:
        """Without the inputs that an earlier scheduler has answered."""
        self._history = add_times(self.call.job.submission, self._history, self._arrived, self.deadline)
        return [self.call]

    def receive(self, update: Update) -> None:
        """The timings come with the last outputs."""
        for index, output in update.outputs.items():
            self._outputs[index] = output
            self.call.job.inputs[index].Clear()
        if update.finish_reason:
            self.keys.clear()
        if update.error_code:
            self.fail(error_in(update))
        elif update.HasField("timings"):
            self._timings = update.timings
            self._changed.set()

    def result(self) -> Encoded:
        assert self._timings is not None
        return Encoded(self._outputs, self._timings, self._model)
