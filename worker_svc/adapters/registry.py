"""The adapters that a worker holds, and the thread that reads more of them beside the steps. It needs no torch."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

import structlog

from steeple.v1 import worker_pb2 as pb
from worker_svc.adapters import AdapterError
from worker_svc.adapters.confinement import folder_under
from worker_svc.step.adapter import Adapter

log = structlog.get_logger()

Notify = Callable[[pb.AdapterNews], None]


class AdapterRegistry:
    def __init__(self, read: Callable[[Path], Adapter] | None = None, lora_dir: Path | None = None) -> None:
        """`read` is given a folder under `lora_dir`, on a thread of its own, and may raise an `AdapterError`."""
        self._read = read
        self._lora_dir = lora_dir
        self._lock = threading.Lock()
        self._held: dict[str, Adapter] = {}
        self._named: list[pb.Adapter] = []
        # It also tells one stream from the next.
        self._notify: Notify = lambda news: None
        self._loads: SimpleQueue[tuple[pb.AdapterLoad, Notify]] = SimpleQueue()
        self._reader: threading.Thread | None = None

    def add(self, name: str, adapter: Adapter) -> None:
        """One of --lora-modules, which is never released."""
        self._held.setdefault(adapter.fingerprint, adapter)
        self._named.append(pb.Adapter(name=name, fingerprint=adapter.fingerprint, changed_at=time.time_ns()))

    def get(self, fingerprint: str) -> Adapter | None:
        return self._held.get(fingerprint)

    def attach(self, notify: Notify) -> list[pb.Adapter]:
        """Begins a scheduler's stream, and lists what is held. Earlier streams' unfinished loads come to nothing."""
        with self._lock:
            self._notify = lambda news: notify(news)  # A new object, even if the function is the same.
            nameless = [pb.Adapter(fingerprint=each) for each in self._held if not self._is_named(each)]
        return [*self._named, *nameless]

    def apply(self, notice: pb.ExecuteRequest) -> None:
        """To be called in order with the plans, so that a release neither overtakes one nor undoes a later load."""
        with self._lock:
            for fingerprint in notice.adapter_releases:
                if fingerprint in self._held and not self._is_named(fingerprint):
                    del self._held[fingerprint]
                    log.info("adapter_released", fingerprint=fingerprint)
        for load in notice.adapter_loads:
            self._loads.put((load, self._notify))
        if notice.adapter_loads and not self._reader:
            # A daemon, so that a hung file system does not hold up the exit.
            self._reader = threading.Thread(target=self._load_forever, name="adapters", daemon=True)
            self._reader.start()

    def _is_named(self, fingerprint: str) -> bool:
        return any(each.fingerprint == fingerprint for each in self._named)

    def _load_forever(self) -> None:
        while True:
            load, notify = self._loads.get()
            if notify is self._notify:
                notify(self._load(load, notify))

    def _load(self, load: pb.AdapterLoad, notify: Notify) -> pb.AdapterNews:
        started = time.monotonic()
        try:
            adapter = self._read_checked(load)
        except Exception as error:  # Whatever it is, it fails this load alone.
            cause = _explain(error)
            log.warning("adapter_not_loaded", path=load.path, cause=cause)
            return pb.AdapterNews(id=load.id, error=cause)
        with self._lock:
            if notify is not self._notify:  # The next scheduler's listing lacks it, so nobody would release it.
                return pb.AdapterNews(id=load.id, error="the scheduler that asked for it has gone")
            self._held.setdefault(adapter.fingerprint, adapter)
        seconds = round(time.monotonic() - started, 2)
        log.info("adapter_loaded", path=load.path, fingerprint=adapter.fingerprint, seconds=seconds)
        return pb.AdapterNews(id=load.id, fingerprint=adapter.fingerprint)

    def _read_checked(self, load: pb.AdapterLoad) -> Adapter:
        if not (self._read and self._lora_dir):
            raise AdapterError("the worker loads no adapters while it serves, since it has no --lora-dir")
        adapter = self._read(folder_under(self._lora_dir, load.path))
        if load.fingerprint and adapter.fingerprint != load.fingerprint:
            raise AdapterError(f"{load.path} now holds other weights than when it was loaded; load it again")
        return adapter


def _explain(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "the worker ran out of memory"
    cause = str(error) if isinstance(error, AdapterError) else f"{type(error).__name__}: {error}"
    # It may quote a file, whose text need not be short, nor valid in a message.
    return cause[:1000].encode(errors="replace").decode()
