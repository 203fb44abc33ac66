"""Loads and unloads LoRA adapters for the whole fleet. An admin may do so whatever models its key may use."""

from gateway.access.caller import ANYONE
from gateway.link.catalogue import ModelQuery
from gateway.link.scheduler_link import SchedulerLink
from steeple.common.waiting import wait_until
from steeple.errors import InvalidRequestError, ModelNotFoundError
from steeple.v1.inference_pb2 import MODEL_KIND_GENERATE
from steeple.v1.scheduler_pb2 import LoadAdapterRequest, UnloadAdapterRequest
from steeple.v1.worker_pb2 import Adapter

# The scheduler sends its news of a change as it answers, but on another stream.
NEWS_SECONDS = 5.0


async def load_adapter(link: SchedulerLink, name: str, path: str, model: str, replaces: bool) -> None:
    base = await link.catalogue.choose(ModelQuery(model, [MODEL_KIND_GENERATE]))
    if base.adapter:
        raise InvalidRequestError(f"model must be a base model, and {base.public_name!r} is an adapter", param="model")
    holder = link.catalogue.named(name, ANYONE)
    if holder and (not holder.adapter or holder.revision != base.revision):
        raise InvalidRequestError(f"the name {name!r} belongs to the model {holder.name!r}", param="lora_name")
    request = LoadAdapterRequest(adapter=Adapter(name=name, path=path, revision=base.revision), replaces=replaces)
    await _await_news(link, (await link.ask("LoadAdapter", request, timeout=None)).adapter)


async def unload_adapter(link: SchedulerLink, name: str) -> None:
    holder = link.catalogue.named(name, ANYONE)
    if holder is None or holder.adapter is None:
        raise ModelNotFoundError(f"no adapter has the name {name!r}", param="lora_name")
    await _await_news(link, (await link.ask("UnloadAdapter", UnloadAdapterRequest(name=name))).adapter)


async def _await_news(link: SchedulerLink, change: Adapter) -> None:
    """So that the caller's next request finds the change, and this gateway can tell a next scheduler of it."""

    def has_heard() -> bool:
        known = link.catalogue.claims.adapters
        return any(each.name == change.name and each.changed_at >= change.changed_at for each in known)

    await wait_until(has_heard, NEWS_SECONDS)
