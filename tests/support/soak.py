"""Conversations on real workers with small pools, while their KV store and they themselves are mistreated."""

import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

from tests.support.checkpoints import ids, write_checkpoint
from tests.support.stack import eventually
from worker_svc.kv.stores.valkey import PREFIX

# A dense model, one with windows and one with recurrent layers. Each gets a prefill and a decode worker.
FAMILIES = ("llama", "gemma-3", "qwen3.5")
# The turns of five conversations.
PROMPTS = [ids(431, seed)[:length] for seed in range(5) for length in (150, 330, 431)]
OPTIONS = {"max_tokens": 70, "temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": 1}
WORKER = {"threads": 1, "max_model_len": 512, "num_kv_blocks": 17, "max_num_seqs": 4, "max_num_batched_tokens": 128}
# Seconds between a client's requests. The long one leaves the cores to workers that are loading.
PAUSE, LONG_PAUSE = 0.1, 2


def outcome(done):
    return done.token_ids, [each.chosen.logprob for each in done.logprobs]


class Mischief:
    """Each public method is one kind."""

    def __init__(self, stack, valkey, rng):
        self._stack, self._valkey, self._rng = stack, valkey, rng
        self.pause = PAUSE

    def corrupt_entries(self):
        client = self._valkey.client()
        for key in self._some_keys():
            client.setrange(key, self._rng.randrange(16), b"\xa5\x5a\xa5")

    def tear_entries(self):
        client = self._valkey.client()
        for key in self._some_keys():
            client.set(key, client.getrange(key, 0, 1000))

    def delete_entries(self):
        for key in self._some_keys():
            self._valkey.client().delete(key)

    def slow_the_store(self):
        for _ in range(10):
            with self._frozen():
                time.sleep(0.03)
            time.sleep(0.005)

    def freeze_the_store(self):
        with self._frozen():
            time.sleep(1)

    def kill_the_store(self):
        self._valkey.kill()
        time.sleep(0.3)
        self._valkey.start()

    def cancel_during_loads(self):
        with self._frozen(), self._stack.client() as client:
            for model in FAMILIES:
                options = OPTIONS | {"model": model, "cache_salt": "new", "timeout": 0.1}
                client.generate_many(PROMPTS[:4], return_exceptions=True, **options)

    def kill_workers_in_mid_write(self):
        """One of each model, and of both roles. The frozen store holds their writes open."""
        workers, turn = self._stack.workers, self._rng.randrange(2)
        victims = [workers[2 * index + (turn + index) % 2] for index in range(len(FAMILIES))]

        def one_holds_a_request(status):
            own = [each for each in status.workers if any(f"-{v.process.pid}-" in each.id for v in victims)]
            return not own or any(each.num_running for each in own)

        with self._frozen(), self._stack.client() as client:
            time.sleep(0.3)
            for worker in victims:
                worker.process.send_signal(signal.SIGSTOP)
            eventually(lambda: one_holds_a_request(client.status()))
            for worker in victims:
                worker.kill()
        self.pause = LONG_PAUSE
        for worker in [worker.start() for worker in victims]:
            worker.wait_ready()
        self.pause = PAUSE

    def _some_keys(self):
        return [key for key in self._valkey.client().keys(f"{PREFIX}*") if self._rng.random() < 0.3]

    @contextmanager
    def _frozen(self):
        self._valkey.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._valkey.process.send_signal(signal.SIGCONT)


def soak(stack, valkey, num_rounds=1, seed=0):
    """Asserts that every answer is, to the bit, what it is when nothing is cached. Returns some counts."""
    stack.add_scheduler()
    stack.add_gateway()
    for family in FAMILIES:
        folder = write_checkpoint(stack.folder / family, family)
        options = {"served_model_name": family, "kv_store": valkey.url, "kv_store_timeout": 0.5} | WORKER
        for role in ("prefill", "decode"):
            stack.add_worker(folder, role=role, **options).wait_ready()
    stack.gateway.wait_ready()
    rng, counts, is_over = Random(seed), Counter(), threading.Event()
    mischief = Mischief(stack, valkey, rng)
    kinds = [name for name in vars(Mischief) if not name.startswith("_")]

    with stack.client() as client, ThreadPoolExecutor(2 * len(FAMILIES)) as pool:
        expected = {
            (model, index): outcome(client.generate(prompt, model=model, cache_salt=str(index), **OPTIONS))
            for model in FAMILIES
            for index, prompt in enumerate(PROMPTS)
        }

        def converse(model, own_rng):
            while not is_over.wait(mischief.pause):
                index = own_rng.randrange(len(PROMPTS))
                assert outcome(client.generate(PROMPTS[index], model=model, **OPTIONS)) == expected[model, index]

        def wait_until_every_model_restores():
            before = len(stack.records())

            def restoring():
                time.sleep(0.1)
                return {record["model"] for record in stack.records()[before:] if record["num_restored_tokens"]}

            eventually(lambda: restoring() == set(FAMILIES) or any(each.done() for each in clients))

        clients = [pool.submit(converse, model, Random(rng.random())) for model in FAMILIES * 2]
        try:
            wait_until_every_model_restores()
            for kind in (kind for _ in range(num_rounds) for kind in rng.sample(kinds, len(kinds))):
                getattr(mischief, kind)()
                wait_until_every_model_restores()
        finally:
            is_over.set()
        for each in clients:
            each.result()
        stack.wait_idle()
    for record in stack.records():
        counts.update([record["finish_reason"]], restored=record["num_restored_tokens"] > 0)
        counts.update(moved=record["num_migrations"])
    counts.update(e["event"] for worker in stack.workers for e in worker.events() if e["event"].startswith("kv_store"))
    return counts
