"""What FP8 loses, as `quality` measures it: `fp8_quality MODEL`.

It needs no GPU. transformers runs the model in float32, and values are rounded where cuda's kernels round them.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.quality import divergence, reference_for
from steeple.common.logs import configure_logging
from worker_svc.weights.fp8 import round_to_fp8


def rounded(x: Tensor) -> Tensor:
    """With a scale for each row of the last dimension: an output's weights, a token's inputs, or a token's head."""
    return round_to_fp8(x.flatten(0, -2)).floats().view(x.shape)


def attend_to_fp8(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Any:
    return sdpa_attention_forward(module, q, rounded(k), rounded(v), *arguments, **options)


def main(name: str) -> None:
    configure_logging("quality", "error", capture_stderr=False)
    torch.set_grad_enabled(False)
    windows, reference = reference_for(name)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    linears = [module for module in model.model.layers.modules() if isinstance(module, nn.Linear)]

    def report(variant: str) -> None:
        logprobs = (model(torch.tensor([window])).logits[0].log_softmax(1) for window in windows)
        print(f"{variant:32}{divergence(reference, logprobs):10.4f}", flush=True)

    AttentionInterface.register("fp8_cache", attend_to_fp8)
    model.set_attn_implementation("fp8_cache")
    report("the KV cache")

    model.set_attn_implementation("sdpa")
    for linear in linears:
        linear.weight.copy_(rounded(linear.weight))
    report("weights")

    for linear in linears:
        linear.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
    report("weights and activations")


if __name__ == "__main__":
    main(*sys.argv[1:])
