"""What a source of drafts offers, and how much of it is worth checking."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import hypot, sqrt
from operator import mul
from typing import NamedTuple

from steeple.v1.scheduler_pb2 import TimedStep

# How fast a chance follows what happens.
LEARNING_RATE = 0.12


class Guess(NamedTuple):
    tokens: Sequence[int] = ()
    # That each is right, if those before it are.
    chances: Sequence[float] = ()


def updated(chance: float, was_right: bool) -> float:
    return chance + LEARNING_RATE * ((1.0 if was_right else 0.0) - chance)


@dataclass(frozen=True)
class PassCost:
    """A pass reads the weights and computes at once, so it takes a little longer than the slower of the two."""

    reading_seconds: float
    token_seconds: float

    @classmethod
    def measured(cls, steps: Sequence[TimedStep]) -> "PassCost":
        """From the narrowest and the widest step of a warm-up."""
        narrow, wide = steps[0], steps[-1]
        # A hiccup in the narrow step must not make tokens look free.
        computing = sqrt(max(wide.seconds**2 - narrow.seconds**2, wide.seconds**2 / 4))
        return cls(narrow.seconds, computing / wide.num_tokens)

    def seconds(self, num_tokens: int) -> float:
        return hypot(self.reading_seconds, num_tokens * self.token_seconds)


class Choice(NamedTuple):
    tokens_per_second: float
    # How many draft tokens each row checks.
    depths: list[int]


def best_depths(
    chances: Sequence[Sequence[float]], cost: PassCost, max_tokens: int, toll: float, seconds_per_depth: float = 0
) -> Choice:
    """Takes draft tokens, the likeliest to count first, for as long as that gives the most tokens a second.

    `toll` is what any drafting adds to a pass, as a share of it.
    """
    num_rows = len(chances)
    # A token counts only if all before it in its row are right. Those are likelier, so they are taken before it.
    worths = [(worth, row) for row, own in enumerate(chances) for worth in accumulate(own, mul)]
    worths.sort(key=lambda entry: -entry[0])
    best = Choice(num_rows / cost.seconds(num_rows), [0] * num_rows)
    expected, depths, deepest = float(num_rows), [0] * num_rows, 0
    for width, (worth, row) in zip(range(num_rows + 1, max_tokens + 1), worths, strict=False):
        expected += worth
        depths[row] += 1
        deepest = max(deepest, depths[row])
        speed = expected / (cost.seconds(width) * (1 + toll) + deepest * seconds_per_depth)
        if speed > best.tokens_per_second:
            best = Choice(speed, depths.copy())
    return best
