"""`--cuda-kernels timed`: each candidate's result, and the choice that made-up timings lead to."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton")

from benchmarks import gpu_matmuls
from benchmarks.gpu_matmuls import table
from tests.support.checkpoints import write_checkpoint
from tests.support.gpu import any_gpu, assert_close, compile_kernels, cuda, teach_interpreter_bfloat16
from tests.support.quantized import random_quantized
from tests.support.ranks import Ranks
from tests.worker_svc.devices.test_cuda_kernels import SHARED_BYTES
from worker_svc.devices.cuda import kernel_choice
from worker_svc.devices.cuda.device import CudaDevice
from worker_svc.devices.cuda.kernel_choice import choose_by_timing, use_scaled_mm
from worker_svc.devices.cuda.kernel_choice.candidates import CANDIDATES, DEFAULT, SCALED_MM
from worker_svc.devices.cuda.matrices import PackedMatrix
from worker_svc.devices.group import ALONE
from worker_svc.devices.timing import lone_row
from worker_svc.settings import WorkerSettings

pytestmark = pytest.mark.triton
INT4PACK = "torch_int4pack_mm"
MANY = "triton_many_programs"
WIDE = "triton_128_outputs"
# For tests/support/compile_kernels.py. FP8 is decoded by hand on 8.0, and by an instruction on 9.0.
TARGETS = [
    [80, "bfloat16", "matmul", "fp8_blocks", DEFAULT, [1]],
    [90, "float16", "matmul", "fp8_rows", DEFAULT, [1]],
    [80, "float16", "experts", "fp8_rows", [1]],
    [90, "bfloat16", "fp8_activations", 4096],
    [90, "bfloat16", "matmul", "q4_0", "triton_128_tokens", [128]],
    [80, "bfloat16", "matmul", "q4_k", "triton_16_bits", [1]],
    [86, "float16", "matmul", "q6_k", DEFAULT, [64]],
]


@pytest.fixture(autouse=True)
def _kernels_without_a_gpu(monkeypatch):
    torch.manual_seed(0)
    teach_interpreter_bfloat16(monkeypatch)
    if torch.cuda.is_available():
        return

    # torch's CPU kernel has the same formula and scales. Only its values come one to a word, not two to a byte.
    def convert(pairs, inner_tiles):
        assert pairs.dtype == torch.uint8 and pairs.is_contiguous() and pairs.shape[1] % (8 * inner_tiles) == 0
        values = torch.stack([pairs >> 4, pairs & 15], dim=2).flatten(1)
        return torch._convert_weight_to_int4pack_for_cpu(values.int(), inner_tiles)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", torch._weight_int4pack_mm_for_cpu)


@pytest.fixture
def calls(monkeypatch):
    """The names of the candidates that have run. Each one's first argument is its name, for `timing_gpu`."""
    names = []

    def run(name, matmul, x):
        names.append(name)
        return matmul(x)

    for name, candidate in list(CANDIDATES.items()):
        named = candidate._replace(bind=lambda matrix, name=name, bind=candidate.bind: partial(run, name, bind(matrix)))
        monkeypatch.setitem(CANDIDATES, name, named)
    return names


def timing_gpu(seconds):
    """`seconds` has some candidates' times by batch size. All else takes 1."""
    gpu = any_gpu()
    gpu.time = lambda call: seconds.get(call.args[0], {}).get(len(call.args[-1]), 1.0)
    return gpu


def choose(gpu, name, tokens, count=1, rounds_activations=False):
    """For that many matrices, beside one that is never multiplied. It gives the last."""
    weight = random_quantized(name, 48, 256)
    embedding, *matrices = [PackedMatrix([weight], gpu) for _ in range(1 + count)]
    if rounds_activations:
        use_scaled_mm(matrices, gpu, ALONE)
    for matrix in matrices:
        matrix.matmul(inputs(gpu, tokens))
    choose_by_timing([embedding, *matrices], torch.bfloat16, WorkerSettings(), gpu, ALONE)
    assert not embedding.chosen
    return matrices[-1]


def inputs(gpu, tokens, width=256):
    return torch.randn(tokens, width, dtype=torch.bfloat16, device=gpu.device)


def chosen_names(matrix):
    return [matmul.args[0] for matmul in matrix.chosen.values()]


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        *((kernel, "q4_k") for kernel in (MANY, WIDE, "widen_for_cublas")),
        *((INT4PACK, name) for name in ("q4_0", "q4_k", "gptq")),
        ("torch_int8pack_mm", "per_channel"),
        ("triton_128_tokens", "fp8_blocks"),
    ],
)
def test_a_candidate_multiplies_as_the_floats_do(kernel, name):
    gpu = any_gpu()
    weight = random_quantized(name, 139, 384)
    matrix = PackedMatrix([weight], gpu)
    candidate = CANDIDATES[kernel]
    assert candidate.suits(matrix.kind, torch.bfloat16)
    x = inputs(gpu, candidate.tokens[2], 384)
    matrix.chosen = {len(x): candidate.bind(matrix)}
    assert_close(matrix.matmul(x), x.float().cpu() @ weight.floats().T, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["q2_k", "q4_0", "q5_k", "q6_k", "q8_0", "gptq"])
def test_widening_in_16_bits_gives_each_weight_within_rounding(name, dtype):
    """A scale, a bias and their result are each rounded once. The rows' sizes span what checkpoints have."""
    gpu = any_gpu()
    weight = random_quantized(name, 16, 128)
    sizes = torch.logspace(-2, 4, 16)[:, None]
    offsets = None if weight.offsets is None else weight.offsets * sizes
    weight = replace(weight, scales=weight.scales * sizes, offsets=offsets)
    matrix = PackedMatrix([weight], gpu)
    matrix.chosen = {128: CANDIDATES["triton_16_bits"].bind(matrix)}
    found = matrix.matmul(torch.eye(128, dtype=dtype, device=gpu.device)).T.float().cpu()
    expected = weight.floats()
    assert ((found - expected).abs().amax(1) <= 3 * torch.finfo(dtype).eps * expected.abs().amax(1)).all()
    assert ((found - expected).norm(dim=1) <= 1.5 * torch.finfo(dtype).eps * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("kernel", "name"), [(INT4PACK, "q4_k"), ("torch_int8pack_mm", "per_channel")])
def test_a_second_copy_takes_the_bytes_that_are_counted_for_it(kernel, name):
    matrix = PackedMatrix([random_quantized(name, 139, 384)], any_gpu())
    held = [cell.cell_contents for cell in CANDIDATES[kernel].bind(matrix).__closure__]
    found = sum(each.untyped_storage().nbytes() for each in held if torch.is_tensor(each))
    assert found == CANDIDATES[kernel].copy_bytes(matrix.kind)


def test_each_batch_size_gets_its_fastest_kernel_unless_it_gains_little(calls):
    gpu = timing_gpu({INT4PACK: {1: 0.3, 16: 0.8}, MANY: {1: 0.5, 16: 0.5, 32: 0.97}, "widen_for_cublas": {40: 0.9}})
    matrix = choose(gpu, "q4_0", 40, count=2)
    calls.clear()
    for tokens in (1, 9, 16, 17, 33):
        matrix.matmul(inputs(gpu, tokens))
    assert calls == [INT4PACK, MANY, MANY, DEFAULT, "widen_for_cublas"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda out: out * 1.05, "differs"),
        (lambda out: out * torch.nan, "differs"),
        (lambda out: out.view(1, 48), "invalid for input"),
    ],
    ids=["wrong", "nan", "only a batch of one"],
)
def test_a_fast_kernel_that_fails_is_passed_over(calls, monkeypatch, fault, cause):
    multiply = torch._weight_int4pack_mm
    monkeypatch.setattr(torch, "_weight_int4pack_mm", lambda *arguments: fault(multiply(*arguments)))
    with capture_logs() as logs:
        matrix = choose(timing_gpu({INT4PACK: {1: 0.1, 2: 0.1}}), "q4_0", 2)
    assert chosen_names(matrix) == [DEFAULT, DEFAULT]
    (warning,) = (line for line in logs if line["event"] == "kernel_passed_over")
    assert warning["kernel"] == INT4PACK and cause in warning["cause"]


@pytest.mark.parametrize(("count", "expected"), [(2, INT4PACK), (3, MANY)])
def test_second_copies_take_only_their_share_of_the_memory(calls, monkeypatch, count, expected):
    one_copy = 48 * (256 // 2 + 256 // 32 * 4)
    monkeypatch.setattr(kernel_choice, "room", lambda *_: 4 * 2 * one_copy)
    assert chosen_names(choose(timing_gpu({INT4PACK: {1: 0.1}, MANY: {1: 0.5}}), "q4_0", 1, count)) == [expected]


@pytest.mark.parametrize("rounds_activations", [False, True])
def test_activations_are_rounded_only_if_that_was_asked_for(calls, rounds_activations):
    gpu = timing_gpu({SCALED_MM: {2: 0.5}})
    matrix = choose(gpu, "fp8_rows", 2, rounds_activations=rounds_activations)
    assert chosen_names(matrix) == [DEFAULT, SCALED_MM if rounds_activations and gpu.has_fp8_matmul else DEFAULT]


def test_ranks_choose_alike_by_the_slowest_though_their_shards_differ(calls, tmp_path):
    def open_one(settings, checkpoint, **rest):
        gpu = timing_gpu({MANY: {1: 0.5, 2: 2.0 if checkpoint.shard.rank else 0.5}})
        return CudaDevice(settings, checkpoint, gpu, **rest)

    write_checkpoint(tmp_path, intermediate_size=160, num_hidden_layers=1, tie_word_embeddings=False)
    options = {"dtype": "float16", "quantization": "int8", "max_num_seqs": 1, "max_num_batched_tokens": 2}
    two = Ranks(tmp_path, 2, open_one=open_one, device="cuda", num_kv_blocks=9, cuda_kernels="timed", **options)
    # A rank's matrices are the embedding, the head, the gate with the up, the down, QKV and the output.
    assert [device.ops.packed_matrices[3].kind.inputs for device in two.devices] == [64, 96]
    assert [chosen_names(device.ops.packed_matrices[4]) for device in two.devices] == [[MANY, DEFAULT]] * 2
    batch = lone_row([3, 250])
    one = cuda(tmp_path, **options)
    torch.testing.assert_close(two.forward(batch), one.forward(batch), atol=0.03, rtol=0)
    assert two.devices[0].view_cache().kernels != one.view_cache().kernels


def test_the_benchmark_adds_up_the_layers_matrices():
    gpu = any_gpu()
    gpu.time = lambda call: 1e-3
    config = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    lines = list(table(gpu, config | {"num_hidden_layers": 3}, ["bfloat16", "int4"], [1, 130]))
    assert {"| bfloat16 | cublas | 12 | 12 |", f"| int4 | {MANY} | 12 |  |"} < set(lines)


def test_the_benchmark_fails_once_its_table_is_whole_if_a_kernel_is_wrong(monkeypatch):
    gpu = any_gpu()
    gpu.time = lambda call: 1e-3
    wrong = CANDIDATES[DEFAULT]._replace(bind=lambda matrix: lambda x: -matrix.multiply_by_default(x))
    monkeypatch.setitem(CANDIDATES, MANY, wrong)
    monkeypatch.setattr(gpu_matmuls, "layer_shapes", lambda config: [(16, 32)])
    lines = []
    with pytest.raises(SystemExit, match=f"failed: {MANY} for int4$"):
        lines.extend(table(gpu, {"num_hidden_layers": 1}, ["int4", "bfloat16"], [1]))
    assert lines[-1] == "| bfloat16 | cublas | 1 |"


def test_the_kernels_compile_and_fit_in_shared_memory():
    for (capability, *_), kernels in zip(TARGETS, compile_kernels(TARGETS), strict=True):
        assert kernels
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_BYTES[capability] and not kernel["drops_carried_value"], kernel
            assert kernel["tensor_cores"] == kernel["name"].startswith("multiply") and kernel["spilled"] <= 64, kernel


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_timing_leaves_out_launches_and_grows_with_the_work():
    gpu = any_gpu()
    tiny, small, large = (gpu.time(torch.ones(size, device=gpu.device).neg_) for size in (1, 1 << 25, 1 << 27))
    assert tiny < 1e-5 and 3 < large / small < 5
