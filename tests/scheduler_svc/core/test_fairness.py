"""Tenants, priorities and calls that compete for a worker."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from scheduler_svc.core.base_scheduler import QueueFullError
from scheduler_svc.core.config import Config
from scheduler_svc.core.encoder_job import EncoderJob
from scheduler_svc.core.encoder_scheduler import EncoderScheduler
from scheduler_svc.core.plan import Result
from scheduler_svc.core.tenants import Call, Tenant
from scheduler_svc.core.timeline import Timeline
from tests.support.core import Harness, limits, with_images
from tests.support.model_free import expected_output

A, B = Tenant("a"), Tenant("b")
_names = count()


def add(h, tenant=Tenant(), prompt=10, max_tokens=400, n=1, **options):  # noqa: B008
    call = Call(tenant)
    return [h.add(next(_names), prompt, max_tokens, call=call, **options) for _ in range(n)]


def steps_to_first_token(h, request):
    for step in count(1):
        h.step()
        h.audit()
        if request.num_generated:
            return step


def preemptions(h):
    return sum(replica.totals.num_preemptions for replica in h.workers)


def skip_worker(h, replica=None):
    """One step without the model-free worker, which is too slow for long runs. Returns the tokens that it computed."""
    replica = replica or h.replica
    if (plan := h.core.plan(replica, 0)) is None:
        return 0
    h.core.complete(replica, Result(plan.step, [1] * plan.num_samples, 0.01), 0)
    return sum(plan.counts)


FULL_WORKERS = {
    "slots": limits(num_blocks=200),
    "one slot": limits(max_num_seqs=1),
    "blocks": limits(max_num_seqs=32, num_blocks=9),
    "spyre": limits(spyre=True, num_blocks=11),
}


@pytest.mark.parametrize("worker", FULL_WORKERS.values(), ids=FULL_WORKERS)
@pytest.mark.parametrize("weight", [1, 0.01, 100])
def test_a_tenant_waits_for_no_flood_of_long_generations(worker, weight):
    h = Harness(worker, plans_in_flight=2)
    flood = [request for _ in range(12) for request in add(h, A, [7] * 10, 300)]
    for _ in range(20):
        h.step()
    (short,) = add(h, Tenant("b", weight), 70, 5)
    assert steps_to_first_token(h, short) <= 4
    assert 0 < preemptions(h) <= 2
    h.run()
    assert all(h.streams[request.id] == expected_output([7] * 10, 300) for request in flood)


def test_a_third_tenant_that_waits_in_debt_shields_no_flood():
    h = Harness(limits(max_model_len=4096, num_blocks=200))
    add(h, A, 10, 1000, n=4)
    first, second = (add(h, Tenant("in debt"), 3000, 1)[0] for _ in range(2))
    while not first.end or len(h.core.waiting) > 1:
        skip_worker(h)
    assert second.timeline.scheduled is None and not h.replica.has_free_slot
    (short,) = add(h, B, 10, 1)
    for _ in range(3):
        skip_worker(h)
    assert short.num_generated


@pytest.mark.parametrize(("seconds", "num_requests", "in_flight"), [(0.2, 4, 1), (0.2, 3, 2), (0.1, 4, 2)])
def test_a_full_worker_with_slow_steps_gets_one_plan_at_a_time(seconds, num_requests, in_flight):
    h = Harness(step_seconds=lambda plan: seconds, plans_in_flight=2, long_step_seconds=0.15)
    add(h, A, n=num_requests)
    for _ in range(40):
        h.step()
    h.plan()
    assert len(h.replica.in_flight) == in_flight
    if num_requests == 4:
        assert steps_to_first_token(h, *add(h, B, 10, 1)) == 1 + in_flight


def test_a_tenant_waits_for_no_long_prompt_of_another():
    h = Harness(limits(max_model_len=4096, num_blocks=200))
    add(h, A, 4000, 1)
    h.step()
    assert steps_to_first_token(h, *add(h, B, 10, 1)) == 1
    assert not preemptions(h)


def test_a_free_slot_elsewhere_is_taken_instead_unless_the_prefix_is_here():
    h = Harness(limits(num_blocks=200))
    add(h, B, [5] * 400, 1)
    h.run()
    add(h, A, n=4)
    h.step()
    other = h.add_worker(limits())
    add(h, A)
    h.step()
    (cold,) = add(h, B, 10, 1)
    assert steps_to_first_token(h, cold) == 1 and cold.timeline.worker == other.id and not preemptions(h)
    (warm,) = add(h, B, [5] * 400, 1)
    assert steps_to_first_token(h, warm) <= 2 and warm.timeline.num_cached_tokens == 384


def test_a_full_pool_costs_the_tenant_that_is_ahead_and_not_the_newest_request():
    h = Harness(limits(num_blocks=7))
    ahead = add(h, A, 100, 200) + add(h, A, 110, 200)
    h.step()
    h.step()
    (newest,) = add(h, B, 70, 50)
    while not newest.end:
        h.step()
    assert not newest.timeline.num_preemptions and any(request.timeline.num_preemptions for request in ahead)


@pytest.mark.parametrize(
    ("slots", "light", "heavy"),
    [
        (16, (30, 100), (30, 100)),
        (16, (10, 3000), (10, 3000)),
        (16, (1000, 10), (10, 300)),
        (16, (10, 300), (1000, 10)),
        (16, (500, 1), (50, 1)),
        (2, (10, 3000), (10, 3000)),
        (1, (10, 3000), (10, 3000)),
    ],
    ids=str,
)
def test_saturating_tenants_get_tokens_by_their_weights_and_little_is_recomputed(slots, light, heavy):
    """Each keeps twice the slots' worth of requests open, of about that prompt and output. The second comes late."""
    rng = Random(0)
    h = Harness(limits(max_model_len=8192, max_num_seqs=slots, num_blocks=3000))
    shapes = {Tenant("light", 1): light, Tenant("heavy", 3): heavy}
    requests = {tenant: [] for tenant in shapes}
    unfinished = {tenant: [] for tenant in shapes}

    def served(tenant):
        return sum(each.timeline.num_prefilled_tokens + each.num_generated for each in requests[tenant])

    def run(tenants, num_tokens):
        computed = 0
        while computed < num_tokens:
            for tenant in tenants:
                unfinished[tenant] = [request for request in unfinished[tenant] if not request.end]
                while len(unfinished[tenant]) < 2 * slots:
                    unfinished[tenant] += add(
                        h, tenant, *(round(size * rng.uniform(0.6, 1.4)) for size in shapes[tenant])
                    )
                    requests[tenant].append(unfinished[tenant][-1])
            computed += skip_worker(h)
        return computed

    first, second = shapes
    run([first], 2000)
    before = served(first)
    computed = run(shapes, 60_000 if slots > 2 else 12_000)
    assert served(second) / (served(first) - before) == pytest.approx(3, rel=0.1)
    assert served(first) + served(second) - before > 0.95 * computed


def test_nobody_is_preempted_for_a_long_prompt_until_that_makes_enough_room():
    h = Harness(limits(max_model_len=4096, max_num_seqs=8, num_blocks=70, max_num_batched_tokens=512), workers=2)
    for _ in range(16):
        add(h, A, 2000, 300)
        add(h, B, 10, 2000)
    for _ in range(600):
        for replica in h.workers:
            skip_worker(h, replica)
    assert preemptions(h) < 60


def test_short_requests_and_long_ones_do_not_pass_a_slot_back_and_forth():
    h = Harness(limits(max_model_len=4096, max_num_seqs=15, num_blocks=1000, max_num_batched_tokens=512))
    for _ in range(24):
        add(h, A, 10, 2000)
    for _ in range(600):
        add(h, B, 10, 5)
    for _ in range(600):
        skip_worker(h)
    assert preemptions(h) < 20


def test_many_tenants_on_few_slots_do_not_preempt_each_other_as_they_begin():
    h = Harness()
    for step in range(40):
        add(h, Tenant(str(step)), 10, 100)
        h.step()
    h.run()
    assert preemptions(h) <= 2  # By the first that found no slot, and by the last.


def test_shares_even_out_without_preemption_while_requests_keep_ending():
    rng = Random(0)
    h = Harness(limits(max_num_seqs=32, num_blocks=2000))
    for number in range(600):
        add(h, Tenant(str(number % 100), 1 + number % 100 % 3), 100, rng.randint(100, 400))
    for _ in range(2000):
        skip_worker(h)
    assert preemptions(h) < 0.05 * sum(request.end is not None for request in h.requests.values())


def test_an_idle_share_goes_to_the_others_and_earns_no_credit():
    h = Harness(limits(max_num_seqs=8, num_blocks=200))
    add(h, B, 10, 1)
    for _ in range(80):
        add(h, A, 10, 50)
    assert [len(h.step()) for _ in range(200)].count(8) == 200
    for _ in range(80):
        add(h, B, 10, 50)
    tokens = Counter(h.requests[name].call.tenant.name for _ in range(300) for name in h.step())
    assert tokens["a"] == pytest.approx(tokens["b"], rel=0.15)


def test_a_tenant_that_no_worker_can_serve_gives_a_newcomer_no_credit():
    h = Harness(limits(max_num_seqs=8, num_blocks=200))
    add(h, Tenant("stranded"), adapter="nobody holds it")
    for _ in range(80):
        add(h, A, 10, 50)
    for _ in range(200):
        h.step()
    for _ in range(80):
        add(h, B, 10, 50)
    tokens = Counter(h.requests[name].call.tenant.name for _ in range(300) for name in h.step())
    assert tokens["a"] == pytest.approx(tokens["b"], rel=0.15)


def test_a_priority_counts_only_within_its_tenant():
    h = Harness(limits(max_num_seqs=2))
    pushy = [add(h, A, 10, 5, priority=-100)[0] for _ in range(10)]
    (modest,) = add(h, B, 10, 5, priority=100)
    h.step()
    assert modest.num_generated and sum(request.num_generated for request in pushy) == 1


@pytest.mark.parametrize("worker", FULL_WORKERS.values(), ids=FULL_WORKERS)
def test_a_call_without_a_slot_takes_one_from_a_call_with_several(worker):
    h = Harness(worker, plans_in_flight=2)
    choices = add(h, prompt=[7] * 10, max_tokens=100, n=16)
    for _ in range(20):
        h.step()
    (short,) = add(h, prompt=70, max_tokens=1)
    if worker.max_num_seqs > 1:
        assert steps_to_first_token(h, short) <= 4
    h.run()
    assert sum(choice.timeline.scheduled < short.timeline.scheduled for choice in choices) <= 8
    assert all(h.streams[choice.id] == expected_output([7] * 10, 100) for choice in choices)


def test_calls_go_round_robin_and_single_ones_never_preempt_each_other():
    h = Harness(limits(max_num_seqs=1))
    calls = {"x": add(h, max_tokens=2, n=3), "y": add(h, max_tokens=2, n=2), "z": add(h, max_tokens=2)}
    h.run()
    order = sorted((choice.timeline.scheduled, name) for name, choices in calls.items() for choice in choices)
    assert "".join(name for _, name in order) == "xyzxyx" and not preemptions(h)


def test_a_better_priority_takes_a_calls_last_slot_once_and_a_worse_one_takes_none():
    h = Harness(limits(max_num_seqs=2))
    low = add(h, max_tokens=200)[0], add(h, max_tokens=200)[0]
    h.step()
    for _ in range(2):
        assert steps_to_first_token(h, *add(h, max_tokens=1, priority=-1)) == 1
        h.step()
    assert steps_to_first_token(h, *add(h, max_tokens=1, priority=-1)) > 100
    assert [request.timeline.num_preemptions for request in low] == [1, 1]
    h.run()
    add(h, max_tokens=50, n=2)
    h.step()
    assert steps_to_first_token(h, *add(h, max_tokens=1, priority=1)) == 50


def test_a_tenant_that_fills_the_queue_keeps_no_other_out():
    h = Harness(workers=0, max_waiting_requests=10)
    add(h, A, n=10)
    add(h, B, n=5)
    for tenant in (A, B):
        with pytest.raises(QueueFullError):
            add(h, tenant)
    for name in range(5):
        add(h, Tenant(str(name)))
    with pytest.raises(QueueFullError):
        add(h, Tenant("one too many"))


@pytest.mark.parametrize(
    ("first", "second", "is_shared"),
    [
        ({"tenant": A}, {"tenant": A}, True),
        ({"tenant": A}, {"tenant": B}, False),
        ({"tenant": A}, {}, False),
        ({"tenant": A._replace(cache_group="g")}, {"tenant": B._replace(cache_group="g")}, True),
        ({"tenant": A._replace(cache_group="b")}, {"tenant": B}, False),
        ({"tenant": A}, {"cache_salt": "a"}, False),
        ({"adapter": "a"}, {"adapter": "a"}, True),
        ({"adapter": "a"}, {"adapter": "b"}, False),
        ({"adapter": "a"}, {"cache_salt": "a"}, False),
        ({"adapter": "a"}, {}, False),
    ],
)
def test_who_shares_cached_prefixes(first, second, is_shared):
    h = Harness(workers=0)
    h.add_worker(limits(), adapters=("a", "b"))
    for options in (first, second):
        (request,) = add(h, prompt=[3] * 130, max_tokens=3, **options)
        h.run()
    assert request.timeline.num_cached_tokens == 128 * is_shared
    assert h.streams[request.id] == expected_output([3] * 130, 3, adapter=request.adapter)


def test_a_request_waits_for_a_worker_with_its_adapter_and_holds_up_nobody():
    h = Harness()
    (tuned,) = add(h, max_tokens=2, adapter="a")
    assert steps_to_first_token(h, *add(h, max_tokens=1)) == 1 and tuned.timeline.worker is None
    holder = h.add_worker(limits(), adapters=["a"])
    h.run()
    assert tuned.timeline.worker == holder.id


def test_an_image_that_waits_for_cache_room_is_passed_by_another_tenant_only_for_so_long():
    h = Harness(limits(image_cache_tokens=100, num_blocks=100, max_num_batched_tokens=16))

    def add_image(tenant, size):
        prompt, images = with_images((b"%d" % next(_names), size), [2])
        return add(h, tenant, prompt, 1, **images)[0]

    small = [add_image(A, 30) for _ in range(100)]
    h.step()
    large = add_image(B, 90)
    steps_to_first_token(h, large)
    assert sum(request.num_generated for request in small) < 50


def test_a_request_that_ends_early_counts_what_was_computed_and_steps_are_split_by_tokens():
    h = Harness()
    done, cut, queued = add(h, A, 32, 1)[0], add(h, A, 400, 1)[0], add(h, A, 50, 1)[0]
    h.step()
    for request in (cut, queued):
        h.abort(request)
    timelines = done.timeline, cut.timeline, queued.timeline
    assert [(each.num_prefilled_tokens, each.worker_seconds) for each in timelines] == [(32, 0.25), (96, 0.75), (0, 0)]


def test_an_encoder_serves_tenants_by_tokens_and_weights_however_many_jobs_each_has():
    core = EncoderScheduler(Config(plans_in_flight=1))
    replica = core.add_worker("w", limits(max_num_seqs=8))

    def submit(tenant, lengths):
        core.submit([EncoderJob("job", lengths, sum(lengths), Timeline(0, 0), call=Call(tenant))])

    def step():
        ((_, plan),) = core.plans(0)
        core.complete(replica, plan.step, 0.001, {}, 0)
        return [(job.call.tenant.name, job.lengths[index]) for job, index in plan.inputs]

    for _ in range(20):
        submit(A, [40] * 100)
    step()
    submit(Tenant("b", 3), [10] * 3000)
    tokens = Counter()
    for name, length in (each for _ in range(200) for each in step()):
        tokens[name] += length
    assert tokens["b"] / tokens["a"] == pytest.approx(3, rel=0.02)
    submit(Tenant("c"), [30])
    assert ("c", 30) in step()
