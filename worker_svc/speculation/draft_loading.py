"""Opens a draft model beside the large one."""

from dataclasses import replace

from tokenizers import Tokenizer

from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import Model
from worker_svc.devices import Device
from worker_svc.devices.choice import open_device
from worker_svc.devices.cpu import use_tuned_kernels
from worker_svc.devices.warm_start import open_model
from worker_svc.models.cached_checkpoint import AnyCheckpoint
from worker_svc.models.checkpoint.description import describe_text
from worker_svc.settings import WorkerSettings
from worker_svc.speculation.draft_model import DraftModel


def open_draft_checkpoint(settings: WorkerSettings, name: str, model: Model) -> AnyCheckpoint:
    checkpoint = open_model(replace(settings, model=name, quantization=None, revision=None))
    if checkpoint.spec.recurrents:
        raise StartupError(
            f"the draft model {name} has recurrent layers, whose state cannot take back a rejected draft. "
            "Use one without them, or leave --draft-model out for drafts from the request's own text"
        )
    ours = _tokens(model)
    theirs = _tokens(checkpoint.derive("tokenizer", (), describe_text))
    if ours != theirs:
        differing = min(token_id for token_id, _ in ours.items() ^ theirs.items())
        raise StartupError(
            f"the draft model {name} has another tokenizer than {settings.model}: "
            f"its token {differing} is {theirs.get(differing)!r}, not {ours.get(differing)!r}"
        )
    return checkpoint


def load_draft_model(settings: WorkerSettings, checkpoint: AnyCheckpoint, large: Device, model: Model) -> DraftModel:
    limits = large.limits
    if limits.device == "cpu" and use_tuned_kernels(settings.cpu_kernels) and not checkpoint.quantization:
        checkpoint = checkpoint.rounded("int8")  # A third faster, and its drafts hardly change.
    max_len = min(limits.max_model_len, checkpoint.max_model_len(None))
    own = replace(settings, device=limits.device, max_model_len=max_len, max_num_seqs=limits.max_num_seqs)
    # Its windows need not be the large model's, so all its layers keep every block.
    own = replace(own, num_kv_blocks=limits.num_blocks, num_window_blocks=0)
    own = replace(own, lora_modules=(), lora_dir=None)  # The adapters are the large model's.
    own = replace(own, tensor_parallel_size=1)  # It is small, and runs on rank 0 alone.
    own = replace(own, cuda_kernels="auto")  # The KV pool has left no room for a second copy of its weights.
    return DraftModel(open_device(own, checkpoint), min(model.vocab_size, checkpoint.spec.vocab_size))


def _tokens(model: Model) -> dict[int, str]:
    """By id. A GGUF file names the ids that pad its vocabulary, and those are left out."""
    if not model.tokenizer_json:
        return {}
    vocabulary = Tokenizer.from_str(model.tokenizer_json).get_vocab()
    return {token_id: token for token, token_id in vocabulary.items() if token != f"[PAD{token_id}]"}
