"""What the validator makes of a call: an order for each choice."""

from dataclasses import dataclass

from gateway.formats import TAGGED, CallFormat
from gateway.reasoning import Reasoning
from steeple.v1.inference_pb2 import TokenIds
from steeple.v1.worker_pb2 import Sampling


@dataclass(frozen=True, slots=True)
class Order:
    """Whatever is large here is one object that the choices of a call share, so no choice may change it."""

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
    call_format: CallFormat = TAGGED
    reasoning: Reasoning | None = None
    # The special tokens that those two formats use, which their parsers need as text.
    shown_ids: frozenset[int] = frozenset()
    # What takes the place of the grammar if the schema of a tool that is not strict spoils it.
    spare_grammar: str = ""
    # Only the prompt's logprobs are wanted. They come with a first token, which is then dropped.
    prompt_only: bool = False

    @property
    def prompt_len(self) -> int:
        return len(self.prompt.ids)
