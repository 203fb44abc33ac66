"""Checks a worker's flags for the KV store, and connects the store to its device."""

import hashlib
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

from steeple.common.settings import StartupError
from worker_svc.host.code_version import code_version
from worker_svc.kv.stores import open_store
from worker_svc.kv.stores.base import Store
from worker_svc.settings import WorkerSettings

if TYPE_CHECKING:
    from worker_svc.devices import Device
    from worker_svc.kv.connector import Connector
    from worker_svc.kv.memory import Memory


def store_for(settings: WorkerSettings) -> Store | None:
    """It loads no model, so that a bad flag ends the start at once."""
    if settings.device.startswith("spyre") and (settings.kv_store or settings.role != "both"):
        raise StartupError("--kv-store and --role are for cpu and cuda: Spyre's KV cache cannot be read from the host")
    if not settings.kv_store:
        if settings.role != "both":
            raise StartupError(f"--role {settings.role} needs --kv-store, through which requests move between roles")
        if settings.kv_store_size is not None:
            raise StartupError("--kv-store-size needs --kv-store")
        return None
    return open_store(settings.kv_store, settings.kv_store_size, settings.kv_store_password)


def connect(
    store: Store, settings: WorkerSettings, devices: Mapping[str, "Device"], other_ranks: Sequence["Memory"] = ()
) -> "Connector":
    """`devices` are the model's and any draft model's, by fingerprint. The first one's limits then name the store."""
    from worker_svc.devices import ReadableDevice
    from worker_svc.kv.connector import Connector
    from worker_svc.kv.memory import BlockMemory

    limits = next(iter(devices.values())).limits
    views = [device.view_cache() for device in devices.values() if isinstance(device, ReadableDevice)]
    memory = BlockMemory(views, limits.max_num_seqs, other_ranks)
    # Any change to the code may change the order of a sum, so no version reads another's entries.
    code = code_version(), version("pillow")  # Pillow decides an image's pixels.
    identity = list(devices), memory.description, settings.tensor_parallel_size, code
    limits.store_identity = hashlib.sha256(repr(identity).encode()).hexdigest()
    limits.role = "" if settings.role == "both" else settings.role
    return Connector(store, memory, limits, settings.kv_store_timeout)
