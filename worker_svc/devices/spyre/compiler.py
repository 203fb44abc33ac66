"""IBM's compiler and runtime, `torch_sendnn`, as decoders and encoders both use it."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import structlog
import torch

from steeple.common.settings import StartupError
from worker_svc.devices.spyre.inputs import PaddedBatch
from worker_svc.devices.spyre.limits import CompiledSizes
from worker_svc.devices.spyre.program_cache import GRAPH_INPUT, POOL_SIZE, find_program_cache
from worker_svc.devices.spyre.staggering import staggered
from worker_svc.settings import WorkerSettings

log = structlog.get_logger()

# A deployment's own values win over these.
DEFAULTS = {
    # Never the simulator by default: a worker that cannot reach its card should fail.
    "FLEX_COMPUTE": "SENTIENT",
    "FLEX_DEVICE": "PF",
    "DTLOG_LEVEL": "error",
    "TORCH_SENDNN_LOG": "WARNING",
    "DT_DEEPRT_VERBOSE": "-1",
}


def rank_environment(rank: int, ranks: int, threads: int, present: Mapping[str, str]) -> dict[str, str]:
    """The variables to set for any kind of model."""
    variables = {name: value for name, value in DEFAULTS.items() if name not in present}
    variables |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    pools = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "DT_PARALLEL_THREADS"
    return variables | dict.fromkeys(pools, str(threads))


def environment(shapes: CompiledSizes, rank: int, threads: int, present: Mapping[str, str]) -> dict[str, str]:
    """The variables to set. The shapes and the mode always win; for the rest, what the deployment has set does."""
    variables = rank_environment(rank, shapes.ranks, threads, present)
    if shapes.listed and shapes.ranks == 4:
        buffers = {"FLEX_HDMA_P2PSIZE": 256 << 20, "FLEX_HDMA_COLLSIZE": 32 << 20}
        variables |= {name: str(size) for name, size in buffers.items() if name not in present}
    variables |= {"COMPILATION_MODE": "offline_decoder", "FLEX_OVERWRITE_NMB_FRAME": "true"}
    return variables | {name: str(size) for name, size in _sizes(shapes).items()}


def _sizes(shapes: CompiledSizes) -> dict[str, int]:
    return {
        "VLLM_DT_MAX_CONTEXT_LEN": shapes.compiled_len,
        "VLLM_DT_MAX_BATCH_SIZE": max(shapes.max_num_seqs, 2),
        "VLLM_DT_CHUNK_LEN": shapes.chunk,
        "VLLM_DT_MAX_BATCH_TKV_LIMIT": shapes.max_batch_tkv,
    }


class Compiler:
    """Make one before loading the weights. Then `compile` the model, and call it once for each graph in `tracing`."""

    compile_arguments: Mapping[str, Any]

    def __init__(
        self, settings: WorkerSettings, variables: dict[str, str], sizes: Mapping[str, int | str], rank: int = 0
    ) -> None:
        """`variables` are for the runtime, and `sizes` tell these programs from others in a cache's catalogue."""
        self._settings = settings
        self._rank = rank
        self._cache = find_program_cache(settings, sizes, os.environ)
        if self._cache:
            variables |= {"TORCH_SENDNN_CACHE_ENABLE": "1", "TORCH_SENDNN_CACHE_DIR": str(self._cache.folder)}
            if rank == 0:
                self._cache.open()
        if settings.compile_only:
            variables["FLEX_DEVICE"] = "COMPILE"
            os.environ.pop("DISABLE_COMPILATION", None)
        elif settings.require_precompiled:
            variables["DISABLE_COMPILATION"] = "true"
        os.environ.update(variables)
        log.info("spyre_environment", rank=rank, variables=variables, compute=os.environ["FLEX_COMPUTE"])
        if platform.machine() == "s390x":
            torch.serialization.set_default_load_endianness(torch.serialization.LoadEndianness.LITTLE)
        for name in ("cache_size_limit", "accumulated_cache_size_limit"):
            limit = max(getattr(torch._dynamo.config, name), int(2.5 * int(variables["VLLM_DT_MAX_CONTEXT_LEN"])))
            setattr(torch._dynamo.config, name, limit)

    def compile(self, module: torch.nn.Module) -> Callable[..., Any]:
        _runtime()  # It registers the backends.
        backend = "sendnn_compile_only" if self._settings.compile_only else "sendnn"
        compiled: Callable[..., Any] = torch.compile(module, backend=backend, **self.compile_arguments)
        return compiled

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """The card's programs are compiled on leaving, by as many ranks at a time as --max-load-processes allows."""
        try:
            with ExitStack() as stack, _runtime().warmup_mode():
                yield
                stack.enter_context(staggered(self._settings, self._rank, "compiling"))
        except Exception as error:
            if not self._settings.require_precompiled:
                raise
            log.exception("warm_up_failed")
            raise StartupError(
                f"the warm-up failed, and --require-precompiled forbids compiling: {error}. If the cache lacks these "
                "programs, run steeple compile with this worker's model and sizes"
                f"{self._cache.advice() if self._cache else ''}"
            ) from None
        if self._cache and self._rank == 0:
            self._cache.record()


class DecoderCompiler(Compiler):
    def __init__(self, shapes: CompiledSizes, rank: int, settings: WorkerSettings) -> None:
        self.compile_arguments = {"options": {"sendnn.dynamic": True}}
        variables = environment(shapes, rank, torch.get_num_threads(), os.environ)
        sizes: dict[str, int | str] = {**_sizes(shapes), POOL_SIZE: shapes.num_blocks or 0}
        if shapes.takes_images:
            sizes[GRAPH_INPUT] = "embeddings"
        super().__init__(settings, variables, sizes, rank)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        from torch.fx.experimental import _config

        # The flag lets a batch of 1 stay dynamic.
        with super().tracing(), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield


class EncoderCompiler(Compiler):
    """For a model without a KV cache, with a program for each of `shapes`: (length, batch size)."""

    def __init__(self, settings: WorkerSettings, shapes: Sequence[tuple[int, int]]) -> None:
        self.compile_arguments = {"dynamic": False, "fullgraph": True}
        lengths, batches = zip(*shapes, strict=True)
        variables = rank_environment(0, 1, torch.get_num_threads(), os.environ) | {
            "COMPILATION_MODE": "offline",
            "FLEX_OVERWRITE_NMB_FRAME": "false",
            "VLLM_DT_MAX_CONTEXT_LEN": str(max(lengths)),
            "VLLM_DT_MAX_BATCH_SIZE": str(max(*batches, 2)),
        }
        os.environ.pop("VLLM_DT_CHUNK_LEN", None)
        sizes = {
            "SENDNN_INFERENCE_WARMUP_PROMPT_LENS": ",".join(map(str, lengths)),
            "SENDNN_INFERENCE_WARMUP_BATCH_SIZES": ",".join(map(str, batches)),
        }
        super().__init__(settings, variables, sizes)


def mark(ids_or_embeddings: torch.Tensor, inputs: PaddedBatch) -> None:
    """Tells the compiler which dimensions vary in the prefill graph or the decode graph."""
    static, dynamic = (1, 0) if inputs.is_decode else (0, 1)
    for tensor in (ids_or_embeddings, inputs.position_ids, inputs.slot_mapping):
        torch._dynamo.mark_static(tensor, static)
        torch._dynamo.mark_dynamic(tensor, dynamic)
    if ids_or_embeddings.dim() == 3:
        torch._dynamo.mark_static(ids_or_embeddings, 2)
    torch._dynamo.mark_dynamic(inputs.block_table, 1)
    if inputs.is_decode:
        for tensor in (inputs.block_table, inputs.left_padded_prompt_mask, inputs.current_tkv_mask):
            torch._dynamo.mark_dynamic(tensor, 0)
    else:
        torch._dynamo.mark_static(inputs.block_table, 0)


def _runtime() -> Any:
    """Imported as late as IBM's plugin does: after the variables that it reads, the gloo group and the weights."""
    try:
        return import_module("torch_sendnn")
    except (ImportError, OSError) as error:
        raise StartupError(f"--device spyre cannot load torch_sendnn: {error}") from None
