"""A model that is cut into shards computes what it does whole, and no batch changes a bit of that."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("numba")

from steeple.common.settings import StartupError
from tests.support.adapters import read_adapter, write_adapter
from tests.support.checkpoints import ALL_FAMILIES, ids, opened, write_checkpoint
from tests.support.engine import Engine, load, load_vision
from tests.support.gguf_files import write_gguf
from tests.support.image_models import chat, picture
from tests.support.image_prompts import ImagePrompt
from tests.support.quantized import FORMATS, random_quantized
from tests.support.quantized_checkpoints import write_gptq
from tests.support.ranks import Ranks
from worker_svc.devices.cuda.memory import Memory
from worker_svc.devices.pool import NO_IMAGES
from worker_svc.devices.timing import lone_row
from worker_svc.models.sharding import check_divides, own_columns
from worker_svc.models.spec import Mlp, Shard
from worker_svc.weights.matrix import take_columns

# The first passes the families' window.
PROMPTS = [ids(100), ids(7)]
NUM_TOKENS = 3
# Each head has a whole group of 32, and the MLPs do not divide evenly.
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 32 * 7}


def serve(device, prompts=PROMPTS, adapters=(), vision=None, **limits):
    engine = Engine(device, limits, vision=vision, adapters=adapters, prefix_caching=False)
    return torch.cat([engine.logits(each) for each in engine.generate(prompts, NUM_TOKENS, adapters=adapters)])


def prompt_logits(device, num_tokens=20):
    return device.forward(replace(lone_row(ids(num_tokens)), wants_logits=np.ones(num_tokens, bool))).cpu()


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_2_and_4_ranks_match_one_and_have_the_same_bits_in_any_batch(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    expected = serve(load(folder, cpu_kernels="tuned", max_model_len=512))
    for size in 2, 4:
        ranks = Ranks(folder, size, cpu_kernels="tuned")
        together = serve(ranks)
        torch.testing.assert_close(together, expected, atol=1e-4, rtol=0)
        alone_in_chunks = serve(ranks, max_num_seqs=1, max_num_batched_tokens=60)
        assert torch.equal(alone_in_chunks, together)


@pytest.mark.parametrize("family", ["llama-tied-biased", "olmo-2", "gemma-4-small", "gemma-4-moe", "granite-4-h-moe"])
def test_the_portable_path_matches_too(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    expected = prompt_logits(load(folder, cpu_kernels="portable"))
    torch.testing.assert_close(prompt_logits(Ranks(folder, 4, cpu_kernels="portable")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "size"), [("qwen3.5-moe", 2), ("qwen3.5", 4), ("granite-4-h", 4), ("phi-3", 2)])
def test_gguf_files_are_cut_by_their_own_order_of_heads(tmp_path, family, size):
    more = {"linear_num_value_heads": 8} if family.startswith("qwen") else {}
    file = write_gguf(write_checkpoint(tmp_path, family, **more), tmp_path / "model.gguf")
    torch.testing.assert_close(prompt_logits(Ranks(file, size)), prompt_logits(load(file)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "phi-3", "gemma-4-small", "gemma-4-moe", "qwen3.5", "granite-4-h"])
def test_adapters_are_cut_as_their_matrices_are(tmp_path, family):
    folder = write_checkpoint(tmp_path / "model", family)
    weights = read_adapter(write_adapter(tmp_path / "lora", folder, rank=5), folder)
    one, four = load(folder, lora_dir=tmp_path, max_model_len=512), Ranks(folder, 4, lora_dir=tmp_path)
    expected, found = (serve(device, adapters=[device.pack_adapter(weights), None]) for device in (one, four))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(found, serve(one), atol=0.01)


def test_every_rank_takes_the_features_of_an_image(tiny_image_model):
    folder = tiny_image_model("qwen3-vl")
    vision = load_vision(folder)
    prompts = [ImagePrompt(folder, chat(picture(90, 30), "What is it?"))]
    one, two = load(folder, vision, max_model_len=512), Ranks(folder, 2, vision)
    expected, found = (serve(device, prompts, vision=vision) for device in (one, two))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def _gptq(folder, **options):
    write_gptq(folder, folder / "gptq", group_size=128, **options)
    return folder / "gptq"


def _k_quants(folder):
    return write_gguf(folder, folder / "model.gguf", lambda name: "Q6_K" if "down" in name else "Q4_K")


@pytest.mark.parametrize(
    ("family", "shape", "write", "options"),
    [
        ("llama", WIDE, lambda folder: folder, {"quantization": "int4"}),
        ("gpt-oss", WIDE, lambda folder: folder, {"quantization": "int8"}),
        ("llama", WIDE | {"intermediate_size": 384}, _gptq, {}),
        ("llama", WIDE | {"intermediate_size": 1024}, _k_quants, {}),
    ],
)
def test_quantized_weights_are_cut_between_groups(tmp_path, family, shape, write, options):
    """Another order of summation can round an activation the other way, which then shows in a token's logits."""
    model = write(write_checkpoint(tmp_path, family, num_hidden_layers=2, **shape))

    def errors(**more):
        expected, found = (prompt_logits(make(model, **options, **more)) for make in (load, partial(Ranks, size=4)))
        return (found - expected).norm(dim=1) / expected.norm(dim=1)

    assert errors(cpu_kernels="portable").min() < 1e-5
    assert errors(cpu_kernels="tuned").max() < 0.1


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"gptq"}))
def test_columns_of_a_quantized_matrix_keep_their_values_and_as_large_groups_as_they_can(name):
    whole = random_quantized(name, 3, 1024, coded=True)
    superblocks, strided = torch.arange(256, 768), torch.cat([torch.arange(32, 128), torch.arange(544, 640)])
    for columns in superblocks, strided:
        assert torch.equal(take_columns(whole, columns).floats(), whole.floats()[:, columns])
    kept = take_columns(whole, superblocks)
    assert kept.group_size == min(whole.group_size, 512)
    assert take_columns(whole, strided).scale_codes is None
    if whole.scale_codes:
        assert torch.equal(kept.scale_codes.floats()[0], kept.scales)


@pytest.mark.parametrize(
    ("width", "size", "widths"),
    [
        (14336, 4, [3584] * 4),
        (12800, 4, [3072, 3328, 3072, 3328]),
        (2880, 4, [704, 736, 704, 736]),
        (768, 8, [96] * 8),
        (98, 4, [24, 25, 24, 25]),
    ],
)
def test_an_mlp_is_divided_nearly_evenly_at_the_ends_of_long_runs(width, size, widths):
    shares = [own_columns(Mlp(width), Shard(rank, size)) for rank in range(size)]
    assert list(map(len, shares)) == widths
    assert [column for share in shares for column in share] == list(range(width))


@pytest.mark.parametrize(
    ("shape", "size", "is_quantized", "reason"),
    [
        ({}, 3, False, "4 heads and 2 KV heads; the sizes that do are 1, 2, 4$"),
        ({"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 96}, 2, False, "are 1, 3, 6, 12$"),
        ({}, 4, True, "the 64 outputs of this model's heads into whole quantization groups; .* are 1, 2$"),
        (WIDE | {"intermediate_size": 96}, 4, True, "MLPs of width 96 into whole quantization groups; .* are 1, 2$"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(tmp_path, shape, size, is_quantized, reason):
    spec = opened(write_checkpoint(tmp_path, **shape)).spec
    with pytest.raises(StartupError, match=reason):
        check_divides(spec, size, is_quantized)


def test_act_order_is_refused_by_name(tmp_path):
    model = _gptq(write_checkpoint(tmp_path, hidden_size=256, intermediate_size=256), desc_act=True)
    with pytest.raises(StartupError, match=r"cannot split model.layers.0.mlp.down_proj.weight, since it has act-order"):
        Ranks(model, 2, cpu_kernels="portable")


@pytest.mark.triton
@pytest.mark.parametrize("family", ["olmo-2", "gemma-4-moe"])
def test_cuda_ranks_match_one_take_rank_0s_sampled_token_and_leave_nccl_room(tmp_path, family):
    from tests.support.gpu import any_gpu, cuda
    from worker_svc.devices.cuda.device import CudaDevice

    def open_one(settings, checkpoint, **rest):
        return CudaDevice(settings, checkpoint, any_gpu(), **rest)

    folder = write_checkpoint(tmp_path, family)
    options = {"dtype": "float16", "max_num_seqs": 2, "max_num_batched_tokens": 16, "enforce_eager": True}
    one = cuda(folder, **options)
    two = Ranks(folder, 2, open_one=open_one, device="cuda", num_kv_blocks=9, **options)
    for leader in one, two.devices[0]:
        leader.feed(torch.tensor([200], dtype=torch.int32))
    batch = lone_row([3, 250, 17, ~0])
    torch.testing.assert_close(two.forward(batch), one.forward(batch), atol=0.03, rtol=0)

    no_room_for_nccl = Memory(total=2 << 30, free=2 << 30, held=0)
    one._plan_cache(no_room_for_nccl, None, NO_IMAGES)
    with pytest.raises(StartupError, match=r"this worker has room for 0\.00 GiB"):
        two.devices[0]._plan_cache(no_room_for_nccl, None, NO_IMAGES)
