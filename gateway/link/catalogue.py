"""The models that this gateway has heard of, and which of them a request means."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf
from time import monotonic
from typing import NamedTuple

from gateway.access.caller import ANYONE, Caller
from gateway.prompt.vocabulary import Vocabulary
from gateway.settings import GatewaySettings
from steeple.errors import InvalidRequestError, ModelNotFoundError, OverloadedError, UnavailableError
from steeple.v1.inference_pb2 import MODEL_KIND_EMBED, MODEL_KIND_GENERATE, MODEL_KIND_RERANK, ModelKind
from steeple.v1.scheduler_pb2 import AdapterCapacity, Capacity, Model
from steeple.v1.worker_pb2 import Adapter, Claim, Claims

TASKS = {MODEL_KIND_GENERATE: "generation", MODEL_KIND_EMBED: "embeddings", MODEL_KIND_RERANK: "reranking"}
# A scheduler that has just started may not have heard from every worker, though each tries four times a second.
SETTLING_SECONDS = 2.0
MAX_WAITING_CALLS = 10_000


class ModelQuery(NamedTuple):
    """Which model a request asks for."""

    name: str = ""
    # The kinds of model that are acceptable. Without a name, the first kind that is served is chosen.
    kinds: Collection[ModelKind] = tuple(TASKS)
    # To a caller, a model that it may not use does not exist.
    caller: Caller = ANYONE


@dataclass(eq=False)
class ServedModel:
    """One revision of a model, or a copy of one that stands for an adapter on it."""

    vocabulary: Vocabulary
    max_model_len: int = 0
    ready: bool = False
    # Unlike `ready`, this counts workers that are draining.
    has_workers: bool = False
    # When the scheduler stopped listing it. Its worker, or the scheduler, may only be restarting.
    vanished: float | None = None
    # The aliases that the scheduler routes to this revision.
    aliases: tuple[str, ...] = ()
    adapters: dict[str, AdapterCapacity] = field(default_factory=dict)
    # The fingerprints of those that a worker can serve, even if they have lost their names.
    ready_adapters: frozenset[str] = frozenset()
    # Only in such a copy.
    adapter: Adapter | None = None

    @property
    def public_name(self) -> str:
        return self.adapter.name if self.adapter else self.name

    @property
    def name(self) -> str:
        return self.vocabulary.model.name

    @property
    def kind(self) -> ModelKind:
        return self.vocabulary.model.kind or MODEL_KIND_GENERATE

    @property
    def revision(self) -> str:
        return self.vocabulary.model.revision

    def is_open_to(self, caller: Caller) -> bool:
        return caller.may_use(self.public_name, *self.aliases)

    def with_adapter(self, name: str) -> "ServedModel":
        served = self.adapters[name]
        return replace(self, adapter=served.adapter, aliases=(), ready=self.ready and served.ready)


class Catalogue:
    """Follows the scheduler's routes. All that it decides itself is how long a request waits for a missing model."""

    def __init__(self, settings: GatewaySettings) -> None:
        # Who holds which name. The gateway only keeps this, to hand it to the next scheduler after a restart.
        self.claims = Claims()
        # The names of the models that `steeple serve` is starting, until each has been ready once.
        self.loading = list(settings.await_model)
        self._settings = settings
        self._by_revision: dict[str, ServedModel] = {}
        self._routes: list[Claim] = []
        # Revisions whose tokenizer has arrived, but which no Capacity message has listed yet.
        self._announced: dict[str, Vocabulary] = {}
        # Until this time, a request for an unknown model waits instead of getting 404.
        self._unsure_until = 0.0
        self._changed = asyncio.Event()
        self._num_waiting = 0

    @property
    def models(self) -> list[ServedModel]:
        """The models that are served now, sorted by name."""
        return [model for model in self._routed() if model.vanished is None]

    def open_to(self, caller: Caller) -> list[ServedModel]:
        """Those of them that it may use, and then such adapters."""
        return [model for model in _with_adapters(self.models) if model.is_open_to(caller)]

    def named(self, name: str, caller: Caller) -> ServedModel | None:
        """Even if it has just vanished. A model's name outranks an adapter's."""
        known = self._routed()
        found = [model for model in known if name in (model.name, *model.aliases)]
        found += [model.with_adapter(name) for model in known if name in model.adapters]
        return found[0] if found and found[0].is_open_to(caller) else None

    def has_workers(self, revision: str) -> bool:
        return revision in self._by_revision and self._by_revision[revision].has_workers

    def is_ready(self, revision: str, adapter: str = "") -> bool:
        """Whether a worker takes requests for that revision, with the adapter of that fingerprint."""
        model = self._by_revision.get(revision)
        return model is not None and model.ready and (not adapter or adapter in model.ready_adapters)

    async def choose(self, query: ModelQuery) -> ServedModel:
        """The model that the query means. Waits for as long as a worker for it may still join."""
        give_up = monotonic() + self._settings.scheduler_timeout
        while (model := self.choose_now(query)) is None:
            if monotonic() >= give_up:
                raise UnavailableError("no worker of the model has joined yet, or the scheduler cannot be reached")
            await self._wait(min(give_up - monotonic(), 1))
        return model

    def choose_now(self, query: ModelQuery) -> ServedModel | None:
        """None if the request must wait here."""
        if self.loading and not query.name:  # Which model is meant depends on those still to come.
            return None
        model = self.find(query)
        served = self.models
        if model and model.adapter and (error := model.adapters[model.public_name].error):
            raise UnavailableError(f"no worker can read the adapter {model.public_name!r} any more: {error}")
        # While nothing at all is served, the last models stand, and their requests wait in the scheduler's queue.
        if model and (model.vanished is None or not served):
            return model
        if model or not served or self._may_appear(query):
            return None
        others = self.open_to(query.caller)
        if query.name:
            raise not_found(query.name, [each.public_name for each in others])
        raise InvalidRequestError(f"this server has no model for {_tasks(query)}, only {_listing(others)}")

    def find(self, query: ModelQuery) -> ServedModel | None:
        """The model, even if it has just vanished. Raises if it is of the wrong kind, or if several could be meant."""
        if query.name:
            named = self.named(query.name, query.caller)
            if named and named.kind not in query.kinds:
                problem = f"the model {named.public_name!r} is for {TASKS[named.kind]}, not for {_tasks(query)}"
                raise InvalidRequestError(problem, param="model")
            return named
        for kind in query.kinds:
            known = [model for model in self._routed() if model.kind == kind]
            candidates = [model for model in known if model.is_open_to(query.caller)]
            candidates = candidates or [model for model in _with_adapters(known) if model.is_open_to(query.caller)]
            candidates = _served_if_any(candidates)
            # A model that has workers is preferred to one that has only waiting requests.
            candidates = [model for model in candidates if model.has_workers] or candidates
            if len(candidates) > 1:
                raise InvalidRequestError(f"model must be given, as one of {_listing(candidates)}", param="model")
            if candidates:
                return candidates[0]
        return None

    def can_serve(self, query: ModelQuery) -> bool:
        """Whether the query leads to a revision that is ready."""
        try:
            model = self.find(query)
        except InvalidRequestError:
            return False
        return model is not None and model.ready

    def expect_workers(self) -> None:
        """Called on reaching a scheduler. It may have just started, so its workers get some time to join."""
        self._unsure_until = monotonic() + SETTLING_SECONDS
        self._announced.clear()

    async def describe(self, model: Model) -> None:
        if known := self._by_revision.get(model.revision):
            self._announced[model.revision] = known.vocabulary
            return
        earlier = self._unsure_until
        self._unsure_until = inf
        try:
            self._announced[model.revision] = await asyncio.to_thread(Vocabulary, model)
        finally:
            self._unsure_until = max(earlier, monotonic() + SETTLING_SECONDS)

    def update(self, capacity: Capacity) -> None:
        self.claims = capacity.claims
        self._routes = sorted(capacity.routes, key=lambda route: route.name)
        self.forget_workers()
        for model in self._by_revision.values():
            model.vanished = model.vanished or monotonic()
        for listed in capacity.revisions:
            if vocabulary := self._announced.pop(listed.revision, None):
                self._by_revision.setdefault(listed.revision, ServedModel(vocabulary))
            model = self._by_revision[listed.revision]
            model.ready = listed.ready
            model.has_workers = listed.has_workers
            model.max_model_len = listed.max_model_len
            model.adapters = {each.adapter.name: each for each in listed.adapters if each.adapter.name}
            model.ready_adapters = frozenset(each.adapter.fingerprint for each in listed.adapters if each.ready)
            model.vanished = None
        for route in self._routes:
            if routed := self._by_revision.get(route.revision):
                routed.aliases = tuple(route.aliases)
        ready = {model.name for model in self.models if model.ready}
        self.loading = [name for name in self.loading if name not in ready]
        self._changed.set()
        self._changed.clear()

    def forget_workers(self) -> None:
        for model in self._by_revision.values():
            model.ready = model.has_workers = False

    def forget_vanished(self) -> None:
        if self.models:
            long_ago = monotonic() - self._settings.model_timeout
            for model in list(self._by_revision.values()):
                if model.vanished and model.vanished <= long_ago:
                    del self._by_revision[model.revision]
                    if model.revision not in self._announced:
                        model.vocabulary.grammar_compiler.close()

    def _routed(self) -> list[ServedModel]:
        """The revisions that new requests go to, sorted by name, including those that have just vanished."""
        return [self._by_revision[route.revision] for route in self._routes if route.revision in self._by_revision]

    def _may_appear(self, query: ModelQuery) -> bool:
        """Whether a model that this gateway has no description of may be on its way."""
        if self.loading or monotonic() < self._unsure_until:
            return True
        awaited = [route for route in self._routes if route.is_held and route.revision not in self._by_revision]
        awaited = [route for route in awaited if query.caller.may_use(route.name, *route.aliases)]
        return any(query.name in ("", route.name, *route.aliases) for route in awaited)

    async def _wait(self, seconds: float) -> None:
        if self._num_waiting >= MAX_WAITING_CALLS:
            raise OverloadedError(f"{self._num_waiting} requests are waiting for their model's first worker already")
        self._num_waiting += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        finally:
            self._num_waiting -= 1


def not_found(name: str, served: list[str]) -> ModelNotFoundError:
    names = ", ".join(map(repr, served)) or "none"
    return ModelNotFoundError(f"the model {name[:200]!r} does not exist; this server has {names}")


def _with_adapters(models: list[ServedModel]) -> list[ServedModel]:
    return models + [model.with_adapter(name) for model in models for name in model.adapters]


def _served_if_any(models: list[ServedModel]) -> list[ServedModel]:
    return [model for model in models if model.vanished is None] or models


def _listing(models: list[ServedModel]) -> str:
    return ", ".join(repr(model.public_name) for model in models) or "none"


def _tasks(query: ModelQuery) -> str:
    return " or ".join(TASKS[kind] for kind in query.kinds)
