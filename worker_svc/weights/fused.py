"""Takes apart a tensor that holds several matrices: Q, K and V, or all the experts of a layer."""

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.weights.fp8 import transpose
from worker_svc.weights.matrix import Weight, as_floats, take_rows
from worker_svc.weights.stored import ALL, Stored, select_rows, take_range

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Fused:
    name: str
    # The modules whose rows it has, one after another. With {} in their names, it has those of every expert in turn.
    # A single part without {} makes `name` just another name for it.
    parts: tuple[str, ...]
    interleaved: bool = False  # The parts' rows alternate.
    by_head: bool = False  # It has every part's rows of one head, and then those of the next.
    transposed: bool = False  # As floats it is [experts, inputs, outputs]. Quantized, it is the usual way round.
    either_way: bool = False  # It is transposed in some files, and only its shape tells.


def unfuse(tensors: dict[str, Stored], fused: Fused, shapes: Shapes, num_experts: int, num_heads: int) -> None:
    """Replaces it in `tensors`, if it is there, with its parts. `shapes` are those that the parts should have."""
    # A bare parameter has no .weight, and its bias is another one.
    for ending, kind in ((".weight", ".weight"), ("", ".weight"), (".bias", ".bias"), ("_bias", ".bias")):
        name = fused.name + ending
        parts = [part + kind for part in fused.parts]
        if name in tensors and all(part.format(0) in shapes for part in parts):
            tensors |= _parts(name, tensors.pop(name), fused, parts, shapes, num_experts, num_heads)


def _parts(
    name: str, whole: Stored, fused: Fused, parts: list[str], shapes: Shapes, num_experts: int, num_heads: int
) -> dict[str, Stored]:
    starts = list(accumulate((shapes[part.format(0)][0] for part in parts), initial=0))
    height = starts[-1]
    inputs = shapes[parts[0].format(0)][1:]  # A bias has none.
    experts = (num_experts,) if "{}" in parts[0] else ()
    usual = (*experts, height, *inputs)
    is_transposed = (whole.shape != usual if fused.either_way else fused.transposed) and not whole.bits
    expected = (*experts, *inputs, height) if is_transposed else usual
    if whole.shape != expected:
        raise StartupError(f"the weight {name} has the shape {list(whole.shape)}, but its config says {list(expected)}")
    if not inputs:
        whole = _flattened(whole)
    elif is_transposed:
        whole = _transposed(whole)
    if fused.by_head:
        rows_by_head = torch.arange(height).view(num_heads, -1)
        rows_by_part = rows_by_head.tensor_split([start // num_heads for start in starts[1:-1]], dim=1)
        whole = select_rows(whole, torch.cat([rows.flatten() for rows in rows_by_part]))

    found = {}
    for expert in range(prod(experts)):
        own = range(expert * height, (expert + 1) * height)
        for index, part in enumerate(parts):
            rows = own[index :: len(parts)] if fused.interleaved else own[starts[index] : starts[index + 1]]
            found[part.format(expert)] = take_range(whole, rows, inputs)
    return found


def _flattened(biases: Stored) -> Stored:
    return replace(biases, read=lambda rows: as_floats(biases.read(ALL)).flatten()[rows])


def _transposed(stack: Stored) -> Stored:
    _, inputs, outputs = stack.shape

    def read(rows: slice) -> Weight:
        """The rows are all of one expert."""
        expert, first = divmod(rows.start, outputs)
        matrix = transpose(stack.read(slice(expert * inputs, (expert + 1) * inputs)))
        own = take_rows(matrix, slice(first, rows.stop - expert * outputs, rows.step))
        return own.contiguous() if isinstance(own, Tensor) else own

    return replace(stack, read=read)
