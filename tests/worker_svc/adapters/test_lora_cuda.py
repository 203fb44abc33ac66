"""LoRA's Triton kernels against plain torch, and the slots that adapters take on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import WorkerLimits
from tests.support.adapters import read_adapter, write_adapter
from tests.support.checkpoints import attention_spec, ids, write_checkpoint
from tests.support.engine import load
from tests.support.gpu import HostGpu, any_gpu, assert_close, cuda, teach_interpreter_bfloat16, there
from worker_svc.adapters import AdapterError
from worker_svc.adapters.lora import Lora, LoraWeights, Part
from worker_svc.adapters.targets import Placement, Target
from worker_svc.devices.cuda.lora import LoraSlots, SlotShape
from worker_svc.devices.cuda.ops import CudaOps
from worker_svc.devices.torch_ops import TorchOps
from worker_svc.models.decoder.ops import Projection, Site
from worker_svc.step.batch import Batch

pytestmark = pytest.mark.triton
SITE = Site(0, Projection.GATE_UP)
# Inputs, and the outputs of each part. A GPU also gets those of an 8B model.
SHAPES = [(650, (100, 40, 9))] + [(4096, (4096, 1024, 1024)), (14336, (4096,))] * torch.cuda.is_available()


def prefills(lengths, adapters):
    starts, lengths = np.cumsum([0, *lengths]), np.array(lengths)
    wanted, table = np.isin(np.arange(starts[-1]), starts[1:] - 1), 1 + np.arange(len(lengths))[:, None]
    return Batch(np.array(ids(starts[-1])), wanted, starts, lengths, lengths, 0 * lengths, table, adapters=adapters)


def random_weights(inputs, outputs, ranks, size=1.0):
    """A part whose rank is 0 is left out."""
    rng = np.random.default_rng(ranks)
    parts = [
        Part(
            sum(ranks[:index]), sum(outputs[:index]), size * rng.standard_normal((width, rank), np.float32), 0.5 / rank
        )
        for index, (width, rank) in enumerate(zip(outputs, ranks, strict=False))
        if rank
    ]
    a = rng.standard_normal((sum(ranks[: len(outputs)]), inputs), np.float32) / inputs**0.5
    return LoraWeights(str(ranks), {SITE.number: Lora(a, tuple(parts))})


def slots_for(inputs, outputs, dtype):
    places = [Placement(SITE.number, sum(outputs[:index]), np.arange(width)) for index, width in enumerate(outputs)]
    return LoraSlots(SlotShape([Target(len(each.rows), inputs, (each,)) for each in places], 20), 2, dtype, any_gpu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), SHAPES)
def test_the_kernels_match_torch_and_leave_other_rows_alone(monkeypatch, dtype, inputs, outputs):
    teach_interpreter_bfloat16(monkeypatch)
    slots, spec = slots_for(inputs, outputs, dtype), attention_spec()
    ops = CudaOps(spec, dtype, any_gpu(), WorkerLimits(max_model_len=64, max_num_seqs=4), 32, loras=slots)
    first, second = random_weights(inputs, outputs, (20, 3, 16)), random_weights(inputs, outputs, (5, 0, 1))
    packed = {first: slots.pack(first), second: slots.pack(second), None: None}
    batch = prefills([13, 2, 3, 6], (first, None, second, first))
    layout = ops.layout(replace(batch, adapters=tuple(map(packed.get, batch.adapters))))
    for site, count, base in [(SITE, 24, slice(13, 15)), (SITE._replace(only_wanted=True), 4, slice(1, 2))]:
        x, before = (torch.randn(32, width + 3).to(dtype)[:, :width] for width in (inputs, sum(outputs)))
        x[count:] = x[base] = torch.nan
        out, expected = there(ops, before.clone()), before.float()

        ops.add_lora(out, there(ops, x), site, layout)

        TorchOps(spec).add_lora(expected, x.float(), site, batch)
        assert_close(out, expected, dtype)
        assert torch.equal(out[base].cpu(), before[base]) and torch.equal(out[count:].cpu(), before[count:])


def test_a_step_with_more_adapters_than_slots_takes_more_passes(tmp_path):
    folder = write_checkpoint(tmp_path / "base", dtype=torch.float16, num_hidden_layers=1)
    device, plain = cuda(folder, lora_dir=tmp_path, max_loras=2, max_lora_rank=8), load(folder, cpu_kernels="portable")
    options = [{"rank": 8}, {"rank": 3, "target_modules": ["k_proj", "down_proj"]}, {"rank": 4, "seed": 1}]
    weights = [read_adapter(write_adapter(tmp_path / "lora", folder, size=0.2, **own), folder) for own in options]
    packed = dict(zip(weights, map(device.pack_adapter, weights), strict=True))
    # The first adapter stays for the second pass, and the third takes the second's slot.
    batch = prefills([1, 3, 2, 2], (*weights, weights[0]))
    assert [len(part.seq_lens) for part in batch.adapter_passes(2)] == [2, 2]

    logits = device.forward(replace(batch, adapters=tuple(map(packed.get, batch.adapters))))

    torch.testing.assert_close(logits.cpu(), plain.forward(batch), atol=0.03, rtol=0)


def test_what_does_not_fit_is_named(tiny, tmp_path):
    with pytest.raises(AdapterError, match="too large for the model's --dtype"):
        slots_for(16, (16,), torch.float16).pack(random_weights(16, (16,), (2,), size=1e6))
    with pytest.raises(StartupError, match="--max-loras 1000 with --max-lora-rank 4096 needs"):
        cuda(tiny, HostGpu(), lora_dir=tmp_path, max_loras=1000, max_lora_rank=4096)
