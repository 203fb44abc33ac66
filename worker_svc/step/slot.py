"""What a worker keeps for one request."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache

from llguidance import LLMatcher
from torch import Tensor

from steeple.common.blocks import BLOCK_SIZE, PADDING_BLOCK
from steeple.v1.inference_pb2 import Logprobs
from steeple.v1.worker_pb2 import Admission, Sampling, TokenDetail
from worker_svc.step.adapter import Adapter
from worker_svc.step.live_state import LiveState
from worker_svc.step.slot_images import SlotImages

# The choices of a call share one set.
_as_set = lru_cache(maxsize=16)(frozenset[int])


@dataclass(slots=True, eq=False, weakref_slot=True)
class Slot:
    tokens: list[int]
    prompt_len: int
    # The tokens that it was admitted with: more than the prompt when it resumes.
    prefill_len: int
    blocks: list[int]
    # With a window pool, one for each of `blocks`. Those behind the window may since have gone to other requests.
    window_blocks: list[int]
    num_shared_blocks: int
    # Shared with the other choices of its call. `seed` and `scores_prompt` are its own.
    sampling: Sampling
    # Whether a bias, a penalty or min_tokens changes its logits, so that a plain request skips those checks.
    shifts_logits: bool
    is_penalized: bool = False
    # Whether the host must see each of its tokens before the next: for a grammar, or for logprobs.
    reads_back: bool = False
    # What the fused sampler keeps on the GPU for its bias and penalties.
    penalty_state: Tensor | None = None
    matcher: LLMatcher | None = None
    # Output tokens that the matcher has seen.
    num_matched: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    seed: int = 0
    scores_prompt: bool = False
    max_len: int = sys.maxsize
    stop_token_ids: Collection[int] = ()
    # It has sampled a stop token, or failed. The scheduler will release it.
    has_ended: bool = False
    # What goes with a token, by the token's index, until a result takes it.
    details: dict[int, TokenDetail] = field(default_factory=dict)
    # In a model with recurrent layers.
    state: LiveState | None = None
    images: SlotImages | None = None
    adapter: Adapter | None = None

    @classmethod
    def admit(cls, admission: Admission, shared: Sampling | None = None) -> "Slot":
        """`shared` takes the place of the admission's own options."""
        params = admission.sampling if shared is None else shared
        penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        num_behind = len(admission.shared_blocks) - len(admission.shared_window_blocks)
        return cls(
            list(admission.token_ids),
            admission.prompt_len,
            len(admission.token_ids),
            list(admission.shared_blocks),
            [PADDING_BLOCK] * num_behind + list(admission.shared_window_blocks),
            len(admission.shared_blocks),
            params,
            shifts_logits=bool(penalized or params.logit_bias or params.min_tokens),
            is_penalized=bool(penalized),
            reads_back=bool(params.grammar or params.HasField("logprobs")),
            seed=admission.seed if admission.HasField("seed") else params.seed,
            scores_prompt=params.HasField("prompt_logprobs") and not admission.skips_prompt_logprobs,
            max_len=admission.max_len or sys.maxsize,
            stop_token_ids=_as_set(tuple(params.stop_token_ids)),
        )

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def is_finished(self) -> bool:
        return self.has_ended or len(self.tokens) == self.max_len

    @property
    def room(self) -> int:
        """How many more tokens it may gain. The newest token has no keys and values yet, so it needs no block."""
        if self.has_ended:
            return 0
        return min(self.max_len, len(self.blocks) * BLOCK_SIZE + 1) - len(self.tokens)

    def set_token(self, index: int, token: int, detail: TokenDetail | None) -> None:
        """Appends a sampled token, or puts it in the place of its placeholder."""
        self.tokens[index : index + 1] = [token]
        if self.prompt_logprobs:
            detail = detail or TokenDetail()
            detail.prompt_logprobs.extend(self.prompt_logprobs)
            self.prompt_logprobs.clear()
        if detail is not None:
            self.details[index] = detail
        if token in self.stop_token_ids or (detail is not None and detail.error):
            self.has_ended = True

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.scores_prompt and not self.num_generated
