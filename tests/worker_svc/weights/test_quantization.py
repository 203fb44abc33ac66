"""Quantized safetensors, rounding while loading, and the portable path that the kernels are held to."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from safetensors import safe_open
from safetensors.torch import save_file

from steeple.common.settings import StartupError
from tests.support.checkpoints import assert_near, attention_spec, ids, opened, write_checkpoint
from tests.support.engine import Engine, load
from tests.support.gpu import cuda
from tests.support.quantized_checkpoints import (
    change_config,
    change_tensors,
    write_awq,
    write_compressed,
    write_gptq,
)
from worker_svc.devices.cuda.memory import weight_bytes
from worker_svc.devices.torch_ops import TorchOps
from worker_svc.weights.matrix import Quantized, as_floats
from worker_svc.weights.rounding import round_matrix
from worker_svc.weights.safetensors.files import list_tensors
from worker_svc.weights.safetensors.schemes import combine, read_scheme
from worker_svc.weights.stored import ALL

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    return write_checkpoint(folder, "llama-tied-biased", torch.float32, hidden_size=128, intermediate_size=256)


def compressed(**groups):
    return lambda source, folder: write_compressed(source, folder, groups)


def custom(**weights):
    return compressed(group_0=QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights)))


def gptq(**options):
    return lambda source, folder: write_gptq(source, folder, **options)


def with_act_order(source, folder):
    """As earlier versions of compressed-tensors wrote it: the same values and scales, and each input's group."""
    decoded = custom(num_bits=4, strategy="group", group_size=32)(source, folder)
    groups = torch.randperm(256) // 32

    def edit(tensors):
        scales = tensors[f"{DOWN}.weight_scale"]
        steps = (decoded[f"{DOWN}.weight"] / scales.repeat_interleave(32, 1)).round()
        tensors[f"{DOWN}.weight_g_idx"], decoded[f"{DOWN}.weight"] = groups.int(), steps * scales[:, groups]

    change_tensors(folder, edit)
    return decoded


# The writer, and whether integer kernels can take its matrices.
CHECKPOINTS = {
    **{name: (compressed(**{name: ["Linear"]}), True) for name in ("W8A8", "W8A16", "W4A16", "W4A16_ASYM")},
    **{name: (compressed(**{name: ["Linear"]}), False) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
    "mixed": (compressed(W4A16=["re:.*[qv]_proj"], W8A16=["re:.*k_proj"], W8A8=["re:.*down_proj"]), True),
    "asymmetric tensor": (custom(num_bits=8, strategy="tensor", symmetric=False), True),
    "groups of 8": (custom(num_bits=4, strategy="group", group_size=8), False),
    "compressed act-order": (with_act_order, True),
    "gptq": (gptq(), True),
    "gptq act-order": (gptq(desc_act=True, sym=False), True),
    "gptq short last group": (gptq(group_size=96, desc_act=True), True),
    "gptq 8 bits v2": (gptq(bits=8, group_size=-1, sym=False, checkpoint_format="gptq_v2"), True),
    "gptq 2 bits": (gptq(bits=2, group_size=16), True),
    "awq": (write_awq, True),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_weights_equal_the_formats_own_decoding_and_serve(name, source, tmp_path):
    write, has_integers = CHECKPOINTS[name]
    decoded = write(source, tmp_path / "model")
    tensors = opened(tmp_path / "model").reader(None).tensors
    assert len(decoded) >= 8
    for key, expected in decoded.items():
        slabs = [tensors[key].read(slice(first, first + 64)) for first in range(0, len(expected), 64)]
        assert all(isinstance(slab, Quantized) == has_integers for slab in slabs)
        assert len({id(getattr(slab, "order", None)) for slab in slabs}) == 1
        torch.testing.assert_close(torch.cat([as_floats(slab) for slab in slabs]), expected, atol=2e-7, rtol=0)

    change_tensors(shutil.copytree(source, tmp_path / "floats"), lambda tensors: tensors.update(decoded))
    floats = load(tmp_path / "floats")
    for kernels in ("auto", "portable"):
        assert_near(load(tmp_path / "model", cpu_kernels=kernels), floats)


PACKED = Path(__file__).parents[2] / "fixtures/packed"


@pytest.mark.parametrize(
    "tool", ["autoawq", "auto-round", *(f"{tool}-{bits}" for tool in ("auto-gptq", "gptqmodel") for bits in (2, 4, 8))]
)
def test_a_layer_that_the_formats_own_tool_packed_is_read_exactly(tool):
    path = PACKED / f"{tool}.safetensors"
    with safe_open(path, "pt") as file:
        scheme = read_scheme(json.loads(file.metadata()["quantization_config"]))
    tensors = combine(scheme, list_tensors([path]), {})
    assert torch.equal(as_floats(tensors["layer.weight"].read(ALL)), tensors["expected"].read(ALL))


@pytest.mark.parametrize(
    ("writers", "word"),
    [
        (None, 0x6666666F),
        (["gptqmodel:7.8.0"], 0x6666666F),
        (["gptqmodel:10.0.0"], 0x6666666F),
        (["optimum:1.24.0", "gptqmodel:2.2.0"], 0x6666665F),
        ("gptqmodel:0.9.9", 0x6666665F),
    ],
)
def test_a_gptq_zero_of_0_leaves_its_neighbours_alone(writers, word, tmp_path):
    """The words for GPTQModel after 7.7 follow its source; no such release was there to pack them."""
    layer = {
        "qweight": torch.zeros(4, 8, dtype=torch.int32),
        "qzeros": torch.tensor([[word]], dtype=torch.int32),
        "scales": torch.ones(1, 8),
    }
    save_file({f"layer.{part}": tensor for part, tensor in layer.items()}, tmp_path / "layer")
    scheme = read_scheme({"quant_method": "gptq", "bits": 4, "meta": {"quantizer": writers}})
    weight = combine(scheme, list_tensors([tmp_path / "layer"]), {})["layer.weight"].read(ALL)
    assert (-as_floats(weight)[:, 0]).tolist() == [0, 7, 7, 7, 7, 7, 7, 7]


def test_a_gptq_bias_that_the_model_lacks_must_be_zero(tmp_path):
    write_gptq(write_checkpoint(tmp_path / "floats", "qwen3", intermediate_size=96), tmp_path / "model")
    assert opened(tmp_path / "model").quantization == "GPTQ"
    change_tensors(tmp_path / "model", lambda tensors: tensors[f"{DOWN}.bias"].fill_(1))
    with pytest.raises(StartupError, match=r"down_proj\.bias, which would be ignored"):
        opened(tmp_path / "model")


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    for name in ("W4A16", "gptq act-order", "awq"):
        CHECKPOINTS[name][0](source, folder / name)
    return folder


def weights_of(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "method bitsandbytes is not supported"),
        ("awq", {"version": "GEMV"}, "AWQ quantization with version gemv"),
        ("awq", {"group_size": 64}, r"scales has the shape \[8, 128\], but quantization_config calls for \[4, 128\]"),
        ("awq", {"quant_method": "gptq"}, "scales has the shape"),
        ("gptq act-order", {"bits": 3}, "GPTQ quantization with bits 3"),
        ("gptq act-order", {"bits": 8}, "has the shape"),
        ("gptq act-order", {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ("gptq act-order", {"group_size": 0}, "group_size"),
        ("gptq act-order", lambda tensors: tensors.pop(f"{DOWN}.g_idx"), r"lacks .*down_proj\.g_idx"),
        ("gptq act-order", lambda tensors: tensors[f"{DOWN}.g_idx"].add_(1), "names a group outside the 8"),
        ("gptq act-order", lambda tensors: tensors[f"{DOWN}.scales"][0].fill_(torch.inf), "is damaged"),
        ("W4A16", {"format": "nvfp4-pack-quantized"}, "format nvfp4-pack-quantized"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("W4A16", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("W4A16", {"config_groups": ["Linear"]}, "quantization_config in config.json is invalid"),
        ("W4A16", weights_of(num_bits=4, type="float"), "type float with 4 bits"),
        ("W4A16", weights_of(num_bits=4, strategy="tensor_group"), "strategy tensor_group"),
        ("W4A16", weights_of(num_bits=8, group_size=128), "weight_packed has the shape"),
        ("W4A16", weights_of(num_bits=4, group_size=128, symmetric=False), "lacks .*weight_zero_point"),
        ("W4A16", weights_of(num_bits=4, group_size=128, actorder="group"), "lacks .*weight_g_idx"),
        ("W4A16", lambda tensors: tensors.pop(f"{DOWN}.weight_scale"), r"lacks .*down_proj\.weight"),
    ],
)
def test_an_unsupported_or_inconsistent_scheme_is_refused_by_name(written, name, change, named, tmp_path):
    folder = shutil.copytree(written / name, tmp_path / "model")
    change_tensors(folder, change) if callable(change) else change_config(folder, **change)
    with pytest.raises(StartupError, match=named):
        load(folder)


def test_options_that_do_not_apply_are_refused(source, written):
    for folder, options, message in [
        (written / "awq", {"quantization": "int4"}, "--quantization is for floats, and this model is quantized: AWQ"),
        (written / "awq", {"load_format": "dummy"}, "cannot make AWQ weights"),
        (written / "W4A16", {"device": "spyre-eager"}, r"not run quantized weights \(compressed-tensors int4\)"),
        (source, {"device": "spyre-eager", "quantization": "int8"}, r"quantized weights \(--quantization int8\)"),
        (source, {"device": "spyre-eager", "kv_cache_dtype": "float16"}, "--kv-cache-dtype float16 is not possible"),
    ]:
        with pytest.raises(StartupError, match=message):
            load(folder, **options)


def weight_and_llama_cpps_rounding(kind):
    torch.manual_seed(0)
    weight = (torch.randn(140, 2048) * torch.rand(140, 1) * 0.1).bfloat16().float()
    weight[0, :32], weight[1, :32] = 0, weight[1, :32].abs()
    return weight, torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def test_int8_gives_the_weights_of_q8_0():
    weight, theirs = weight_and_llama_cpps_rounding(gguf.GGMLQuantizationType.Q8_0)
    assert torch.equal(round_matrix(weight, 8).floats(), theirs)


def test_int4_rounds_exactly_as_q4_0_and_its_head_more_finely():
    weight, theirs = weight_and_llama_cpps_rounding(gguf.GGMLQuantizationType.Q4_0)
    assert torch.equal(round_matrix(weight, 4).floats(), theirs)
    head = round_matrix(weight, 6)
    assert head.values.max() < 64 and head.group_size == 32 and head.offsets is None
    assert (head.floats() - weight).square().sum() < (theirs - weight).square().sum() / 16
    # No sum depends on its order, which differs between processors. The ties for a group's largest value do.
    weight = weight * (1 + torch.rand(weight.shape, generator=torch.Generator().manual_seed(0)) / 100)
    forwards, backwards = round_matrix(weight, 6), round_matrix(weight.flip(1), 6)
    assert torch.equal(backwards.values.flip(1), forwards.values) and torch.equal(
        backwards.scales.flip(1), forwards.scales
    )


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_quantization_rounds_every_matrix_that_has_whole_groups(tiny, load_format):
    tensors = opened(tiny, quantization="int4", load_format=load_format).reader(None).tensors
    names = "lm_head", "model.embed_tokens", "model.layers.0.mlp.up_proj", DOWN, "model.norm"
    weights = [tensors[f"{name}.weight"].read(slice(0, 64)) for name in names]
    assert [getattr(weight, "bits", None) for weight in weights] == [6, 4, 4, None, None]
    assert_near(load(tiny, quantization="int8", load_format=load_format), load(tiny, load_format=load_format))


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_the_cache_has_the_type_asked_for_and_it_is_in_the_fingerprint(tiny, kernels):
    variants = [{}, {"kv_cache_dtype": "float16"}, {"kv_cache_dtype": "bfloat16"}, {"quantization": "int8"}]
    variants += [
        {"quantization": "int4"},
        {"quantization": "int8", "kv_cache_dtype": "float32"},
        {"kv_cache_dtype": "int8"},
    ]
    devices = [load(tiny, cpu_kernels=kernels, **options) for options in variants]
    assert [device.cache.keys[0].itemsize for device in devices] == [4, 2, 2, 2, 2, 4, 1]
    pairs = zip(devices, variants, strict=True)
    assert len({device.precision.fingerprint(opened(tiny, **o).fingerprint) for device, o in pairs}) == len(variants)
    for device in (*devices[1:3], devices[-1]):
        assert_near(device, devices[0])


def test_the_portable_product_sums_rounded_activations_in_the_matrixs_order():
    torch.manual_seed(0)
    order, x = torch.randperm(64), torch.randn(3, 64)
    x[0, order[:32]] = 0
    x[1, order[:4]] = torch.tensor([254.0, 1.0, 3.0, -5.0])  # Steps of 2, so these lie halfway.
    weight = Quantized(torch.randint(16, (5, 64), dtype=torch.uint8), 4, 8, torch.rand(5, 4), torch.rand(5, 4), order)
    floats, bias = torch.randn(2, 64), torch.randn(7)

    rounded = torch.zeros(3, 64)
    for token in range(3):
        for group in order.split(32):
            if largest := x[token, group].abs().max().item():
                steps = [round(value * 127 / largest) for value in x[token, group].tolist()]
                rounded[token, group] = torch.tensor(steps) * (largest / 127)
    assert rounded[1, order[:4]].tolist() == [254, 0, 4, -4]
    ops = TorchOps(attention_spec())
    expected = torch.cat([rounded @ weight.floats().T, x @ floats.T], dim=1) + bias
    torch.testing.assert_close(ops.linear(x, ops.matrix(iter([weight, floats]), bias)), expected, atol=1e-3, rtol=0)


def test_cuda_counts_packed_weights_as_packed(source, written):
    # Each packed row is padded to 256 inputs, and has a factor of 4 bytes.
    rows, table = 2 * (384 + 2 * 256 + 128), 277
    assert weight_bytes(opened(source, quantization="int4"), torch.float16) == rows * (8 * 18 + 4) + table * (
        8 * 34 + 4
    )
    assert weight_bytes(opened(written / "awq"), torch.float16) == rows * (8 * 20 + 4) + table * 128 * 2


@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_tuned_logits_are_the_same_to_the_bit_alone_batched_chunked_and_after_a_hit(source, quantization):
    pytest.importorskip("numba")
    results = []
    for chunk, others in [(512, []), (7, [ids(3)]), (129, [ids(40), ids(90), ids(1)])]:
        engine = Engine(load(source, quantization=quantization, cpu_kernels="tuned", max_num_batched_tokens=chunk))
        for cached in (0, 192):
            request = engine.generate([*others, ids(200)], 4)[-1]
            assert request.timeline.num_cached_tokens == cached
            results.append(engine.logits(request))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.triton
def test_cuda_serves_quantized_weights_but_no_other_cache(written):
    pytest.importorskip("triton")
    folder = written / "gptq act-order"
    assert_near(cuda(folder, dtype="float16", kv_cache_dtype="float16"), load(folder), num_tokens=4)
    with pytest.raises(StartupError, match="--kv-cache-dtype float32 is not possible on cuda"):
        cuda(folder, kv_cache_dtype="float32")
