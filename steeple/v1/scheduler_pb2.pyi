from steeple.v1 import inference_pb2 as _inference_pb2
from steeple.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SessionRequest(_message.Message):
    __slots__ = ("call", "endings", "greeting")
    CALL_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    call: Call
    endings: _containers.RepeatedCompositeFieldContainer[Ending]
    greeting: Greeting
    def __init__(self, call: _Optional[_Union[Call, _Mapping]] = ..., endings: _Optional[_Iterable[_Union[Ending, _Mapping]]] = ..., greeting: _Optional[_Union[Greeting, _Mapping]] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("claims", "model_timeout_seconds")
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    MODEL_TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    claims: _worker_pb2.Claims
    model_timeout_seconds: float
    def __init__(self, claims: _Optional[_Union[_worker_pb2.Claims, _Mapping]] = ..., model_timeout_seconds: _Optional[float] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("request_id", "sampling", "priority", "cache_salt", "awaits_ending", "traceparent", "open_ended", "prompts", "revision", "model", "kind", "job", "waited_seconds", "images", "tenant", "adapter", "key", "prompt_only")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    AWAITS_ENDING_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    OPEN_ENDED_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_ONLY_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    sampling: _worker_pb2.Sampling
    priority: int
    cache_salt: str
    awaits_ending: bool
    traceparent: str
    open_ended: bool
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    revision: str
    model: str
    kind: _inference_pb2.ModelKind
    job: EncoderJob
    waited_seconds: float
    images: _containers.RepeatedCompositeFieldContainer[_worker_pb2.ImageFile]
    tenant: Tenant
    adapter: _worker_pb2.Adapter
    key: int
    prompt_only: bool
    def __init__(self, request_id: _Optional[str] = ..., sampling: _Optional[_Union[_worker_pb2.Sampling, _Mapping]] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[str] = ..., awaits_ending: bool = ..., traceparent: _Optional[str] = ..., open_ended: bool = ..., prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., revision: _Optional[str] = ..., model: _Optional[str] = ..., kind: _Optional[_Union[_inference_pb2.ModelKind, str]] = ..., job: _Optional[_Union[EncoderJob, _Mapping]] = ..., waited_seconds: _Optional[float] = ..., images: _Optional[_Iterable[_Union[_worker_pb2.ImageFile, _Mapping]]] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ..., adapter: _Optional[_Union[_worker_pb2.Adapter, _Mapping]] = ..., key: _Optional[int] = ..., prompt_only: bool = ...) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("name", "weight", "max_concurrent", "tokens_per_minute", "cache_group")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUP_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: float
    max_concurrent: int
    tokens_per_minute: int
    cache_group: str
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[float] = ..., max_concurrent: _Optional[int] = ..., tokens_per_minute: _Optional[int] = ..., cache_group: _Optional[str] = ...) -> None: ...

class EncoderJob(_message.Message):
    __slots__ = ("submission", "inputs", "num_tokens")
    SUBMISSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    submission: Submission
    inputs: _containers.RepeatedCompositeFieldContainer[_worker_pb2.EncoderInput]
    num_tokens: int
    def __init__(self, submission: _Optional[_Union[Submission, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[_worker_pb2.EncoderInput, _Mapping]]] = ..., num_tokens: _Optional[int] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("tokens", "max_tokens", "choices", "images")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    tokens: _inference_pb2.TokenIds
    max_tokens: int
    choices: _containers.RepeatedCompositeFieldContainer[Submission]
    images: _containers.RepeatedCompositeFieldContainer[_worker_pb2.ImageSpan]
    def __init__(self, tokens: _Optional[_Union[_inference_pb2.TokenIds, _Mapping]] = ..., max_tokens: _Optional[int] = ..., choices: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., images: _Optional[_Iterable[_Union[_worker_pb2.ImageSpan, _Mapping]]] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("key", "id_suffix", "seed", "wants_prompt_logprobs", "output_ids", "elapsed_seconds", "timeout_seconds", "resumption", "choice")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ID_SUFFIX_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    WANTS_PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESUMPTION_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    key: int
    id_suffix: str
    seed: int
    wants_prompt_logprobs: bool
    output_ids: _containers.RepeatedScalarFieldContainer[int]
    elapsed_seconds: float
    timeout_seconds: float
    resumption: Resumption
    choice: int
    def __init__(self, key: _Optional[int] = ..., id_suffix: _Optional[str] = ..., seed: _Optional[int] = ..., wants_prompt_logprobs: bool = ..., output_ids: _Optional[_Iterable[int]] = ..., elapsed_seconds: _Optional[float] = ..., timeout_seconds: _Optional[float] = ..., resumption: _Optional[_Union[Resumption, _Mapping]] = ..., choice: _Optional[int] = ...) -> None: ...

class Resumption(_message.Message):
    __slots__ = ("submitted_seconds", "first_token_seconds", "last_token_seconds", "count")
    SUBMITTED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    submitted_seconds: float
    first_token_seconds: float
    last_token_seconds: float
    count: int
    def __init__(self, submitted_seconds: _Optional[float] = ..., first_token_seconds: _Optional[float] = ..., last_token_seconds: _Optional[float] = ..., count: _Optional[int] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("key", "reason", "num_tokens", "withdrawn")
    KEY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    key: int
    reason: _inference_pb2.FinishReason
    num_tokens: int
    withdrawn: bool
    def __init__(self, key: _Optional[int] = ..., reason: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., num_tokens: _Optional[int] = ..., withdrawn: bool = ...) -> None: ...

class SessionResponse(_message.Message):
    __slots__ = ("updates", "model", "capacity")
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    model: Model
    capacity: Capacity
    def __init__(self, updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., capacity: _Optional[_Union[Capacity, _Mapping]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("key", "token_id", "detail", "finish_reason", "timings", "error_code", "error", "outputs", "invalid_image", "retry_after_seconds", "rate_limits")
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class RateLimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    ERROR_CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INVALID_IMAGE_FIELD_NUMBER: _ClassVar[int]
    RETRY_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITS_FIELD_NUMBER: _ClassVar[int]
    key: int
    token_id: int
    detail: _worker_pb2.TokenDetail
    finish_reason: _inference_pb2.FinishReason
    timings: _inference_pb2.Timings
    error_code: int
    error: str
    outputs: _containers.ScalarMap[int, bytes]
    invalid_image: bytes
    retry_after_seconds: float
    rate_limits: _containers.ScalarMap[str, str]
    def __init__(self, key: _Optional[int] = ..., token_id: _Optional[int] = ..., detail: _Optional[_Union[_worker_pb2.TokenDetail, _Mapping]] = ..., finish_reason: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., timings: _Optional[_Union[_inference_pb2.Timings, _Mapping]] = ..., error_code: _Optional[int] = ..., error: _Optional[str] = ..., outputs: _Optional[_Mapping[int, bytes]] = ..., invalid_image: _Optional[bytes] = ..., retry_after_seconds: _Optional[float] = ..., rate_limits: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Capacity(_message.Message):
    __slots__ = ("ready", "max_model_len", "draining", "revisions", "routes", "claims")
    READY_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    max_model_len: int
    draining: bool
    revisions: _containers.RepeatedCompositeFieldContainer[RevisionCapacity]
    routes: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Claim]
    claims: _worker_pb2.Claims
    def __init__(self, ready: bool = ..., max_model_len: _Optional[int] = ..., draining: bool = ..., revisions: _Optional[_Iterable[_Union[RevisionCapacity, _Mapping]]] = ..., routes: _Optional[_Iterable[_Union[_worker_pb2.Claim, _Mapping]]] = ..., claims: _Optional[_Union[_worker_pb2.Claims, _Mapping]] = ...) -> None: ...

class RevisionCapacity(_message.Message):
    __slots__ = ("revision", "ready", "max_model_len", "has_workers", "adapters")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    HAS_WORKERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    revision: str
    ready: bool
    max_model_len: int
    has_workers: bool
    adapters: _containers.RepeatedCompositeFieldContainer[AdapterCapacity]
    def __init__(self, revision: _Optional[str] = ..., ready: bool = ..., max_model_len: _Optional[int] = ..., has_workers: bool = ..., adapters: _Optional[_Iterable[_Union[AdapterCapacity, _Mapping]]] = ...) -> None: ...

class AdapterCapacity(_message.Message):
    __slots__ = ("adapter", "ready", "error")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    adapter: _worker_pb2.Adapter
    ready: bool
    error: str
    def __init__(self, adapter: _Optional[_Union[_worker_pb2.Adapter, _Mapping]] = ..., ready: bool = ..., error: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "fingerprint", "vocab_size", "eos_token_ids", "tokenizer_json", "chat_templates", "special_tokens", "kind", "aliases", "encoder", "call_format", "reasoning_format", "revision", "sampling_defaults", "suppressed_token_ids", "vision", "why_no_images")
    class ChatTemplatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SpecialTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    ENCODER_FIELD_NUMBER: _ClassVar[int]
    CALL_FORMAT_FIELD_NUMBER: _ClassVar[int]
    REASONING_FORMAT_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VISION_FIELD_NUMBER: _ClassVar[int]
    WHY_NO_IMAGES_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: str
    vocab_size: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    tokenizer_json: str
    chat_templates: _containers.ScalarMap[str, str]
    special_tokens: _containers.ScalarMap[str, str]
    kind: _inference_pb2.ModelKind
    aliases: _containers.RepeatedScalarFieldContainer[str]
    encoder: Encoder
    call_format: str
    reasoning_format: str
    revision: str
    sampling_defaults: _containers.ScalarMap[str, float]
    suppressed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    vision: Vision
    why_no_images: str
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[str] = ..., vocab_size: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., tokenizer_json: _Optional[str] = ..., chat_templates: _Optional[_Mapping[str, str]] = ..., special_tokens: _Optional[_Mapping[str, str]] = ..., kind: _Optional[_Union[_inference_pb2.ModelKind, str]] = ..., aliases: _Optional[_Iterable[str]] = ..., encoder: _Optional[_Union[Encoder, _Mapping]] = ..., call_format: _Optional[str] = ..., reasoning_format: _Optional[str] = ..., revision: _Optional[str] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., suppressed_token_ids: _Optional[_Iterable[int]] = ..., vision: _Optional[_Union[Vision, _Mapping]] = ..., why_no_images: _Optional[str] = ...) -> None: ...

class Vision(_message.Message):
    __slots__ = ("max_images", "image_token_id", "tiled", "any_res", "rows", "grid")
    MAX_IMAGES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TILED_FIELD_NUMBER: _ClassVar[int]
    ANY_RES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    GRID_FIELD_NUMBER: _ClassVar[int]
    max_images: int
    image_token_id: int
    tiled: TiledLayout
    any_res: AnyResLayout
    rows: RowsLayout
    grid: GridLayout
    def __init__(self, max_images: _Optional[int] = ..., image_token_id: _Optional[int] = ..., tiled: _Optional[_Union[TiledLayout, _Mapping]] = ..., any_res: _Optional[_Union[AnyResLayout, _Mapping]] = ..., rows: _Optional[_Union[RowsLayout, _Mapping]] = ..., grid: _Optional[_Union[GridLayout, _Mapping]] = ...) -> None: ...

class TiledLayout(_message.Message):
    __slots__ = ("longest_edge", "tile_size", "tokens_per_tile", "splits")
    LONGEST_EDGE_FIELD_NUMBER: _ClassVar[int]
    TILE_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_TILE_FIELD_NUMBER: _ClassVar[int]
    SPLITS_FIELD_NUMBER: _ClassVar[int]
    longest_edge: int
    tile_size: int
    tokens_per_tile: int
    splits: bool
    def __init__(self, longest_edge: _Optional[int] = ..., tile_size: _Optional[int] = ..., tokens_per_tile: _Optional[int] = ..., splits: bool = ...) -> None: ...

class AnyResLayout(_message.Message):
    __slots__ = ("heights", "widths", "tile_size", "token_size")
    HEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    TILE_SIZE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    heights: _containers.RepeatedScalarFieldContainer[int]
    widths: _containers.RepeatedScalarFieldContainer[int]
    tile_size: int
    token_size: int
    def __init__(self, heights: _Optional[_Iterable[int]] = ..., widths: _Optional[_Iterable[int]] = ..., tile_size: _Optional[int] = ..., token_size: _Optional[int] = ...) -> None: ...

class RowsLayout(_message.Message):
    __slots__ = ("longest_edge", "token_size", "break_token_id", "end_token_id")
    LONGEST_EDGE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    BREAK_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    END_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    longest_edge: int
    token_size: int
    break_token_id: int
    end_token_id: int
    def __init__(self, longest_edge: _Optional[int] = ..., token_size: _Optional[int] = ..., break_token_id: _Optional[int] = ..., end_token_id: _Optional[int] = ...) -> None: ...

class GridLayout(_message.Message):
    __slots__ = ("min_pixels", "max_pixels", "token_size")
    MIN_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    min_pixels: int
    max_pixels: int
    token_size: int
    def __init__(self, min_pixels: _Optional[int] = ..., max_pixels: _Optional[int] = ..., token_size: _Optional[int] = ...) -> None: ...

class Encoder(_message.Message):
    __slots__ = ("dimensions", "normalizes", "prompts", "default_prompt_name", "activation", "uses_chat_template")
    class PromptsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZES_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PROMPT_NAME_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    USES_CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    dimensions: int
    normalizes: bool
    prompts: _containers.ScalarMap[str, str]
    default_prompt_name: str
    activation: str
    uses_chat_template: bool
    def __init__(self, dimensions: _Optional[int] = ..., normalizes: bool = ..., prompts: _Optional[_Mapping[str, str]] = ..., default_prompt_name: _Optional[str] = ..., activation: _Optional[str] = ..., uses_chat_template: bool = ...) -> None: ...

class AnnounceRequest(_message.Message):
    __slots__ = ("worker_id", "host", "port", "model", "limits", "timed_steps", "replaces", "claims")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    TIMED_STEPS_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    worker_id: str
    host: str
    port: int
    model: Model
    limits: WorkerLimits
    timed_steps: _containers.RepeatedCompositeFieldContainer[TimedStep]
    replaces: bool
    claims: _worker_pb2.Claims
    def __init__(self, worker_id: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., limits: _Optional[_Union[WorkerLimits, _Mapping]] = ..., timed_steps: _Optional[_Iterable[_Union[TimedStep, _Mapping]]] = ..., replaces: bool = ..., claims: _Optional[_Union[_worker_pb2.Claims, _Mapping]] = ...) -> None: ...

class WorkerLimits(_message.Message):
    __slots__ = ("device", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "num_blocks", "fixed_shapes", "max_batch_tkv", "speculates", "window", "num_window_blocks", "is_recurrent", "num_snapshots", "image_cache_tokens", "store_identity", "role")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FIXED_SHAPES_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_TKV_FIELD_NUMBER: _ClassVar[int]
    SPECULATES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    NUM_WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IS_RECURRENT_FIELD_NUMBER: _ClassVar[int]
    NUM_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORE_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    device: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    fixed_shapes: bool
    max_batch_tkv: int
    speculates: bool
    window: int
    num_window_blocks: int
    is_recurrent: bool
    num_snapshots: int
    image_cache_tokens: int
    store_identity: str
    role: str
    def __init__(self, device: _Optional[str] = ..., max_model_len: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., max_num_batched_tokens: _Optional[int] = ..., num_blocks: _Optional[int] = ..., fixed_shapes: bool = ..., max_batch_tkv: _Optional[int] = ..., speculates: bool = ..., window: _Optional[int] = ..., num_window_blocks: _Optional[int] = ..., is_recurrent: bool = ..., num_snapshots: _Optional[int] = ..., image_cache_tokens: _Optional[int] = ..., store_identity: _Optional[str] = ..., role: _Optional[str] = ...) -> None: ...

class TimedStep(_message.Message):
    __slots__ = ("num_tokens", "seconds")
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    num_tokens: int
    seconds: float
    def __init__(self, num_tokens: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class AnnounceResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetFleetRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetFleetResponse(_message.Message):
    __slots__ = ("status",)
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: _inference_pb2.GetStatusResponse
    def __init__(self, status: _Optional[_Union[_inference_pb2.GetStatusResponse, _Mapping]] = ...) -> None: ...

class ListRequestsRequest(_message.Message):
    __slots__ = ("tenant",)
    TENANT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    def __init__(self, tenant: _Optional[str] = ...) -> None: ...

class ListRequestsResponse(_message.Message):
    __slots__ = ("activity",)
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    activity: _inference_pb2.GetActivityResponse
    def __init__(self, activity: _Optional[_Union[_inference_pb2.GetActivityResponse, _Mapping]] = ...) -> None: ...

class EndCallRequest(_message.Message):
    __slots__ = ("call",)
    CALL_FIELD_NUMBER: _ClassVar[int]
    call: _inference_pb2.CancelRequest
    def __init__(self, call: _Optional[_Union[_inference_pb2.CancelRequest, _Mapping]] = ...) -> None: ...

class EndCallResponse(_message.Message):
    __slots__ = ("num_ended",)
    NUM_ENDED_FIELD_NUMBER: _ClassVar[int]
    num_ended: int
    def __init__(self, num_ended: _Optional[int] = ...) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("adapter", "replaces")
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    adapter: _worker_pb2.Adapter
    replaces: bool
    def __init__(self, adapter: _Optional[_Union[_worker_pb2.Adapter, _Mapping]] = ..., replaces: bool = ...) -> None: ...

class LoadAdapterResponse(_message.Message):
    __slots__ = ("adapter",)
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    adapter: _worker_pb2.Adapter
    def __init__(self, adapter: _Optional[_Union[_worker_pb2.Adapter, _Mapping]] = ...) -> None: ...

class UnloadAdapterRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class UnloadAdapterResponse(_message.Message):
    __slots__ = ("adapter",)
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    adapter: _worker_pb2.Adapter
    def __init__(self, adapter: _Optional[_Union[_worker_pb2.Adapter, _Mapping]] = ...) -> None: ...
