"""What the validator makes of a call: an order for each choice."""

from dataclasses import dataclass

from steeple.v1.inference_pb2 import TokenIds
from steeple.v1.worker_pb2 import Sampling


@dataclass(frozen=True, slots=True)
class Order:
    """Whatever is large here is one object that the choices of a call share, so it is never changed."""

    sampling: Sampling
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    # The special tokens that stop strings spell.
    marked_ids: frozenset[int]
    tool_names: frozenset[str]
    prompt: TokenIds
    max_tokens: int
    # Which of its prompt's n choices this is, and the seed that follows from that and the call's.
    rank: int
    seed: int

    @property
    def prompt_len(self) -> int:
        return len(self.prompt.ids)
