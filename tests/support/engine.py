"""A real device and runner under the real core, in one process."""

from array import array
from dataclasses import replace
from itertools import zip_longest
from queue import SimpleQueue

import torch

from scheduler_svc.core.config import Config, Limits
from scheduler_svc.core.request import Request
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.timeline import Timeline
from scheduler_svc.dispatch.decoder import adopt_listing, apply_store_news, parse_result
from scheduler_svc.dispatch.plan_serializer import PlanSerializer
from scheduler_svc.dispatch.session import GatewaySession, RequestContext
from steeple.results import fields_of
from steeple.v1.worker_pb2 import ExecuteResponse, Sampling
from tests.support.tokenizers import tiny_model
from worker_svc.devices.choice import open_device
from worker_svc.devices.pool import ImageDemand
from worker_svc.engine.runner import Runner
from worker_svc.kv.kept_cache import KeptCache
from worker_svc.kv.opening import connect
from worker_svc.models.checkpoint.opening import open_checkpoint
from worker_svc.sampling.sampler import Sampler
from worker_svc.settings import WorkerSettings
from worker_svc.vision.opening import open_vision

GREEDY = Sampling(top_p=1, repetition_penalty=1)
CONTEXT = RequestContext(GatewaySession(), 0, GREEDY, False, "")


def load_vision(folder, **options):
    settings = WorkerSettings(model=str(folder), device="cpu", **options)
    return open_vision(settings, open_checkpoint(settings))


def image_demand(vision):
    return ImageDemand(vision.depth, vision.bytes_per_token, vision.peak_bytes) if vision else ImageDemand()


def load(folder, vision=None, **options):
    settings = WorkerSettings(model=str(folder), **{"num_kv_blocks": 33, "device": "cpu"} | options)
    return open_device(settings, open_checkpoint(settings), None, image_demand(vision))


def request_for(prompt, max_tokens, adapter=None):
    """The prompt is a list of tokens, which may be an `ImagePrompt`."""
    images = {name: getattr(prompt, name) for name in ("images", "image_files") if hasattr(prompt, name)}
    fingerprint = adapter.fingerprint if adapter else ""
    return Request("r", array("i", prompt), len(prompt), max_tokens, Timeline(0, 0), adapter=fingerprint, **images)


def serialize(plan, contexts):
    """A plan by itself, which counts on nothing that earlier plans sent."""
    return PlanSerializer(contexts).serialize(plan)


class LoneRunner(Runner):
    """A runner without a service, so nothing cuts its bursts short."""

    def __init__(self, device, sampler, speculator=None, vision=None, cache=None):
        self.cache = cache or KeptCache()
        super().__init__(device, sampler, speculator, lambda step: True, self.cache, vision)
        self.slots = self._table.admitted

    def run(self, plan):
        outcome = self.launch(plan)
        return outcome if isinstance(outcome, ExecuteResponse) else outcome.result()


class HeldCopy:
    """Tensors on their way back from a device that queues its work."""

    def __init__(self, tensors):
        self.tensors, self.was_read = [tensor.clone() for tensor in tensors], False

    def done(self):
        return True

    def result(self):
        self.was_read = True
        return self.tensors


def _key(fingerprint, tokens):
    return (fingerprint, *tokens) if fingerprint else tuple(tokens)


class RecordingSampler(Sampler):
    def __init__(self):
        super().__init__(tiny_model())
        self.logits = {}

    def sample_on_device(self, logits, slots):
        for slot, row in zip(slots, logits, strict=True):
            self.logits[_key(slot.adapter and slot.adapter.fingerprint, slot.tokens)] = row.to("cpu", copy=True)
        return super().sample_on_device(logits, slots)


class Engine:
    def __init__(
        self, device, limits=None, speculator=None, vision=None, store=None, store_timeout=60, adapters=(), **config
    ):
        """The core is told `limits` in place of the device's own, which must be no smaller.

        Every worker holds the `adapters`, which are packed.
        """
        self.adapters = adapters
        self.device, self.speculator, self.vision = device, speculator, vision
        self.store, self.store_timeout = store, store_timeout
        self.runners, self._news = {}, SimpleQueue()
        self.limits = Limits(**fields_of(device.limits) | {"speculates": bool(speculator)} | (limits or {}))
        self.sampler = RecordingSampler()
        self.core = Scheduler(Config(**config))
        self._attach()

    def _attach(self, cache=None):
        self.replica = self.add_worker("w", self.device, self.limits, cache)
        self.runner = self.runners[self.replica]

    def add_worker(self, name, device, limits, cache=None):
        if self.store:
            settings = WorkerSettings(kv_store_timeout=self.store_timeout)
            cache = cache or KeptCache(connect(self.store, settings, {"weights": device}))
            limits = replace(limits, store_identity=device.limits.store_identity)
            device.limits.store_identity = ""  # Other engines share the device.
        runner = LoneRunner(device, self.sampler, self.speculator, self.vision, cache)
        for adapter in filter(None, self.adapters):
            runner.cache.adapters.add(adapter.fingerprint, adapter)
        replica = self.core.add_worker(name, limits)
        self.core.set_adapters(replica, [adapter.fingerprint for adapter in filter(None, self.adapters)])
        adopt_listing(replica, runner.cache.attach(lambda news: self._news.put((replica, news))))
        self.runners[replica] = runner
        return replica

    def restart_scheduler(self):
        self.core = Scheduler(self.core.config)
        self._attach(self.runners.pop(self.replica).cache)

    def replace_worker(self):
        """The worker dies with its plans in flight, and a new one starts on the same device."""
        self.core.remove_worker(self.replica, 0)
        self.runners.pop(self.replica).cache.attach(lambda news: None)  # Ends its loads.
        self._attach()

    def generate(self, prompts, max_tokens, after_step=lambda: None, adapters=()):
        """Runs them together, greedily, and returns the core's finished requests. `adapters` has each one's."""
        requests = [request_for(prompt, max_tokens, adapter) for prompt, adapter in zip_longest(prompts, adapters)]
        self.core.submit(requests)
        return self.run(requests, after_step)

    def run(self, requests, after_step=lambda: None):
        while True:
            for replica in list(self.runners) * 2:
                self.core.plan(replica, 0)
            busy = [replica for replica in self.runners if replica.in_flight]
            for replica in busy:
                response = self.runners[replica].run(serialize(replica.in_flight[0], dict.fromkeys(requests, CONTEXT)))
                assert not response.details
                self.core.complete(replica, parse_result(response), 0)
                after_step()
            if not (busy or any(replica.has_transfers for replica in self.runners)):
                return requests
            self.hear_news(wait=not busy)

    def hear_news(self, wait=False):
        while wait or not self._news.empty():
            apply_store_news(self.core, *self._news.get(timeout=60), 0)
            wait = False

    def flush(self):
        """Waits for the writes to the store."""
        for runner in self.runners.values():
            runner.cache.flush()
        self.hear_news()

    def logits(self, request):
        """What each of its output tokens was chosen from."""
        ends = range(request.prompt_len, len(request.tokens))
        return torch.stack([self.sampler.logits[_key(request.adapter, request.tokens[:end])] for end in ends])
