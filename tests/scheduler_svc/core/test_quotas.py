import pytest

from scheduler_svc.core.quotas import Quotas, RateLimitError
from scheduler_svc.core.tenants import Call, Tenant


def refusal(quotas, tenant, num_tokens, now):
    with pytest.raises(RateLimitError) as caught:
        quotas.check(tenant, num_tokens, now)
    return caught.value


def test_a_call_counts_once_until_its_last_choice_ends():
    quotas, tenant = Quotas(), Tenant("a", max_concurrent=2)
    wide, narrow = Call(tenant), Call(tenant)
    quotas.open(wide, 2, 0)
    quotas.check(tenant, 1, 0)
    quotas.open(narrow, 1, 0)
    quotas.close(wide)
    assert refusal(quotas, tenant, 1, 0).headers == {
        "x-ratelimit-limit-requests": "2",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "1s",
    }
    quotas.check(Tenant("b", max_concurrent=1), 1, 0)
    quotas.check(tenant._replace(max_concurrent=3), 1, 0)
    quotas.close(wide)
    quotas.check(tenant, 1, 0)


def test_tokens_come_back_evenly_and_an_overdraft_is_paid_off_first():
    quotas, tenant = Quotas(), Tenant("a", tokens_per_minute=600)
    quotas.check(tenant, 100, 0)
    quotas.charge(tenant, 900, 0)
    error = refusal(quotas, tenant, 100, 10)
    assert error.retry_after == 30 and error.headers == {
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "80s",
    }
    refusal(quotas, tenant, 100, 39.9)
    quotas.check(tenant, 100, 40.1)
    # An idle hour earns no more than one minute's tokens.
    quotas.charge(tenant, 600, 3600)
    assert refusal(quotas, tenant, 10, 3600).retry_after == 1


def test_a_prompt_above_the_limit_is_told_not_to_try_again():
    error = refusal(Quotas(), Tenant("a", tokens_per_minute=600), 601, 0)
    assert "can never fit" in str(error) and error.headers["x-should-retry"] == "false"


def test_a_new_limit_does_not_count_what_was_used_without_one():
    quotas = Quotas()
    quotas.charge(Tenant("a"), 10**6, 0)
    quotas.check(Tenant("a", tokens_per_minute=60), 60, 0)
