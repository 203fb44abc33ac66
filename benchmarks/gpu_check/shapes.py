"""Configs for models with random weights. What one leaves out is transformers' default."""

# Experts in MXFP4, windows and sinks.
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}
# Many small experts, which take 61 GB in bfloat16.
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# Gated delta nets.
QWEN3_5_9B = {"model_type": "qwen3_5_text"}
# Mamba-2.
GRANITE_4_H_MICRO = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "num_key_value_heads": 8,
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "shared_intermediate_size": 8192,
    "mamba_n_heads": 64,
    "mamba_d_state": 128,
    "tie_word_embeddings": True,
}
