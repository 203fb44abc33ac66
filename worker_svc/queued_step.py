"""A step that the device is still running. The next plan can be launched before its tokens reach the host."""

from collections.abc import Sequence
from time import perf_counter

from torch import Tensor

from steeple.v1.worker_pb2 import ExecuteResponse
from worker_svc.pending import Pending
from worker_svc.sampling.sampler import failures
from worker_svc.slot import Slot


class QueuedStep:
    """Until it is read, the slot of row r ends in the stand-in ~r, which the device replaces with the token it drew."""

    def __init__(
        self,
        step: int,
        slots: list[Slot],
        drawn: Pending[list[Tensor]],
        started: float,
        previous: "QueuedStep | None",
        compiling: Sequence[int] = (),
    ) -> None:
        """`drawn` is what `Sampler.choose` gave for the slots, if there are any."""
        self._step, self._drawn, self._started, self._previous = step, drawn, started, previous
        self._compiling = compiling
        self._places = [(slot, len(slot.tokens)) for slot in slots]
        self._response: ExecuteResponse | None = None
        self._finished = 0.0
        for row, slot in enumerate(slots):
            slot.tokens.append(~row)

    def done(self) -> bool:
        return self._drawn.done()

    def result(self) -> ExecuteResponse:
        if self._response is None:
            self.read_previous()
            tokens, logits = [part.tolist() for part in self._drawn.result()] or ([], [])
            for (slot, place), token in zip(self._places, tokens, strict=True):
                slot.tokens[place] = token
            self._finished = perf_counter()
            self._response = ExecuteResponse(
                step=self._step,
                token_ids=tokens,
                details=failures(logits, {}),
                seconds=self._finished - self._started,
                compiling=self._compiling,
            )
        return self._response

    def wait(self) -> float:
        """Reads it, and says when that first happened. Time before then is not the next step's own."""
        self.result()
        return self._finished

    def read_previous(self) -> None:
        if self._previous:
            self._started, self._previous = max(self._started, self._previous.wait()), None
