"""Holds requests to their grammars. A matcher is rebuilt from the output tokens wherever its request goes."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from steeple.common.grammar_tokenizer import grammar_tokenizer
from steeple.v1.scheduler_pb2 import Model
from worker_svc.sampling.upload import upload
from worker_svc.slot import Slot


class Grammars:
    def __init__(self, model: Model) -> None:
        # Built now, since it takes long enough to freeze every running stream.
        self._tokenizer = grammar_tokenizer(model)
        self._compiled = lru_cache(maxsize=16)(self._compile)

    def mask(self, logits: Tensor, slots: Sequence[Slot]) -> dict[int, str]:
        """Bars the tokens that a row's grammar forbids. Returns the errors, by row."""
        errors, barred = {}, {}
        for row, slot in enumerate(slots):
            if not (slot.reads_back and slot.sampling.grammar):
                continue
            matcher = slot.matcher = slot.matcher or self._compiled(slot.sampling.grammar).deep_copy()
            matcher.consume_tokens(slot.tokens[slot.prompt_len + slot.num_matched :])
            slot.num_matched = slot.num_generated
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            if matcher.is_error():
                errors[row] = f"the grammar failed: {matcher.get_error().partition(chr(10))[0][:200]}"
            else:
                barred[row] = allowed[: logits.shape[1]] == 0
        if barred:
            rows, masks = torch.tensor(list(barred)), torch.from_numpy(np.stack(list(barred.values())))
            rows, masks = upload(rows, logits.device), upload(masks, logits.device)
            logits[rows] = logits[rows].masked_fill_(masks, -torch.inf)
        return errors

    def _compile(self, grammar: str) -> LLMatcher:
        assert isinstance(self._tokenizer, LLTokenizer), "the gateway refuses grammars for such a model"
        return LLMatcher(self._tokenizer, grammar, log_level=0)
