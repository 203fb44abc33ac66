"""Tensor parallelism's arithmetic: the heads and the columns of each MLP that a rank computes.

The first matmuls of a mixer or an MLP are column-parallel: a rank has only some of their outputs. The last is
row-parallel: it takes just those as its inputs, and the ranks add up their results.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.models.spec import WHOLE, Attention, Experts, LayerSpec, Mlp, ModelSpec, Recurrent, Shard
from worker_svc.settings import MAX_TENSOR_PARALLEL_SIZE
from worker_svc.weights.matrix import INPUT_MULTIPLE, SUPERBLOCK

# An MLP is divided in runs of one of these lengths. Long ones leave the groups of a quantized matrix whole.
RUN_LENGTHS = (SUPERBLOCK, 128, 64, INPUT_MULTIPLE)
# With this many runs each, it matters little that some ranks have one more.
ENOUGH_RUNS = 12


class Heads(NamedTuple):
    """The indices of the heads that a rank computes. An attention layer's key heads are its KV heads."""

    heads: Tensor
    key_heads: Tensor


def own_heads(mixer: Attention | Recurrent, shard: Shard, cycles_key_heads: bool = False) -> Heads:
    """Where there are fewer key heads than ranks, each is repeated on several, which divide its heads.

    With `cycles_key_heads`, head h reads key head h % their number. Otherwise consecutive heads share one.
    """
    num_key_heads = _count_key_heads(mixer)
    first = shard.rank * num_key_heads // shard.size
    key_heads = torch.arange(first, first + max(1, num_key_heads // shard.size))
    heads = torch.arange(mixer.num_heads)
    by_key_head = heads.view(-1, num_key_heads).T if cycles_key_heads else heads.view(num_key_heads, -1)
    num_repeats = _count_repeats(mixer, shard.size)
    own = by_key_head[key_heads].chunk(num_repeats, dim=1)[shard.rank % num_repeats]
    return Heads(own.flatten().sort().values, key_heads)


def own_columns(mlp: Mlp, shard: Shard) -> range:
    length = _run_length(mlp.width, shard.size)
    count = mlp.width // length
    return range(count * shard.rank // shard.size * length, count * (shard.rank + 1) // shard.size * length)


def shard_spec(spec: ModelSpec, shard: Shard) -> ModelSpec:
    """A smaller model, which the decoder runs as any other."""
    if shard == WHOLE:
        return spec
    layers = (
        replace(layer, mixer=_shard_mixer(layer.mixer, shard), mlp=_shard_feed_forward(layer.mlp, shard))
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers), shard=shard)


def check_divides(spec: ModelSpec, size: int, is_quantized: bool) -> None:
    def undivided_part(size: int) -> str | None:
        return next(filter(None, (_undivided_part(layer, size, is_quantized) for layer in spec.layers)), None)

    if part := undivided_part(size):
        sizes = ", ".join(str(each) for each in range(1, MAX_TENSOR_PARALLEL_SIZE + 1) if not undivided_part(each))
        raise StartupError(f"--tensor-parallel-size {size} does not divide {part}; the sizes that do are {sizes}")


def _undivided_part(layer: LayerSpec, size: int, is_quantized: bool) -> str | None:
    """What that many ranks cannot divide in the layer, in the words of an error message."""

    def cuts_a_group(whole: int, step: int) -> bool:
        return is_quantized and whole % INPUT_MULTIPLE == 0 and step % INPUT_MULTIPLE != 0

    mixer = layer.mixer
    num_key_heads = _count_key_heads(mixer)
    if mixer.num_heads % size or (num_key_heads % size and size % num_key_heads):
        return f"this model's {mixer.num_heads} heads and {num_key_heads} KV heads"
    width = mixer.num_heads * mixer.head_dim if isinstance(mixer, Attention) else mixer.value_width
    if cuts_a_group(width, width // size):
        return f"the {width} outputs of this model's heads into whole quantization groups"
    for mlp in layer.dense_mlp, layer.mlp.each if isinstance(layer.mlp, Experts) else None:
        if mlp and (mlp.width < size or cuts_a_group(mlp.width, _run_length(mlp.width, size))):
            into_groups = " into whole quantization groups" if is_quantized else ""
            return f"this model's MLPs of width {mlp.width}{into_groups}"
    return None


def _count_key_heads(mixer: Attention | Recurrent) -> int:
    return mixer.num_kv_heads if isinstance(mixer, Attention) else mixer.num_key_heads


def _count_repeats(mixer: Attention | Recurrent, size: int) -> int:
    return max(1, size // _count_key_heads(mixer))


def _run_length(width: int, size: int) -> int:
    """The longest that leaves the ranks about even."""
    possible = [length for length in RUN_LENGTHS if width % length == 0 and width >= size * length]
    even = (length for length in possible if width % (size * length) == 0 or width >= ENOUGH_RUNS * size * length)
    return next(even, min(possible, default=1))


def _shard_mixer(mixer: Attention | Recurrent, shard: Shard) -> Attention | Recurrent:
    num_heads, num_key_heads = map(len, own_heads(mixer, shard))
    if isinstance(mixer, Attention):
        return replace(mixer, num_heads=num_heads, num_kv_heads=num_key_heads)
    num_repeats = _count_repeats(mixer, shard.size)
    return replace(mixer, num_heads=num_heads, num_key_heads=num_key_heads, ranks_per_key_head=num_repeats)


def _shard_feed_forward(part: Mlp | Experts, shard: Shard) -> Mlp | Experts:
    """Every rank has a slice of every expert, so no routing leaves one idle."""

    def narrowed(mlp: Mlp) -> Mlp:
        return replace(mlp, width=len(own_columns(mlp, shard)))

    if isinstance(part, Mlp):
        return narrowed(part)
    return replace(part, each=narrowed(part.each), shared=part.shared and narrowed(part.shared))
