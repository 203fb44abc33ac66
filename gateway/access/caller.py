"""What a call's key entitles it to."""

from dataclasses import dataclass, field

from steeple.errors import PermissionDeniedError
from steeple.v1.scheduler_pb2 import Tenant


@dataclass(frozen=True, eq=False)
class Caller:
    """The defaults are those of --api-key."""

    tenant: Tenant = field(default_factory=lambda: Tenant(weight=1))
    # The names of the models and adapters that it may use. None is all of them.
    models: frozenset[str] | None = None
    best_priority: int | None = None
    is_admin: bool = True
    has_key: bool = True

    @property
    def visible_tenant(self) -> str | None:
        """Whose requests it may see and cancel. None is everyone's."""
        return None if self.is_admin else self.tenant.name

    def may_use(self, *names: str) -> bool:
        """`names` are those of one model. Any of them in its list opens them all."""
        return self.models is None or not self.models.isdisjoint(names)

    def priority_for(self, asked: int) -> int:
        if self.best_priority is None or asked >= self.best_priority:
            return asked
        if asked == 0:  # It asked for none.
            return self.best_priority
        message = f"priority {asked} is better than this key may ask for, which is {self.best_priority}"
        raise PermissionDeniedError(message, param="priority")

    def require_admin(self, what: str) -> None:
        if not self.is_admin:
            raise PermissionDeniedError(f"{what} needs an admin's key")


# On a gateway without any keys.
ANYONE = Caller(has_key=False)
