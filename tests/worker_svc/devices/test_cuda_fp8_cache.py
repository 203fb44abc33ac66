"""`--kv-cache-dtype fp8`: attention over it, whole models, and its kernels compiled."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("triton")


from steeple.common.blocks import BLOCK_SIZE
from steeple.common.settings import StartupError
from tests.support.checkpoints import attention_spec, ids, opened, reference_logits, write_checkpoint
from tests.support.engine import Engine, request_for
from tests.support.gpu import (
    HostGpu,
    any_gpu,
    assert_close,
    both_ops,
    compile_kernels,
    cuda,
    teach_interpreter_bfloat16,
    there,
)
from tests.support.ranks import Ranks
from worker_svc.devices.cuda import attention
from worker_svc.devices.cuda.device import CudaDevice
from worker_svc.devices.cuda.memory import CONTEXT_BYTES, GRAPHS_BYTES, weight_bytes
from worker_svc.devices.timing import lone_row
from worker_svc.kv.opening import connect
from worker_svc.kv.stores.folder import FolderStore
from worker_svc.models.decoder.ops import AttentionWeights
from worker_svc.settings import WorkerSettings
from worker_svc.step.batch import Batch
from worker_svc.weights.matrix import FP8

pytestmark = pytest.mark.triton


def rounded(x):
    scales = (x.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-30)
    return (x / scales).to(FP8), scales


def parts(layer, dim):
    """Views of the codes and of the scales, as [blocks, 64, KV heads, ...]."""
    codes, scales = layer.split([BLOCK_SIZE * dim, BLOCK_SIZE * 4], dim=-1)
    return (part.unflatten(-1, (BLOCK_SIZE, -1)).transpose(1, 2) for part in (codes, scales.view(torch.float32)))


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "window", "first_block"),
    [
        (torch.bfloat16, 4, 2, 24, None, 0),
        # Half a page at a time, with sinks, and past 2^31 bytes. Few of the cache's pages are touched.
        (torch.float16, 2, 1, 256, 70, 2**31 // (BLOCK_SIZE * 260)),
    ],
    ids=str,
)
def test_attention_matches_torch_over_the_same_rounding(dtype, heads, kv_heads, dim, window, first_block, monkeypatch):
    """A decode and a prefill follow cached tokens. Every unwritten byte is 0xFF: NaN as a code and as a scale."""
    teach_interpreter_bfloat16(monkeypatch)
    torch.manual_seed(0)
    ops, reference = both_ops(dtype, heads, kv_heads, dim, window)
    spec = attention_spec(heads, kv_heads, dim, window=window).attention
    counts, lengths, table = np.array([1, 5]), np.array([100, 131]), np.array([[4, 1, 0], [5, 2, 3]])
    layers = attention.allocate_layer(spec, first_block + 6, FP8, ops.fed_tokens.device)
    plain = torch.full((2, 6, BLOCK_SIZE, kv_heads, dim), torch.nan)
    # Values far beyond E4M3's own range, on both sides, and a row of zeros.
    known = torch.randn(2, 2, 131, kv_heads, dim)
    known[1] *= torch.tensor([1000, 1e-4])[:, None, None, None]
    known[:, :, 98] = 0
    known = known.to(dtype).float()
    for layer, floats, own in zip(layers, plain, known, strict=True):
        layer[first_block:] = 0xFF
        all_codes, all_scales = parts(layer[first_block:], dim)
        for row, num_cached in enumerate(lengths - counts):
            codes, scales = rounded(own[row, :num_cached])
            places = table[row, np.arange(num_cached) // BLOCK_SIZE], np.arange(num_cached) % BLOCK_SIZE
            all_codes[places], all_scales[places] = there(ops, codes.view(torch.uint8)), there(ops, scales)
            floats[places] = codes.float() * scales

    def batch(offset):
        zeros, own = np.zeros(6, np.int64), table + offset * (table > 0)
        tables = (0 * own, own) if window else (own,)
        return Batch(zeros, zeros > 0, np.array([0, 1, 6]), lengths, lengths, 0 * lengths, *tables)

    def run(each, new, cache, layout):
        unturned = each.rotation(torch.tensor([1.0, 0.0]).repeat(512, dim // 2, 1))
        weights = AttentionWeights(unturned, sinks=each.vector(torch.ones(heads)) if window else None)
        return each.attention(torch.cat([queries.to(new), *new], 1).flatten(1), spec, weights, cache, layout)

    layout = ops.layout(batch(first_block))
    queries = torch.randn(len(layout.token_ids), heads, dim).to(dtype)
    new = torch.zeros(2, len(queries), kv_heads, dim)
    new[:, :6] = torch.cat([known[:, 0, 99:100], known[:, 1, 126:]], 1)
    new[:, 2] = 0
    found = run(ops, there(ops, new.to(dtype)), layers, layout).float().cpu()
    queries = queries[:6]
    codes, scales = rounded(new[:, :6])
    expected = run(reference, codes.float() * scales, tuple(plain), batch(0))

    sizes = torch.tensor([1000, *[1e-4] * 5])[:, None]
    assert_close(found[:6] / sizes, expected / sizes, dtype)
    assert found.isfinite().all()
    for layer, floats in zip(layers, plain, strict=True):
        codes, scales = (part.cpu() for part in parts(layer[first_block + 1 :], dim))
        torch.testing.assert_close(codes.view(FP8).float() * scales, floats[1:], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(bad):
    ops, _ = both_ops(torch.float16, 1, 1, 16)
    spec = attention_spec(1, 1, 16).attention
    layout = ops.layout(lone_row([0]))
    qkv = there(ops, torch.ones(len(layout.token_ids), 48).half())
    qkv[0, 40] = bad
    cache = attention.allocate_layer(spec, 2, FP8, qkv.device)
    with np.errstate(invalid="ignore"):
        found = ops.attention(qkv, spec, AttentionWeights(ops.rotation(spec.rope.table(64))), cache, layout)
    assert not found[0, 8].isfinite()


def test_a_model_with_windows_and_shared_layers_is_near_transformers(tmp_path):
    """E4M3 moves an element by up to 6%. A wrong key would move the logits by about as much as they are."""
    folder = write_checkpoint(tmp_path, "gemma-4-small", sliding_window=3)
    engine = Engine(cuda(folder, dtype="float16", kv_cache_dtype="fp8", max_num_batched_tokens=4))
    (request,) = engine.generate([ids(4)], 2)
    expected = reference_logits(folder, request.tokens[:-1], 2)
    assert (engine.logits(request) - expected).norm() < 0.08 * expected.norm()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    return write_checkpoint(tmp_path_factory.mktemp("wide"), **sizes)


def test_a_request_moves_through_a_store_with_its_scales_and_no_other_type_may_read_it(wide, tmp_path):
    small = {"dtype": "float16", "max_num_batched_tokens": 4}
    device, other = (cuda(wide, kv_cache_dtype="fp8", **small) for _ in range(2))
    alone = Engine(device)
    expected = alone.logits(*alone.generate([ids(3)], 2))
    store = FolderStore(tmp_path, 1 << 30)
    engine = Engine(device, {"role": "prefill"}, store=store)
    engine.core.submit([request := request_for(ids(3), 2)])
    engine.core.plan(engine.replica, 0)  # Or a prompt this short would go straight to the decode worker.
    decoder = engine.add_worker("decoder", other, replace(engine.limits, role="decode"))
    engine.run([request])
    assert decoder.totals.restored_tokens == 3 and torch.equal(engine.logits(request), expected)

    plain = cuda(wide, **small)
    for each in device, plain:
        connect(store, WorkerSettings(), {"one fingerprint": each})
    assert device.limits.store_identity != plain.limits.store_identity


def test_two_ranks_match_one(tmp_path):
    """Each head has its own scales, so dividing the heads changes no code."""
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    options = {"dtype": "float16", "kv_cache_dtype": "fp8", "max_num_batched_tokens": 4, "enforce_eager": True}
    one = cuda(folder, **options)
    two = Ranks(folder, 2, open_one=partial(CudaDevice, gpu=any_gpu()), device="cuda", max_num_seqs=1, **options)
    assert all(rank.cache.keys[0].dtype == torch.uint8 for rank in two.devices)
    torch.testing.assert_close(two.forward(lone_row(ids(4))), one.forward(lone_row(ids(4))), atol=0.03, rtol=0)


def test_drafts_that_are_rejected_leave_no_trace(wide):
    """Their places are written again, scales too."""
    drafted, plain = (cuda(wide, dtype="float16", kv_cache_dtype="fp8", max_num_batched_tokens=4) for _ in range(2))
    drafted.forward(lone_row([5, 200, 201]))
    plain.forward(lone_row([5]))
    found, expected = (device.forward(lone_row([6], start=1, prefill_len=1)) for device in (drafted, plain))
    assert torch.equal(found, expected)


def test_the_pool_has_nearly_twice_the_blocks_beside_a_draft_model_and_another_fingerprint(wide, monkeypatch):
    monkeypatch.setattr(CudaDevice, "_prepare", lambda *_: {})
    monkeypatch.setattr("worker_svc.devices.cuda.device.fused_sample", lambda *_: None)
    checkpoint = opened(wide)
    gpu = HostGpu(CONTEXT_BYTES + 4 * GRAPHS_BYTES + weight_bytes(checkpoint, torch.float16) + (132 << 16))
    plain, fp8 = (
        CudaDevice(WorkerSettings(gpu_memory_utilization=1, kv_cache_dtype=name), checkpoint, gpu, draft=checkpoint)
        for name in ("auto", "fp8")
    )
    assert (plain.limits.num_blocks, fp8.limits.num_blocks) == (132, 256)
    assert plain.precision.fingerprint("") != fp8.precision.fingerprint("")


def test_cuda_refuses_int8(wide):
    with pytest.raises(StartupError, match=r"--kv-cache-dtype int8 is not possible on cuda.* or is fp8"):
        cuda(wide, kv_cache_dtype="int8")


def test_its_kernels_compile_with_the_gpus_own_conversion_and_without():
    cases = [[90, "bfloat16", "fp8_attention", 32, 8, 128], [80, "float16", "fp8_attention", 8, 2, 64]]
    for (capability, *_), kernels in zip(cases, compile_kernels(cases), strict=True):
        decodes, prefills = (kernel for kernel in kernels if kernel["name"] == "attend")
        for kernel in decodes, prefills:
            assert kernel["converts_fp8"] == (capability == 90) and kernel["tensor_cores"], kernel
            assert kernel["buffers"] >= 2 and kernel["spilled"] <= 64 and not kernel["drops_carried_value"], kernel
            assert kernel["shared"] <= 99 << 10, kernel
