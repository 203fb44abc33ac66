"""Each Triton kernel against the plain torch operations, and compiled for real GPUs."""

from collections import Counter

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from steeple.common.blocks import BLOCK_SIZE, blocks_for
from tests.support.checkpoints import attention_spec
from tests.support.gpu import TOLERANCE, assert_close, both_ops, compile_kernels, teach_interpreter_bfloat16, there
from tests.support.quantized import random_quantized
from worker_svc.devices.cuda import attention, matrices
from worker_svc.devices.torch_ops import allocate_layer
from worker_svc.models.decoder.ops import AttentionWeights
from worker_svc.models.spec import GELU_TANH, SILU, Activation
from worker_svc.step.batch import Batch
from worker_svc.weights.matrix import as_floats

pytestmark = pytest.mark.triton
# Capability 8.6 has the least.
SHARED_BYTES = {90: 227 << 10, 80: 163 << 10, 86: 99 << 10}
# How many times each kernel is compiled in each use. Experts are tried with one size of tile.
VARIANTS = {
    "attention": {"attend": 2, "merge": 1, "rotate_and_store": 2},
    "dense": {"add_norm": 4, "gate": 1, "sigmoid_gate": 2, "soft_cap": 1, "sample": 1}
    | {"multiply": 2, "add_shares": 1, "unpack": 2},
    "lora": {"shrink": 1, "expand": 1},
    "experts": {"route": 1, "sort": 1, "multiply_experts": 3, "combine": 1},
    "images": {"add_images": 2, "attend": 2, "merge": 1, "rotate_and_store": 1},
    "recurrence": {"convolve": 1, "move_inputs": 1, "scan": 1},
}
TARGETS = [
    [90, "bfloat16", "lora", 14336, 4096, 64],
    [80, "float16", "lora", 576, 960, 16],
    [90, "bfloat16", "attention", 32, 8, 128],
    [90, "bfloat16", "images", 32, 8, 128],
    [80, "bfloat16", "attention", 16, 8, 256, 1024],
    [86, "float16", "attention", 32, 4, 512],
    [86, "float16", "attention", 6, 2, 96],
    [86, "float16", "dense", 4096],
    [90, "bfloat16", "experts", "mxfp4", [1, 2]],
    [86, "float16", "experts", "floats", [1024, 2047]],
    [90, "bfloat16", "recurrence", "gated_delta", 48, 16, 128, 128],
    [86, "float16", "recurrence", "mamba2", 128, 1, 128, 64],
]


@pytest.fixture(autouse=True)
def _seeded_with_bfloat16(monkeypatch):
    torch.manual_seed(0)
    teach_interpreter_bfloat16(monkeypatch)


def check_attention(rows, dtype, heads, kv_heads, dim, normed=False, first_block=0, window=None, has_sinks=False):
    """Rows are (new tokens, length). Blocks are shuffled, and every unwritten slot holds NaN, as block 0 does."""
    ops, reference = both_ops(dtype, heads, kv_heads, dim, window)
    counts, lengths = np.array(rows).T
    num_blocks = 1 + sum(map(blocks_for, lengths))
    spec = attention_spec(heads, kv_heads, dim, window=window).attention
    plain = allocate_layer(spec, num_blocks, torch.float32)
    cache = attention.allocate_layer(spec, first_block + num_blocks, dtype, ops.fed_tokens.device)
    free = (torch.randperm(num_blocks - 1) + 1).tolist()
    table = np.zeros((len(rows), blocks_for(max(lengths))), np.int64)
    for row, length in enumerate(lengths):
        num_behind = max(0, length - counts[row] + 1 - window) // BLOCK_SIZE if window else 0
        table[row, num_behind : blocks_for(length)] = [free.pop() for _ in range(num_behind, blocks_for(length))]
    for ours, theirs in zip(cache, plain, strict=True):
        theirs.fill_(torch.nan)
        for row, cached in enumerate(lengths - counts):
            places = np.arange(cached)
            known = torch.randn(cached, kv_heads, dim).to(dtype).float()
            theirs[table[row, places // BLOCK_SIZE], places % BLOCK_SIZE] = known
        theirs[0] = torch.nan
        ours[first_block:] = there(ops, theirs.transpose(1, 2))

    def batch(offset):
        starts, zeros = np.array([0, *counts.cumsum()]), np.zeros(counts.sum(), np.int64)
        own = table + offset * (table > 0)
        return Batch(zeros, zeros > 0, starts, lengths, lengths, 0 * lengths, *((0 * own, own) if window else (own,)))

    layout = ops.layout(batch(first_block))
    qkv = torch.randn(len(layout.token_ids), (heads + 2 * kv_heads) * dim + 16).to(dtype)
    vectors = [torch.rand(dim) + 0.5 if normed else None for _ in range(2)]
    vectors.append(torch.randn(heads) + 4 if has_sinks else None)
    angles = torch.rand(512, dim // 2) * 6
    rope = torch.stack([angles.cos(), angles.sin()], dim=-1)
    our_weights, their_weights = (
        AttentionWeights(each.rotation(rope), *(v if v is None else each.vector(v) for v in vectors))
        for each in (ops, reference)
    )
    found = ops.attention(there(ops, qkv)[:, :-16], spec, our_weights, cache, layout)
    real = qkv[: counts.sum(), :-16].float().contiguous()
    assert_close(found[: len(real)], reference.attention(real, spec, their_weights, plain, batch(0)), dtype)
    assert found.isfinite().all()
    for ours, theirs in zip(cache, plain, strict=True):  # So padding wrote to no block but 0.
        assert_close(ours[first_block + 1 :].transpose(1, 2), theirs[1:], dtype)
    return layout.attention[spec.geometry]


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "normed"),
    [
        (torch.bfloat16, 8, 2, 128, False),
        (torch.float16, 6, 2, 24, True),
        (torch.float16, 2, 2, 8, False),
        (torch.bfloat16, 18, 1, 160, True),
    ],
)
def test_decodes_and_prefills_of_different_lengths_in_one_pass(dtype, heads, kv_heads, dim, normed):
    check_attention([(1, 200), (1, 64), (45, 150), (1, 65), (7, 7)], dtype, heads, kv_heads, dim, normed)


@pytest.mark.parametrize("lengths", [[1], [500], [65, 1, 450], [128, 129, 127, 63, 2]])
def test_a_decode_batch_is_split_over_its_contexts(lengths, monkeypatch):
    monkeypatch.setattr(attention, "MERGED_AT_ONCE", 2)
    monkeypatch.setattr(attention, "PROGRAMS_PER_PROCESSOR", 8)
    layout = check_attention([(1, length) for length in lengths], torch.float16, 4, 2, 16)
    most = layout.merges.view(-1, 4)[:, 3].max()
    assert not len(layout.prefill_splits) and (most > 2 or max(lengths) < 400)


@pytest.mark.parametrize("rows", [[(8, 500)], [(1, 300), (40, 470), (3, 3)], [(30, 270)]], ids=str)
def test_a_prefill_is_split_over_its_context(rows, monkeypatch):
    monkeypatch.setattr(attention, "MIN_PREFILL_PAGES", 1)
    monkeypatch.setattr(attention, "MERGING_PROGRAMS", 3)
    monkeypatch.setattr(attention, "PROGRAMS_PER_PROCESSOR", 8)
    layout = check_attention(rows, torch.float16, 8, 2, 16)
    assert layout.num_merges.item() >= max(count for count, _ in rows)


@pytest.mark.parametrize(
    ("rows", "dim", "window"),
    [
        # The first split of the prefill lies behind the windows of its later tokens.
        ([(1, 500), (1, 3), (30, 470)], 16, 195),
        ([(1, 130), (20, 140)], 16, 3),
        ([(1, 129), (9, 200)], 512, 65),
    ],
    ids=str,
)
def test_a_window_skips_the_pages_behind_it_and_a_sink_counts_once(rows, dim, window, monkeypatch):
    monkeypatch.setattr(attention, "MIN_PREFILL_PAGES", 1)
    work = check_attention(rows, torch.float16, 2, 1, dim, window=window, has_sinks=window > 3)
    assert work.num_merges.item() or window == 3


def test_blocks_past_two_billion_elements_are_addressed():
    """The cache takes 8 GiB of addresses, of which a few pages are touched."""
    check_attention([(1, 70), (5, 70)], torch.float16, 2, 1, 16, first_block=2**31 // (BLOCK_SIZE * 16))


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_norm_and_gate_take_odd_widths_and_padded_rows(dtype):
    ops, reference = both_ops(dtype)
    x, weight = torch.randn(3, 2224).to(dtype), torch.randn(2214)
    ours = theirs = None
    for scale in (12.0, 0.22):
        ours, found = ops.add_norm(ours, there(ops, x)[:, :2214], scale, there(ops, weight))
        theirs, expected = reference.add_norm(theirs, x[:, :2214].float(), scale, weight)
        torch.testing.assert_close(ours.cpu(), theirs)
        assert_close(found, expected, dtype)
    assert_close(ops.gate(there(ops, x)[:, :2214], SILU), reference.gate(x[:, :2214].float(), SILU), dtype)


@pytest.mark.parametrize("activation", [GELU_TANH, Activation(1.702, limit=1.5, up_offset=1.0)])
def test_other_activations_take_their_ups_from_elsewhere(activation):
    ops, reference = both_ops(torch.float16)
    x, ups = (2 * torch.randn(3, width).half() for width in (37, 100))
    found = ops.gate(there(ops, x), activation, there(ops, ups), first=21)
    assert_close(found, reference.gate(x.float(), activation, ups.float(), first=21), torch.float16)


@pytest.mark.parametrize("num_gates", [1, 1100])
def test_a_sigmoid_gates_each_column_or_a_whole_row(num_gates):
    ops, reference = both_ops(torch.float16)
    x, gates = (3 * torch.randn(2, width).half() for width in (1104, 1120))
    expected = reference.sigmoid_gate(x[:, :1100].float(), gates[:, :num_gates].float())
    assert_close(ops.sigmoid_gate(there(ops, x)[:, :1100], there(ops, gates)[:, :num_gates]), expected, torch.float16)


def test_logits_are_soft_capped():
    ops, reference = both_ops(torch.float16)
    x = 40 * torch.randn(2, 1100)
    torch.testing.assert_close(ops.soft_cap(there(ops, x.clone()), 30).cpu(), reference.soft_cap(x, 30))


def test_runs_of_columns_are_normed_in_place():
    ops, reference = both_ops(torch.float16)
    x = torch.randn(3, 100).half()
    weight = torch.randn(37)
    ours = there(ops, x.clone())
    theirs = x.float()
    ops.norm(ours, there(ops, weight), first=21, count=2)
    reference.norm(theirs, weight, first=21, count=2)
    assert_close(ours, theirs, torch.float16)


@pytest.mark.parametrize("types", [(torch.float32, torch.float16), (torch.float16, torch.float32)])
def test_either_term_of_a_sum_may_be_any_result_and_it_may_go_without_a_norm(types):
    ops, _ = both_ops(torch.float16)
    residual, x = (there(ops, torch.randn(3, 100).to(dtype))[:, :90] for dtype in types)
    expected = (residual.float() + 0.5 * x.float()).cpu()
    sums, found = ops.add_norm(residual, x, 0.5, None)
    torch.testing.assert_close(sums.cpu(), expected)
    torch.testing.assert_close(found.cpu(), expected.half())


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "q6_k", "q8_0", "mxfp4", "gptq", "per_channel"])
def test_packed_weights_multiply_and_embed_like_their_floats(name, monkeypatch):
    monkeypatch.setattr(matrices, "MAX_PACKED_TOKENS", 20)
    dtype = torch.bfloat16 if name == "q4_0" else torch.float16
    (ops, _), weight = both_ops(dtype), random_quantized(name, 70, 1152)
    matrix, floats = ops.matrix([weight], None), weight.floats()
    for tokens in (1, 18, 21):
        x = torch.randn(tokens, 1152).to(dtype)
        assert_close(ops.linear(there(ops, x), matrix), x.float() @ floats.T, dtype)
    wanted = torch.tensor([69, 0, 69], dtype=torch.int32)
    assert_close(matrix.segments[0].rows(there(ops, wanted), dtype) * 30, floats[wanted] * 30, dtype)
    assert matrix.segments[0].arrays.values.nbytes == 70 * 1280 * (4 if weight.bits == 4 else 8) // 8


@pytest.mark.parametrize("name", ["floats", "q4_k"])
def test_a_matrix_may_have_one_output(name, monkeypatch):
    monkeypatch.setattr(matrices, "MAX_PACKED_TOKENS", 2)
    ops, _ = both_ops(torch.float16)
    weight = torch.randn(1, 1024) / 32 if name == "floats" else random_quantized(name, 1, 1024)
    matrix = ops.matrix([weight], None)
    for x in (torch.randn(tokens, 1024).half() for tokens in (1, 2, 3)):
        assert_close(ops.linear(there(ops, x), matrix), x.float() @ as_floats(weight).T, torch.float16)


def test_a_matrix_may_mix_formats():
    ops, _ = both_ops(torch.float16)
    parts = [random_quantized("q4_k", 64, 256), random_quantized("q4_k", 5, 256), random_quantized("q6_k", 9, 256)]
    plain, bias, x = torch.randn(6, 256) / 16, torch.randn(84), torch.randn(3, 256).half()
    matrix = ops.matrix(iter([*parts, plain]), bias)
    expected = x.float() @ torch.cat([*(part.floats() for part in parts), plain]).T + bias
    assert_close(ops.linear(there(ops, x), matrix), expected, torch.float16)
    assert len(matrix.segments) == 3


def test_every_kernel_compiles_once_for_all_buckets_and_fits_in_shared_memory():
    for (capability, _, use, *_), kernels in zip(TARGETS, compile_kernels(TARGETS), strict=True):
        assert Counter(kernel["name"] for kernel in kernels) == VARIANTS[use]
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_BYTES[capability] and not kernel["drops_carried_value"], kernel
            assert kernel["tensor_cores"] == (
                kernel["name"] in ("attend", "multiply", "multiply_experts", *VARIANTS["lora"])
            )
            if kernel["name"] in ("attend", "multiply_experts"):
                assert kernel["buffers"] >= 2 and kernel["spilled"] <= 64, kernel
            if kernel["name"] == "scan":
                assert kernel["buffers"] >= 2 and not kernel["spilled"], kernel
