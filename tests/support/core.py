"""Drives the scheduler's core with model-free workers and a scripted clock."""

from array import array
from collections import Counter, defaultdict
from hashlib import sha256

from scheduler_svc.core.config import Config, Limits
from scheduler_svc.core.plan import Result
from scheduler_svc.core.request import End, ImageSpan, Request
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.tenants import Call
from scheduler_svc.core.timeline import Timeline
from scheduler_svc.dispatch.decoder import adopt_listing
from steeple.common.blocks import BLOCK_SIZE, Pool
from steeple.v1.worker_pb2 import CacheListing
from tests.support.model_free import REJECTED, ModelFreeWorker
from tests.support.model_free_images import ModelFreeTower
from tests.support.model_free_store import ModelFreeConnector, ModelFreeStore

IMAGE_TOKEN = 9
# By its first word, what goes wrong when a file is encoded.
FAULTS = {b"damaged": ("is damaged", True), b"unlucky": ("out of memory", False)}


def with_images(*parts):
    """Each part is tokens, or an image's file and its size in tokens. Returns a prompt and its options."""
    prompt, images, files = [], [], {}
    for part in parts:
        if isinstance(part, tuple):
            file, size = part
            images.append(ImageSpan(sha256(file).digest(), len(prompt), len(prompt) + size, size))
            files[images[-1].hash] = file
            part = [IMAGE_TOKEN] * size
        prompt += part
    return prompt, {"images": tuple(images), "image_files": files}


def limits(spyre=False, **overrides):
    values = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128, "num_blocks": 33} | overrides
    return Limits("spyre" if spyre else "cpu", fixed_shapes=spyre, **values)


class Harness:
    def __init__(
        self,
        worker_limits=None,
        workers=1,
        step_seconds=lambda plan: 1.0,
        compile_steps=2,
        image_seconds=0.25,
        **config,
    ):
        self.image_seconds = image_seconds
        self.core = Scheduler(Config(**{"plans_in_flight": 1} | config))
        self.now, self.step_seconds, self.compile_steps = 0.0, step_seconds, compile_steps
        self.workers, self.requests = {}, {}
        self.streams, self.endings = defaultdict(list), Counter()
        self._joined = 0
        # What the workers do: whether a burst takes another step, and each row's right and wrong drafts.
        self.may_go_on, self.draft = lambda: False, lambda: (0, 0)
        # The KV store, and whether a transfer ends after a step. Without a step, one always does.
        self.store, self.is_transfer_due = ModelFreeStore(), lambda: True
        for _ in range(workers):
            self.replica = self.add_worker(worker_limits or limits())

    def add_worker(self, worker_limits, adapters=()):
        self._joined += 1
        replica = self.core.add_worker(f"w{self._joined}", worker_limits)
        self.workers[replica] = ModelFreeWorker(worker_limits)
        self.core.set_adapters(replica, adapters)
        self.workers[replica].holds = set(adapters).__contains__
        self.workers[replica].compile_steps = self.compile_steps
        self.workers[replica].draft = lambda: self.draft()
        self.workers[replica].tower = ModelFreeTower(self.image_seconds, lambda file: FAULTS.get(file[:7]))
        if worker_limits.store_identity:
            self.workers[replica].connector = ModelFreeConnector(self.workers[replica], self.store)
        return replica

    def restart_scheduler(self):
        """Its plans in flight are lost. Each worker keeps its caches, and unfinished requests are submitted anew."""
        self.core, before = Scheduler(self.core.config), self.workers
        self.workers = {}
        for replica, old in before.items():
            self.replica = self.add_worker(replica.limits, replica.adapters)
            new = self.workers[self.replica]
            for kept in ("cache", "window_cache", "snapshots", "directory"):
                setattr(new, kept, getattr(old, kept))
            adopt_listing(self.replica, CacheListing(pools=new.directory.listing()))
        calls = {request.call: Call(request.call.tenant) for request in self.requests.values()}
        for request in self.requests.values():
            if request.end is None:
                request.call = calls[request.call]
                request.sequence = request.preparation = None
                request.timeline.num_migrations += 1
                request.timeline.end_wait(self.now)
                self.core.submit([request])

    def end_transfers(self, replica):
        connector = self.workers[replica].connector
        for slot in list(connector.transfers) if connector else ():
            if not replica.in_flight or self.is_transfer_due():
                self.core.end_transfer(replica, connector.finish(slot), self.now)

    def kill(self, replica):
        del self.workers[replica]
        self.collect_ended(self.core.remove_worker(replica, self.now))

    def abort(self, request):
        self.core.finish(request, End.ABORT, self.now)
        self.collect_ended([request])

    def expire(self):
        self.collect_ended(self.core.expire(self.now))

    def add(self, name, prompt, max_tokens, **options):
        """`prompt` is tokens, or the length of a prompt that shares nothing with any other."""
        prompt = [1000 + len(self.requests)] * prompt if isinstance(prompt, int) else prompt
        request = Request(name, array("i", prompt), len(prompt), max_tokens, Timeline(self.now, self.now), **options)
        self.core.submit([request])
        self.requests[name] = request
        return request

    def add_with_images(self, name, parts, max_tokens, **options):
        prompt, images = with_images(*parts)
        return self.add(name, prompt, max_tokens, **images, **options)

    def plan(self):
        for _ in range(self.core.config.plans_in_flight):
            for replica in self.workers:
                self.core.plan(replica, self.now)

    def finish_step(self, replica):
        plan = replica.in_flight[0]
        seconds = self.step_seconds(plan)
        worker = self.workers[replica]
        assert all(new.slot in worker.prepared for new in plan.admissions if new.request.grammar)
        tokens = worker.run(plan, self.may_go_on)
        self.now = max(self.now, replica.step_started + seconds + worker.encode_seconds)
        encoded = {
            image_hash: (End.INVALID if invalid else End.FAILED, error) if error else None
            for image_hash, error, invalid in worker.encoded
        }
        counts = worker.yields, worker.num_steps, worker.drafted, worker.accepted, worker.unreplayed
        result = Result(plan.step, tokens, seconds, {}, worker.compiling, *counts, encoded, worker.encode_seconds)
        self.collect(self.core.complete(replica, result, self.now))
        return plan

    def step(self):
        """Runs one step on every worker, and returns the tokens computed for each request."""
        self.plan()
        plans = [self.finish_step(replica) for replica in self.workers if replica.in_flight]
        for replica in self.workers:
            self.end_transfers(replica)
        return {s.request.id: count for plan in plans for s, count in zip(plan.sequences, plan.counts, strict=True)}

    def run(self, max_steps=5000):
        steps = []
        while any(request.end is None for request in self.requests.values()):
            steps.append(self.step())
            assert len(steps) < max_steps
        return steps

    def collect(self, outputs):
        for request, tokens, _ in outputs:
            assert not self.endings[request.id], "news of a request that has ended"
            self.streams[request.id] += tokens
            if request.end is not None:
                self.endings[request.id] += 1

    def collect_ended(self, requests):
        self.collect((request, (), 0) for request in requests)

    def audit(self):
        self._audit_shares()
        for replica in self.workers:
            worker = self.workers[replica]
            for pool, group, cache in zip(
                Pool, replica.cache.groups, (worker.cache, worker.window_cache), strict=False
            ):
                assert list(group.tables) == replica.sequences
                held = Counter(block for table in group.tables.values() for block in table.blocks if block)
                held.update(block for load in replica.cache.loads.values() for block in load._held[pool])
                assert held == {block: count for block, count in enumerate(group.pool.references) if count}
                assert group.pool.num_used == len(held)
                assert set(getattr(group.pool, "_passed", ())) <= set(group.pool._evictable)
                names = group.pool._hash_of.items()
                whole = [cache[block] for block, name in names if block in cache and name not in self.store.partial]
                assert all(len(cells) == BLOCK_SIZE and REJECTED not in cells for cells in whole)
            if replica.cache.snapshots:
                self._audit_snapshots(replica, worker)
            if replica.images._entries:
                self._audit_images(replica)
            assert replica.num_requests == len(replica.requests)
            unplanned = sum(s.num_known - s.num_computed for s in replica.sequences if not s.decoding)
            assert replica.backlog == unplanned + sum(plan.work().prefill_tokens for plan in replica.in_flight)

    def _audit_shares(self):
        running = [request for replica in self.workers for request in replica.requests]
        shares = self.core.waiting.shares.by_name
        assert all(request.share is shares[request.call.tenant.name] for request in running)
        assert all(call.num_running == count for call, count in Counter(each.call for each in running).items())
        assert len(running) == sum(share.num_running for share in shares.values())
        assert len(self.core.waiting) == sum(share.num_waiting for share in shares.values())

    def _audit_images(self, replica):
        cache = replica.images
        assert set(cache._held) <= set(replica.requests)
        held = Counter(image_hash for images in cache._held.values() for image_hash in images)
        assert held == {image_hash: e.references for image_hash, e in cache._entries.items() if e.references}
        assert cache.pending.keys() <= held.keys() and cache._evictable.keys() == cache._entries.keys() - held.keys()

        def size(hashes):
            return sum(cache._entries[image_hash].num_tokens for image_hash in hashes)

        assert (cache.num_held_tokens, cache.num_pending_tokens) == (size(held), size(cache.pending))
        most_of_one = max(
            size({image.hash for image in r.images} & cache._entries.keys()) for r in self.requests.values()
        )
        assert size(cache._entries) <= max(cache.capacity, most_of_one), "the image cache is overfull"
        awaiting = {request for request in replica.requests if cache.is_awaited_by(request)}
        assert awaiting == {preparation.request for preparation in replica.preparations.encoding}

    def _audit_snapshots(self, replica, worker):
        group = replica.cache.snapshots
        assert list(group.tables) == replica.sequences
        held = Counter(each for table in group.tables.values() for each in (table.source, *table.unwritten.values()))
        held.update(each for load in replica.cache.loads.values() for each in load._held[Pool.SNAPSHOT])
        del held[0]
        assert held == {snapshot: count for snapshot, count in enumerate(group.pool.references) if count}
        assert group.pool.num_used == len(held)
        assert all(worker.snapshots[snapshot] != REJECTED for snapshot in group.pool._hash_of)
        due = [s.request.block_hashes()[n - 1 : n] for s, table in group.tables.items() for n in table.unwritten]
        assert all([block_hash] in due for block_hash in group.promised), "a promise that nobody will keep"

    def assert_nothing_leaked(self):
        for _ in range(4):
            self.step()
        assert len(self.core.waiting) == self.core.waiting.num_tokens == self.core.image_files.num_bytes == 0
        assert not (self.core.waiting.tokens_by_share or self.core.waiting.num_handed_off)
        for replica, worker in self.workers.items():
            assert not any(group.pool.num_used for group in replica.cache.groups)
            assert not replica.cache.usage.used_snapshots
            assert (replica.sequences, worker.slots, replica.cache._promised) == ([], {}, {})
            assert not (replica.cache.loads or replica.has_transfers)
            assert replica.is_idle and not worker.prepared and not replica.cache._turn_starts._running
            assert not (worker.tower.pending or replica.images._held)
            assert worker.tower.features == replica.images._evictable.keys() == replica.images._entries.keys()
