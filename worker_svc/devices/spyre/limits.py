"""Chooses the shapes that the compiler and the scheduler are told: from the user, else known models, else defaults."""

import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from steeple.common.blocks import BLOCK_SIZE, round_up
from steeple.common.settings import StartupError
from worker_svc.checkpoint import Checkpoint
from worker_svc.settings import WorkerSettings

DEFAULT_CHUNK = 1024
# What a card is known to take for any model.
MAX_CONTEXT, MAX_SEQUENCES, MAX_BATCH_TKV = 32768, 32, 131072


@dataclass(frozen=True)
class CompiledSizes:
    ranks: int
    max_model_len: int
    max_num_seqs: int
    chunk: int
    max_batch_tkv: int
    # None leaves it to the memory that is free.
    num_blocks: int | None
    known_model: str | None
    listed: bool

    @property
    def compiled_len(self) -> int:
        """Padding can carry a decode's tkv to the end of the last block."""
        return round_up(self.max_model_len)


Shapes = CompiledSizes  # Its released name.


def choose_shapes(settings: WorkerSettings, checkpoint: Checkpoint) -> CompiledSizes:
    card, ranks = settings.device == "spyre", settings.tensor_parallel_size
    if settings.max_microbatch_tokens or (card and settings.cpu_kernels != "auto"):
        raise StartupError("--max-microbatch-tokens and --cpu-kernels do not apply to Spyre, whose shapes are fixed")
    _check_ranks(checkpoint, ranks)
    model = _known_model(checkpoint.config)
    asked = {"ranks": ranks, "context": settings.max_model_len, "sequences": settings.max_num_seqs}
    fitting = (c for c in model.get("configurations", ()) if all(v in (None, c[k]) for k, v in asked.items()))
    listed: dict[str, int] = next(fitting, {})

    length = checkpoint.max_model_len(settings.max_model_len or listed.get("context"))
    length = length if settings.max_model_len else min(length, MAX_CONTEXT)
    compiled = round_up(length)
    # By default a power of two, as many as can decode together at full length.
    default_sequences = min(MAX_SEQUENCES, 1 << max(2, (MAX_BATCH_TKV // compiled).bit_length() - 1))
    sequences = settings.max_num_seqs or listed.get("sequences") or default_sequences
    if card and (length > MAX_CONTEXT or sequences > MAX_SEQUENCES):
        raise StartupError(f"a card takes at most --max-model-len {MAX_CONTEXT} and --max-num-seqs {MAX_SEQUENCES}")

    preferred = model.get("chunk_by_ranks", {}).get(str(ranks), DEFAULT_CHUNK)
    chunk = settings.max_num_batched_tokens or min(preferred, max(BLOCK_SIZE, length // BLOCK_SIZE * BLOCK_SIZE))
    if chunk % BLOCK_SIZE or chunk > compiled:
        raise StartupError(
            f"--max-num-batched-tokens is Spyre's chunk size: it must be a multiple of {BLOCK_SIZE}, "
            f"and at most the context of {compiled}, not {chunk}"
        )
    volume = min(compiled * sequences, MAX_BATCH_TKV) if card and not listed else compiled * sequences
    volume = settings.max_batch_tkv or listed.get("batch_tkv") or volume
    if volume < length:
        raise StartupError(
            f"--max-batch-tkv {volume} is below the context of {length}: a lone request could never decode"
        )

    blocks = settings.num_kv_blocks
    if card:
        blocks = _card_pool(blocks or listed.get("blocks"), compiled, sequences, volume)
    return CompiledSizes(ranks, length, sequences, chunk, volume, blocks, model.get("name"), bool(listed))


def _card_pool(asked: int | None, length: int, sequences: int, volume: int) -> int:
    """The compiler wants a multiple of the batch size, with room for its largest batch."""
    full = sequences * (length // BLOCK_SIZE)
    blocks = asked // sequences * sequences if asked else round_up(full + 1, sequences)
    if blocks < (minimum := min(full, volume // BLOCK_SIZE) + 1):
        raise StartupError(
            f"--num-kv-blocks {asked} rounds down to {blocks}, and the compiler needs at least {minimum}"
        )
    return blocks


def _check_ranks(checkpoint: Checkpoint, ranks: int) -> None:
    config, width = checkpoint.config, checkpoint.mlp_width
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % ranks or width % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise StartupError(
            f"--tensor-parallel-size {ranks} must divide the model's {heads} heads and its feed-forward width of "
            f"{width}, and divide or be a multiple of its {kv_heads} KV heads"
        )


def _known_model(config: Any) -> dict[str, Any]:
    models = tomllib.loads(files(__package__).joinpath("known_models.toml").read_text())["model"]
    return next((m for m in models if all(getattr(config, k, None) == v for k, v in m["architecture"].items())), {})
