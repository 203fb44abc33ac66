"""Which kernel multiplies by a dense packed matrix, under `--quantization fp8` and `--cuda-kernels timed`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import structlog
import torch

from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.kernel_choice import scaled_mm
from worker_svc.devices.cuda.kernel_choice.candidates import ANY_BATCH, CANDIDATES, DEFAULT, SCALED_MM
from worker_svc.devices.cuda.kernel_choice.trial import Timings, time_candidates
from worker_svc.devices.cuda.matrices import MatrixKind, PackedMatrix
from worker_svc.devices.cuda.memory import room
from worker_svc.devices.group import Group
from worker_svc.settings import WorkerSettings

log = structlog.get_logger()

# A candidate must take less than this share of the default's time, so that noise seldom changes a choice.
MAX_TIME_SHARE = 0.95
# Second copies of the weights may take this share of the memory that would be the KV pool's.
MAX_COPIES_SHARE = 0.25

# The name of the kernel for batches of up to each number of tokens.
Choice = dict[int, str]


class Report(NamedTuple):
    """What one rank found."""

    timings: dict[MatrixKind, Timings]
    counts: dict[MatrixKind, int]
    room: int


def use_scaled_mm(matrices: Sequence[PackedMatrix], gpu: Gpu, group: Group) -> None:
    """For every batch of the matrices that it suits. The others' inputs keep 16 bits, as the experts' do."""
    if not all(group.gather_objects(gpu.has_fp8_matmul)):
        log.warning("fp8_weights_only", cause="FP8 matmuls need compute capability 8.9 or later", gpu=gpu.name)
        return
    suited = [matrix for matrix in matrices if scaled_mm.suits(matrix.kind)]
    for matrix in suited:
        matrix.chosen = {ANY_BATCH.stop: CANDIDATES[SCALED_MM].bind(matrix)}
    if len(suited) < len(matrices):
        cause = "FP8 matmuls need a scale for each tensor or row, and a multiple of 16 outputs"
        log.warning("fp8_weights_only", cause=cause, matrices=f"{len(matrices) - len(suited)} of {len(matrices)}")


def choose_by_timing(
    matrices: Sequence[PackedMatrix], dtype: torch.dtype, settings: WorkerSettings, gpu: Gpu, group: Group
) -> None:
    """The widest pass must have run. The scaled matmul competes only where `use_scaled_mm` has chosen it."""
    by_kind = defaultdict(list)
    for matrix in matrices:
        if matrix.widest_batch:
            by_kind[matrix.kind].append(matrix)
    if by_kind:
        log.info("timing_kernels", kinds_of_matrix=len(by_kind))
    else:
        log.warning("no_kernels_to_time", cause="--cuda-kernels timed is for quantized matrices other than experts")
    timings = {kind: _time_kind(alike, dtype, gpu) for kind, alike in by_kind.items()}
    gpu.release_unused()
    counts = {kind: len(alike) for kind, alike in by_kind.items()}
    reports = group.gather_objects(Report(timings, counts, room(settings, gpu.memory())))
    # Ranks that each hold the whole of a matrix must get the same bits from it.
    choices = group.decide(partial(_choose, reports))
    for kind, alike in by_kind.items():
        for matrix in alike:
            bound = {name: CANDIDATES[name].bind(matrix) for name in set(choices[kind].values())}
            matrix.chosen = {size: bound[name] for size, name in choices[kind].items()}


def _time_kind(alike: Sequence[PackedMatrix], dtype: torch.dtype, gpu: Gpu) -> Timings:
    widest = max(matrix.widest_batch for matrix in alike)
    sizes = [*(2**power for power in range((widest - 1).bit_length())), widest]
    names = [name for name in CANDIDATES if name != SCALED_MM or alike[0].chosen]
    return time_candidates(alike[0], names, sizes, dtype, gpu)


def _choose(reports: Sequence[Report]) -> dict[MatrixKind, Choice]:
    """For the kinds of all the ranks, whose shards may differ in width."""
    allowance = MAX_COPIES_SHARE * min(report.room for report in reports)
    choices = {}
    for kind in dict.fromkeys(kind for report in reports for kind in report.timings):
        count = max(report.counts.get(kind, 0) for report in reports)
        timings = _slowest([report.timings[kind] for report in reports if kind in report.timings])
        costs = {name: count * CANDIDATES[name].copy_bytes(kind) for names in timings.values() for name in names}
        affordable = {name for name, cost in costs.items() if cost <= allowance}
        choices[kind] = {size: _fastest(seconds, affordable) for size, seconds in timings.items()}
        copies = sum(costs[name] for name in set(choices[kind].values()))
        allowance -= copies
        log.info(
            "kernels_chosen",
            matrix=[kind.outputs, kind.inputs],
            up_to_tokens=choices[kind],
            copies_megabytes=copies >> 20,
            no_room_for=sorted(costs.keys() - affordable),
        )
    return choices


def _slowest(by_rank: Sequence[Timings]) -> Timings:
    """Ranks wait for each other. A candidate that failed on any of them is dropped."""
    merged = {}
    for size in sorted(set().union(*by_rank)):
        found = [timings[size] for timings in by_rank if size in timings]
        names = [name for name in CANDIDATES if all(name in seconds for seconds in found)]
        merged[size] = {name: max(seconds[name] for seconds in found) for name in names}
    return merged


def _fastest(seconds: dict[str, float], affordable: set[str]) -> str:
    best = min((name for name in seconds if name in affordable), key=seconds.__getitem__)
    return best if seconds[best] < MAX_TIME_SHARE * seconds[DEFAULT] else DEFAULT
