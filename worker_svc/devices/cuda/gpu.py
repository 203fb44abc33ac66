"""Every call that needs a real GPU. The rest of this folder also runs on the CPU, under Triton's interpreter."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.devices.cuda.memory import Memory

MIN_CAPABILITY = (8, 0)
FP8_MATMUL_CAPABILITY = (8, 9)
# A timing is the best of some replays of a graph that makes its call this often.
TIMED_REPLAYS = 3
TIMED_CALLS = 8
# An H100 has more shared memory than this, and gets larger tiles. All other tiles fit in the 99 KiB of capability 8.6.
LARGE_SHARED_BYTES = 200 << 10
# It exists wherever a GPU is attached, in a container too.
CONTROL_DEVICE = Path("/dev/nvidiactl")
# The first driver release for each major version of CUDA.
FIRST_DRIVERS = {"12": 525, "13": 580}


def has_unused_gpu() -> bool:
    """For when torch sees none: whether one is attached, and the user has not hidden it."""
    return CONTROL_DEVICE.exists() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def why_no_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        first_driver = FIRST_DRIVERS.get(torch.version.cuda.partition(".")[0])
        needs = f"driver {first_driver} or later" if first_driver else "a driver for that version"
        return (
            f"no GPU is visible ({str(error).partition('. ')[0]}). torch {torch.__version__} is built for CUDA "
            f"{torch.version.cuda}, and needs {needs} with its libcuda.so on the library path. "
            "With an older driver, install a build of torch for an older CUDA"
        )
    return "no GPU is visible"


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise StartupError(f"--device cuda cannot be used: {why_no_gpu()}")


def share_gpus(num_ranks: int) -> list[dict[str, str]]:
    """Each rank's environment, which makes its own GPU the first. NCCL needs the others visible to map their memory."""
    require_gpu()
    count = torch.cuda.device_count()
    if count < num_ranks:
        raise StartupError(f"--tensor-parallel-size {num_ranks} needs as many GPUs, and only {count} can be seen")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",")[:count] if listed else list(map(str, range(count)))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[rank:] + names[:rank])} for rank in range(num_ranks)]


class Readback:
    """Copies tensors to the host, behind the work that is queued."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [
            torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True) for t in tensors
        ]
        self._event = torch.cuda.Event()
        self._event.record()

    def done(self) -> bool:
        return bool(self._event.query())

    def result(self) -> list[Tensor]:
        self._event.synchronize()
        return self._copies


class Gpu:
    """The first visible GPU, of whose memory this process may take `share`."""

    def __init__(self, share: float) -> None:
        require_gpu()
        self.device = torch.device("cuda", 0)
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.num_processors: int = properties.multi_processor_count
        self.has_large_shared_memory: bool = properties.shared_memory_per_multiprocessor >= LARGE_SHARED_BYTES
        self.has_fp8_matmul: bool = (properties.major, properties.minor) >= FP8_MATMUL_CAPABILITY
        self._l2_bytes: int = properties.L2_cache_size
        if (properties.major, properties.minor) < MIN_CAPABILITY:
            found = f"the {self.name} has {properties.major}.{properties.minor}"
            raise StartupError(f"--device cuda needs compute capability 8.0 or later, and {found}; use --device cpu")
        # Otherwise the blocks that torch keeps after freeing them could starve a worker that loads beside this one.
        torch.cuda.set_per_process_memory_fraction(float(share), self.device)
        self._capture_stream = torch.cuda.Stream()
        self._copy_stream = torch.cuda.Stream()

    def memory(self) -> Memory:
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return Memory(total, free, torch.cuda.memory_reserved())

    def release_unused(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def staging(self, size: int) -> Tensor:
        """Pinned words for one upload. torch hands them out again only after a copy that reads them has ended."""
        return torch.empty(size, dtype=torch.int32, pin_memory=True)

    def read_back(self, tensors: Sequence[Tensor]) -> Readback:
        return Readback(tensors)

    def wait_for_steps(self) -> None:
        """For any thread, which sleeps until the work that is queued now is done."""
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.default_stream(self.device))
        event.synchronize()

    @contextmanager
    def copying(self, size: int) -> Iterator[Tensor]:
        """For any thread. Its copies wait for no step, or a busy GPU would move only one block a step."""
        staging = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        try:
            with torch.cuda.stream(self._copy_stream):
                yield staging
        finally:
            self._copy_stream.synchronize()

    def capture(self, passes: Sequence[Callable[[], object]]) -> list[Callable[[], object]]:
        """Captures a CUDA graph of each pass. They share scratch memory, which is least if the widest comes first.

        Drop any earlier graphs first, and `time` nothing later: when a graph ends, torch frees cuBLAS's workspace for
        its stream, whose address the other graphs still hold.
        """
        pool = torch.cuda.graph_pool_handle()
        stream = self._capture_stream
        replays: list[Callable[[], object]] = []
        torch.cuda.synchronize()
        for run in passes:
            # Compiling a kernel, setting cuBLAS up for this stream and connecting NCCL must not happen in a capture.
            with torch.cuda.stream(stream):
                run()
            graph = torch.cuda.CUDAGraph()
            # NCCL has threads of its own, whose calls would otherwise spoil the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                run()
            replays.append(graph.replay)
        torch.cuda.synchronize()
        return replays

    def time(self, call: Callable[[], object]) -> float:
        """Its seconds as a step would take them: inside a graph, and with its weights not in the L2 cache."""
        evict = torch.zeros(2 * self._l2_bytes // torch.float32.itemsize, device=self.device).sum
        with_call = self._time_graph([evict, call] * TIMED_CALLS)
        without = self._time_graph([evict] * TIMED_CALLS)
        return max(0.0, with_call - without) / TIMED_CALLS

    def _time_graph(self, calls: Sequence[Callable[[], object]]) -> float:
        def run() -> None:
            for call in calls:
                call()

        (replay,) = self.capture([run])
        events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPLAYS + 1)]
        for event in events:
            replay()
            event.record()
        events[-1].synchronize()
        milliseconds: float = min(start.elapsed_time(end) for start, end in pairwise(events))
        return milliseconds / 1000
