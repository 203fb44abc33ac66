"""What travels with a call, beside its request."""

from dataclasses import dataclass, field
from time import monotonic

from gateway.access.caller import Caller
from gateway.limits.memory import Reservation


@dataclass(frozen=True)
class CallContext:
    memory: Reservation
    caller: Caller
    traceparent: str = ""
    # In seconds from its arrival.
    timeout: float | None = None
    arrived: float = field(default_factory=monotonic)

    @property
    def deadline(self) -> float | None:
        return None if self.timeout is None else self.arrived + self.timeout
