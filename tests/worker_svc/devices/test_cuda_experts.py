"""Experts on cuda: against the plain torch operations, what they read and hold, and that a graph can hold them."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from triton.runtime import KernelInterface

from steeple.v1.scheduler_pb2 import WorkerLimits
from tests.support.checkpoints import opened, write_checkpoint
from tests.support.gpu import HostGpu, assert_close, both_ops, teach_interpreter_bfloat16, there
from tests.support.quantized import random_quantized
from worker_svc.devices.cuda.attention import allocate_layer
from worker_svc.devices.cuda.experts import routing
from worker_svc.devices.cuda.memory import weight_bytes
from worker_svc.devices.cuda.ops import CudaOps
from worker_svc.models.decoder import Decoder
from worker_svc.models.decoder.ops import ExpertWeights
from worker_svc.models.kv_cache import allocate_cache, allocate_states
from worker_svc.models.spec import GELU_TANH, Activation, Experts, Mlp
from worker_svc.step.states import StateSizes
from worker_svc.weights.matrix import as_floats

pytestmark = pytest.mark.triton
CLAMPED = Activation(1.702, limit=0.7, up_offset=1.0)


@pytest.fixture(autouse=True)
def _seeded_with_bfloat16(monkeypatch):
    torch.manual_seed(0)
    teach_interpreter_bfloat16(monkeypatch)


def random_weight(name, outputs, inputs):
    if name == "floats":
        return (torch.randn(outputs, inputs) / inputs**0.5).bfloat16().float()
    if name == "levels":  # Not MXFP4's.
        return replace(random_quantized("q4_0", outputs, inputs), levels=(*range(8), *range(9, 25, 2)))
    return random_quantized(name, outputs, inputs)


def check_experts(formats, scores, spec, hidden, dtype=torch.float16, num_padding=0, has_scales=False, unread=()):
    """Each expert has its format. Padding tokens and the `unread` experts hold NaN."""
    ops, reference = both_ops(dtype)
    width = spec.each.width
    ours, theirs = [], []
    for outputs, inputs in ((width, hidden), (width, hidden), (hidden, width)):
        weights = [random_weight(name, outputs, inputs) for name in formats]
        for expert in unread:
            weights[expert].fill_(torch.nan)
        biases = torch.randn(spec.count, outputs) if spec.each.bias else None
        ours.append(ops.stack(iter(weights), biases))
        theirs.append(reference.stack(map(as_floats, weights), biases))  # As floats, since cuda rounds no activations.
    scales = torch.rand(spec.count) + 0.5 if has_scales else None
    x = torch.randn(len(scores), hidden).to(dtype)
    scores = scores.to(dtype)
    expected = reference.experts(x.float(), scores.float(), spec, ExpertWeights(*theirs, scales))

    ops.inputs.num_tokens.fill_(len(x))
    x, scores = (
        there(ops, torch.nn.functional.pad(part, (0, 3, 0, num_padding), value=torch.nan))[:, :-3]
        for part in (x, scores)
    )
    found = ops.experts(x, scores, spec, ExpertWeights(*ours, ops.vector(scales) if has_scales else None))
    assert expected.isfinite().all()
    assert_close(found, torch.cat([expected, torch.zeros(num_padding, hidden)]), dtype)


def test_an_expert_takes_several_tiles_while_another_is_never_used(monkeypatch):
    monkeypatch.setattr(routing, "SPAN", 32)
    scores = torch.randn(19, 6) + torch.tensor([0, -99, 0, 99, 0, 0])
    spec = Experts(6, 2, Mlp(44, activation=GELU_TANH), renormalizes=False)
    check_experts(["floats"] * 6, scores.clamp(max=3), spec, 70, num_padding=2, has_scales=True, unread=[1])


def test_a_prefill_of_mxfp4_with_biases_and_a_clamped_activation():
    spec = Experts(2, 2, Mlp(32, bias=True, activation=CLAMPED))
    check_experts(["mxfp4"] * 2, torch.randn(33, 2), spec, 288, torch.bfloat16, num_padding=1)


def test_experts_may_differ_in_format_and_in_the_order_of_their_inputs():
    formats = ["gptq", "q6_k", "floats", "gptq", "levels"]
    check_experts(formats, torch.eye(5)[[0, 1]] + torch.eye(5)[[4, 2]] + torch.eye(5)[3], Experts(5, 3, Mlp(128)), 128)


def test_ties_go_to_the_lower_index_and_padding_gets_no_expert():
    ops, _ = both_ops(torch.float16)
    inf, nan = torch.inf, torch.nan
    rows = [[0, 0, 0, 0, 0], [1, 0, 1, 1, 2], [-inf, -inf, -inf, 0, -inf], [0, 1, nan, 2, 0], [0, 0, 0, 9, 9]]
    found = routing.route(there(ops, torch.tensor(rows)), Experts(5, 2, Mlp(32)), None, there(ops, torch.tensor([4])))
    assert found.chosen.tolist() == [[0, 1], [0, 4], [0, 3], [2, 3], [-1, -1]]
    queues = [queue[:count].tolist() for queue, count in zip(found.queues, found.counts, strict=True)]
    assert queues == [[0, 2, 4], [1], [6], [5, 7], [3]]
    assert found.shares[2].tolist() == [0, 1] and found.shares[3].isnan().any()


def test_a_stack_lets_go_of_each_unpacked_expert_as_it_reads_on():
    ops, _ = both_ops(torch.float16)
    read = []

    def experts():
        for _ in range(6):
            assert sum(values() is not None for values in read) <= 1
            weight = random_quantized("mxfp4", 64, 256)
            read.append(weakref.ref(weight.values))
            yield weight

    (group,) = ops.stack(experts(), None)._groups
    assert group.weights.values.nbytes == 6 * 64 * 256 // 2


class MetaGpu(HostGpu):
    """Its tensors have no values, so reading one raises an error, as does an operation whose shape depends on them."""

    device = torch.device("meta")


class OnlyOnTheGpu(TorchDispatchMode):
    """A graph cannot hold a copy from the host either."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        assert all(leaf.is_meta for leaf in tree_leaves([arguments, options, result]) if torch.is_tensor(leaf))
        return result


def load_without_values(checkpoint):
    ops = CudaOps(
        checkpoint.spec, torch.float16, MetaGpu(), WorkerLimits(max_model_len=64, max_num_seqs=2), 200, image_depth=2
    )
    return Decoder(checkpoint, ops, torch.float16, 64)


@pytest.fixture(scope="module", params=["gemma-4-moe", "qwen3.5-moe"])
def model(request, tmp_path_factory):
    """The second has recurrent layers and M-RoPE too."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), request.param)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_step_with_experts_reads_no_value_on_the_host(model, quantization, monkeypatch):
    launched = []

    def launcher(kernel, grid):
        assert all(isinstance(size, int) for size in grid)
        return lambda *arguments, **options: launched.append((kernel.fn.__name__, arguments))

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    checkpoint = opened(model, quantization=quantization)
    decoder = load_without_values(checkpoint)
    cache = allocate_cache(checkpoint.spec, lambda *layer: allocate_layer(*layer, torch.float16, MetaGpu.device), 2)
    cache.states = allocate_states(checkpoint.spec, lambda shape: torch.zeros(shape, device="meta"), StateSizes())
    # As in a capture, no batch has been uploaded, so the host knows nothing but the bucket.
    layouts = decoder.ops.inputs.layouts
    with OnlyOnTheGpu():
        for layout in (layouts[0], layouts[-1]):
            decoder.forward(layout, cache)
    assert sum(name == "multiply_experts" for name, _ in launched) == 2 * 3 * len(checkpoint.spec.layers)
    assert sum(name == "scan" for name, _ in launched) == 2 * len(cache.states)
    assert sum(name == "add_images" for name, _ in launched) == 2  # A decode's graph has none.
    assert all(leaf.is_meta for leaf in tree_leaves(launched) if torch.is_tensor(leaf))


@pytest.mark.parametrize("quantization", [None, "int4", "fp8"])
def test_weight_bytes_is_what_the_matrices_and_stacks_hold(model, quantization, monkeypatch):
    held = []
    for name in ("matrix", "stack"):
        store = getattr(CudaOps, name)
        monkeypatch.setattr(CudaOps, name, lambda *given, store=store: held.append(store(*given)) or held[-1])
    checkpoint = opened(model, quantization=quantization)
    load_without_values(checkpoint)
    parts = [vars(part) for each in held for part in getattr(each, "segments", [each])]
    found = sum(leaf.nbytes for leaf in tree_leaves(parts) if torch.is_tensor(leaf))
    # A matrix of floats is padded to a multiple of 16 rows, which goes uncounted.
    padding = sum(part["_weight"][part["_outputs"] :].nbytes for part in parts if "_weight" in part)
    assert weight_bytes(checkpoint, torch.float16) == found - padding
