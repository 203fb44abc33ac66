"""How long the scheduler takes over a step: for a crowded worker with 1 and 1,000 tenants, and for large fleets."""

import heapq
import random
from collections import defaultdict
from statistics import mean, median, quantiles
from time import perf_counter

from scheduler_svc.core.plan import Result
from scheduler_svc.core.tenants import Call, Tenant
from scheduler_svc.dispatch.plan_serializer import PlanSerializer
from scheduler_svc.dispatch.session import GatewaySession, RequestContext
from steeple.v1.worker_pb2 import Sampling
from tests.support.core import Harness, limits

WORKER = {"max_model_len": 4096, "max_num_seqs": 32, "max_num_batched_tokens": 2048, "num_blocks": 2000}
# Open requests for each worker, and how many different 1,024-token prefixes they start with (0 for none).
LOADS = {
    "mostly idle": (0.5, 16),
    "half full": (16, 16),
    "overloaded": (64, 256),
    "overloaded, one prefix": (64, 1),
    "overloaded, no prefix": (64, 0),
}


def one_worker(num_tenants: int) -> None:
    """256 running and 10,000 waiting."""
    tenants = [Tenant(str(number), 1 + number % 3) for number in range(num_tenants)]
    worker = limits(**WORKER | {"max_num_seqs": 256, "num_blocks": 20_000})
    h = Harness(worker, plans_in_flight=2, target_itl_seconds=None)
    planning, applying = [], []
    session = GatewaySession()
    serializer = PlanSerializer(defaultdict(lambda: RequestContext(session, 0, Sampling(), False, "")))
    for _ in range(1500):
        while len(h.core.waiting) < 10_000:
            h.add(
                str(len(h.requests)),
                256,
                100 + len(h.requests) % 300,
                call=Call(tenants[len(h.requests) % num_tenants]),
            )
        started = perf_counter()
        plan = h.core.plan(h.replica, h.now)
        serializer.serialize(plan).SerializeToString()
        planned = perf_counter()
        h.core.complete(h.replica, Result(plan.step, [1] * plan.samples.count(True), 0.01), h.now)
        if len(plan.sequences) == 256:
            planning.append((planned - started) * 1000)
            applying.append((perf_counter() - planned) * 1000)
    for name, times in (("plan and encode", planning), ("apply the result", applying)):
        p99 = quantiles(times, n=100)[-1]
        print(f"{num_tenants} tenants, {name}: median {median(times):.2f} ms, mean {mean(times):.2f}, p99 {p99:.2f}")
    print(f"{h.replica.totals.num_preemptions} preemptions in {len(h.requests) - len(h.core.waiting)} requests")


def fleet(num_workers: int, requests_per_worker: float, num_prefixes: int, num_steps: int = 6000) -> list[float]:
    """Milliseconds to offer work to every worker after each result, as the dispatcher does, once warm."""
    rng = random.Random(0)
    h = Harness(limits(**WORKER), workers=num_workers, plans_in_flight=2)
    times, num_open = [], 0
    step_ends: list[tuple[float, str]] = []
    for _ in range(num_steps):
        while num_open < requests_per_worker * num_workers:
            own = 10_000 + len(h.requests)
            prefix = rng.randrange(num_prefixes) if num_prefixes else own
            h.add(own, [prefix] * 1024 + [own] * 100, rng.randint(8, 120))
            num_open += 1
        started = perf_counter()
        h.plan()
        times.append((perf_counter() - started) * 1000)

        running = {worker for _, worker in step_ends}
        for replica in h.workers:
            if replica.in_flight and replica.id not in running:
                heapq.heappush(step_ends, (h.now + rng.uniform(0.015, 0.025), replica.id))
        h.now, worker = heapq.heappop(step_ends)
        replica = h.core.replicas[worker]
        plan = replica.in_flight[0]
        outputs = h.core.complete(replica, Result(plan.step, [1] * plan.samples.count(True), 0.02), h.now)
        num_open -= len([output for output in outputs if output.request.end])
    return times[num_steps // 2 :]


def main() -> None:
    one_worker(1)
    one_worker(1000)
    for name, load in LOADS.items():
        for num_workers in (10, 100):
            times = fleet(num_workers, *load)
            p99 = quantiles(times, n=100)[-1]
            print(f"route and plan, {num_workers} workers, {name}: mean {mean(times):.2f} ms, p99 {p99:.2f} ms")


if __name__ == "__main__":
    main()
