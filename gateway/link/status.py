"""What GetStatus says, of all that the caller may use or of one model."""

from gateway.access.caller import Caller
from gateway.link.catalogue import ServedModel, not_found
from steeple.v1.inference_pb2 import MODEL_KIND_GENERATE, GetStatusResponse


def remembered_status(models: list[ServedModel]) -> GetStatusResponse:
    """The status from what this gateway last heard, for when there is no scheduler to ask."""
    status = GetStatusResponse()
    for model in models:
        entry = status.models.add(name=model.public_name, kind=model.kind, revision=model.revision)
        entry.aliases.extend(model.aliases)
        entry.max_images = model.vocabulary.model.vision.max_images
        if model.adapter:
            entry.is_adapter = True
            entry.parent = model.name
    return status


def narrowed(whole: GetStatusResponse, name: str, caller: Caller, can_serve: bool) -> GetStatusResponse:
    """The status of the model of that name, if one is given. `can_serve` is the gateway's own readiness."""
    models = [model for model in whole.models if caller.may_use(model.name, *model.aliases)]
    bases = {model.name for model in models if not model.is_adapter}
    for model in models:
        model.ready &= can_serve
        if model.parent not in bases:
            model.parent = ""
    if name:
        named = [model for model in models if name in (model.name, *model.aliases)]
        if not named:
            raise not_found(name, [model.name for model in models])
        models = [min(named, key=lambda model: model.is_adapter)]
        bases = {models[0].parent if models[0].is_adapter else models[0].name}
    status = GetStatusResponse(
        ready=any(model.ready for model in models),
        has_scheduler=whole.has_scheduler,
        # An adapter has its base's queue.
        num_waiting=sum({model.revision: model.num_waiting for model in models}.values()),
        workers=[worker for worker in whole.workers if worker.model in bases],
        models=models,
    )
    generators = [model for model in models if model.kind == MODEL_KIND_GENERATE]
    meant = [model for model in generators if not model.is_adapter] or generators or models
    if len(meant) == 1:
        (only,) = meant
        status.model = only.name
        status.max_model_len = only.max_model_len
        status.vocab_size = only.vocab_size
    return status
