"""A rank's share of an adapter. It is cut as the matrix that it changes is, so the ranks' sum has all of it."""

import numpy as np

from worker_svc.adapters.lora import Lora, LoraWeights
from worker_svc.adapters.targets import matmuls
from worker_svc.models.checkpoint.shapes import expected_shapes
from worker_svc.models.decoder.ops import Site
from worker_svc.models.names import TRANSFORMERS
from worker_svc.models.sharding.cuts import layer_cuts
from worker_svc.models.spec import ModelSpec, Shard
from worker_svc.step.batch import Ints


class AdapterShard:
    def __init__(self, spec: ModelSpec, shard: Shard) -> None:
        """The spec is the whole model's."""
        # By the number of a site: the inputs or the outputs that the rank keeps.
        self._inputs: dict[int, Ints] = {}
        self._outputs: dict[int, Ints] = {}
        shapes = expected_shapes(spec, TRANSFORMERS)  # A site has the same columns whatever its modules are called.
        for index, layer in enumerate(spec.layers):
            names = TRANSFORMERS.of_layer(index)
            cuts = dict(layer_cuts(layer, names, shard))
            for projection, modules in matmuls(layer, names, with_recurrent=True):
                starts = np.cumsum([0, *(shapes[f"{module}.weight"][0] for module, _ in modules)])
                own = [cuts[module] for module, _ in modules]
                kept = np.concatenate([start + cut.kept.numpy() for start, cut in zip(starts, own, strict=False)])
                by_site = self._inputs if own[0].is_row_parallel else self._outputs
                by_site[Site(index, projection).number] = kept

    def of(self, weights: LoraWeights) -> LoraWeights:
        return LoraWeights(weights.fingerprint, {site: self._cut(site, lora) for site, lora in weights.loras.items()})

    def _cut(self, site: int, lora: Lora) -> Lora:
        if site in self._inputs:
            return lora._replace(a=lora.a.take(self._inputs[site], axis=1))
        kept = self._outputs[site]
        parts = []
        for part in lora.parts:
            first, end = kept.searchsorted([part.first_column, part.first_column + len(part.b)])
            parts.append(part._replace(first_column=int(first), b=part.b[kept[first:end] - part.first_column]))
        return lora._replace(parts=tuple(parts))
