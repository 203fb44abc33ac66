"""The tenants' limits on concurrent calls and tokens a minute. They hold across all models and gateways."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from scheduler_svc.core.tenants import Call, Tenant

MINUTE = 60.0
# Nobody knows when a call will end.
CONCURRENCY_RETRY_SECONDS = 1.0


class RateLimitError(Exception):
    def __init__(self, message: str, retry_after: float, headers: dict[str, str]) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.headers = headers


@dataclass
class _Quota:
    tenant: Tenant
    refilled_at: float
    # A token bucket, seen from the top: what has been used and not yet paid off. Generated tokens are counted as they
    # come, so this may exceed the limit.
    num_used: float = 0.0
    # The unfinished choices of each call.
    calls: Counter[Call] = field(default_factory=Counter)

    @property
    def rate(self) -> float:
        return self.tenant.tokens_per_minute / MINUTE

    def refill(self, now: float) -> None:
        self.num_used = max(0.0, self.num_used - self.rate * (now - self.refilled_at)) if self.rate else 0.0
        self.refilled_at = now

    def headers(self) -> dict[str, str]:
        """OpenAI's, for the limits that are set. Its requests are calls a minute, and ours are calls at a time."""
        values: dict[str, object] = {}
        if limit := self.tenant.max_concurrent:
            values["limit-requests"] = limit
            values["remaining-requests"] = max(0, limit - len(self.calls))
            values["reset-requests"] = f"{CONCURRENCY_RETRY_SECONDS if self.calls else 0:g}s"
        if limit := self.tenant.tokens_per_minute:
            values["limit-tokens"] = limit
            values["remaining-tokens"] = max(0, int(limit - self.num_used))
            values["reset-tokens"] = f"{ceil(self.num_used / self.rate)}s"
        return {f"x-ratelimit-{name}": str(value) for name, value in values.items()}


class Quotas:
    def __init__(self) -> None:
        self._by_name: dict[str, _Quota] = {}

    def check(self, tenant: Tenant, num_prompt_tokens: int, now: float) -> None:
        """Raises if the tenant may not begin such a call now. Its limits are those that came with the call."""
        quota = self._quota(tenant, now)
        quota.tenant = tenant
        limit = tenant.tokens_per_minute
        advice = {}
        if limit and num_prompt_tokens > limit:
            problem = f"this request's {num_prompt_tokens} tokens can never fit its limit of {limit} tokens a minute"
            wait = MINUTE
            advice["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients heed this.
        elif limit and (excess := quota.num_used + num_prompt_tokens - limit) > 0:
            problem = f"it has used {ceil(quota.num_used)} of {limit} tokens a minute, and needs {num_prompt_tokens}"
            wait = excess / quota.rate
        elif 0 < tenant.max_concurrent <= len(quota.calls):
            problem = f"its limit of {tenant.max_concurrent} concurrent requests is reached"
            wait = CONCURRENCY_RETRY_SECONDS
        else:
            return
        raise RateLimitError(f"rate limit of tenant {tenant.name!r}: {problem}", wait, quota.headers() | advice)

    def open(self, call: Call, num_choices: int, now: float) -> None:
        self._quota(call.tenant, now).calls[call] += num_choices

    def close(self, call: Call) -> None:
        """One of its choices has ended."""
        calls = self._by_name[call.tenant.name].calls
        calls[call] -= 1
        if not calls[call]:
            del calls[call]

    def charge(self, tenant: Tenant, num_tokens: int, now: float) -> None:
        self._quota(tenant, now).num_used += num_tokens

    def _quota(self, tenant: Tenant, now: float) -> _Quota:
        if tenant.name not in self._by_name:
            self._by_name[tenant.name] = _Quota(tenant, now)
        quota = self._by_name[tenant.name]
        quota.refill(now)
        return quota
