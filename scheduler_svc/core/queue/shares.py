"""The fair queue's part that decoders and encoders have in common: whose turn it is among the tenants."""

from bisect import insort
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

from scheduler_svc.core.tenants import Share, Tenant

Item = TypeVar("Item")
_counter = attrgetter("counter")


class Shares:
    def __init__(self) -> None:
        self.by_name: dict[str, Share] = {}

    def join(self, tenant: Tenant, rivals: Callable[[], Collection[Share]]) -> Share:
        """The share of a tenant that is queueing a request. `rivals` gives those that are waiting for a worker."""
        share = self.by_name.get(tenant.name) or Share()
        served = share.served
        if not share.num_waiting:
            if others := rivals():
                # It gets no credit for the time in which it asked for nothing.
                least = min(other.served for other in others)
                served = max(served, least)
                self._lift_satisfied(least)
            else:
                self._level()
                served = 0.0
        share.set_served(served, tenant.weight)
        share.num_waiting += 1
        self.by_name[tenant.name] = share
        return share

    def _lift_satisfied(self, least: float) -> None:
        """Nor do those whose requests all run. Left behind a newcomer, they would never have to give it a slot."""
        for share in self.by_name.values():
            if share.num_running and not share.num_waiting and share.served < least:
                share.set_served(least, share.weight)

    def _level(self) -> None:
        """While nobody waits, nobody is served at another's cost, so the past does not count."""
        self.by_name = {name: share for name, share in self.by_name.items() if share.num_running or share.num_waiting}
        for share in self.by_name.values():
            share.set_served(0.0, share.weight)


def in_fair_order(shares: Iterable[Share], items_of: Callable[[Share], Iterator[Item]]) -> Iterator[Item]:
    """Always the next item of the share with the lowest counter, which the caller may raise between two items."""
    order = sorted(shares, key=_counter)
    iterators: dict[Share, Iterator[Item]] = {}
    while order:
        share = order.pop(0)
        if share not in iterators:
            iterators[share] = items_of(share)
        if (item := next(iterators[share], None)) is not None:
            yield item
            insort(order, share, key=_counter)
