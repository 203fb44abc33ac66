import json
import os
import shutil
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from steeple.common.settings import StartupError
from steeple.v1.inference_pb2 import MODEL_KIND_EMBED, MODEL_KIND_GENERATE, MODEL_KIND_RERANK
from tests.support.checkpoints import ids
from tests.support.encoders import (
    FAMILIES,
    MAX_LEN,
    PAIR_TEMPLATE,
    edit_json,
    encode,
    load,
    reference_logit,
    reference_states,
    write_encoder,
    write_json,
    write_modules,
)
from tests.support.hub import publish
from tests.support.spyre import stand_in
from worker_svc.devices import PlanError
from worker_svc.encoders.device import open_encoder
from worker_svc.encoders.padded import batch_of_similar
from worker_svc.encoders.recognition import beside_generator, model_kind
from worker_svc.settings import WorkerSettings

# Around the edges of panels, tiles and windows. Id 1 is the padding, which a text can spell out.
INPUTS = [*(ids(length) for length in (33, 1, MAX_LEN, 24, 32, 150, 2, 65)), [5, 1, 1, 7, 9]]
PAIRS = [tokens for tokens in INPUTS if len(tokens) > 3]
RERANKERS = [family for family in FAMILIES if "bert" in family] + ["mpnet", "embeddinggemma"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda *family, **options: write_encoder(tmp_path_factory.mktemp("encoder"), *family, **options))


@pytest.fixture
def bert(written, tmp_path):
    """A copy to change."""
    return shutil.copytree(written("bert"), tmp_path / "bert")


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def mean_vectors(folder):
    return unit(np.stack([reference_states(folder, tokens).mean(0) for tokens in INPUTS]))


@pytest.mark.parametrize("family", FAMILIES)
def test_vectors_match_transformers(written, family):
    folder = written(family)
    portable = load(folder, cpu_kernels="portable")
    as_on_cuda = replace(portable, backbone=replace(portable.backbone, choose_size=batch_of_similar))
    for device in (load(folder), portable, as_on_cuda):
        np.testing.assert_allclose(encode(device, INPUTS), mean_vectors(folder), atol=1e-5)


@pytest.mark.parametrize("family", RERANKERS)
def test_scores_match_transformers(written, family):
    folder = written(family, reranks=True)
    expected = torch.tensor([[reference_logit(folder, tokens, 3)] for tokens in PAIRS]).sigmoid()
    for kernels in ("auto", "portable"):
        device = load(folder, cpu_kernels=kernels)
        assert (device.model.kind, device.model.encoder.dimensions) == (MODEL_KIND_RERANK, 1)
        np.testing.assert_allclose(encode(device, PAIRS, second_start=3), expected, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize(
    ("family", "pooling"),
    [("mpnet", "mean"), ("modernbert", "cls"), ("qwen3", "lasttoken"), ("embeddinggemma", "mean")],
)
def test_a_vector_is_the_same_to_the_bit_in_any_batch_and_on_any_threads(written, family, pooling, options):
    folder, threads = written(family, pooling=pooling), torch.get_num_threads()
    device = load(folder, **options)
    together = encode(device, INPUTS)
    assert (encode(device, INPUTS[::-1])[::-1] == together).all()
    try:
        torch.set_num_threads(1)
        device = load(folder, **options)
        assert (np.concatenate([encode(device, [tokens]) for tokens in INPUTS]) == together).all()
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("kernels", ["auto", "portable"])
def test_int8_is_near_the_floats_and_another_revision(written, kernels):
    floats, rounded = (load(written("bert"), quantization=bits, cpu_kernels=kernels) for bits in (None, "int8"))
    assert 0.999 < (encode(floats, INPUTS) * encode(rounded, INPUTS)).sum(1).min() < 0.999999
    assert floats.model.fingerprint != rounded.model.fingerprint


@pytest.mark.parametrize("width", [96, 37])
def test_bfloat16_weights_cost_little_more_than_their_own_rounding(written, width):
    folder = written("bert", intermediate_size=width)
    tuned, portable = (load(folder, dtype="bfloat16", cpu_kernels=kernels) for kernels in ("auto", "portable"))
    assert (encode(tuned, INPUTS) * encode(portable, INPUTS)).sum(1).min() > 0.9999


@pytest.mark.parametrize("skipped", [0, 4])
def test_every_way_to_pool(bert, skipped):
    switches = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
    pooling = {f"pooling_mode_{switch}": True for switch in reversed(switches)}
    write_json(bert / "1_Pooling/config.json", pooling | {"include_prompt": not skipped})
    write_modules(bert, "Transformer", "Pooling")
    states, places = reference_states(bert, ids(20))[skipped:], np.arange(skipped + 1, 21)
    root = states.sum(0) / len(states) ** 0.5
    expected = [states[0], states.max(0), states.mean(0), root, np.average(states, 0, places), states[-1]]
    device = load(bert)
    assert (device.model.encoder.dimensions, device.model.encoder.normalizes) == (6 * 64, False)
    np.testing.assert_allclose(encode(device, [ids(20)], prompt_len=4)[0], np.concatenate(expected), atol=1e-4)


def test_the_recipe_reaches_the_scheduler(bert, monkeypatch):
    plain = load(bert)
    write_json(bert / "sentence_bert_config.json", {"max_seq_length": 100, "do_lower_case": True})
    whole = {"prompts": {"query": "Q: ", "document": None}, "default_prompt_name": "query", "truncate_dim": 16}
    (bert / "config_sentence_transformers.json").write_text(json.dumps(whole), "utf-8-sig")
    publish(bert, monkeypatch)
    device = load("some/embedder")
    model, encoder = device.model, device.model.encoder
    assert (model.name, model.kind, encoder.dimensions, encoder.normalizes) == (
        "some/embedder",
        MODEL_KIND_EMBED,
        16,
        True,
    )
    assert (encoder.prompts, encoder.default_prompt_name) == ({"query": "Q: ", "document": ""}, "query")
    assert Tokenizer.from_str(model.tokenizer_json).encode("AB", add_special_tokens=False).ids == list(b"ab")
    assert (plain.limits.max_model_len, device.limits.max_model_len) == (MAX_LEN, 100)
    assert load(bert, max_model_len=256).limits.max_model_len == 256
    assert model.fingerprint != plain.model.fingerprint
    np.testing.assert_allclose(encode(device, PAIRS[:1]), unit(encode(plain, PAIRS[:1])[:, :16]), atol=1e-6)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}),
        ("config_sentence_transformers.json", {"activation_fn": "torch.nn.modules.linear.Identity"}),
    ],
)
def test_a_reranker_names_its_activation(written, tmp_path, file, content):
    folder = shutil.copytree(written("bert", reranks=True), tmp_path / "reranker")
    edit_json(folder / file, **content)
    expected = reference_logit(written("bert", reranks=True), ids(9), 4)
    assert encode(load(folder), [ids(9)], second_start=4)[0, 0] == pytest.approx(expected, abs=1e-4)


def test_an_old_masked_language_model_is_pooled_by_its_mean(bert, written):
    tensors = load_file(bert / "model.safetensors")
    old = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensors[name]
        for name in tensors
    }
    old |= {"cls.predictions.bias": torch.zeros(3), "bert.embeddings.position_ids": torch.arange(256)}
    save_file(old, bert / "model.safetensors")
    edit_json(bert / "config.json", architectures=["BertForMaskedLM"])
    (bert / "modules.json").unlink()
    np.testing.assert_allclose(unit(encode(load(bert), INPUTS)), mean_vectors(written("bert")), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"model_type": "t5", "architectures": ["T5EncoderModel"]}, "architecture T5EncoderModel"),
        ("config.json", {"model_type": "mpnet", "architectures": None, "pad_token_id": 0}, "pad_token_id other than 1"),
        ("config.json", {"model_type": "qwen3_5_text", "architectures": None}, "architecture qwen3_5_text is not"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "architecture BertForToken"),
        ("config.json", {"model_type": "llama", "architectures": ["LlamaForTokenClassification"]}, "reranks with"),
        (
            "config.json",
            {
                "model_type": "qwen3",
                "architectures": None,
                "hidden_act": "silu",
                "num_key_value_heads": 4,
                "is_causal": False,
            },
            "both ways",
        ),
        ("config.json", {"architectures": ["BertForSequenceClassification"], "id2label": {0: "a", 1: "b"}}, "2 labels"),
        ("config.json", {"position_embedding_type": "alibi"}, "position embedding alibi"),
        ("config.json", {"hidden_act": "relu"}, "activation relu"),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Own"}}, "code of its own"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quantized checkpoint"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the weight encoder.layer.2"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1.* would be ignored"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "1_Pooling/config.json .* not supported"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}}, "message"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default prompt, query"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(bert, file, content, message):
    edit_json(bert / file, **content)
    with pytest.raises(StartupError, match=message):
        load(bert)


@pytest.mark.parametrize("modules", [["Pooling", "LayerNorm"], ["Pooling", "Normalize", "Dense"], ["Normalize"], []])
def test_an_unsupported_module_is_refused(bert, modules):
    write_modules(bert, "Transformer", *modules)
    with pytest.raises(StartupError, match=f"has the modules {', '.join(['Transformer', *modules])},"):
        load(bert)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_model": "small"}, "--draft-model is for a model that generates"),
        ({"generation_config": "auto"}, "--generation-config is for a model that generates"),
        ({"kv_cache_dtype": "float16"}, "--kv-cache-dtype is for a model that generates"),
        ({"chat_template": PAIR_TEMPLATE}, "--chat-template is for a model that generates or reranks"),
        ({"max_model_len": 193}, "exceeds the model's 192 positions"),
        ({"warmup_batch_sizes": "4"}, "for Spyre, not cpu"),
        ({"device": "spyre-eager", "quantization": "int8"}, "does not run an encoder with --quantization"),
        ({"device": "spyre-eager", "warmup_prompt_lens": "100"}, "multiples of 64"),
        ({"device": "spyre-eager", "warmup_prompt_lens": "256"}, "up to the model's 192"),
        ({"device": "spyre-eager", "warmup_prompt_lens": "64,128", "warmup_batch_sizes": "4"}, "has 2 values"),
        ({"device": "spyre-eager", "warmup_batch_sizes": "4,0"}, "positive numbers"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(written, options, message):
    with pytest.raises(StartupError, match=message):
        load(written("roberta"), **options)


def test_an_encoder_leaves_a_generators_flags_to_it(written):
    shared = {
        "max_model_len": 4096,
        "num_kv_blocks": 9,
        "draft_model": "small",
        "quantization": "int4",
        "device": "cpu",
    }
    device = open_encoder(beside_generator(WorkerSettings(model=str(written("bert")), **shared)))
    assert (device.limits.max_model_len, device.checkpoint.rounding) == (MAX_LEN, "int8")


def test_kinds(written, tiny):
    models = [tiny, "some/model:Q4_K_M", written("qwen3"), written("bert"), written("bert", reranks=True)]
    kinds = [model_kind(WorkerSettings(model=str(model))) for model in models]
    assert kinds == [MODEL_KIND_GENERATE] * 2 + [MODEL_KIND_EMBED] * 2 + [MODEL_KIND_RERANK]


def test_a_plan_past_the_limits_is_refused(written):
    device = load(written("qwen3"), max_num_batched_tokens=64, max_num_seqs=2)
    assert len(encode(device, [ids(MAX_LEN)])) == 1
    for inputs in ([ids(MAX_LEN + 1)], [ids(40)] * 2, [ids(1)] * 3, [[]]):
        with pytest.raises(PlanError):
            encode(device, inputs)


def test_spyre_refuses_gemma_and_keeps_within_a_window(written):
    with pytest.raises(StartupError, match="Gemma3"):
        load(written("embeddinggemma"), device="spyre-eager")
    with pytest.raises(StartupError, match="sliding window of 70"):
        load(written("mistral"), device="spyre-eager", max_model_len=128)


SHAPES = {"warmup_prompt_lens": "192,64", "warmup_batch_sizes": "2,3"}


@pytest.mark.parametrize("family", ["roberta", "mpnet", "modernbert", "qwen3"])
def test_spyre_eager_agrees_with_one_graph_for_each_shape(written, family):
    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters["stats"]
    counts.clear()
    device = load(written(family), device="spyre-eager", **SHAPES)
    assert (device.limits.max_num_seqs, device.limits.max_num_batched_tokens, counts["unique_graphs"]) == (3, 384, 2)
    vectors = np.concatenate(
        [encode(device, INPUTS[step]) for step in (slice(3), slice(3, 5), slice(5, 8), slice(8, 9))]
    )
    np.testing.assert_allclose(vectors, mean_vectors(written(family)), atol=1e-5)
    assert counts["unique_graphs"] == 2


@stand_in()
def test_a_card_compiles_each_shape_during_warm_up(written):
    embedder, reranker = written("bert"), written("bert", reranks=True)
    device = load(embedder, device="spyre", **SHAPES)
    vectors = np.concatenate([encode(device, [tokens]) for tokens in INPUTS])
    assert (vectors * mean_vectors(embedder)).sum(1).min() > 0.9999
    device = load(reranker, device="spyre")
    expected = torch.tensor([[reference_logit(reranker, tokens, 3)] for tokens in PAIRS]).sigmoid()
    np.testing.assert_allclose(encode(device, PAIRS, second_start=3), expected, atol=2e-5)
    assert sys.modules.pop("torch_sendnn").graphs == [(True, torch.float16)] * 2 + [(True, torch.float32)]
    assert (os.environ["COMPILATION_MODE"], os.environ["VLLM_DT_MAX_BATCH_SIZE"]) == ("offline", "8")


TEXTS = ["", "東京は日本の首都です。 Привет 🧭", "Tokyo is the capital of Japan. " * 90]


def tokenized(device, texts):
    tokenizer = Tokenizer.from_str(device.model.tokenizer_json)
    tokenizer.no_padding()
    tokenizer.enable_truncation(device.limits.max_model_len)
    return tokenizer.encode_batch(texts)


@pytest.mark.real_model
def test_a_real_embedder():
    model = "ibm-granite/granite-embedding-30m-english"
    device = load(model)
    inputs = [encoding.ids for encoding in tokenized(device, TEXTS)]
    assert (len(inputs[0]), len(inputs[-1])) == (2, 512)
    expected = unit(np.stack([reference_states(model, tokens)[0] for tokens in inputs]))
    assert (encode(device, inputs) * expected).sum(1).min() > 0.99997
    assert (encode(load(model, quantization="int8"), inputs) * expected).sum(1).min() > 0.998


@pytest.mark.real_model
def test_a_real_reranker():
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    device = load(model)
    pairs = tokenized(device, [("What is the capital of Japan?", text) for text in TEXTS])
    inputs, start = [pair.ids for pair in pairs], pairs[0].type_ids.index(1)
    expected = [[reference_logit(model, tokens, start)] for tokens in inputs]
    np.testing.assert_allclose(encode(device, inputs, second_start=start), expected, atol=1e-4)
