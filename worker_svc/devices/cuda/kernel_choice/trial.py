"""Checks the candidates on one matrix, and times those that are right."""

from collections.abc import Iterable, Sequence
from functools import partial

import structlog
import torch
from torch import Tensor
from triton.errors import TritonError

from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.kernel_choice.candidates import CANDIDATES, DEFAULT
from worker_svc.devices.cuda.matrices import Matmul, MatrixKind, PackedMatrix

log = structlog.get_logger()

# How far a token's outputs may be from the default's, for their size. bfloat16's rounding comes to about 0.005.
TOLERANCE = 0.02

# Seconds, by batch size and then by candidate.
Timings = dict[int, dict[str, float]]


class WrongResult(Exception):
    pass


def time_candidates(
    matrix: PackedMatrix, names: Iterable[str], sizes: Sequence[int], dtype: torch.dtype, gpu: Gpu
) -> Timings:
    """Of the default, and of those others that pass at every size. One that fails gets a warning."""
    x = _inputs(max(sizes), matrix.kind.inputs).to(gpu.device, dtype)
    expected = {size: matrix.multiply_by_default(x[:size]) for size in sizes}
    timings = {size: {DEFAULT: gpu.time(partial(matrix.multiply_by_default, x[:size]))} for size in sizes}
    for name, own_sizes in sizes_to_try(matrix.kind, names, sizes, dtype).items():
        try:
            matmul = CANDIDATES[name].bind(matrix)
            for size in own_sizes:
                _check(matmul, x[:size], expected[size])
        except (WrongResult, RuntimeError, TritonError) as error:  # Lack of memory or of shared memory too.
            shape = [matrix.kind.outputs, matrix.kind.inputs]
            log.warning("kernel_passed_over", kernel=name, matrix=shape, cause=str(error).partition("\n")[0])
            continue
        for size in own_sizes:
            timings[size][name] = gpu.time(partial(matmul, x[:size]))
    return timings


def sizes_to_try(
    kind: MatrixKind, names: Iterable[str], sizes: Sequence[int], dtype: torch.dtype
) -> dict[str, list[int]]:
    """By name, for each candidate other than the default that suits the matrix and some of the sizes."""
    suited = [name for name in names if name != DEFAULT and CANDIDATES[name].suits(kind, dtype)]
    return {name: own for name in suited if (own := [size for size in sizes if size in CANDIDATES[name].tokens])}


def _inputs(num_tokens: int, width: int) -> Tensor:
    """Zeros, halves and ones, which FP8 holds exactly, so that a kernel that rounds them needs no wider tolerance."""
    return torch.randint(-2, 3, (num_tokens, width), generator=torch.Generator().manual_seed(0)) / 2


def _check(matmul: Matmul, x: Tensor, expected: Tensor) -> None:
    errors = (matmul(x) - expected).norm(dim=1, dtype=torch.float32)
    if not (errors <= TOLERANCE * expected.norm(dim=1, dtype=torch.float32)).all():
        raise WrongResult(f"its result for {len(x)} tokens differs from the default kernel's")
