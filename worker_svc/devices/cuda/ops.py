"""The decoder's operations on cuBLAS and the Triton kernels. None reads a value on the host, so all can be captured."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from steeple.v1.scheduler_pb2 import WorkerLimits
from worker_svc.devices.cuda import elementwise
from worker_svc.devices.cuda.attention import PagedAttention
from worker_svc.devices.cuda.experts import mix_experts
from worker_svc.devices.cuda.experts.stack import Stack
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.cuda.layout import ImageShape, Inputs, Layout, ScanShape
from worker_svc.devices.cuda.lora import LoraSlots
from worker_svc.devices.cuda.matrices import FloatMatrix, PackedMatrix
from worker_svc.devices.cuda.recurrence import recur
from worker_svc.devices.group import ALONE, Group
from worker_svc.devices.segments import Format, segments
from worker_svc.models.decoder.ops import AttentionWeights, ExpertWeights, Pair, RecurrentWeights, Site
from worker_svc.models.kv_cache import StateCache
from worker_svc.models.spec import WHOLE, Activation, Attention, Experts, ModelSpec, Recurrent
from worker_svc.step.batch import Batch
from worker_svc.weights.matrix import Weight

# The columns that one program of an elementwise kernel takes.
SPAN = 1024


class Matrix(NamedTuple):
    segments: list[FloatMatrix | PackedMatrix]
    bias: Tensor | None


class CudaOps:
    """Activations and the cache have the weights' type; the residual, vectors and recurrent states are float32."""

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        gpu: Gpu,
        limits: WorkerLimits,
        max_tokens: int,
        max_drafts: int = 0,
        image_depth: int = 0,
        loras: LoraSlots | None = None,
        group: Group = ALONE,
    ) -> None:
        self._spec = spec
        self._group = group
        self._loras = loras
        self._eps = spec.norm_eps
        self._dtype = dtype
        self._device = gpu.device
        self._gpu = gpu
        self.packed_matrices: list[PackedMatrix] = []  # All that `matrix` has made, for choosing their kernels.
        geometries = dict.fromkeys(mixer.geometry for mixer in spec.attentions)
        self._attention = {geometry: PagedAttention(geometry, spec.norm_eps, gpu) for geometry in geometries}
        tilings = {geometry: attention.tiling for geometry, attention in self._attention.items()}
        scan = ScanShape(spec.recurrents[0].conv_width, max_drafts) if spec.recurrents else None
        images = ImageShape(takes_images=image_depth > 0, has_mrope=bool(spec.attention.rope.sections))
        self.inputs = Inputs(gpu, limits, max_tokens, tilings, scan, images, loras.count if loras else 0)
        # What outlives a pass lies outside the graphs' memory, which any replay may overwrite.
        num_rows = max(limits.max_num_seqs, len(self.inputs.layouts[-1].wanted))
        self.fed_tokens = torch.zeros(num_rows, dtype=torch.int32, device=gpu.device)
        self.logits_buffer = torch.zeros(num_rows, spec.vocab_size, dtype=torch.float32, device=gpu.device)
        self._image_features = torch.zeros(max_tokens, image_depth, spec.hidden_size, dtype=dtype, device=gpu.device)

    def matrix(self, weights: Iterable[Weight], bias: Tensor | None) -> Matrix:
        parts: list[FloatMatrix | PackedMatrix] = []
        for kind, slabs in segments(weights):
            if isinstance(kind, Format):
                self.packed_matrices.append(PackedMatrix(slabs, self._gpu))
                parts.append(self.packed_matrices[-1])
            else:
                parts.append(FloatMatrix(map(self._floats, slabs)))
        return Matrix(parts, None if bias is None else self._floats(bias))

    def stack(self, weights: Iterable[Weight], biases: Tensor | None) -> Stack:
        return Stack(weights, biases, self._dtype, self._gpu)

    def vector(self, weight: Tensor) -> Tensor:
        return weight.data.to(self._device, torch.float32)

    def rotation(self, table: Tensor) -> Tensor:
        return table.to(self._device)

    def layout(self, batch: Batch, states: Sequence[StateCache[Tensor]] = ()) -> Layout[Tensor]:
        if batch.images:
            self._image_features[: len(batch.images.tokens)].copy_(batch.images.features, non_blocking=True)
        lora_slots = self._loras.assign(batch.adapters) if self._loras and batch.adapters else None
        return self.inputs.upload(batch, states[0].sizes if states else None, lora_slots)

    def embed(self, table: Matrix, layout: Layout[Tensor]) -> Tensor:
        ids = layout.token_ids
        fed = self.fed_tokens.index_select(0, (~ids).clamp_(min=0))
        ids = torch.where(ids < 0, fed, ids)
        (segment,) = table.segments
        if self._spec.shard == WHOLE:
            return segment.rows(ids, self._dtype)
        vocabulary = self._spec.own_vocabulary
        rows = self._group.all_gather(ids)[0] - vocabulary.start  # Only rank 0 samples, and so only it is fed.
        is_own = (rows >= 0) & (rows < len(vocabulary))
        return segment.rows(rows * is_own, self._dtype) * is_own[:, None]

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(x)

    def add_images(self, x: Tensor, depth: int, layout: Layout[Tensor]) -> None:
        if len(layout.image_rows) and depth < self._image_features.shape[1]:
            features = self._image_features[:, depth]
            width = x.shape[1]
            sizes = {"X_STRIDE": x.stride(0), "FEATURES_STRIDE": features.stride(0), "WIDTH": width, "SPAN": SPAN}
            elementwise.add_images[len(x), cdiv(width, SPAN)](x, layout.image_rows, features, ADDS=depth > 0, **sizes)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        parts = [segment.matmul(x) for segment in matrix.segments]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return out if matrix.bias is None else out.add_(matrix.bias)

    def add_lora(self, out: Tensor, x: Tensor, site: Site, layout: Layout[Tensor]) -> None:
        if self._loras:
            self._loras.add(out, x, site.number, layout.wanted_lora_tiles if site.only_wanted else layout.lora_tiles)

    def add_norm(
        self, residual: Tensor | None, x: Tensor, scale: float, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if residual is not None:
            residual = residual.contiguous()
        if residual is not None and residual.dtype == torch.float32:
            sums = residual
        else:
            sums = x.new_empty(x.shape, dtype=torch.float32)
        out = x.new_empty(x.shape, dtype=self._dtype)
        self._add_norm(x, residual, weight, sums, out, scale)
        return sums, out

    def norm(self, x: Tensor, weight: Tensor, first: int = 0, count: int = 1) -> None:
        columns = x[:, first : first + count * len(weight)]
        self._add_norm(columns, None, weight, None, columns, 1.0, count)

    def norm_across_ranks(self, x: Tensor, weight: Tensor, first: int, num_ranks: int) -> None:
        self._group.rms_norm(x[:, first : first + len(weight)], weight, self._eps, num_ranks)

    def attention(
        self,
        qkv: Tensor,
        spec: Attention,
        weights: AttentionWeights[Tensor],
        cache: Pair[Tensor],
        layout: Layout[Tensor],
    ) -> Tensor:
        return self._attention[spec.geometry].run(qkv, spec, weights, cache, layout)

    def recurrence(
        self,
        x: Tensor,
        spec: Recurrent,
        weights: RecurrentWeights[Tensor],
        cache: StateCache[Tensor],
        layout: Layout[Tensor],
    ) -> Tensor:
        assert layout.scan
        return recur(x, spec, weights, cache, layout.scan)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        width = x.shape[1]
        sizes = {"X_STRIDE": x.stride(0), "GATES_STRIDE": gates.stride(0), "WIDTH": width, "SPAN": SPAN}
        elementwise.sigmoid_gate[len(x), cdiv(width, SPAN)](x, gates, ONE_GATE=gates.shape[1] == 1, **sizes)
        return x

    def gate(self, x: Tensor, activation: Activation, ups: Tensor | None = None, first: int = 0) -> Tensor:
        gates, ups = x.chunk(2, dim=1) if ups is None else (x, ups[:, first:])
        width = gates.shape[1]
        out = x.new_empty(len(x), width)
        sizes = {"GATES_STRIDE": gates.stride(0), "UPS_STRIDE": ups.stride(0), "WIDTH": width, "SPAN": SPAN}
        constants = elementwise.activation_constants(activation)
        elementwise.gate[len(x), cdiv(width, SPAN)](gates, ups, out, **sizes, **constants)
        return out

    def experts(self, x: Tensor, scores: Tensor, spec: Experts, weights: ExpertWeights[Tensor, Stack]) -> Tensor:
        # The rows that want logits are no more than the tokens, so this count serves for them too.
        return mix_experts(x, scores, spec, weights, self.inputs.num_tokens)

    def wanted(self, x: Tensor, layout: Layout[Tensor]) -> Tensor:
        return x.index_select(0, layout.wanted)

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        joined = self._group.join_columns(self.linear(x, head))
        return self.logits_buffer[: len(x)].copy_(joined[:, : self._spec.vocab_size])

    def divide(self, x: Tensor, divisor: float) -> Tensor:
        return x.div_(divisor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        width = x.shape[1]
        elementwise.soft_cap[len(x), cdiv(width, SPAN)](x, float(cap), STRIDE=x.stride(0), WIDTH=width, SPAN=SPAN)
        return x

    def _floats(self, weight: Tensor) -> Tensor:
        return weight.data.to(self._device, self._dtype)

    def _add_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        sums: Tensor | None,
        out: Tensor,
        scale: float,
        num_runs: int = 1,
    ) -> None:
        width = x.shape[1] // num_runs
        padded = next_power_of_2(width)
        sizes = {"X_STRIDE": x.stride(0), "OUT_STRIDE": out.stride(0), "WIDTH": width, "PADDED_WIDTH": padded}
        warps = min(16, max(1, padded // 512))
        elementwise.add_norm[len(x), num_runs](
            x, residual, weight, sums, out, scale, self._eps, **sizes, num_warps=warps
        )
