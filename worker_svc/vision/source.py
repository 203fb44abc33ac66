"""Reads what a checkpoint, or a projector file beside it, says of its images. It reads no weights yet."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Tokenizer

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import Vision
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.models.checkpoint.description import describe_text
from worker_svc.models.config_checks import check_config
from worker_svc.models.transformers_config import build_config, identity_of
from worker_svc.vision.families import FILES, GGUF_FILES, family_file
from worker_svc.vision.family import Names, TokenId, Values
from worker_svc.vision.gguf import Configs, GgufFamily, ProjectorFile
from worker_svc.vision.spec import TowerSpec
from worker_svc.vision.weights import Tensors, checked_tensors, random_tensors
from worker_svc.weights.files import read_json
from worker_svc.weights.fp8 import widen_fp8
from worker_svc.weights.safetensors.schemes import combine, read_scheme

PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"


@dataclass(frozen=True)
class Outline:
    """All but the weights, as plain data."""

    family: str  # The name of its file.
    preprocessor: Values
    levels: NDArray[np.float32]
    spec: TowerSpec
    description: Vision
    fingerprint: str  # Of its configs.


def read_source(text: Checkpoint, projector: Path | None) -> tuple[Outline, Tensors]:
    """Raises a `StartupError` that says why the model can take no images."""
    return _from_projector(text, projector) if projector else _from_folder(text)


def _from_folder(text: Checkpoint) -> tuple[Outline, Tensors]:
    if not text.tower_tensors and not text.dummy:
        raise StartupError("its checkpoint has no weights for the image tower")
    options = read_json(text.folder / PROCESSOR) if (text.folder / PROCESSOR).exists() else {}
    if "image_processor" not in options and not (text.folder / PREPROCESSOR).exists():
        raise StartupError(f"its checkpoint has no {PREPROCESSOR}")
    preprocessor = options.pop("image_processor", None) or read_json(text.folder / PREPROCESSOR)
    family = FILES[text.outer_config["model_type"]]
    outline = _outline(
        text, family, Configs(text.outer_config, preprocessor, options), family_file(family).FAMILY.names
    )
    if text.dummy:
        return outline, random_tensors(outline.spec)
    # transformers 4 had one more level in these names.
    tensors = {name.replace("_tower.vision_model.", "_tower."): each for name, each in text.tower_tensors.items()}
    if quantization := text.outer_config.get("quantization_config"):
        tensors = widen_fp8(combine(read_scheme(quantization), tensors, outline.spec.shapes()))
    return outline, checked_tensors(outline.spec, tensors, "its checkpoint")


def _from_projector(text: Checkpoint, path: Path) -> tuple[Outline, Tensors]:
    assert text.gguf
    file = ProjectorFile(path)
    if file.kind not in GGUF_FILES:
        raise StartupError(
            f"its projector type {file.kind:.80} is not supported; Steeple reads {', '.join(GGUF_FILES)}"
        )
    family = GGUF_FILES[file.kind]
    gguf: GgufFamily = family_file(family).GGUF
    file.check_fits(gguf, text.gguf)
    configs = gguf.configs(file, _token_ids(text))
    # All that a family reads of it. Any width can be one head.
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    configs.model["text_config"] = {"hidden_size": text.spec.hidden_size, "rms_norm_eps": text.spec.norm_eps, **heads}
    outline = _outline(text, family, configs, gguf.names)
    return outline, checked_tensors(outline.spec, file.arrange(gguf, outline.spec), "it")


def _outline(text: Checkpoint, family_name: str, configs: Configs, names: Names) -> Outline:
    with _invalid_configs():
        check_config(configs.model.get("vision_config") or {}, "its vision_config")
        config = build_config(configs.model, Path("its config"))
        family = family_file(family_name).FAMILY(configs.preprocessor)
        spec = family.spec(config, names)
        description = family.describe(config, configs.options, _token_ids(text))
        family.cut(Image.new("RGB", (2, 2)), description)  # For the options that only Pillow checks.
        with np.errstate(all="ignore"):
            levels = family.levels()
    if not np.isfinite(levels).all():
        raise StartupError("the image_mean and image_std of its image processor give pixels that are not finite")
    if not 0 <= description.image_token_id < text.spec.vocab_size:
        raise StartupError(f"its image token {description.image_token_id} is outside the vocabulary")
    if len(spec.projectors) > len(text.spec.layers):
        raise StartupError(f"its tower has features for {len(spec.projectors)} layers, which its text model lacks")
    if spec.feature_size != text.spec.hidden_size:
        raise StartupError(f"its tower gives {spec.feature_size} numbers for a token, not {text.spec.hidden_size}")
    identity = json.dumps([identity_of(configs.model), configs.preprocessor, configs.options], sort_keys=True)
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    return Outline(family_name, configs.preprocessor, levels, spec, description, fingerprint)


@contextmanager
def _invalid_configs() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"the config of its tower or its processor is invalid: {error!r:.200}") from None


def _token_ids(text: Checkpoint) -> TokenId:
    @cache  # Only some families ask.
    def tokenizer() -> Any:
        described = describe_text(text).tokenizer_json
        return Tokenizer.from_str(described) if described else None

    def token_id(token: str) -> int:
        found: int | None = tokenizer() and tokenizer().token_to_id(token)
        if found is None:
            raise StartupError(f"the model's vocabulary lacks the token {token}")
        return found

    return token_id
