"""FP8 on cuda: weights that stay packed, and `--quantization fp8`."""

import shutil
from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton")

from steeple.common.settings import StartupError
from tests.support.adapters import read_adapter, write_adapter
from tests.support.checkpoints import assert_near, opened, write_checkpoint
from tests.support.engine import load
from tests.support.gpu import any_gpu, assert_close, both_ops, cuda, teach_interpreter_bfloat16, there
from tests.support.quantized import random_quantized
from tests.support.quantized_checkpoints import change_tensors, write_compressed
from tests.support.ranks import Ranks
from tests.worker_svc.devices.test_cuda_experts import MetaGpu, OnlyOnTheGpu, check_experts
from tests.worker_svc.weights.test_quantized_experts import write_fp8
from worker_svc.devices.choice import choose_device
from worker_svc.devices.cuda.device import CudaDevice
from worker_svc.devices.cuda.kernel_choice import scaled_mm
from worker_svc.devices.cuda.matrices import PackedMatrix
from worker_svc.devices.cuda.memory import weight_bytes
from worker_svc.devices.cuda.quantized.packing import FP8_BY_ROW
from worker_svc.devices.timing import lone_row
from worker_svc.encoders.device import open_encoder
from worker_svc.models.spec import Experts, Mlp
from worker_svc.settings import WorkerSettings
from worker_svc.weights import fp8
from worker_svc.weights.matrix import FP8, Quantized
from worker_svc.weights.stored import ALL

pytestmark = pytest.mark.triton
UP = "model.layers.0.mlp.up_proj"
SMALL = {"dtype": "float16", "max_num_seqs": 1, "max_num_batched_tokens": 16, "enforce_eager": True}
needs_fp8_matmul = pytest.mark.skipif(not any_gpu().has_fp8_matmul, reason="this GPU has no FP8 matmul")
# Every value but the two NaNs.
FINITE = torch.arange(256, dtype=torch.uint8).view(2, 128)[:, :127].flatten().view(FP8)


@pytest.fixture(autouse=True)
def _seeded_with_bfloat16(monkeypatch):
    torch.manual_seed(0)
    teach_interpreter_bfloat16(monkeypatch)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One layer as floats, and as the compressed-tensors library writes it in FP8."""
    folder = tmp_path_factory.mktemp("fp8")
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1, "tie_word_embeddings": False}
    write_checkpoint(folder / "floats", dtype=torch.float32, **shape)
    for scheme in ("FP8", "FP8_BLOCK"):
        write_compressed(folder / "floats", folder / scheme, {scheme: ["Linear"]})
    return folder


def held_bytes(device):
    return sum(array.nbytes for matrix in device.ops.packed_matrices for array in matrix.arrays if array is not None)


@pytest.mark.parametrize("num_groups", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_value_is_widened_as_torch_does_with_all_of_its_scales_bits(dtype, num_groups):
    ops, _ = both_ops(dtype)
    weight = fp8.fp8_matrix(torch.cat([FINITE, FINITE[:2]]).repeat(3, 1), 1 + torch.rand(3, num_groups))
    (matrix,) = ops.matrix([weight], None).segments
    assert torch.equal(matrix.rows(there(ops, torch.arange(3)), torch.float32).cpu(), weight.floats())
    picks = torch.eye(256, dtype=dtype)[[1, 7, 8, 126, 128, 200, 253]]  # Subnormal and largest values among them.
    assert torch.equal(matrix.matmul(there(ops, picks)).cpu(), (picks.float() @ weight.floats().T).to(dtype))


def test_experts_have_scales_by_row_or_by_block():
    formats = ["fp8_rows", "fp8_blocks", "q8_0"]
    check_experts(formats, torch.randn(3, 3), Experts(3, 2, Mlp(128, bias=True)), 256, torch.bfloat16)


def test_activations_are_rounded_as_torch_does():
    ops, _ = both_ops(torch.float16)
    values = FINITE.float().sort().values
    halfway = (values[1:] + values[:-1]) / 2
    exact = torch.cat([values, halfway, halfway * 1.002, halfway * 0.998]).half()
    x = torch.stack([exact, exact / 4, 0 * exact, exact.where(exact != 1, torch.nan)])
    rounded, scales = (each.cpu() for each in scaled_mm.round_activations(there(ops, x), 1024))
    torch.testing.assert_close(scales[:3, 0], torch.tensor([1, 0.25, fp8.MIN_SCALE]), atol=0, rtol=0)
    assert torch.equal(rounded[:3, : len(exact)].float(), (x.float() / scales)[:3].to(FP8).float())
    assert not rounded[:3, len(exact) :].float().any()
    assert not scales[3].isfinite()


@needs_fp8_matmul
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_scaled_product_is_that_of_the_rounded_activations(dtype, monkeypatch):
    def as_cutlass(*arguments, out_dtype, scaled_mm=torch._scaled_mm, **options):
        return scaled_mm(*arguments, out_dtype=torch.bfloat16, **options).view(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", as_cutlass)
    ops, _ = both_ops(dtype)
    weight = random_quantized("fp8_rows", 48, 288)
    (matrix,) = ops.matrix([weight], None).segments
    x = (torch.randn(3, 288) * torch.tensor([[1], [0.1], [2]])).to(dtype)
    found = scaled_mm.multiply(matrix, there(ops, x))
    assert found.dtype == dtype
    assert_close(found, fp8.round_to_fp8(x).floats() @ weight.floats().T, torch.bfloat16)


def test_only_a_batch_size_that_cublas_has_no_kernel_for_keeps_16_bits(monkeypatch):
    tried = []

    def multiply(matrix, x):
        tried.append(len(x))
        if len(x) < 3:
            status = "NOT_SUPPORTED" if len(x) == 1 else "EXECUTION_FAILED"
            raise RuntimeError(f"CUDA error: CUBLAS_STATUS_{status} when calling `cublasLtMatmul`")
        return "rounded"

    monkeypatch.setattr(scaled_mm, "multiply", multiply)
    gpu = any_gpu()
    matrix = PackedMatrix([random_quantized("fp8_rows", 16, 256)], gpu)
    x = torch.randn(3, 256, dtype=torch.float16, device=gpu.device)
    matmul, other_layers = scaled_mm.bind(matrix), scaled_mm.bind(matrix)
    with capture_logs() as logs:
        for each in matmul, matmul, other_layers:
            assert torch.equal(each(x[:1]), matrix.multiply_by_default(x[:1]))
    assert tried == [1, 1] and [line["event"] for line in logs] == ["fp8_weights_only"]
    assert matmul(x) == "rounded"
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"):
        matmul(x[:2])


@pytest.mark.parametrize("tokens", [1, 3])
def test_the_scaled_product_meets_torchs_rules_for_cuda_and_reads_nothing_on_the_host(tokens, monkeypatch):
    monkeypatch.setattr(scaled_mm, "round_rows", {(tokens,): lambda *arguments, **options: None})
    matrix = PackedMatrix([random_quantized("fp8_rows", 48, 288)], MetaGpu())
    x = torch.empty(tokens, 288, dtype=torch.float16, device="meta")
    with OnlyOnTheGpu():
        assert scaled_mm.multiply(matrix, x).shape == (tokens, 48)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_BLOCK"])
def test_a_checkpoint_stays_packed_and_gives_the_cpus_logits(models, scheme):
    device = cuda(models / scheme, **SMALL)
    assert [matrix.kind.format.is_fp8 for matrix in device.ops.packed_matrices] == [True] * 4
    assert not any(matrix.chosen for matrix in device.ops.packed_matrices)
    embedding_and_head = 2 * 277 * 128 * 2
    assert weight_bytes(opened(models / scheme), torch.float16) == held_bytes(device) + embedding_and_head
    batch = lone_row([3, 250, 17])
    expected = load(models / scheme, cpu_kernels="portable").forward(batch)
    torch.testing.assert_close(device.forward(batch).cpu(), expected, atol=0.03, rtol=0)


def test_two_ranks_keep_their_shards_packed_though_a_block_is_cut(models):
    def open_one(settings, checkpoint, **rest):
        return CudaDevice(settings, checkpoint, any_gpu(), **rest)

    folder = models / "FP8_BLOCK"
    two = Ranks(folder, 2, open_one=open_one, device="cuda", num_kv_blocks=9, **SMALL)
    down = two.devices[1].ops.packed_matrices[1].kind
    assert (down.inputs, down.format.is_fp8, down.format.group_size) == (192, True, 64)
    batch = lone_row([3, 250, 17])
    expected = load(folder, cpu_kernels="portable").forward(batch)
    torch.testing.assert_close(two.forward(batch).cpu(), expected, atol=0.03, rtol=0)


def test_an_adapter_adds_to_packed_matrices(models, tmp_path):
    folder = models / "FP8"
    device = cuda(folder, lora_dir=tmp_path, max_loras=1, max_lora_rank=8, **SMALL)
    plain = load(folder, cpu_kernels="portable")
    weights = read_adapter(write_adapter(tmp_path / "lora", models / "floats", size=0.2, rank=4), folder)
    batch = lone_row([3, 250, 17])
    logits = device.forward(replace(batch, adapters=(device.pack_adapter(weights),))).cpu()
    torch.testing.assert_close(logits, plain.forward(replace(batch, adapters=(weights,))), atol=0.05, rtol=0)
    assert (logits - plain.forward(batch)).abs().max() > 0.2


def test_transposed_experts_stay_packed(tmp_path):
    decoded = write_fp8(write_checkpoint(tmp_path / "floats", "gpt-oss", torch.float32), tmp_path / "model", (32, 16))
    reader = opened(tmp_path / "model").with_packed_fp8().reader(torch.float16)
    (_, up, *_), _ = reader.stack("model.layers.0.mlp.experts.{}.up_proj", 2)
    assert up.is_fp8 and up.group_size == 32
    assert torch.equal(up.floats(), decoded["model.layers.0.mlp.experts.gate_up_proj"][1].T[1::2])


@pytest.mark.parametrize(
    ("part", "value", "reason"),
    [
        ("weight", 0x7F, "is damaged"),
        ("weight", 0xFF, "is damaged"),
        ("weight_scale", torch.nan, "is damaged"),
        ("weight_scale", 1e4, "too large for float16"),
    ],
)
def test_a_bad_weight_is_refused(models, tmp_path, part, value, reason):
    def edit(tensors):
        tensor = tensors[f"{UP}.{part}"]
        (tensor.view(torch.uint8) if part == "weight" else tensor).flatten()[-1] = value

    change_tensors(shutil.copytree(models / "FP8", tmp_path / "model"), edit)
    with pytest.raises(StartupError, match=f"{UP}.weight .*{reason}"):
        cuda(tmp_path / "model", **SMALL)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_quantization_rounds_the_layers_by_row_but_no_embedding_head_or_router(tmp_path, load_format):
    write_checkpoint(tmp_path, "qwen3-moe", num_hidden_layers=1, tie_word_embeddings=False)
    floats, rounded = (
        opened(tmp_path, load_format=load_format, quantization=each).reader(None).tensors for each in (None, "fp8")
    )
    kept = [name for name, tensor in rounded.items() if len(tensor.shape) == 2 and tensor.format != "FP8"]
    assert sorted(kept) == ["lm_head.weight", "model.embed_tokens.weight", "model.layers.0.mlp.gate.weight"]
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    weight = rounded[name].read(ALL)
    assert isinstance(weight, Quantized) and (weight.values & 0x7F).amax(1).eq(0x7E).all()
    torch.testing.assert_close(weight.floats(), floats[name].read(ALL).float(), rtol=2**-4, atol=1e-5)


def test_quantization_keeps_the_floats_of_an_fp8_checkpoint(models, tmp_path):
    def leave_as_floats(tensors):
        del tensors[f"{UP}.input_scale"]
        tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].float() * tensors.pop(f"{UP}.weight_scale")
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)

    change_tensors(shutil.copytree(models / "FP8", tmp_path / "model"), leave_as_floats)
    reader = opened(tmp_path / "model", quantization="fp8").reader(torch.float16)
    (gate, up), _ = reader.matrix(UP.replace("up_", "gate_"), UP)
    assert gate.is_fp8 and torch.is_tensor(up)


@needs_fp8_matmul
@pytest.mark.parametrize("name", ["floats", "FP8"])
def test_quantization_rounds_activations(models, name, monkeypatch):
    device = cuda(models / name, quantization="fp8", **SMALL)
    assert [matrix.kind.format for matrix in device.ops.packed_matrices] == [FP8_BY_ROW] * 4
    for method in ("multiply_packed", "multiply_widened"):
        monkeypatch.delattr(PackedMatrix, method)
    batch = lone_row([3, 250, 17])
    ours, theirs = device.forward(batch).cpu(), load(models / name, cpu_kernels="portable").forward(batch)
    assert 0.005 < (ours - theirs).norm() / theirs.norm() < 0.25


@pytest.mark.parametrize(("name", "has_fp8_matmul"), [("FP8", False), ("FP8_BLOCK", True)])
def test_activations_keep_16_bits_on_an_older_gpu_and_for_block_scales(models, name, has_fp8_matmul):
    gpu = any_gpu()
    gpu.has_fp8_matmul = has_fp8_matmul
    with capture_logs() as logs:
        device = cuda(models / name, gpu, quantization="fp8", **SMALL)
    (warning,) = (line for line in logs if line["event"] == "fp8_weights_only")
    assert ("a scale for each" if has_fp8_matmul else "capability 8.9") in warning["cause"]
    assert_near(device, load(models / name, cpu_kernels="portable"), num_tokens=2)


@pytest.mark.parametrize(
    ("flag", "options"),
    [
        ("--quantization fp8", {"quantization": "fp8"}),
        ("--kv-cache-dtype fp8", {"kv_cache_dtype": "fp8"}),
        ("--cuda-kernels", {"cuda_kernels": "timed"}),
    ],
)
def test_the_flags_are_refused_elsewhere(flag, options):
    for device in ("cpu", "spyre"):
        with pytest.raises(StartupError, match=f"{flag} is for --device cuda, not {device}"):
            choose_device(WorkerSettings(device=device, **options))
    with pytest.raises(StartupError, match=f"{flag.split()[0]}.* is for a model that generates"):
        open_encoder(WorkerSettings(device="cuda", **options))
