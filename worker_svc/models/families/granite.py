"""Granite: Llama with four multipliers. Its MoE has experts, its SWA windows and sinks, and Granite 4 H Mamba-2.

In GGUF, a Granite 4 without Mamba layers calls itself granite or granitemoe, as Granite 3 does.
"""

from dataclasses import replace
from math import inf
from typing import Any

from worker_svc.models.config_checks import RECURRENT_LAYERS
from worker_svc.models.family import Config, Family, Fms, Gguf
from worker_svc.models.gguf.config import Values
from worker_svc.models.gguf.keys import GgufKeys
from worker_svc.models.names import GGUF, TRANSFORMERS, RecurrentNames, fused_experts
from worker_svc.models.spec import Attention, Experts, LayerSpec, Mlp, ModelSpec, Recurrent
from worker_svc.weights.fused import Fused

# fms gives every Granite 4 this padding id, whatever its vocabulary.
FMS_PAD_ID = 100256
# llama.cpp's converter gives every Granite 4 H the first as its context. No published one has more than the second.
GGUF_HYBRID_CONTEXT = 1 << 20
LONGEST_HYBRID_CONTEXT = 1 << 17
_MAMBA_KEYS = {
    "num_heads": "mamba_n_heads",
    "num_key_heads": "mamba_n_groups",
    "key_dim": "mamba_d_state",
    "value_dim": "mamba_d_head",
    "conv_width": "mamba_d_conv",
}


def _spec(config: Config, mlp: Mlp | Experts) -> ModelSpec:
    attention = _attention(config)
    if attention.rope.scaling != "default":
        config.refuse(f"the RoPE scaling {attention.rope.scaling}")
    # llama.cpp's converter marks a Granite without RoPE as not fine-tuned.
    if config.get("position_embedding_type", "rope") != "rope" or not config.get("rope_finetuned", True):
        config.refuse("attention without RoPE (position_embedding_type)")
    return config.model(LayerSpec(attention, mlp), **_multipliers(config))


def _swa_spec(config: Config, mlp: Mlp | Experts) -> ModelSpec:
    attention = replace(_attention(config), has_sinks=True)
    rope = attention.rope
    # A layer whose base is 0 goes without RoPE.
    bases = config.get("layer_rope_theta")
    ropes = {base: replace(rope, parameters=rope.parameters | {"rope_theta": base}) for base in bases}
    ropes[0] = replace(rope, rotates=False)
    layers = [LayerSpec(replace(attention, rope=ropes[base or 0]), mlp) for base in bases]
    return config.model(layers, has_windows=True, **_multipliers(config))


def _attention(config: Config) -> Attention:
    attention = config.attention(config.get("attention_bias"))
    return replace(attention, scale=config.get("attention_multiplier") or attention.scale)


def _experts(config: Config) -> Experts:
    shared = config.mlp(width_key="shared_intermediate_size") if config.get("shared_intermediate_size") else None
    return config.experts(config.mlp(), shared=shared)


def _multipliers(config: Config) -> dict[str, Any]:
    return {
        "embedding_scale": config.number("embedding_multiplier"),
        "residual_scale": config.number("residual_multiplier"),
        "logits_divisor": config.number("logits_scaling"),
    }


def _granite_4_spec(config: Config) -> ModelSpec:
    has_experts = config.get("num_local_experts")
    mlp = _experts(config) if has_experts else config.mlp(width_key="shared_intermediate_size")
    if not RECURRENT_LAYERS & set(config.get("layer_types") or ()):
        return _spec(config, mlp)
    attention = _attention(config)
    if config.get("position_embedding_type") != "rope":  # The Mamba layers know the order of the tokens.
        attention = replace(attention, rope=replace(attention.rope, rotates=False))
    layers = [LayerSpec(mixer, mlp) for mixer in config.mixers(attention, _mamba(config))]
    return config.model(layers, **_multipliers(config))


def _mamba(config: Config) -> Recurrent:
    if tuple(config.get("time_step_limit") or (0, inf)) != (0, inf):
        config.refuse("a time_step_limit")
    mamba = config.recurrent("mamba2", **_MAMBA_KEYS)
    return replace(mamba, conv_bias=config.get("mamba_conv_bias"), bias=config.get("mamba_proj_bias"))


def _from_gguf(keys: GgufKeys, usual: Values) -> Values:
    """Without experts, Granite 4's shared MLP is the only one."""
    shared = keys.optional_size("expert_shared_feed_forward_length")
    config: Values = {"rope_finetuned": keys.get("rope.scaling.finetuned", bool, True)}
    if keys.has_experts():
        return config | keys.experts() | {"shared_intermediate_size": shared}
    return config | {"intermediate_size": shared or usual["intermediate_size"]}


def _swa_from_gguf(keys: GgufKeys, usual: Values) -> Values:
    base = usual["rope_parameters"]["rope_theta"]
    if keys.peek("attention.rope_pattern") is None:
        bases = [keys.assume("layer_rope_theta", base, "the file has one RoPE base for all layers")] * keys.num_layers
    else:
        bases = [base if rotates else 0 for rotates in keys.flags("attention.rope_pattern")]
    windows = {"sliding_window": keys.size("attention.sliding_window"), "layer_types": keys.layer_types()}
    return _from_gguf(keys, usual) | windows | {"layer_rope_theta": bases}


def _hybrid_from_gguf(keys: GgufKeys, usual: Values) -> Values:
    config = _from_gguf(keys, usual) | keys.recurrent(_MAMBA_KEYS)
    if not keys.has_experts():
        config["shared_intermediate_size"] = config["intermediate_size"]
    if usual["max_position_embeddings"] == GGUF_HYBRID_CONTEXT:
        reason = "the converter does not record the context of Granite 4 H"
        config["max_position_embeddings"] = keys.assume("max_position_embeddings", LONGEST_HYBRID_CONTEXT, reason)
    return config | {
        "layer_types": ["attention" if count else "mamba" for count in keys.kv_heads(usual["num_attention_heads"])],
        "position_embedding_type": "rope" if config["rope_finetuned"] else "nope",
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in keys.tensors),
        "mamba_proj_bias": any(name.endswith(".ssm_in.bias") for name in keys.tensors),
    }


def _drop_pad_id(arguments: dict[str, Any]) -> None:
    """Only if it is outside the vocabulary. It changes no result, but is part of the graph that a card compiles."""
    if arguments["src_vocab_size"] <= FMS_PAD_ID:
        arguments["pad_id"] = -1


def _zero_for_no_window(arguments: dict[str, Any]) -> None:
    """fms passes on a config's null, which its attention cannot take."""
    arguments["window_length"] = arguments["window_length"] or 0


_ROUTER = "block_sparse_moe.router.layer"
_EXPERT = (
    "block_sparse_moe.experts.{}.gate_proj",
    "block_sparse_moe.experts.{}.up_proj",
    "block_sparse_moe.experts.{}.down_proj",
)
_MAMBA = RecurrentNames(
    qkv=("mamba.C", "mamba.B", "mamba.x"),
    dt="mamba.dt",
    beta="",
    gate="mamba.z",
    conv="mamba.conv1d",
    rates="mamba.A_log",
    dt_bias="mamba.dt_bias",
    skips="mamba.D",
    norm="mamba.norm",
    output="mamba.out_proj",
)
_MOE_NAMES = replace(
    TRANSFORMERS,
    recurrent=_MAMBA,
    gate_up=("shared_mlp.input_linear",),
    down="shared_mlp.output_linear",
    router=_ROUTER,
    expert=_EXPERT,
    fused=(
        Fused("mamba.in_proj", (_MAMBA.gate, *reversed(_MAMBA.qkv), _MAMBA.dt)),
        *fused_experts("block_sparse_moe.input_linear", "block_sparse_moe.output_linear", _EXPERT),
        # What transformers calls them in memory.
        *fused_experts("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj", _EXPERT),
        Fused("block_sparse_moe.router", (_ROUTER,)),
    ),
)
_MOE_GGUF_NAMES = replace(GGUF, gate_up=("ffn_gate_shexp", "ffn_up_shexp"), down="ffn_down_shexp")
_SSM = GGUF.recurrent
_HYBRID_GGUF_NAMES = replace(
    _MOE_GGUF_NAMES,
    fused=(
        *GGUF.fused,
        Fused("ssm_in", (_SSM.gate, *reversed(_SSM.qkv), _SSM.dt)),
        # Without experts, the shared MLP has the usual names.
        *(Fused(name, (f"{name}_shexp",)) for name in (*GGUF.gate_up, GGUF.down)),
    ),
)

GRANITE_3 = Family(
    "Granite",
    "granite",
    "GraniteForCausalLM",
    lambda config: _spec(config, config.mlp(config.get("mlp_bias"))),
    Gguf("granite", config=_from_gguf, other_sources=(_MOE_NAMES,)),
    fms=Fms("GraniteForCausalLM"),
)
GRANITE_4 = Family(
    "Granite",
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    _granite_4_spec,
    Gguf("granitehybrid", _HYBRID_GGUF_NAMES, _hybrid_from_gguf),
    names=_MOE_NAMES,
    fms=Fms("GraniteMoeHybridForCausalLM", repair=_drop_pad_id),
    # These describe experts and Mamba layers, which it may lack.
    unused_keys=("*experts*", "intermediate_size", "mamba_*", "time_step_limit"),
)
GRANITE_MOE = Family(
    "Granite MoE",
    "granitemoe",
    "GraniteMoeForCausalLM",
    lambda config: _spec(config, _experts(config)),
    Gguf("granitemoe", _MOE_GGUF_NAMES, _from_gguf),
    names=_MOE_NAMES,
)
GRANITE_SWA = Family(
    "Granite SWA",
    "granite_swa",
    "GraniteSWAForCausalLM",
    lambda config: _swa_spec(config, config.mlp(config.get("mlp_bias"))),
    Gguf("granite_swa", config=_swa_from_gguf),
    fms=Fms("GraniteSWAForCausalLM", has_windows=True, repair=_zero_for_no_window),
)
GRANITE_MOE_SWA = Family(
    "Granite SWA",
    "granitemoe_swa",
    "GraniteMoeSWAForCausalLM",
    lambda config: _swa_spec(config, _experts(config)),
    Gguf("granite_swa", replace(_MOE_GGUF_NAMES, gate_up=("ffn_up_shexp",)), _swa_from_gguf, GgufKeys.has_experts),
    names=_MOE_NAMES,
)
