"""How the models of one `steeple serve` share its flags, and the host's cores and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steeple.common.settings import StartupError
from steeple.v1.inference_pb2 import MODEL_KIND_GENERATE
from steeple_cli.flags import build
from worker_svc.encoders.recognition import beside_generator, model_kind
from worker_svc.host.resources import usable_cores
from worker_svc.settings import WorkerSettings

Values = dict[str, Any]

# These would be wrong for all models but one.
FOR_ONE_MODEL = ("served_model_name", "served_model_aliases", "revision", "mmproj", "lora_modules")


def share_out(models: Sequence[str], common: Values, own: Mapping[str, Values]) -> list[list[WorkerSettings]]:
    """The settings of each model's workers, in the order in which to start them. `own` has the flags after --for."""
    _check(models, common, own)
    flags: dict[str, Values] = {model: common | {"model": model} | own.get(model, {}) for model in models}
    settings = {model: build(WorkerSettings, flags[model]) for model in models}
    generators = [model for model in models if len(models) == 1 or model_kind(settings[model]) == MODEL_KIND_GENERATE]
    encoders = [model for model in models if model not in generators]
    for model in encoders if generators else ():
        settings[model] = build(WorkerSettings, vars(beside_generator(settings[model])) | own.get(model, {}))
    groups: list[list[WorkerSettings]] = []
    cores = usable_cores()
    next_core = 0
    # Encoders take the little memory that they need. Generators then size their KV pools from what is left.
    for model in (*encoders, *generators):
        worker = settings[model]
        count = flags[model]["workers"]
        memory = flags[model].get("host_share", 1 / len(generators) if model in generators else 1)
        # Every model gets all the cores, since an idle worker sleeps. One model's workers are busy together.
        threads = worker.threads or max(1, cores // count // worker.tensor_parallel_size)
        width = threads * worker.tensor_parallel_size
        own_share = memory / count
        # Models get separate cores until those run out. Workers whose cores overlap share a core lock.
        first = next_core if next_core + count * width <= cores else 0
        next_core = first + count * width
        starts = range(first, next_core, width)
        groups.append([replace(worker, host_share=own_share, threads=threads, first_core=core) for core in starts])
    return groups


def _check(models: Sequence[str], common: Values, own: Mapping[str, Values]) -> None:
    for model in models:
        if models.count(model) > 1:
            raise StartupError(f"{model} is named twice; --workers runs several copies of a model")
    for model in own:
        if model not in models:
            raise StartupError(f"--for {model} must repeat one of the models: {', '.join(models)}")
    for name in FOR_ONE_MODEL:
        if len(models) > 1 and common[name]:
            raise StartupError(f"with several models, --{name.replace('_', '-')} must come after --for MODEL")
