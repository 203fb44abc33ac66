"""Tenants and calls that compete for one real worker: `python -m benchmarks.fairness [MODEL]`."""

import asyncio
import random
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from time import perf_counter

from benchmarks.common import GREEDY, SMOL, new_stack, random_prompt, spread
from steeple import AsyncClient
from tests.support.tenants import add_key

NUM_SLOTS = 64
SHARE_SECONDS = 60
SHARE_ROUNDS = 3
rng = random.Random(0)


@asynccontextmanager
async def running(admin: AsyncClient, *calls: Coroutine[None, None, object]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(call) for call in calls]
    yield
    for task in tasks:
        if task.done():
            task.result()
        task.cancel()
    while (await admin.top()).requests:
        await asyncio.sleep(0.1)


async def first_tokens(client: AsyncClient) -> list[float]:
    """The TTFT of ten short requests, at random moments."""
    times = []
    for _ in range(10):
        await asyncio.sleep(rng.uniform(0.2, 0.7))
        started = perf_counter()
        await client.generate(random_prompt(rng, 16), max_tokens=1, **GREEDY)
        times.append(perf_counter() - started)
    return times


async def beside(admin: AsyncClient, client: AsyncClient, *calls: Coroutine[None, None, object]) -> str:
    async with running(admin, *calls):
        while (await admin.status()).workers[0].num_running < NUM_SLOTS:
            await asyncio.sleep(0.1)
        return spread(await first_tokens(client))


async def shares(admin: AsyncClient, clients: dict[str, AsyncClient]) -> Counter[str]:
    """Each tenant's tokens a second, prompts included, with more requests open than there are slots."""
    tokens: Counter[str] = Counter()

    async def keep_asking(name: str) -> None:
        while True:
            num_unseen = 32
            async for chunk in clients[name].stream(random_prompt(rng, 32), max_tokens=rng.randint(64, 192), **GREEDY):
                tokens[name] += num_unseen + len(chunk.token_ids)
                num_unseen = 0

    async with running(admin, *(keep_asking(name) for name in clients for _ in range(NUM_SLOTS + 16))):
        await asyncio.sleep(10)
        tokens.clear()
        await asyncio.sleep(SHARE_SECONDS)
        return Counter({name: count / SHARE_SECONDS for name, count in tokens.items()})


async def measure(client_of: Callable[[str | None], AsyncClient]) -> None:
    admin, light, heavy, keyless = map(client_of, ("admin", "light", "heavy", None))
    print(f"TTFT, idle: {spread(await first_tokens(light))} s")
    flood = (heavy.generate(random_prompt(rng, 16), max_tokens=1000, **GREEDY) for _ in range(200))
    print(f"TTFT beside another tenant's 200 long generations: {await beside(admin, light, *flood)} s")
    wide = keyless.generate(random_prompt(rng, 16), max_tokens=1000, n=NUM_SLOTS, seed=0, ignore_eos=True)
    print(f"TTFT beside a call with n={NUM_SLOTS}, without keys: {await beside(admin, keyless, wide)} s")
    ratios, totals = [], []
    for _ in range(SHARE_ROUNDS):
        alone = await shares(admin, {"heavy": heavy})
        both = await shares(admin, {"light": light, "heavy": heavy})
        ratios.append(both["heavy"] / both["light"])
        totals.append(both.total() / alone.total())
        print(f"alone {alone.total():.0f} tokens/s; together {both['light']:.0f} and {both['heavy']:.0f}")
    print(f"weights 1 and 3: a ratio of {spread(ratios)}, and {spread(totals)} of one tenant's total")


def main(model: str = SMOL) -> None:
    with new_stack(log_level="warning") as stack:
        file = stack.folder / "keys.toml"
        settings = {"admin": {"admin": True}, "light": {"weight": 1}, "heavy": {"weight": 3}}
        keys = {name: add_key(file, name, **options) for name, options in settings.items()}
        stack.start(model, gateway={"keys": file}, max_num_seqs=NUM_SLOTS, speculate=False)
        keyless = stack.add_gateway().wait_ready()

        def client_of(name: str | None) -> AsyncClient:
            return AsyncClient(stack.gateway.address, api_key=keys[name]) if name else AsyncClient(keyless.address)

        asyncio.run(measure(client_of))


if __name__ == "__main__":
    main(*sys.argv[1:])
