"""Experts in every quantized format and layout, with MXFP4 and FP8 against transformers' own dequantizers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from steeple.common.settings import StartupError
from tests.support.checkpoints import assert_near, opened, write_checkpoint
from tests.support.engine import load
from tests.support.quantized_checkpoints import change_config, change_tensors, write_awq, write_compressed, write_gptq
from worker_svc.weights.matrix import as_floats
from worker_svc.weights.stored import ALL

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    for family in ("qwen3-moe", "granite-moe", "gpt-oss"):
        write_checkpoint(folder / family, family, torch.float32)
    write_mxfp4(folder / "gpt-oss", folder / "mxfp4")
    write_fp8(folder / "qwen3-moe", folder / "fp8")
    return folder


def rewrite(source, folder, chosen, encode, config):
    """`encode` gives a weight's parts by their names' endings, and what they stand for."""
    decoded = {}

    def edit(tensors):
        for name in [name for name, tensor in tensors.items() if chosen(name, tensor)]:
            parts, decoded[name] = encode(tensors.pop(name))
            tensors |= {name + ending: part for ending, part in parts.items()}

    torch.manual_seed(0)
    change_tensors(shutil.copytree(source, folder), edit)
    change_config(folder, **config)
    return decoded


def write_mxfp4(source, folder):
    def encode(stack):
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    return rewrite(source, folder, lambda name, tensor: tensor.dim() == 3, encode, {"quant_method": "mxfp4"})


def write_fp8(source, folder, block=(16, 32), ending="_scale_inv", config=None):
    """A `block` of None stands for a whole matrix, and a width of None for a whole row."""

    def encode(weight):
        *experts, outputs, inputs = weight.shape
        height, width = block or (outputs, inputs)
        scales = (1 + torch.rand(*experts, outputs // height, inputs // (width or inputs))) / 100
        values = (weight * 64).to(torch.float8_e4m3fn)
        decoded = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
        return {"": values, ending: scales if block else scales.view(experts)}, decoded

    def chosen(name, tensor):
        is_small = name.endswith(
            ("gate.weight", "layer.weight", "conv1d.weight", "_a.weight", "_b.weight", "_ba.weight")
        )
        return "layers" in name and tensor.dim() > 1 and not is_small and not name.endswith(("router.weight", "_bias"))

    return rewrite(source, folder, chosen, encode, config or {"quant_method": "fp8", "weight_block_size": block})


def save_as_in_memory(source, folder):
    """Under the names that transformers has for a loaded model, whose experts are stacked."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    model.save_pretrained(shutil.copytree(source, folder), save_original_format=False)
    return folder


def stacked_fp8(source, folder):
    return write_fp8(save_as_in_memory(source, source.with_name("stacked")), folder)


def fp8_by_rows(source, folder):
    """As IBM's FP8 checkpoints have their experts."""
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return write_fp8(source, folder, (1, None), "_scale", config | {"config_groups": {"0": {"weights": weights}}})


def assert_same_weights(ours, theirs):
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in ours.tensors.items():
        torch.testing.assert_close(as_floats(tensor.read(ALL)), theirs.tensors[name].read(ALL), atol=2e-7, rtol=0)


# The family, the writer, and the format and bits of an expert's matrix.
CHECKPOINTS = {
    "mxfp4": ("gpt-oss", write_mxfp4, ("MXFP4", 4)),
    "gptq act-order": ("qwen3-moe", lambda *paths: write_gptq(*paths, 4, 16, desc_act=True, sym=False), ("GPTQ", 4)),
    "awq": ("qwen3-moe", write_awq, ("AWQ", 4)),
    "fp8 blocks": ("qwen3-moe", write_fp8, ("FP8", None)),
    "fp8 tensors": ("qwen3-moe", lambda *paths: write_fp8(*paths, None, "_scale"), ("FP8", None)),
    "fp8 stacked blocks": ("qwen3-moe", stacked_fp8, ("FP8", None)),
    "fp8 stacked tensors": ("granite-moe", lambda *paths: write_fp8(*paths, None), ("FP8", None)),
    "fp8 stacked rows": ("granite-moe", fp8_by_rows, ("FP8", None)),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_experts_equal_the_formats_own_decoding_and_serve(name, sources, tmp_path):
    family, write, kind = CHECKPOINTS[name]
    decoded = write(sources / family, tmp_path / "model")
    floats = shutil.copytree(sources / ("stacked" if write is stacked_fp8 else family), tmp_path / "floats")
    change_tensors(floats, lambda tensors: tensors.update(decoded))
    checkpoint = opened(tmp_path / "model")
    assert {(tensor.format, tensor.bits) for key, tensor in checkpoint.tensors.items() if is_expert(key)} == {kind}
    assert_same_weights(checkpoint, opened(floats))
    assert_near(load(tmp_path / "model", cpu_kernels="portable"), load(floats, cpu_kernels="portable"), num_tokens=4)


def is_expert(name):
    return ".experts." in name and name.endswith(".weight")


def test_experts_that_the_compressed_tensors_library_packed(sources, tmp_path):
    """It packs only linear layers, so each matrix is packed as a dense model's, and then becomes every expert's."""
    dense = write_checkpoint(tmp_path / "dense", "qwen3", intermediate_size=32, tie_word_embeddings=False)
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": False}}}
    decoded = write_compressed(dense, tmp_path / "model", groups)

    def to_experts(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            part = tensors.pop(name)
            tensors |= {name.replace("mlp.", f"mlp.experts.{expert}."): part for expert in range(6)}
        routers = load_file(sources / "qwen3-moe/model.safetensors")
        tensors |= {name: router for name, router in routers.items() if "mlp.gate." in name}

    change_tensors(tmp_path / "model", to_experts)
    scheme = json.loads((tmp_path / "model/config.json").read_text())["quantization_config"]
    shutil.copy(sources / "qwen3-moe/config.json", tmp_path / "model")
    change_config(tmp_path / "model", **scheme)
    (*_, last), _ = opened(tmp_path / "model").reader(None).stack("model.layers.1.mlp.experts.{}.down_proj", 6)
    torch.testing.assert_close(last.floats(), decoded["model.layers.1.mlp.down_proj.weight"], atol=2e-7, rtol=0)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3-moe", "granite-4-moe", "granite-moe-swa", "gpt-oss", "gemma-4-moe"]
)
def test_stacked_and_separate_experts_are_the_same_weights(family, tmp_path):
    usual = opened(write_checkpoint(tmp_path / "usual", family))
    stacked = save_as_in_memory(tmp_path / "usual", tmp_path / "stacked")
    assert any(tensor.dim() == 3 for tensor in load_file(stacked / "model.safetensors").values())
    assert_same_weights(opened(stacked), usual)

    def separate(tensors):
        tensors.clear()
        tensors |= {name: tensor.read(ALL) for name, tensor in usual.tensors.items()}

    change_tensors(stacked, separate)
    assert_same_weights(opened(stacked), usual)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_mxfp4_experts_stay_packed_while_the_rest_may_be_rounded(sources, load_format):
    for rounding, bits in [(None, None), ("int8", 8)]:
        checkpoint = opened(sources / "mxfp4", load_format=load_format, quantization=rounding)
        reader = checkpoint.reader(None)
        first, second, *_ = reader.stack("model.layers.1.mlp.experts.{}.up_proj", 5)[0]
        assert first.levels and first.bits == 4 and not torch.equal(first.values, second.values)
        assert reader.tensors["lm_head.weight"].bits == bits
        assert reader.tensors["model.layers.1.mlp.router.weight"].bits is None


def test_a_config_without_a_dtype_does_not_widen_the_weights(tmp_path):
    path = write_checkpoint(tmp_path, "gpt-oss", torch.float16) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": None}))
    assert opened(tmp_path).dtype("auto") == torch.float16
    change_config(tmp_path, quant_method="mxfp4")
    assert opened(tmp_path, load_format="dummy").dtype("auto") == torch.bfloat16


def without_scales(tensors):
    del tensors["model.layers.1.mlp.experts.2.down_proj.weight_scale_inv"]


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("mxfp4", lambda tensors: tensors[f"{DOWN}_scales"][3, 0].fill_(255), r"experts\.3\.down_proj.* is damaged"),
        ("mxfp4", lambda tensors: tensors.pop(f"{DOWN}_scales"), r"lacks .*down_proj\.weight_scales"),
        ("mxfp4", lambda tensors: tensors.update({f"{DOWN}_scales": torch.ones(5, 64, 1)}), "is of type F32"),
        ("fp8", {"weight_block_size": [32, 32]}, r"weight_scale_inv has the shape \[4, 1\]"),
        ("fp8", {"weight_block_size": [0, 32]}, "weight_block_size of two positive sizes"),
        ("fp8", without_scales, r"lacks the scales of .*experts\.2\.down_proj"),
    ],
)
def test_an_inconsistent_checkpoint_is_refused_by_name(sources, name, change, named, tmp_path):
    folder = shutil.copytree(sources / name, tmp_path / "model")
    change_tensors(folder, change) if callable(change) else change_config(folder, **change)
    with pytest.raises(StartupError, match=named):
        load(folder, cpu_kernels="portable")
