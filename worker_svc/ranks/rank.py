"""What every rank does as it starts."""

from typing import Protocol, cast

from steeple.common.settings import StartupError
from worker_svc.devices import Device, LoraDevice, ReadableDevice
from worker_svc.devices.choice import open_device
from worker_svc.devices.group import join_group
from worker_svc.devices.pool import ImageDemand
from worker_svc.host.followers import Rendezvous
from worker_svc.host.numa import pin_rank
from worker_svc.models.cached_checkpoint import AnyCheckpoint
from worker_svc.models.spec import Shard
from worker_svc.settings import WorkerSettings


class RankDevice(Device, LoraDevice, ReadableDevice, Protocol):
    pass


def open_rank(
    settings: WorkerSettings,
    checkpoint: AnyCheckpoint,
    draft: AnyCheckpoint | None,
    images: ImageDemand,
    rank: int,
    rendezvous: Rendezvous,
) -> RankDevice:
    """Loads its shard of the checkpoint, side by side with the other ranks."""
    shard = Shard(rank, settings.tensor_parallel_size)
    if settings.device == "cpu":
        pin_rank(*shard)
    group = join_group(shard, rendezvous, "nccl" if settings.device == "cuda" else "gloo")
    files = [(file.path, file.version) for file in checkpoint.weight_files]
    if group.gather_objects(files)[0] != files:  # The worker's fingerprint is of the files that rank 0 found.
        raise StartupError(f"{settings.model} changed while it was being loaded; start again")
    return cast(RankDevice, open_device(settings, checkpoint.sharded(shard), draft, images, group))
