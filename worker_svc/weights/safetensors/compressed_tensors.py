"""compressed-tensors checkpoints. Only their weights are read: each device rounds activations in its own way."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from steeple.common.settings import StartupError
from worker_svc.weights import fp8
from worker_svc.weights.matrix import Weight
from worker_svc.weights.safetensors.groups import PACKED_BITS, Grouping, Module, unpack, words_for
from worker_svc.weights.stored import ALL, Stored

FORMATS = ("dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
STRATEGIES = ("tensor", "channel", "group", "block")


@dataclass(frozen=True)
class _Scheme:
    """How the weights of some layers were rounded."""

    is_float: bool
    bits: int
    is_symmetric: bool
    has_act_order: bool
    # The outputs and inputs that share a scale. None means all of them.
    height: int | None
    width: int | None

    def scale_shapes(self, outputs: int, inputs: int) -> list[tuple[int, ...]]:
        shape = -(-outputs // (self.height or outputs)), -(-inputs // (self.width or inputs))
        return [shape, (1,), ()] if shape == (1, 1) else [shape]


class CompressedTensors:
    name = "compressed-tensors"

    def __init__(self, config: dict[str, Any]) -> None:
        groups = list((config.get("config_groups") or {}).values())
        for format in (config.get("format"), *(group.get("format") or "dense" for group in groups)):
            if format not in FORMATS:
                raise _unsupported(f"the format {format}")
        if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise _unsupported(f"the sparsity format {sparsity}")
        if config.get("transform_config"):
            raise _unsupported("a transform_config")
        self._schemes = {_scheme(group["weights"]) for group in groups if group.get("weights")}

    def matrix(self, module: Module) -> Stored | None:
        if not module.has("weight_scale"):
            return None
        is_packed = module.has("weight_packed")
        outputs, inputs = module.take("weight_shape", (2,))(ALL).tolist() if is_packed else module.shape("weight", 2)
        scheme = self._scheme_of(module, outputs, inputs)
        bits = scheme.bits
        shapes = scheme.scale_shapes(outputs, inputs)
        read_scales = module.take("weight_scale", *shapes)
        read_zeros = None if scheme.is_symmetric else _zeros_reader(module, bits, shapes)
        grouping = Grouping.consecutive(inputs, scheme.width or inputs)
        if scheme.has_act_order or module.has("weight_g_idx"):
            grouping = Grouping.listed(module, "weight_g_idx", inputs, shapes[0][1])
        if is_packed:
            read_values = module.take("weight_packed", (outputs, words_for(inputs, bits)), formats=("I32",))
        else:
            read_values = module.take("weight", (outputs, inputs), formats=("F8_E4M3",) if scheme.is_float else ("I8",))

        def read(rows: slice) -> Weight:
            of_row = torch.arange(outputs)[rows] // (scheme.height or outputs)
            stored = read_values(rows)
            scales = read_scales(...).view(shapes[0])[of_row]
            if scheme.is_float:
                return grouping.fp8_weight(stored, scales)
            values = unpack(stored, bits)[:, :inputs] if is_packed else _unsigned(stored, bits)
            return grouping.weight(values, bits, scales, read_zeros()[of_row] if read_zeros else None)

        if scheme.is_float:
            return Stored((outputs, inputs), fp8.FORMAT, read)
        return Stored((outputs, inputs), f"int{bits}", read, bits if grouping.suits_devices else None)

    def _scheme_of(self, module: Module, outputs: int, inputs: int) -> _Scheme:
        """Where layers differ, the tensors of each tell which scheme it has."""
        fitting = list(self._schemes)
        if len(fitting) > 1:
            # One group over all the inputs is the same as none.
            fitting = list({replace(scheme, width=min(scheme.width or inputs, inputs)) for scheme in fitting})
            scales = module.find("weight_scale").shape
            fitting = [scheme for scheme in fitting if scales in scheme.scale_shapes(outputs, inputs)]
            fitting = [scheme for scheme in fitting if scheme.is_symmetric != module.has("weight_zero_point")]
            fitting = [scheme for scheme in fitting if scheme.has_act_order == module.has("weight_g_idx")]
            if module.has("weight_packed"):
                words = module.shape("weight_packed", 2)[1]
                fitting = [s for s in fitting if not s.is_float and words_for(inputs, s.bits) == words]
            else:
                fitting = [s for s in fitting if s.bits == 8 and s.is_float == (module.find("weight").format != "I8")]
        if len(fitting) != 1:
            raise StartupError(f"{len(fitting)} of the schemes in quantization_config fit {module.name}, and 1 must")
        return fitting[0]


def _scheme(weights: dict[str, Any]) -> _Scheme:
    kind = weights.get("type", "int")
    bits = weights.get("num_bits", 8)
    group_size = weights.get("group_size")
    if (kind, bits) != ("float", 8) and (kind != "int" or bits not in PACKED_BITS):
        raise _unsupported(f"weights of type {kind} with {bits} bits")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group_size, "group")
    if strategy not in STRATEGIES:
        raise _unsupported(f"the strategy {strategy}")
    is_symmetric = weights.get("symmetric", True)
    if kind == "float" and not is_symmetric:
        raise _unsupported("asymmetric FP8")
    tiles = {"tensor": (None, None), "channel": (1, None), "group": (1, group_size)}
    height, width = tiles.get(strategy) or weights["block_structure"]
    return _Scheme(
        kind == "float", bits, is_symmetric, weights.get("actorder") in (True, "group", "dynamic"), height, width
    )


def _zeros_reader(module: Module, bits: int, shapes: list[tuple[int, ...]]) -> Callable[[], Tensor]:
    """They are shaped as the scales, or packed into words along the outputs."""
    height, width = shapes[0]
    if module.find("weight_zero_point").format == "I32":
        read_words = module.take("weight_zero_point", (words_for(height, bits), width))
        return lambda: unpack(read_words(ALL).T, bits).T[:height]
    read_signed = module.take("weight_zero_point", *shapes, formats=("I8",))
    return lambda: _unsigned(read_signed(...), bits).view(height, width)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + (1 << bits - 1)  # It wraps around.


def _unsupported(feature: str) -> StartupError:
    return StartupError(f"compressed-tensors quantization with {feature} is not supported")
