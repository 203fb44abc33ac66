"""Who a request belongs to: its call, that call's tenant, and the tenant's share of the model."""

from dataclasses import dataclass, field
from typing import NamedTuple

# A running request counts as the tokens that it will get in this many steps.
HORIZON_STEPS = 64


class Tenant(NamedTuple):
    """Mirrors the message. The default is every caller that is not in a keys file."""

    name: str = ""
    weight: float = 1.0
    max_concurrent: int = 0
    tokens_per_minute: int = 0
    cache_group: str = ""


@dataclass(slots=True, eq=False)
class Share:
    """A tenant's standing with one model: the Virtual Token Counter of Sheng et al., OSDI 2024."""

    weight: float = 1.0
    num_running: int = 0
    num_waiting: int = 0
    # The tokens that it has been served, over its weight, and as far ahead as HORIZON_STEPS. The lowest goes next.
    # Without that look ahead, whoever is a token behind would take every free slot.
    counter: float = 0.0
    # How far the round-robin among its calls has come.
    round: int = 0

    @property
    def served(self) -> float:
        """The counter without its look ahead."""
        return self.counter - HORIZON_STEPS * self.num_running / self.weight

    def charge(self, num_tokens: int) -> None:
        self.counter += num_tokens / self.weight

    def add_running(self, count: int) -> None:
        self.num_running += count
        self.charge(HORIZON_STEPS * count)

    def set_served(self, served: float, weight: float) -> None:
        self.weight = weight
        self.counter = served + HORIZON_STEPS * self.num_running / weight


@dataclass(slots=True, weakref_slot=True, eq=False)
class Call:
    """What the choices of one client call have in common."""

    tenant: Tenant = field(default_factory=Tenant)
    # Its choices that a worker has.
    num_running: int = 0
    # The round of its last choice to be queued.
    last_round: int = 0
