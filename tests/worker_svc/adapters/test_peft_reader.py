"""What of PEFT's format is read, and what is refused by name."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import write_adapter
from tests.support.checkpoints import opened
from worker_svc.adapters import AdapterError, peft_config, tensor_files
from worker_svc.adapters.peft_reader import PeftReader
from worker_svc.adapters.targets import lora_targets

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0."
A, B = (f"{LAYER}self_attn.q_proj.lora_{matrix}.weight" for matrix in "AB")


@pytest.fixture(scope="module")
def reader(tiny):
    return PeftReader(lora_targets(opened(tiny)), max_rank=16)


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("lora"), tiny, rank=4)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "root/lora")


def change(folder, config=None, tensors=None):
    """A tensor of None is left out."""
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | (config or {})))
    merged = load_file(folder / WEIGHTS) | (tensors or {})
    save_file({name: tensor.clone() for name, tensor in merged.items() if tensor is not None}, folder / WEIGHTS)
    return folder


def pair(module):
    return {f"base_model.model.{module}.lora_{matrix}.weight": torch.ones(4, 4) for matrix in "AB"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "lora_only"}, "bias = 'lora_only'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "experts"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"use_next_years_trick": 1}, "use_next_years_trick"),
        ({"r": 8}, "has rank 4, but r and rank_pattern say 8"),
        ({"r": 0}, r"invalid.*\$\.r"),
        ({"lora_alpha": float("nan")}, "not a finite number"),
        ({"layers_to_transform": 0}, r"layers\.1.*leave out"),
        ({"exclude_modules": ["up_proj"]}, "up_proj.*leave out"),
        ({"alpha_pattern": {"(": 1}}, "pattern that cannot be used"),
        ({"alpha_pattern": {r"(.|\w|[^!])*(?<=!)\1": 1}}, "timed out"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 1}}, "repeats too often"),
    ],
)
def test_a_config_is_refused_by_name(reader, folder, config, words, monkeypatch):
    monkeypatch.setattr(peft_config, "MATCH_SECONDS", 0.1)
    with pytest.raises(AdapterError, match=words):
        reader.read(change(folder, config))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (pair("lm_head"), "lm_head is not supported"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(1)}, "embeddings"),
        (pair("model.layers.0.mlp.experts.3.up_proj"), "experts"),
        (pair("model.layers.2.mlp.up_proj"), "another base model"),
        ({f"{LAYER}self_attn.q_proj.lora_magnitude_vector": torch.ones(1)}, "DoRA"),
        ({f"{LAYER}self_attn.q_proj.lora_B.bias": torch.ones(1)}, "a bias"),
        ({"stray": torch.ones(1)}, "unknown tensor stray"),
        ({A: torch.ones(4, 65)}, r"another base model.*\[4, 65\]"),
        ({A: torch.ones(())}, "another base model"),
        ({B: None}, "only one of"),
        ({B: torch.full((64, 4), torch.inf)}, "NaN or infinity"),
        ({B: torch.ones(64, 4, dtype=torch.int8)}, "holds I8"),
    ],
)
def test_a_tensor_is_refused_by_name(reader, folder, tensors, words):
    with pytest.raises(AdapterError, match=words):
        reader.read(change(folder, tensors=tensors))


def test_the_limits_are_named(reader, folder, monkeypatch):
    with pytest.raises(AdapterError, match="rank 4, which is above --max-lora-rank 3"):
        PeftReader(reader.targets, 3).read(folder)
    monkeypatch.setattr(tensor_files, "available_memory", lambda: 1000)
    with pytest.raises(AdapterError, match="MiB of memory"):
        reader.read(folder)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_file_that_is_damaged_or_elsewhere_or_no_file_is_refused(reader, original, folder, name):
    path, whole = folder / name, (folder / name).read_bytes()
    for content in (b"", b"[]", whole[:-1], whole + b"x", b"\xff" * 99, b"[" * (2 << 20)):
        path.write_bytes(content)
        with pytest.raises(AdapterError, match=name):
            reader.read(folder)
    path.unlink()
    with pytest.raises(AdapterError, match=f"cannot read {name}"):
        reader.read(folder)
    os.mkfifo(path)
    with pytest.raises(AdapterError, match="not a regular file"):
        reader.read(folder, folder.parent)
    path.unlink()
    path.symlink_to(original / name)
    with pytest.raises(AdapterError, match="leads outside --lora-dir"):
        reader.read(folder, folder.parent)
    path.unlink()
    path.symlink_to(shutil.copy(original / name, folder.parent))  # As in the hub's cache.
    assert reader.read(folder, folder.parent).fingerprint == reader.read(original).fingerprint


def test_the_fingerprint_follows_the_weights_and_their_scales_alone(reader, original, folder):
    expected = reader.read(original).fingerprint
    old = {"enable_lora": None, "merge_weights": False, "fan_in_fan_out": True, "lora_dropout": 0.1, "later_key": []}
    change(folder, old, {name: tensor.float() for name, tensor in load_file(folder / WEIGHTS).items()})
    text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=2)
    (folder / CONFIG).write_text(text, "utf-8-sig", newline="\r\n")
    weights = reader.read(folder)
    assert weights.fingerprint == expected
    assert {lora.a.dtype for lora in weights.loras.values()} == {np.dtype(np.uint16)}

    (folder / CONFIG).write_text(text)
    changes = [({"lora_alpha": 9}, {}), ({"use_rslora": True}, {}), ({}, {B: torch.ones(64, 4)})]
    assert len({expected, *(reader.read(change(folder, *each)).fingerprint for each in changes)}) == 4


def test_a_pickle_is_read_only_if_it_holds_plain_tensors(reader, original, folder):
    (folder / WEIGHTS).unlink()
    torch.save(load_file(original / WEIGHTS), folder / "adapter_model.bin")
    assert reader.read(folder).fingerprint == reader.read(original).fingerprint
    for content in ({A: folder}, [1]):
        torch.save(content, folder / "adapter_model.bin")
        with pytest.raises(AdapterError, match=r"adapter_model\.bin is damaged"):
            reader.read(folder)
