"""What becomes of the flags that people pass to `vllm serve`. docs/vllm.md has the same table in short."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import NamedTuple

import click

from steeple_cli.help import TopicCommand

# Where a command's context keeps the flags that were accepted and dropped.
DROPPED = "steeple.dropped_flags"
ANY = ".*"


class Rule(NamedTuple):
    """`becomes` maps patterns of the flag's value to Steeple's argument. In that, {} is the value, and "" drops it.

    Any other value goes to Steeple's flag of the same name, unless there is `advice`, which refuses it.
    """

    becomes: Mapping[str, str | Callable[[str], str]]
    advice: str = ""
    takes_value: bool = True
    unless_own: bool = False  # A command that has the flag gets it as it is.


def _only(pattern: str, advice: str) -> Rule:
    return Rule({pattern: ""}, advice)


def _refused(advice: str) -> Rule:
    return Rule({}, advice, takes_value=False)


def _renamed(flag: str) -> Rule:
    return Rule({ANY: f"{flag}={{}}"})


def _with_suffix(flag: str) -> dict[str, Callable[[str], str]]:
    """To vLLM, 4k is 4,000 and 4K is 4,096."""
    units = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return {r"\d+(\.\d+)?[kKmM]": lambda value: f"{flag}={int(Decimal(value[:-1]) * units[value[-1]])}"}


_SWITCH = Rule({ANY: ""}, takes_value=False)
_HINT = Rule({ANY: ""})
_SAFETENSORS = "leave it out; Steeple reads transformers' files or a GGUF file, with the tokenizer that comes with them"
_SEND_OPTIONS = "send the options with each request, or apply the model's own with --generation-config auto"

_TABLE = {
    # Other words for what Steeple has.
    "--model": Rule({ANY: "{}"}),
    "--dtype": Rule({"half": "--dtype=float16", "float": "--dtype=float32"}),
    "--max-model-len": Rule({"-1|auto": "", **_with_suffix("--max-model-len")}),
    "--max-num-batched-tokens": Rule(_with_suffix("--max-num-batched-tokens")),
    "--allowed-origins": Rule({r"\[.*\]": lambda value: f"--allowed-origins={','.join(json.loads(value))}"}),
    "--speculative-model": Rule({r"\[?ngram\]?": "", ANY: "--draft-model={}"}),
    "--ssl-certfile": _renamed("--tls-cert"),
    "--ssl-keyfile": _renamed("--tls-key"),
    "--ssl-ca-certs": _renamed("--tls-ca"),
    "--ssl-cert-reqs": Rule({"0": "", "2": "--tls-mutual"}, "give 2 to require clients' certificates, or 0"),
    "-tp": _renamed("--tensor-parallel-size"),
    # What is always on, and what cannot change a reply.
    "--enable-auto-tool-choice --enable-reasoning --enable-chunked-prefill --no-enable-chunked-prefill "
    "--async-scheduling --no-async-scheduling --enable-prompt-tokens-details --enable-request-id-headers "
    "--disable-log-requests --no-enable-log-requests --disable-log-stats --disable-uvicorn-access-log "
    "--disable-frontend-multiprocessing --use-v2-block-manager -O0 -O1 -O2 -O3": _SWITCH,
    # Ranks are the worker's child processes, reduce through NCCL, and each hold a slice of every expert.
    "--disable-custom-all-reduce --no-disable-custom-all-reduce "
    "--enable-expert-parallel --no-enable-expert-parallel -ep": _SWITCH,
    "--distributed-executor-backend --max-parallel-loading-workers": _HINT,
    # An FP8 cache always calculates its scales, for each token.
    "--calculate-kv-scales --no-calculate-kv-scales": _SWITCH,
    # --lora-modules or --lora-dir turns adapters on. A worker holds them all, in its own layout.
    "--enable-lora --no-enable-lora --fully-sharded-loras --no-fully-sharded-loras "
    "--specialize-active-lora --no-specialize-active-lora": _SWITCH,
    "--max-cpu-loras --lora-extra-vocab-size": _HINT,
    # A model's own code is never run. One that needs it is refused when it loads.
    "--trust-remote-code --no-trust-remote-code": _SWITCH,
    "--chat-template-content-format --guided-decoding-backend --scheduling-policy --seed "
    "--block-size --swap-space --num-scheduler-steps --num-speculative-tokens "
    "--compilation-config -cc -O --max-seq-len-to-capture --attention-backend --prefix-caching-hash-algo "
    "--uvicorn-log-level --max-log-len --api-server-count": _HINT,
    # What a worker acts on, and the other services drop.
    "--language-model-only": _SWITCH._replace(unless_own=True),
    "--limit-mm-per-prompt": _HINT._replace(unless_own=True),
    # What works with some values only.
    "--quantization -q": Rule(
        {"int[48]|fp8": "--quantization={}", "(awq|gptq)(_marlin)?|compressed-tensors|mxfp4|gguf": ""},
        "leave it out for a quantized checkpoint, or round a float one with --quantization int8, int4 or fp8",
    ),
    "--kv-cache-dtype": Rule(
        {"auto|b?float16|float32|int8": "--kv-cache-dtype={}", "fp8|fp8_e4m3": "--kv-cache-dtype=fp8"},
        "choose auto, float32, float16, bfloat16, on cpu int8, or on cuda fp8, which is E4M3",
    ),
    "--load-format": Rule({"auto|dummy": "--load-format={}", "hf|safetensors|gguf": ""}, _SAFETENSORS),
    "--tokenizer-mode --config-format": _only("auto|hf", _SAFETENSORS),
    "--task --runner --convert": _only(
        "auto|none|generate|pooling|embed|embedding|score",
        "a checkpoint generates, embeds or reranks, as its files say",
    ),
    "--generation-config": Rule({"auto": "--generation-config={}", "vllm": ""}, _SEND_OPTIONS),
    "--lora-dtype": _only("auto", "an adapter is exact on cpu, and has the model's --dtype on cuda"),
    "--max-logprobs": _only(r"1?\d|20", "a request may ask for 20 at most"),
    "--pipeline-parallel-size -pp": _only("1", "divide the model with --tensor-parallel-size"),
    "--nnodes": _only("1", "the GPUs of --tensor-parallel-size must be in one machine"),
    "--cpu-offload-gb": _only(
        r"0(\.0)?", "make the model fit with --quantization or --tensor-parallel-size, or use --device cpu"
    ),
    "--data-parallel-size -dp": _only("1", "use --workers N, or run one `steeple worker` for each GPU"),
    # What Steeple does in another way, or not at all.
    "--config": _refused("give the settings as flags, or as STEEPLE_<NAME> in the environment"),
    "--download-dir": _refused("set HF_HUB_CACHE"),
    "--hf-token": _refused("set HF_TOKEN"),
    "--otlp-traces-endpoint": _refused("set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
    "--tokenizer --tokenizer-revision --skip-tokenizer-init": _refused(_SAFETENSORS),
    "--hf-overrides --rope-scaling --rope-theta": _refused("change config.json in a copy of the model's folder"),
    "--pooler-config --override-pooler-config": _refused("pooling comes from the model's sentence-transformers files"),
    "--override-generation-config": _refused(_SEND_OPTIONS),
    "--default-chat-template-kwargs": _refused("send chat_template_kwargs, or set them in a --chat-template"),
    "--num-gpu-blocks-override --kv-cache-memory-bytes": _refused("use --num-kv-blocks, which are of 64 tokens"),
    "--kv-transfer-config": _refused(
        "share KV blocks with --kv-store FOLDER or valkey://HOST:PORT, and add --role prefill or decode to disaggregate"
    ),
    "--kv-offloading-size --kv-offloading-backend": _refused(
        "use --kv-store FOLDER with --kv-store-size; a folder in /dev/shm keeps the blocks in memory"
    ),
    "--default-mm-loras --enable-tower-connector-lora": _refused(
        "an adapter changes only the text model, and a request names it as its model"
    ),
    "--long-lora-scaling-factors --enable-lora-bias": _refused("merge such an adapter into its model"),
    "--enable-log-requests --enable-log-outputs": _refused("text is never logged; --perf-log-dir records each request"),
    "--allowed-local-media-path": _refused("the server's files are never read; send each image as a data: URL"),
    "--tool-parser-plugin": _refused("choose a --tool-call-parser; a required or named tool works with any model"),
    "--root-path --middleware --uds": _refused("put a proxy in front of the gateway"),
}
RULES = {flag: rule for flags, rule in _TABLE.items() for flag in flags.split()}
# vLLM takes several values after each of these flags. The first is the flag's own, and the others go to this one.
_FURTHER_VALUES = {
    "--served-model-name": "--served-model-aliases",
    "--allowed-media-domains": "--allowed-media-domains",
    "--api-key": "--api-key",
    "--lora-modules": "--lora-modules",
}


class VllmCommand(TopicCommand):
    """A command that understands vLLM's flags too."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, translate(ctx, args))


def translate(ctx: click.Context, arguments: list[str]) -> list[str]:
    """Steeple's own arguments, with each value joined to its flag by "="."""
    options = [param for param in ctx.command.params if isinstance(param, click.Option)]
    own = {flag for option in options for flag in option.opts}
    with_value = {flag for option in options if not option.is_flag for flag in option.opts}
    takes_model = any(isinstance(param, click.Argument) for param in ctx.command.params)
    has_model = not takes_model or any(argument.partition("=")[0] == "--model" for argument in arguments)
    left = deque(arguments)
    result = []
    while left and left[0] != "--":
        if not (argument := left.popleft()).startswith("-"):
            has_model = True
            result.append(argument)
            continue
        flag, equals, value = argument.partition("=")
        flag = flag.replace("_", "-")
        name, *keys = flag.split(".")  # vLLM sets one key of a JSON flag as --flag.key.
        rule = RULES.get(name)
        if not equals and (rule.takes_value if rule else flag in with_value):
            if not left:
                raise click.UsageError(f"{flag} needs a value", ctx)
            equals = "="
            value = left.popleft()
        if rule and rule.unless_own and name in own:
            result.append(name + equals + _nested(keys, value))
            continue
        # Before the model is named, the next word is the model.
        takes_more = flag in _FURTHER_VALUES and (has_model or flag == "--lora-modules")
        further = _further_values(ctx, flag, left) if takes_more else []
        if translated := _apply(ctx, rule, flag, value) if rule else flag + equals + value:
            result.append(translated)
        else:
            ctx.meta.setdefault(DROPPED, []).append(flag)
        result += further
    return [*result, *left]


def _apply(ctx: click.Context, rule: Rule, flag: str, value: str) -> str:
    for pattern, argument in rule.becomes.items():
        if re.fullmatch(pattern, value, re.DOTALL):
            try:
                return argument(value) if callable(argument) else argument.format(value)
            except (ValueError, TypeError) as error:
                raise click.BadParameter(str(error), ctx, param_hint=flag) from None
    if rule.advice:
        given = f"{flag} {value}" if rule.takes_value else flag  # A refused flag's value may be a secret.
        raise click.UsageError(f"{given} is not supported: {rule.advice}", ctx)
    return f"{flag}={value}"


def _nested(keys: list[str], value: str) -> str:
    """The JSON that has `value` under those keys."""
    for key in reversed(keys):
        value = f"{{{json.dumps(key)}: {value}}}"
    return value


def _further_values(ctx: click.Context, flag: str, left: deque[str]) -> list[str]:
    values = []
    is_lora = flag == "--lora-modules"
    # An adapter looks like no model, so a model may follow it.
    while left and not left[0].startswith("-") and (not is_lora or "=" in left[0] or left[0].startswith("{")):
        values.append(left.popleft())
    if is_lora:
        return [f"{flag}={value}" for value in values]
    if values and flag == "--api-key":
        raise click.UsageError("--api-key takes one key: repeat it for several, and name all models before it", ctx)
    return [f"{_FURTHER_VALUES[flag]}={','.join(values)}"] if values else []
