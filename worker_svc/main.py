"""The worker process: load the model, warm up, serve."""

import gc
import hashlib
import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import structlog

from steeple.common.logs import exit_at_once
from steeple.common.ports import free_port
from steeple.common.probes import Probes
from steeple.results import fields_of
from steeple.v1.inference_pb2 import MODEL_KIND_EMBED, MODEL_KIND_GENERATE, MODEL_KIND_RERANK
from steeple.v1.scheduler_pb2 import AnnounceRequest, Model
from worker_svc.encoders.recognition import model_kind
from worker_svc.host.followers import skipping_teardown
from worker_svc.host.resources import usable_cores
from worker_svc.host.spyre import prepare_process
from worker_svc.kv.kept_cache import KeptCache
from worker_svc.kv.opening import connect, store_for
from worker_svc.kv.stores.base import Store
from worker_svc.models.flags import apply_model_flags
from worker_svc.service import WorkerService
from worker_svc.settings import WorkerSettings
from worker_svc.settings.image_limit import image_limit
from worker_svc.settings.lora import check_lora_flags
from worker_svc.settings.speculative_config import SpeculativeConfig, speculative_config

if TYPE_CHECKING:
    from worker_svc.vision import VisionModel

log = structlog.get_logger()

WARM_UP_NOTE = "the first start on a machine compiles kernels"


def serve(settings: WorkerSettings) -> None:
    with skipping_teardown() if _has_leader(settings) else nullcontext():
        _load_and_serve(settings)


def _has_leader(settings: WorkerSettings) -> bool:
    """Spyre's device starts ranks of its own, and fms shards the model for them."""
    return settings.tensor_parallel_size > 1 and not settings.device.startswith("spyre")


def _load_and_serve(settings: WorkerSettings) -> None:
    started = time.monotonic()
    # While it loads there is nothing to drain, and a container's first process would ignore the signal.
    # An exception would wait for a download's threads.
    signal.signal(signal.SIGTERM, lambda *_: exit_at_once(1 if settings.compile_only else 0))
    free_port(settings.host, settings.port)  # Before the long load, not after it.
    probes = Probes(settings, f"loading {settings.served_model_name or settings.model}")
    threads = settings.threads or max(1, int(usable_cores() * settings.host_share) // settings.tensor_parallel_size)
    log.info("starting", model=settings.model, device=settings.device, threads=threads)

    drafts = speculative_config(settings)
    image_limit(settings)  # A bad value ends the start now, before any download.
    check_lora_flags(settings)
    prepare_process(settings)
    # An idle compute thread spins a third as long as OpenMP's default; less slows decodes. When another program takes
    # a core, two threads share one, and each of a step's many kernels then loses a whole spin.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "100000")
    # A model that is already cached gets no download bars.
    os.environ.setdefault("TQDM_DELAY", "2")

    generates = model_kind(settings) == MODEL_KIND_GENERATE
    store = store_for(settings) if generates else None

    # This and the models' modules take seconds to import, so the checks above come first.
    with _without_collections():
        import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)

    hello = AnnounceRequest(
        worker_id=f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}",
        host=settings.advertise_host or (settings.host if settings.host not in ("0.0.0.0", "::") else ""),
        replaces=settings.replace,
    )
    service = _load_generator(settings, drafts, hello, store) if generates else _load_encoder(settings, hello)
    if settings.compile_only:
        log.info("compiled", seconds=round(time.monotonic() - started, 1), **fields_of(hello.limits))
        return
    # Millions of imported objects would otherwise make each full collection a visible pause.
    gc.collect()
    gc.freeze()
    log.info("loaded", seconds=round(time.monotonic() - started, 1), **fields_of(hello.limits))
    probes.reason = "waiting for the scheduler"
    probes.details = {"task": _task(hello.model)}
    service.serve(probes)


@contextmanager
def _without_collections() -> Iterator[None]:
    """For imports, which make millions of objects and next to no garbage. Later collections skip them too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _task(model: Model) -> str:
    """What the model is for. `steeple serve` suggests a command that suits it."""
    if model.kind in (MODEL_KIND_EMBED, MODEL_KIND_RERANK):
        return "embed" if model.kind == MODEL_KIND_EMBED else "rerank"
    if model.HasField("vision"):
        return "images"
    return "chat" if model.chat_templates else "generate"


def _load_generator(
    settings: WorkerSettings, drafts: SpeculativeConfig | None, hello: AnnounceRequest, store: Store | None = None
) -> WorkerService:
    with _without_collections():
        from worker_svc.adapters.startup import StartupAdapters
        from worker_svc.devices import LoraDevice
        from worker_svc.devices.choice import choose_device, open_device
        from worker_svc.devices.pool import NO_IMAGES, ImageDemand
        from worker_svc.devices.probe import probe_decoder
        from worker_svc.devices.warm_start import open_model, warm_up
        from worker_svc.engine.runner import Runner
        from worker_svc.models.checkpoint.description import describe
        from worker_svc.ranks.leader import Leader, open_leader
        from worker_svc.sampling.sampler import Sampler
        from worker_svc.speculation.draft import PassCost
        from worker_svc.speculation.draft_loading import load_draft_model, open_draft_checkpoint
        from worker_svc.speculation.speculator import Speculator
        from worker_svc.vision.opening import open_vision

    settings = replace(settings, device=choose_device(settings))
    checkpoint = open_model(settings)
    if settings.disable_sliding_window and checkpoint.spec.windows:
        max_len = checkpoint.spec.max_model_len(settings.max_model_len, within_window=True)
        settings = replace(settings, max_model_len=max_len)
    model = checkpoint.derive("description", (), describe)
    model.name = settings.served_model_name or settings.model
    apply_model_flags(model, settings)
    draft = open_draft_checkpoint(settings, drafts.draft_model, model) if drafts and drafts.draft_model else None
    adapters = StartupAdapters(settings, checkpoint) if settings.serves_adapters else None
    settings = adapters.settings if adapters else settings
    vision = _announce_vision(open_vision(settings, checkpoint), model)  # Before the KV pool takes what is left.
    images = ImageDemand(vision.depth, vision.bytes_per_token, vision.peak_bytes) if vision else NO_IMAGES
    open_ranks = open_leader if _has_leader(settings) else open_device
    device = open_ranks(settings, checkpoint, draft, images)
    checkpoint.check_unchanged()
    registry = adapters.registry(device.pack_adapter) if adapters and isinstance(device, LoraDevice) else None
    device.limits.speculates = drafts is not None
    if settings.speculate and not drafts:
        log.info("no_speculation", reason="Spyre's compiled decode takes one token a row; it runs bursts only")
    sampler = Sampler(model, fused=device.limits.device == "cuda")
    model.fingerprint = device.precision.fingerprint(model.fingerprint)
    log.info("warming_up", note=WARM_UP_NOTE)
    timed_steps = warm_up(device, checkpoint, settings.tensor_parallel_size)
    hello.MergeFrom(AnnounceRequest(model=model, timed_steps=timed_steps))
    if not settings.compile_only:  # Without a card, a compiled program gives no results.
        probe_decoder(device, model.vocab_size)
    small = load_draft_model(settings, draft, device, model) if draft else None
    speculator = None
    if drafts:
        speculator = Speculator(device, PassCost.measured(hello.timed_steps), sampler.grammars, small, drafts.max_depth)
    devices = {model.fingerprint: device}
    if store and draft and small:  # A block holds the draft model's keys and values too.
        devices[f"draft {draft.derive('fingerprint', (), attrgetter('fingerprint'))}"] = small.device
    other_ranks = device.other_caches() if isinstance(device, Leader) else []
    cache = KeptCache(connect(store, settings, devices, other_ranks) if store else None, registry)
    hello.limits.CopyFrom(device.limits)
    service: WorkerService = WorkerService(
        settings, hello, lambda: Runner(device, sampler, speculator, service.may_go_on, cache, vision).launch, cache
    )
    return service


def _announce_vision(opened: "VisionModel[Any] | str | None", model: Model) -> "VisionModel[Any] | None":
    """Tells the model's description whether it takes images, or why not."""
    if opened is None or isinstance(opened, str):
        model.why_no_images = opened or ""
        return None
    model.vision.CopyFrom(opened.description)
    model.fingerprint = hashlib.sha256(f"{model.fingerprint} {opened.fingerprint}".encode()).hexdigest()
    return opened


def _load_encoder(settings: WorkerSettings, hello: AnnounceRequest) -> WorkerService:
    from worker_svc.encoders.device import open_encoder

    device = open_encoder(settings)
    log.info("warming_up", note=WARM_UP_NOTE)
    hello.MergeFrom(AnnounceRequest(model=device.model, limits=device.limits, timed_steps=device.warm_up()))
    if not settings.compile_only:
        device.probe()
    return WorkerService(settings, hello, lambda: device.run, KeptCache())
