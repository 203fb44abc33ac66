"""A mixed fleet fails over exactly only if every worker computes the same bits."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("numba")

import numba

from tests.support import bits
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_checkpoint
from tests.support.encoders import write_encoder
from tests.support.image_models import picture, write_image_checkpoint
from worker_svc.devices.cpu.arithmetic import exp2, total, total_of_squares
from worker_svc.models.rope import Rope

# Makes each library that a worker computes with take the host for the first processor with AVX2.
HASWELL = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def test_whole_models_give_the_same_bits_with_avx2_and_from_the_kernel_cache(tmp_path):
    models = tmp_path / "models"
    # Widths that fill no whole vector, both kinds of QK norm, and a scaled RoPE.
    rope = {"rope_type": "default", "rope_theta": 1e4}  # With heads of 48, torch's powers of it follow the processor.
    write_checkpoint(
        models / "qwen3", "qwen3", hidden_size=96, intermediate_size=160, head_dim=48, rope_parameters=rope
    )
    write_checkpoint(models / "olmo", "olmo-2", hidden_size=160, intermediate_size=96)
    write_checkpoint(models / "granite", "granite-3", intermediate_size=96)
    write_checkpoint(models / "yarn", "qwen2.5-yarn", intermediate_size=96)
    write_checkpoint(models / "gpt-oss", "gpt-oss")
    write_checkpoint(models / "gemma", "gemma-4-moe")
    write_checkpoint(models / "qwen3.5", "qwen3.5-moe")
    write_adapter(models / "qwen3.5/lora", models / "qwen3.5", rank=5)
    write_encoder(models / "encoder-bert", "bert")
    write_encoder(models / "encoder-modernbert", "modernbert-biased")
    tower = write_image_checkpoint(models / "tower-qwen", "qwen3-vl", vision={"hidden_size": 96})
    (tower / "picture.png").write_bytes(picture(80, 56))  # More patches than attention takes at a time.
    command = [sys.executable, "-m", bits.__name__, models]
    env = os.environ | HASWELL | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}

    fresh, cached = (subprocess.check_output(command, env=env, cwd=Path(__file__).parents[3], text=True) for _ in "12")

    assert "compiling_kernel" in fresh and "compiling_kernel" not in cached
    assert json.loads(fresh.splitlines()[-1]) == json.loads(cached.splitlines()[-1]) == bits.hashes(models)


@numba.njit
def sums(x):
    return total(x), total_of_squares(x)


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 1000])
def test_a_sum_has_the_documented_order_and_reads_nothing_past_its_end(length):
    x = np.random.default_rng(length).standard_normal(length + 64, np.float32)
    x[length:] = np.nan
    lanes = np.zeros(32, np.float32)
    for index, value in enumerate(x[:length]):
        lanes[index % 32] += value
    while len(lanes) > 1:
        lanes = np.add(*np.split(lanes, 2))

    found, squares = sums(x[:length])

    assert found == lanes[0]
    assert squares == pytest.approx(math.fsum(x[:length].astype(float) ** 2), rel=1e-6)


def test_exp2_is_accurate_over_its_range_and_keeps_a_nan():
    x = np.linspace(-64, 64, 10_001, dtype=np.float32)
    np.testing.assert_allclose([exp2(value) for value in x], 2 ** x.astype(float), rtol=3e-7)
    ends = np.float32([-np.inf, -1e30, -65, 0, 1e30, np.nan])
    np.testing.assert_array_equal([exp2(value) for value in ends], [0, 0, 0, 1, 2.0**64, np.nan])


def test_a_rope_table_is_correctly_rounded_and_so_the_same_on_every_processor():
    rope = Rope({"rope_theta": 130_000}, 64, 512)
    angles = np.outer(np.arange(512, dtype=np.float32), rope.frequencies().numpy())
    expected = [[(math.cos(angle), math.sin(angle)) for angle in row] for row in angles.tolist()]
    assert np.array_equal(rope.table(512).numpy(), np.float32(expected))
