"""Tiny random embedders and rerankers, and transformers as their reference."""

import json
from functools import cache

import numpy as np
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from steeple.v1.worker_pb2 import EncoderInput, ExecuteRequest
from tests.support import tokenizers
from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE

MAX_LEN = 192
_DECODER = {"num_key_value_heads": 2, "rms_norm_eps": 1e-3}
FAMILIES = {
    "bert": {"model_type": "bert"},
    "roberta": {"model_type": "roberta", "type_vocab_size": 1, "max_position_embeddings": MAX_LEN + 2},
    "xlm-roberta": {"model_type": "xlm-roberta", "hidden_size": 80, "num_attention_heads": 2, "hidden_act": "silu"},
    "modernbert": {"model_type": "modernbert", "num_hidden_layers": 3, "local_attention": 20},
    "modernbert-biased": {
        "model_type": "modernbert",
        "hidden_activation": "silu",
        "classifier_pooling": "mean",
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, **_DECODER},
    "qwen2": {"model_type": "qwen2", **_DECODER},
    "llama": {"model_type": "llama", **_DECODER},
    "mistral": {"model_type": "mistral", "sliding_window": None, **_DECODER},
}


def write_encoder(folder, family="bert", *, reranks=False, pooling="mean", normalizes=True, seed=0, **overrides):
    """With the tokenizer in which ids 0 to 255 are the bytes. It puts BOS and EOS around a text."""
    base = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "num_labels": 1,
        "pad_token_id": 1,
        **dict.fromkeys(("bos_token_id", "cls_token_id"), BOS),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), EOS),
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**base | FAMILIES[family] | overrides)
    model = (AutoModelForSequenceClassification if reranks else AutoModel).from_config(config)
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if name.lower().endswith("norm.weight") else 0.0, 0.2)
    model.save_pretrained(folder)

    tokenizer = tokenizers.byte_level()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", BOS), ("</s>", EOS)]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=MAX_LEN).save_pretrained(folder)
    if not reranks:
        write_modules(folder, "Transformer", "Pooling", *["Normalize"] * normalizes)
        write_json(folder / "1_Pooling/config.json", {"pooling_mode": pooling})
    return folder


def write_modules(folder, *names):
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": f"{index}_{name}" if index else ""}
        for index, name in enumerate(names)
    ]
    write_json(folder / "modules.json", modules)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


@cache
def _reference(folder, kind):
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def reference_states(folder, token_ids):
    return _reference(str(folder), AutoModel)(torch.tensor([token_ids])).last_hidden_state[0].numpy()


@torch.no_grad()
def reference_logit(folder, token_ids, second_start):
    model, ids = _reference(str(folder), AutoModelForSequenceClassification), torch.tensor([token_ids])
    types = (torch.arange(len(token_ids)) >= second_start).long()[None]
    has_types = getattr(model.config, "type_vocab_size", 1) > 1
    return model(ids, **{"token_type_ids": types} if has_types else {}).logits[0, 0].item()


def encode(device, inputs, **fields):
    """One step's outputs, a row for each list of token ids."""
    plan = ExecuteRequest(inputs=[EncoderInput(token_ids=ids, **fields) for ids in inputs])
    return np.stack([np.frombuffer(output, "<f4") for output in device.run(plan).outputs])
