"""What each kind of file calls the decoder's tensors. checkpoint/shapes.py says which of them a spec calls for."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from worker_svc.models.spec import Attention, Recurrent
from worker_svc.weights.fused import Fused


class RecurrentNames(NamedTuple):
    """`Recurrent` describes their parts in the layer. Only the delta rule has a beta, and only Mamba-2 has skips."""

    qkv: tuple[str, str, str]
    dt: str
    beta: str
    gate: str
    conv: str
    rates: str
    dt_bias: str
    skips: str
    norm: str
    output: str

    def inputs(self, spec: Recurrent) -> tuple[str, ...]:
        """The matrices that the decoder multiplies as one."""
        return (*self.qkv, self.dt, self.beta) if spec.is_delta else (*reversed(self.qkv), self.dt)


@dataclass(frozen=True)
class Names:
    """Each is followed by .weight or .bias. A file may also have a bare parameter under the name itself."""

    embedding: str
    final_norm: str
    head: str
    per_layer_inputs: tuple[str, str, str]  # Their embedding, their projection and its norm.
    # RoPE rotates element i of a head with element i + head_dim / 2, where the decoder rotates adjacent ones.
    rotates_halves: bool
    norm_offset: float  # What the file's norm weights lack.
    has_log_rates: bool  # A recurrent layer's rates are stored as the logarithms of their sizes.
    cycles_key_heads: bool  # Its heads take the key heads in turn, instead of in runs.
    layer: str  # Goes before all those below, with the layer's number.
    pre_norms: tuple[str, str]  # That of the mixer, and that of the MLP.
    post_norms: tuple[str, str]
    qkv: tuple[str, str, str]
    qk_norms: tuple[str, str]
    sinks: str
    output_gate: str
    output: str
    recurrent: RecurrentNames
    gate_up: tuple[str, ...]
    down: str
    router: str
    shared_gate: str
    expert: tuple[str, str, str]  # Gate, up and down, with {} for the expert's number.
    # These three are for `Experts.own_norms`.
    router_norm: str
    expert_norms: tuple[str, str, str]  # Of the experts' input, of their output, and of the shared MLP's.
    expert_scales: str
    per_layer_mlp: tuple[str, str, str]  # Its gate, its projection and its norm.
    output_scale: str
    fused: tuple[Fused, ...]  # What a file may have in place of some of the above.

    @property
    def unrounded(self) -> tuple[str, ...]:
        """Tiny matrices whose errors go far: a wrong score chooses another expert, and a wrong decay compounds."""
        return self.router, self.shared_gate, self.recurrent.dt, self.recurrent.beta

    @property
    def layers_prefix(self) -> str:
        """What the names in every layer begin with."""
        return self.layer.partition("{")[0]

    def attention_inputs(self, spec: Attention) -> tuple[str, ...]:
        """The matrices that the decoder multiplies as one."""
        q, k, v = self.qkv
        return (q, k, k if spec.k_as_v else v) if spec.kv_source is None else (q,)

    def of_layer(self, index: int) -> "Names":
        """With that layer's prefix put in."""
        prefix = self.layer.format(index)

        def prefixed(name: Any) -> Any:
            if isinstance(name, Fused):
                return replace(name, name=prefixed(name.name), parts=prefixed(name.parts))
            if isinstance(name, RecurrentNames):
                return RecurrentNames(*map(prefixed, name))
            return prefix + name if isinstance(name, str) else tuple(map(prefixed, name))

        keys = [field.name for field in fields(self)]
        return replace(self, **{key: prefixed(getattr(self, key)) for key in keys[keys.index("layer") + 1 :]})


def fused_experts(gate_up: str, down: str, expert: tuple[str, str, str]) -> tuple[Fused, Fused]:
    """For a file that has all of a layer's experts in two tensors."""
    return Fused(gate_up, expert[:2]), Fused(down, expert[2:])


_EXPERT = "mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"
TRANSFORMERS = Names(
    embedding="model.embed_tokens",
    final_norm="model.norm",
    head="lm_head",
    per_layer_inputs=(
        "model.embed_tokens_per_layer",
        "model.per_layer_model_projection",
        "model.per_layer_projection_norm",
    ),
    rotates_halves=True,
    norm_offset=0.0,
    has_log_rates=True,
    cycles_key_heads=False,
    layer="model.layers.{}.",
    pre_norms=("input_layernorm", "post_attention_layernorm"),
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
    sinks="self_attn.sinks",
    output_gate="self_attn.gate",
    output="self_attn.o_proj",
    recurrent=RecurrentNames(
        qkv=("linear_attn.q", "linear_attn.k", "linear_attn.v"),
        dt="linear_attn.in_proj_a",
        beta="linear_attn.in_proj_b",
        gate="linear_attn.in_proj_z",
        conv="linear_attn.conv1d",
        rates="linear_attn.A_log",
        dt_bias="linear_attn.dt_bias",
        skips="linear_attn.D",
        norm="linear_attn.norm",
        output="linear_attn.out_proj",
    ),
    gate_up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    router="mlp.gate",
    shared_gate="mlp.shared_expert_gate",
    expert=_EXPERT,
    router_norm="router.scale",
    expert_norms=("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1"),
    expert_scales="router.per_expert_scale",
    per_layer_mlp=("per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"),
    output_scale="layer_scalar",
    fused=fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj", _EXPERT),
)
_GGUF_EXPERT = "ffn_gate.{}", "ffn_up.{}", "ffn_down.{}"
GGUF = Names(
    embedding="token_embd",
    final_norm="output_norm",
    head="output",
    per_layer_inputs=("per_layer_token_embd", "per_layer_model_proj", "per_layer_proj_norm"),
    rotates_halves=False,
    norm_offset=0.0,
    has_log_rates=False,
    cycles_key_heads=False,
    layer="blk.{}.",
    pre_norms=("attn_norm", "ffn_norm"),
    post_norms=("post_attention_norm", "post_ffw_norm"),
    qkv=("attn_q", "attn_k", "attn_v"),
    qk_norms=("attn_q_norm", "attn_k_norm"),
    sinks="attn_sinks",
    output_gate="attn_output_gate",
    output="attn_output",
    recurrent=RecurrentNames(
        qkv=("ssm_q", "ssm_k", "ssm_v"),
        dt="ssm_alpha",
        beta="ssm_beta",
        gate="attn_gate",
        conv="ssm_conv1d",
        rates="ssm_a",
        dt_bias="ssm_dt.bias",
        skips="ssm_d",
        norm="ssm_norm",
        output="ssm_out",
    ),
    gate_up=("ffn_gate", "ffn_up"),
    down="ffn_down",
    router="ffn_gate_inp",
    shared_gate="ffn_gate_inp_shexp",
    expert=_GGUF_EXPERT,
    router_norm="ffn_gate_inp.scale",
    expert_norms=("pre_ffw_norm_2", "post_ffw_norm_2", "post_ffw_norm_1"),
    expert_scales="ffn_down_exps.scale",
    per_layer_mlp=("inp_gate", "proj", "post_norm"),
    output_scale="layer_output_scale",
    fused=(
        Fused("attn_qkv", ("attn_q", "attn_k", "attn_v")),
        Fused("ffn_gate_exps", _GGUF_EXPERT[:1]),
        Fused("ffn_up_exps", _GGUF_EXPERT[1:2]),
        *fused_experts("ffn_gate_up_exps", "ffn_down_exps", _GGUF_EXPERT),
    ),
)
# llama.cpp's converter permutes the rows of Q and K in some families, and leaves them as they were in others.
GGUF_UNPERMUTED = replace(GGUF, rotates_halves=True)
