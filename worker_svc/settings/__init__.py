"""A worker's flags. Those whose values have a syntax of their own are parsed in the files beside this one."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from steeple.common.settings import ByteSize, SchedulerClientSettings, flag, port_flag, upstream_names

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
DEVICES = ("auto", "cpu", "cuda", "spyre", "spyre-eager")
GPU_MEMORY_UTILIZATION = 0.9
DEFAULT_IMAGE_LIMIT = 100
KV_STORE_SIZE = ByteSize(20 << 30)
MAX_LORA_RANK = 512
MAX_TENSOR_PARALLEL_SIZE = 64
# What a GPU sets memory aside for, unless the flags or --lora-modules say otherwise.
CUDA_MAX_LORAS = 4
CUDA_LORA_RANK = 64
# vLLM's names for those that the gateway knows. A pair is one format's names for its calls and its reasoning.
PAIRED_FORMATS = {"openai": "openai_gptoss", "gemma4": "gemma4"}
CALL_FORMATS = (
    *("hermes", "granite", "granite4", "llama3_json", "llama4_json", "mistral", "qwen3_coder", "qwen3_xml"),
    *PAIRED_FORMATS,
)
REASONING_FORMATS = ("deepseek_r1", "qwen3", "granite", "mistral", *PAIRED_FORMATS.values())


@dataclass(frozen=True)
class WorkerSettings(SchedulerClientSettings):
    """Where a default is None, the device and the model decide."""

    compile_only: ClassVar[bool] = False

    model: str = flag(DEFAULT_MODEL, "A name on the Hugging Face hub, a folder, a .gguf file, or NAME:Q4_K_M.")
    port: int = port_flag(0, "gRPC port for the scheduler. 0 picks one.")
    advertise_host: str | None = flag(None, "Where the scheduler calls it. [default: its source address]")
    served_model_name: str | None = flag(None, "The model's name for clients. [default: MODEL]")
    device: str = flag("auto", "auto is cuda with a GPU, else cpu.", choices=DEVICES)
    dtype: str = flag(
        "auto", "Type of float weights; auto is the checkpoint's.", choices=("auto", "bfloat16", "float16", "float32")
    )
    load_format: str = flag("auto", "dummy makes seeded random weights from config.json.", choices=("auto", "dummy"))
    threads: int | None = flag(
        None,
        "Compute threads in each rank. [default: its share of the physical cores within affinity and quota]",
        minimum=1,
        maximum=1024,
    )
    host_share: float = flag(1.0, "Share of the host's cores and memory to use.", minimum=0.001, maximum=1)
    turn_file: Path | None = flag(None, "Lock file for CPU workers whose cores overlap.")
    first_core: int = flag(0, "Its first core in --turn-file. Nothing is pinned.", minimum=0, maximum=65535)
    cpu_kernels: str = flag(
        "auto", "tuned needs x86-64 or aarch64; portable is plain torch.", choices=("auto", "tuned", "portable")
    )
    cuda_kernels: str = flag(
        "auto",
        "For quantized weights. timed also tries torch's at the start; auto is triton.",
        choices=("auto", "triton", "timed"),
    )
    start_cache_size: ByteSize = flag(ByteSize(20 << 30), "Disk for packed weights, for the next start. 0 is off.")
    gpu_memory_utilization: float | None = flag(
        None,
        f"Share of GPU memory to fill. [default: {GPU_MEMORY_UTILIZATION}]",
        minimum=0.01,
        maximum=1,
    )
    enforce_eager: bool = flag(False, "Use no CUDA graphs.")
    max_model_len: int | None = flag(
        None, "Most prompt plus output tokens. [default: the model's, memory allowing]", minimum=2
    )
    disable_sliding_window: bool = flag(False, "End the context at the model's sliding window.")
    max_num_seqs: int | None = flag(
        None, "Most requests in continuous batching. [default: 64 on cpu]", minimum=1, maximum=4096
    )
    max_num_batched_tokens: int | None = flag(
        None, "Tokens in a step, for chunked prefill. [default: 512 on cpu]", minimum=1, maximum=1 << 20
    )
    max_microbatch_tokens: int | None = flag(
        None, "Tokens in a pass; bounds activation memory. [default: 256 on cpu]", minimum=1
    )
    num_kv_blocks: int | None = flag(
        None, "64-token blocks, counting one for padding. [default: 25% of free memory on cpu]", minimum=2
    )
    num_window_blocks: int | None = flag(
        None, "Blocks for layers with a sliding window. 0 shares the first pool. [default: as needed]", minimum=0
    )
    num_snapshots: int | None = flag(
        None, "Snapshots of a recurrent state, for prefix caching. [default: as memory allows]", minimum=0
    )
    max_batch_tkv: int | None = flag(
        None,
        "Spyre's limit on batch size x padded length.",
        minimum=1,
        aliases=("VLLM_DT_MAX_BATCH_TKV_LIMIT",),
    )
    tensor_parallel_size: int = flag(
        1, "GPUs, Spyre cards or CPU sockets that share one model.", minimum=1, maximum=MAX_TENSOR_PARALLEL_SIZE
    )
    quantization: str | None = flag(
        None, "Round a float checkpoint while loading. fp8 is for cuda.", choices=("int8", "int4", "fp8")
    )
    kv_cache_dtype: str = flag(
        "auto",
        "On cpu, auto is float32, or float16 if quantized. int8 is for cpu, and fp8 for cuda.",
        choices=("auto", "float32", "float16", "bfloat16", "int8", "fp8"),
    )
    kv_store: str | None = flag(None, "A folder or valkey://HOST:PORT, where KV blocks outlive the worker.")
    kv_store_size: ByteSize | None = flag(None, f"Disk for a --kv-store folder. [default: {KV_STORE_SIZE}]")
    kv_store_password: str | None = flag(None, "Password of a --kv-store server.")
    kv_store_timeout: float = flag(0.25, "Seconds that the store may fall behind computing.", minimum=0, maximum=3600)
    role: str = flag("both", "Disaggregated prefill, through --kv-store.", choices=("both", "prefill", "decode"))
    speculate: bool = flag(True, "Speculative decoding, from the request's text and grammar.")
    draft_model: str | None = flag(None, "A small model with the same tokenizer, for drafts.")
    speculative_config: str | None = flag(None, "vLLM's JSON, for ngram or draft_model.")
    revision: str | None = flag(None, "The hub's branch, tag or commit. [default: main]")
    served_model_aliases: str | None = flag(None, "Further names, as NAME,...")
    replace: bool = flag(False, "Take over the name from other weights.")
    chat_template: Path | None = flag(None, "A Jinja or JSON file. [default: the model's]")
    tool_call_parser: str | None = flag(None, "Tool call format. [default: the template's]", choices=CALL_FORMATS)
    reasoning_parser: str | None = flag(None, "Reasoning format. [default: the template's]", choices=REASONING_FORMATS)
    generation_config: str | None = flag(None, "auto applies the model's own sampling defaults.", choices=("auto",))
    mmproj: Path | None = flag(None, "A GGUF model's image projector. [default: the only one beside it]")
    limit_mm_per_prompt: tuple[str, ...] = flag(
        (), f'Most images in a request, as image=N or {{"image": N}}. [default: {DEFAULT_IMAGE_LIMIT}]'
    )
    language_model_only: bool = flag(False, "Take no images, and leave the image tower unloaded.")
    lora_modules: tuple[str, ...] = flag((), "LoRA adapters in PEFT's format, as NAME=PATH. PATH may be a hub name.")
    lora_dir: Path | None = flag(None, "The folder from which adapters may be loaded while serving.")
    max_loras: int | None = flag(
        None,
        f"Adapters in one pass on cuda; more take more passes. No effect on cpu. [default: up to {CUDA_MAX_LORAS}]",
        minimum=1,
        maximum=1024,
    )
    max_lora_rank: int | None = flag(
        None,
        f"Highest rank. [default: {MAX_LORA_RANK} on cpu; on cuda that of --lora-modules, and with --lora-dir at "
        f"least {CUDA_LORA_RANK}]",
        minimum=1,
        maximum=4096,
    )
    compile_cache: Path | None = flag(None, "Folder for Spyre's compiled programs.")
    require_precompiled: bool = flag(
        False,
        "Fail if --compile-cache lacks a program.",
        aliases=upstream_names("REQUIRE_PRECOMPILED_DECODERS"),
    )
    max_load_processes: int = flag(
        0,
        "Spyre ranks that load or compile at once. 0 is all.",
        minimum=0,
        aliases=upstream_names("MAX_LOAD_PROCESSES"),
    )
    warmup_prompt_lens: str | None = flag(
        None,
        "A Spyre encoder's compiled lengths, as N,... [default: --max-model-len, or up to 512]",
        aliases=upstream_names("WARMUP_PROMPT_LENS"),
    )
    warmup_batch_sizes: str | None = flag(
        None,
        "The batch size of each. [default: --max-num-seqs, or 8]",
        aliases=upstream_names("WARMUP_BATCH_SIZES"),
    )

    @property
    def serves_adapters(self) -> bool:
        return bool(self.lora_modules or self.lora_dir)


@dataclass(frozen=True)
class CompileSettings(WorkerSettings):
    """Those of `steeple compile`: a Spyre worker that needs no card, and ends after its warm-up."""

    compile_only: ClassVar[bool] = True

    device: str = flag("spyre", "What the programs are for.", choices=("spyre",))
