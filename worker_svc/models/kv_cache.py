"""The paged KV cache and the recurrent layers' states, which a device keeps apart from its `Ops`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, Generic, TypeVar

import torch

from steeple.common.blocks import BLOCK_SIZE, Pool
from worker_svc.models.spec import Attention, ModelSpec, Recurrent
from worker_svc.step.states import StateSizes
from worker_svc.weights.matrix import FP8

Array = TypeVar("Array")
# In int8 and FP8, each head of a key or a value has a float32 scale, which makes its largest element the type's.
SCALE_BYTES = 4
# A state's matrix is kept in strips of this many of its values' columns.
STATE_STRIP = 32


@dataclass(frozen=True)
class StateCache(Generic[Array]):
    """One recurrent layer's, in float32. step/states.py describes what it holds."""

    matrices: Array  # [states, heads x strips, key_dim x STATE_STRIP]
    inputs: Array  # [rows, input_width]
    sizes: StateSizes


@dataclass
class KvCache(Generic[Array]):
    """Keys and values for each attention layer, indexed by block. A layer with a `kv_source` has that layer's."""

    keys: list[Array]
    values: list[Array]
    states: list[StateCache[Array]] = field(default_factory=list)  # For each recurrent layer.


def allocate_cache(
    spec: ModelSpec,
    allocate_layer: Callable[[Attention, int], tuple[Array, Array]],
    num_blocks: int,
    num_window_blocks: int = 0,
) -> KvCache[Array]:
    """`allocate_layer` gives a layer's keys and values, with that many blocks, in the layout of a device's kernels.

    With `num_window_blocks`, the layers that have a window get a pool of their own.
    """
    cache = KvCache[Array]([], [])
    for mixer in spec.attentions:
        if mixer.kv_source is None:
            keys, values = allocate_layer(mixer, (mixer.window and num_window_blocks) or num_blocks)
        else:
            keys, values = cache.keys[mixer.kv_source], cache.values[mixer.kv_source]
        cache.keys.append(keys)
        cache.values.append(values)
    return cache


def allocate_states(
    spec: ModelSpec, zeros: Callable[[tuple[int, ...]], Array], sizes: StateSizes
) -> list[StateCache[Array]]:
    shapes = (_state_shapes(mixer, sizes) for mixer in spec.recurrents)
    return [StateCache(zeros(matrices), zeros(inputs), sizes) for matrices, inputs in shapes]


def arrays_by_pool(spec: ModelSpec, cache: KvCache[Any], has_window_pool: bool) -> dict[Pool, list[torch.Tensor]]:
    """Views of the whole cache, each indexed by block or by state."""
    arrays: dict[Pool, list[torch.Tensor]] = {pool: [] for pool in Pool}
    for mixer, keys, values in zip(spec.attentions, cache.keys, cache.values, strict=True):
        if mixer.kv_source is None:
            pool = Pool.WINDOW if mixer.window and has_window_pool else Pool.FULL
            arrays[pool] += map(torch.as_tensor, (keys, values))
    for recurrent, states in zip(spec.recurrents, cache.states, strict=True):
        shape = states.sizes.num_states, recurrent.conv_width - 1
        last_inputs = torch.as_tensor(states.inputs)[: prod(shape)].unflatten(0, shape)
        arrays[Pool.SNAPSHOT] += [torch.as_tensor(states.matrices), last_inputs]
    return arrays


def state_bytes(spec: ModelSpec, sizes: StateSizes) -> int:
    return sum(4 * prod(shape) for mixer in spec.recurrents for shape in _state_shapes(mixer, sizes))


def _state_shapes(spec: Recurrent, sizes: StateSizes) -> tuple[tuple[int, ...], tuple[int, ...]]:
    strips = spec.num_heads * -(-spec.value_dim // STATE_STRIP)
    return (sizes.num_states, strips, spec.key_dim * STATE_STRIP), (sizes.num_inputs(spec.conv_width), spec.input_width)


def head_bytes(head_dim: int, dtype: torch.dtype) -> int:
    """Of one token's key or value in one head."""
    return head_dim * dtype.itemsize + (SCALE_BYTES if dtype in (torch.int8, FP8) else 0)


def block_bytes(spec: ModelSpec, dtype: torch.dtype, only_windows: bool = False) -> int:
    """Of one block in every layer, or in those that have a window."""
    mixers = [mixer for mixer in spec.attentions if mixer.kv_source is None]
    if only_windows:
        mixers = [mixer for mixer in mixers if mixer.window]
    return sum(2 * BLOCK_SIZE * mixer.num_kv_heads * head_bytes(mixer.head_dim, dtype) for mixer in mixers)
