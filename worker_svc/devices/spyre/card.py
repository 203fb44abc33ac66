"""What only a real card needs: its environment, the compiler, and the marks that fix the two graphs' shapes."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import structlog
import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.devices.spyre.inputs import PaddedBatch
from worker_svc.devices.spyre.limits import CompiledSizes

log = structlog.get_logger()


def environment(shapes: CompiledSizes, rank: int, threads: int, present: Mapping[str, str]) -> dict[str, str]:
    """The variables to set. The shapes always win; for the rest, what the deployment has set does."""
    defaults = {
        "COMPILATION_MODE": "offline_decoder",
        "FLEX_OVERWRITE_NMB_FRAME": "true",
        # Never the simulator by default: a worker that cannot reach its card should fail.
        "FLEX_COMPUTE": "SENTIENT",
        "FLEX_DEVICE": "PF",
        "DTLOG_LEVEL": "error",
        "TORCH_SENDNN_LOG": "WARNING",
        "DT_DEEPRT_VERBOSE": -1,
    }
    if shapes.listed and shapes.ranks == 4:
        defaults |= {"FLEX_HDMA_P2PSIZE": 256 << 20, "FLEX_HDMA_COLLSIZE": 32 << 20}
    fixed = {
        "VLLM_DT_MAX_CONTEXT_LEN": shapes.compiled_len,
        "VLLM_DT_MAX_BATCH_SIZE": max(shapes.max_num_seqs, 2),
        "VLLM_DT_CHUNK_LEN": shapes.chunk,
        "VLLM_DT_MAX_BATCH_TKV_LIMIT": shapes.max_batch_tkv,
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": shapes.ranks,
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "DT_PARALLEL_THREADS"), threads),
    }
    return {name: str(value) for name, value in (defaults | fixed).items() if name in fixed or name not in present}


class SpyreRuntime:
    def __init__(self, shapes: CompiledSizes, rank: int) -> None:
        variables = environment(shapes, rank, torch.get_num_threads(), os.environ)
        os.environ.update(variables)
        log.info("spyre_environment", rank=rank, variables=variables, compute=os.environ["FLEX_COMPUTE"])
        try:
            import torch_sendnn  # Only now: it reads the variables as it is imported.
        except (ImportError, OSError) as error:
            raise StartupError(f"--device spyre cannot load torch_sendnn: {error}") from None
        self._sendnn = torch_sendnn
        if platform.machine() == "s390x":
            torch.serialization.set_default_load_endianness(torch.serialization.LoadEndianness.LITTLE)
        for name in ("cache_size_limit", "accumulated_cache_size_limit"):
            limit = max(getattr(torch._dynamo.config, name), int(2.5 * shapes.compiled_len))
            setattr(torch._dynamo.config, name, limit)

    def compile(self, module: torch.nn.Module) -> Callable[..., tuple[Tensor, Any]]:
        return torch.compile(module, backend="sendnn", options={"sendnn.dynamic": True})

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """The card's programs are compiled on leaving."""
        from torch.fx.experimental import _config

        # The flag lets a batch of 1 stay dynamic.
        with self._sendnn.warmup_mode(), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield


Card = SpyreRuntime  # Its released name.


def mark(inputs: PaddedBatch) -> None:
    static, dynamic = (1, 0) if inputs.is_decode else (0, 1)
    for tensor in (inputs.input_ids, inputs.position_ids, inputs.slot_mapping):
        torch._dynamo.mark_static(tensor, static)
        torch._dynamo.mark_dynamic(tensor, dynamic)
    torch._dynamo.mark_dynamic(inputs.block_table, 1)
    if inputs.is_decode:
        for tensor in (inputs.block_table, inputs.left_padded_prompt_mask, inputs.current_tkv_mask):
            torch._dynamo.mark_dynamic(tensor, 0)
    else:
        torch._dynamo.mark_static(inputs.block_table, 0)
