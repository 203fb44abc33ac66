"""Generated traffic against both policies. The model-free worker itself asserts that no shared block is written."""

from dataclasses import dataclass, replace
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scheduler_svc.core.request import End
from scheduler_svc.core.tenants import Call, Tenant
from tests.support.core import FAULTS, Harness, limits, with_images
from tests.support.model_free import expected_output

STOPS = frozenset({40, 41})
LAST_ARRIVAL = 60
ADAPTERS = ("a", "b")
REPEATABLE = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@dataclass
class Arrival:
    step: int
    # The prompt is one token repeated, which others may share, and then another.
    head: tuple[int, int]
    tail: tuple[int, int]
    max_tokens: int
    options: dict
    cancel_after: int | None
    # What follows those two in the next turn of a conversation.
    reply: tuple[int, ...] = ()

    @property
    def prompt(self):
        return [token for token, count in (self.head, self.tail) for _ in range(count)] + list(self.reply)


def one_of(*values):
    return st.sampled_from(values)


def worker_limits(spyre):
    return st.builds(
        limits,
        st.just(spyre),
        max_model_len=one_of(320, 386, 514),
        max_num_seqs=st.integers(1, 6),
        max_num_batched_tokens=one_of(64, 128, 192) if spyre else one_of(512, 100, 64, 17, 3),
        num_blocks=one_of(4, 6, 9, 14, 40),
        max_batch_tkv=one_of(514, 700, 5000) if spyre else st.just(0),
    )


def configs(spyre):
    choices = {
        "long_prefill_token_threshold": st.just(0) if spyre else one_of(0, 0, 10, 64),
        "prefix_caching": one_of(True, True, True, False),
        "interleave": one_of(True, True, True, False),
        "target_itl_seconds": one_of(0, None, 0.001, 0.05),
    }
    return st.fixed_dictionaries(choices)


OPTIONS = st.fixed_dictionaries(
    {"stop_token_ids": one_of(frozenset(), STOPS), "priority": st.integers(-1, 1), "grammar": one_of("", "", "", "g")}
)


@st.composite
def arrivals(draw, capacity):
    drawn = []
    # A plain list strategy would favour a handful of requests, which seldom compete.
    for _ in range(draw(st.integers(1, 30))):
        length = draw(one_of(1, 63, 64, 65, 128, None)) or draw(st.integers(1, capacity - 1))
        shared = draw(st.integers(0, length))
        arrival = Arrival(
            step=draw(st.integers(0, LAST_ARRIVAL)),
            head=(draw(st.integers(0, 1)), shared),
            tail=(draw(st.integers(2, 4)), length - shared),
            max_tokens=draw(st.integers(1, min(90, capacity - length))),
            options=draw(OPTIONS),
            cancel_after=draw(st.none() | st.integers(0, 200)),
        )
        drawn.append(arrival)
    return drawn


@st.composite
def traffic(draw, spyre):
    worker = draw(worker_limits(spyre))
    return worker, draw(configs(spyre)), draw(arrivals(worker.capacity))


def check_plan(plan, worker_limits, threshold):
    lengths = [start + 1 for start in plan.starts[: plan.num_decodes]]
    if not worker_limits.fixed_shapes:
        assert sum(plan.counts) <= worker_limits.max_num_batched_tokens
        assert not threshold or max(plan.counts, default=0) <= threshold
    elif lengths:
        assert len(lengths) == len(plan.counts), "a chunk and a decode share a step"
        width = max(-(-length // 64) for length in lengths)
        tkv = max((width - 1) * 64 + (length - 1) % 64 + 1 for length in lengths)
        assert len(lengths) * tkv <= worker_limits.max_batch_tkv
    else:
        assert len(plan.counts) <= 1 and sum(plan.counts) <= worker_limits.max_num_batched_tokens


def run_traffic(workers, config, arrivals, in_flight, deaths=None, rng=None, restarts=()):
    """`deaths` says, by step, which worker is replaced by an empty one, and `restarts` when the scheduler is.

    `rng` decides bursts, drafts, and what goes wrong with the KV store.
    """
    h = Harness(workers=0, step_seconds=lambda p: 0.01 + 0.001 * sum(p.counts), plans_in_flight=in_flight, **config)
    if rng:
        h.may_go_on, h.draft = lambda: rng.random() < 0.8, lambda: (rng.choice([0, 0, 1, 5, 16]), rng.choice([0, 1, 9]))
        h.is_transfer_due, h.store.fails = lambda: rng.random() < 0.4, lambda: rng.random() < 0.04
    fleet = [h.add_worker(worker, ADAPTERS) for worker in workers]
    for step in range(20_000):
        for name, arrival in enumerate(arrivals):
            if step == arrival.step:
                h.add(name, arrival.prompt, arrival.max_tokens, **arrival.options)
            if step - arrival.step == arrival.cancel_after and h.requests[name].end is None:
                h.abort(h.requests[name])
        live = any(request.end is None for request in h.requests.values())
        if not live and step >= LAST_ARRIVAL:
            break
        h.plan()
        is_busy = any(replica.in_flight or replica.has_transfers for replica in fleet)
        assert is_busy or not live, "work is waiting, and nothing is planned"
        if step in restarts:
            h.restart_scheduler()
            fleet = list(h.workers)
        if deaths and step in deaths:
            lost = fleet.pop(deaths[step] % len(fleet))
            h.kill(lost)
            fleet.append(h.add_worker(lost.limits, ADAPTERS))
        for replica in fleet:
            if replica.in_flight:
                check_plan(h.finish_step(replica), replica.limits, config["long_prefill_token_threshold"])
            h.end_transfers(replica)
        h.audit()

    for name, arrival in enumerate(arrivals):
        request = h.requests[name]
        options = arrival.options
        inputs = {"images": request.images, "adapter": request.adapter}
        expected = expected_output(arrival.prompt, arrival.max_tokens, options["stop_token_ids"], **inputs)
        if FAULTS.keys() & options.get("image_files", {}).values():
            assert request.end in (End.INVALID, End.FAILED, End.ABORT)
            expected = []
        assert h.endings[name] == 1
        assert h.streams[name] == (expected[: len(h.streams[name])] if request.end is End.ABORT else expected)
        assert all(value is None or value >= 0 for value in request.timeline.durations(request.num_generated).values())
        if all(worker.fixed_shapes for worker in workers) and "call" not in options:
            # It never runs out of blocks, so only a better priority preempts it, and only once.
            assert request.timeline.num_preemptions <= any(
                each.priority < request.priority for each in h.requests.values()
            )
    h.assert_nothing_leaked()
    return h


@pytest.mark.parametrize("spyre", [False, True], ids=["mixed", "interleaved"])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_every_request_ends_once_with_its_own_tokens_and_nothing_leaks(spyre, in_flight):
    requests = []

    @settings(REPEATABLE, max_examples=150)
    @given(traffic(spyre))
    def check(case):
        worker, config, arrivals = case
        requests.extend(run_traffic([worker], config, arrivals, in_flight).requests.values())

    check()
    # The traffic must reach the corners that it is here for.
    assert len(requests) > 1500
    assert {request.end for request in requests} == {End.STOP, End.LENGTH, End.ABORT}
    assert any(request.timeline.num_cached_tokens for request in requests)
    assert any(request.timeline.stalled for request in requests)
    assert spyre or any(request.timeline.num_preemptions for request in requests)


@pytest.mark.parametrize("spyre", [False, True], ids=["mixed", "interleaved"])
@settings(REPEATABLE, max_examples=40)
@given(data=st.data())
def test_one_and_two_plans_in_flight_give_the_same_tokens(spyre, data):
    worker, config, arrivals = data.draw(traffic(spyre))
    arrivals = [replace(arrival, cancel_after=None) for arrival in arrivals]
    assert run_traffic([worker], config, arrivals, 1).streams == run_traffic([worker], config, arrivals, 2).streams


@settings(REPEATABLE, max_examples=80)
@given(data=st.data())
def test_unlike_workers_that_die_lose_nothing_and_never_all_stand_idle(data):
    workers = data.draw(st.lists(worker_limits(False) | worker_limits(True), min_size=2, max_size=5))
    requests = data.draw(arrivals(max(worker.capacity for worker in workers)))
    # A fourth death could rightly fail a request.
    deaths = data.draw(st.dictionaries(st.integers(0, LAST_ARRIVAL), st.integers(0, 4), max_size=3))
    run_traffic(workers, data.draw(configs(False)), requests, data.draw(one_of(1, 2)), deaths)


@pytest.mark.parametrize("spyre", [False, True], ids=["mixed", "interleaved"])
def test_bursts_and_drafts_change_no_token_and_publish_no_rejected_one(spyre):
    """Workers die with plans in flight, and those that take over may have no drafts."""
    totals = []

    @settings(REPEATABLE, max_examples=120)
    @given(data=st.data())
    def check(data):
        worker, config, requests = data.draw(traffic(spyre))
        workers = [replace(worker, speculates=not spyre), worker][: data.draw(st.integers(1, 2))]
        config["burst_seconds"] = data.draw(one_of(0.04, 0.04, 0))
        deaths = data.draw(st.dictionaries(st.integers(0, LAST_ARRIVAL), st.integers(0, 1), max_size=2))
        h = run_traffic(workers, config, requests, data.draw(one_of(2, 2, 1)), deaths, Random(data.draw(st.integers())))
        totals.extend((replica.totals, replica.num_plans) for replica in h.workers)

    check()
    assert any(total.num_steps > 2 * num_plans > 0 for total, num_plans in totals)
    assert spyre or any(0 < total.accepted_tokens < total.draft_tokens for total, _ in totals)


def image_arrivals(rng, capacity):
    """Texts, and chats about a few images: the same again, with another question, or with one image more."""
    sizes = {b"%d" % number: rng.choice([4, 30, 64, 64, 100]) for number in range(7)} | dict.fromkeys(FAULTS, 30)
    chats, drawn = [[]], []
    for _ in range(rng.randint(5, 24)):
        earlier = rng.choice(chats)
        parts = earlier[: rng.choice([0, len(earlier) - 1, len(earlier)])]
        for _ in range(rng.choice([0, 1, 1, 3])):
            parts.append([rng.randint(0, 1)] * rng.choice([0, 3, 64]))
            parts.append(rng.choices(list(sizes.items()), [6] * 7 + [1, 1])[0])
        parts.append([rng.randint(2, 3)] * rng.choice([1, 20, 70]))
        prompt, options = with_images(*parts)
        if len(prompt) >= capacity:
            continue
        chats.append(parts)
        options |= {"stop_token_ids": STOPS, "priority": rng.randint(-1, 1), "grammar": rng.choice(["", "", "", "g"])}
        step, max_tokens = rng.randint(0, LAST_ARRIVAL), rng.randint(1, min(70, capacity - len(prompt)))
        for _ in range(rng.choice([1, 1, 3])):  # The choices of one call.
            cancel_after = rng.choice([None, None, None, rng.randint(0, 12)])
            drawn.append(Arrival(step, (0, 0), (0, 0), max_tokens, options, cancel_after, tuple(prompt)))
    return drawn


def image_worker(rng):
    kinds = [
        {},
        {"spyre": True, "max_batch_tkv": 1100},
        {"window": 64, "num_window_blocks": 12},
        {"is_recurrent": True, "num_snapshots": rng.choice([2, 8])},
    ]
    return limits(
        max_num_seqs=rng.randint(1, 6),
        num_blocks=rng.choice([7, 12, 40]),
        max_num_batched_tokens=rng.choice([64, 128]),
        image_cache_tokens=rng.choice([0, 100, 200, 1000]),
        **rng.choice(kinds),
    )


def run_image_traffic(seed):
    rng = Random(seed)
    workers = [image_worker(rng) for _ in range(rng.choice([1, 1, 2, 3]))]
    config = {
        "long_prefill_token_threshold": 0,
        "prefix_caching": rng.random() < 0.85,
        "interleave": rng.random() < 0.8,
        "target_itl_seconds": rng.choice([0, None, 0.1]),
        "burst_seconds": rng.choice([0, 0.04]),
    }
    deaths = {rng.randint(0, LAST_ARRIVAL): rng.randint(0, 2) for _ in range(rng.choice([0, 0, 3]))}
    requests = image_arrivals(rng, max(worker.capacity for worker in workers))
    return run_traffic(workers, config, requests, rng.choice([1, 2, 2]), deaths, rng)


def test_images_that_are_shared_evicted_cancelled_or_damaged_change_no_token_and_leak_nothing():
    runs = [run_image_traffic(seed) for seed in range(60)]
    requests = [request for h in runs for request in h.requests.values() if request.images]
    towers = [worker.tower for h in runs for worker in h.workers.values()]
    assert {request.end for request in requests} == set(End) - {End.CANCELLED, End.DEADLINE, End.NO_WORKER}
    for count in ("num_cached_tokens", "num_preemptions", "num_migrations"):
        assert any(getattr(request.timeline, count) for request in requests)
    assert any(len(request.timeline.waits) > 1 for request in requests)
    assert any(len(set(tower.history)) < len(tower.history) < len(tower.received) for tower in towers)


def run_tenant_traffic(seed):
    """The images' traffic and its kinds of worker, with a KV store and roles, as calls of several tenants."""
    rng = Random(seed)
    store = {"store_identity": "s"} if rng.random() < 0.3 else {}
    roles = rng.choice([[""], [""], ["", ""], ["", "", ""], ["prefill", "decode"] if store else [""]])
    workers = [image_worker(rng) for _ in roles]
    if store:
        workers = [
            replace(limits(max_num_seqs=rng.randint(1, 4), image_cache_tokens=200), **store, role=r) for r in roles
        ]
    tenants = [Tenant(name, rng.choice([0.1, 1, 3]), cache_group=rng.choice(["", "g"])) for name in "wxyz"]
    requests = image_arrivals(rng, max(worker.capacity for worker in workers))
    for options in {id(arrival.options): arrival.options for arrival in requests}.values():
        options |= {"call": Call(rng.choice(tenants)), "adapter": rng.choice(["", "", *ADAPTERS])}
    config = {"long_prefill_token_threshold": rng.choice([0, 0, 0, 64]), "burst_seconds": rng.choice([0, 0.04])}
    if any(worker.fixed_shapes for worker in workers):
        config["long_prefill_token_threshold"] = 0
    deaths = {rng.randint(0, LAST_ARRIVAL): rng.randint(0, 2) for _ in range(rng.choice([0, 0, 2]))}
    return run_traffic(workers, config, requests, rng.choice([1, 2, 2]), deaths, rng)


def test_tenants_calls_and_adapters_that_preempt_each_other_change_no_token_and_leak_nothing():
    runs = [run_tenant_traffic(seed) for seed in range(60)]
    roomy = [h for h in runs if all(replica.limits.num_blocks > 30 for replica in h.workers)]
    assert sum(request.timeline.num_preemptions for h in roomy for request in h.requests.values()) > 20
