from steeple.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pool(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOL_UNSPECIFIED: _ClassVar[Pool]
    POOL_FULL: _ClassVar[Pool]
    POOL_WINDOW: _ClassVar[Pool]
    POOL_SNAPSHOT: _ClassVar[Pool]
POOL_UNSPECIFIED: Pool
POOL_FULL: Pool
POOL_WINDOW: Pool
POOL_SNAPSHOT: Pool

class ExecuteRequest(_message.Message):
    __slots__ = ("step", "releases", "admissions", "slots", "starts", "counts", "samples", "num_decodes", "new_block_slots", "new_blocks", "preparations", "burst_seconds", "hurry", "inputs", "claims", "new_window_blocks", "new_snapshots", "image_releases", "images", "encode_seconds", "published", "loads", "handoffs", "adapter_loads", "adapter_releases")
    STEP_FIELD_NUMBER: _ClassVar[int]
    RELEASES_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    NUM_DECODES_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCK_SLOTS_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PREPARATIONS_FIELD_NUMBER: _ClassVar[int]
    BURST_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HURRY_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    NEW_WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NEW_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_RELEASES_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ENCODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    HANDOFFS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_LOADS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_RELEASES_FIELD_NUMBER: _ClassVar[int]
    step: int
    releases: _containers.RepeatedScalarFieldContainer[int]
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    slots: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    samples: _containers.RepeatedScalarFieldContainer[bool]
    num_decodes: int
    new_block_slots: _containers.RepeatedScalarFieldContainer[int]
    new_blocks: _containers.RepeatedScalarFieldContainer[int]
    preparations: _containers.RepeatedCompositeFieldContainer[Preparation]
    burst_seconds: float
    hurry: bool
    inputs: _containers.RepeatedCompositeFieldContainer[EncoderInput]
    claims: Claims
    new_window_blocks: _containers.RepeatedScalarFieldContainer[int]
    new_snapshots: _containers.RepeatedScalarFieldContainer[int]
    image_releases: _containers.RepeatedScalarFieldContainer[bytes]
    images: _containers.RepeatedCompositeFieldContainer[ImageFile]
    encode_seconds: float
    published: _containers.RepeatedCompositeFieldContainer[CachedBlocks]
    loads: _containers.RepeatedCompositeFieldContainer[Load]
    handoffs: _containers.RepeatedCompositeFieldContainer[Handoff]
    adapter_loads: _containers.RepeatedCompositeFieldContainer[AdapterLoad]
    adapter_releases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, step: _Optional[int] = ..., releases: _Optional[_Iterable[int]] = ..., admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ..., slots: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., samples: _Optional[_Iterable[bool]] = ..., num_decodes: _Optional[int] = ..., new_block_slots: _Optional[_Iterable[int]] = ..., new_blocks: _Optional[_Iterable[int]] = ..., preparations: _Optional[_Iterable[_Union[Preparation, _Mapping]]] = ..., burst_seconds: _Optional[float] = ..., hurry: bool = ..., inputs: _Optional[_Iterable[_Union[EncoderInput, _Mapping]]] = ..., claims: _Optional[_Union[Claims, _Mapping]] = ..., new_window_blocks: _Optional[_Iterable[int]] = ..., new_snapshots: _Optional[_Iterable[int]] = ..., image_releases: _Optional[_Iterable[bytes]] = ..., images: _Optional[_Iterable[_Union[ImageFile, _Mapping]]] = ..., encode_seconds: _Optional[float] = ..., published: _Optional[_Iterable[_Union[CachedBlocks, _Mapping]]] = ..., loads: _Optional[_Iterable[_Union[Load, _Mapping]]] = ..., handoffs: _Optional[_Iterable[_Union[Handoff, _Mapping]]] = ..., adapter_loads: _Optional[_Iterable[_Union[AdapterLoad, _Mapping]]] = ..., adapter_releases: _Optional[_Iterable[str]] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "fingerprint", "changed_at", "revision", "path")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: str
    changed_at: int
    revision: str
    path: str
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[str] = ..., changed_at: _Optional[int] = ..., revision: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class AdapterLoad(_message.Message):
    __slots__ = ("id", "path", "fingerprint")
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    id: int
    path: str
    fingerprint: str
    def __init__(self, id: _Optional[int] = ..., path: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class AdapterNews(_message.Message):
    __slots__ = ("id", "fingerprint", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    fingerprint: str
    error: str
    def __init__(self, id: _Optional[int] = ..., fingerprint: _Optional[str] = ..., error: _Optional[str] = ...) -> None: ...

class CachedBlocks(_message.Message):
    __slots__ = ("pool", "blocks", "hashes")
    POOL_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    pool: Pool
    blocks: _containers.RepeatedScalarFieldContainer[int]
    hashes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, pool: _Optional[_Union[Pool, str]] = ..., blocks: _Optional[_Iterable[int]] = ..., hashes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class CacheListing(_message.Message):
    __slots__ = ("pools", "images", "adapters")
    POOLS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.RepeatedCompositeFieldContainer[CachedBlocks]
    images: _containers.RepeatedCompositeFieldContainer[ImageFile]
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    def __init__(self, pools: _Optional[_Iterable[_Union[CachedBlocks, _Mapping]]] = ..., images: _Optional[_Iterable[_Union[ImageFile, _Mapping]]] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("slot", "hashes", "blocks", "window_blocks", "snapshot", "compute_seconds")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    hashes: _containers.RepeatedScalarFieldContainer[bytes]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    window_blocks: _containers.RepeatedScalarFieldContainer[int]
    snapshot: int
    compute_seconds: float
    def __init__(self, slot: _Optional[int] = ..., hashes: _Optional[_Iterable[bytes]] = ..., blocks: _Optional[_Iterable[int]] = ..., window_blocks: _Optional[_Iterable[int]] = ..., snapshot: _Optional[int] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class Handoff(_message.Message):
    __slots__ = ("slot", "hashes", "compute_seconds")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    hashes: _containers.RepeatedScalarFieldContainer[bytes]
    compute_seconds: float
    def __init__(self, slot: _Optional[int] = ..., hashes: _Optional[_Iterable[bytes]] = ..., compute_seconds: _Optional[float] = ...) -> None: ...

class TransferEnd(_message.Message):
    __slots__ = ("slot", "step", "num_blocks", "can_resume")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CAN_RESUME_FIELD_NUMBER: _ClassVar[int]
    slot: int
    step: int
    num_blocks: int
    can_resume: bool
    def __init__(self, slot: _Optional[int] = ..., step: _Optional[int] = ..., num_blocks: _Optional[int] = ..., can_resume: bool = ...) -> None: ...

class StoreNews(_message.Message):
    __slots__ = ("end", "num_written", "num_dropped", "num_errors")
    END_FIELD_NUMBER: _ClassVar[int]
    NUM_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    NUM_DROPPED_FIELD_NUMBER: _ClassVar[int]
    NUM_ERRORS_FIELD_NUMBER: _ClassVar[int]
    end: TransferEnd
    num_written: int
    num_dropped: int
    num_errors: int
    def __init__(self, end: _Optional[_Union[TransferEnd, _Mapping]] = ..., num_written: _Optional[int] = ..., num_dropped: _Optional[int] = ..., num_errors: _Optional[int] = ...) -> None: ...

class ImageFile(_message.Message):
    __slots__ = ("hash", "data", "num_tokens")
    HASH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    hash: bytes
    data: bytes
    num_tokens: int
    def __init__(self, hash: _Optional[bytes] = ..., data: _Optional[bytes] = ..., num_tokens: _Optional[int] = ...) -> None: ...

class ImageSpan(_message.Message):
    __slots__ = ("hash", "start", "end", "num_tokens", "columns")
    HASH_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    hash: bytes
    start: int
    end: int
    num_tokens: int
    columns: int
    def __init__(self, hash: _Optional[bytes] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., num_tokens: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class EncodedImage(_message.Message):
    __slots__ = ("hash", "error", "invalid")
    HASH_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    hash: bytes
    error: str
    invalid: bool
    def __init__(self, hash: _Optional[bytes] = ..., error: _Optional[str] = ..., invalid: bool = ...) -> None: ...

class Claims(_message.Message):
    __slots__ = ("claims", "adapters")
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    claims: _containers.RepeatedCompositeFieldContainer[Claim]
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    def __init__(self, claims: _Optional[_Iterable[_Union[Claim, _Mapping]]] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("revision", "name", "aliases", "granted_at", "replaces", "is_held", "is_revoked", "version")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    GRANTED_AT_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    IS_HELD_FIELD_NUMBER: _ClassVar[int]
    IS_REVOKED_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    revision: str
    name: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    granted_at: int
    replaces: bool
    is_held: bool
    is_revoked: bool
    version: int
    def __init__(self, revision: _Optional[str] = ..., name: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., granted_at: _Optional[int] = ..., replaces: bool = ..., is_held: bool = ..., is_revoked: bool = ..., version: _Optional[int] = ...) -> None: ...

class EncoderInput(_message.Message):
    __slots__ = ("token_ids", "second_start", "prompt_len")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SECOND_START_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    second_start: int
    prompt_len: int
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., second_start: _Optional[int] = ..., prompt_len: _Optional[int] = ...) -> None: ...

class Preparation(_message.Message):
    __slots__ = ("slot", "sampling", "same_as_slot", "output_ids")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SAME_AS_SLOT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    sampling: Sampling
    same_as_slot: int
    output_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slot: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., same_as_slot: _Optional[int] = ..., output_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("slot", "request_id", "token_ids", "prompt_len", "shared_blocks", "sampling", "same_as_slot", "trace_id", "seed", "skips_prompt_logprobs", "max_len", "shared_window_blocks", "snapshot", "images", "num_partial_tokens", "adapter")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    SHARED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SAME_AS_SLOT_FIELD_NUMBER: _ClassVar[int]
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SKIPS_PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MAX_LEN_FIELD_NUMBER: _ClassVar[int]
    SHARED_WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    NUM_PARTIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    slot: int
    request_id: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_len: int
    shared_blocks: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    same_as_slot: int
    trace_id: str
    seed: int
    skips_prompt_logprobs: bool
    max_len: int
    shared_window_blocks: _containers.RepeatedScalarFieldContainer[int]
    snapshot: int
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    num_partial_tokens: int
    adapter: str
    def __init__(self, slot: _Optional[int] = ..., request_id: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., prompt_len: _Optional[int] = ..., shared_blocks: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., same_as_slot: _Optional[int] = ..., trace_id: _Optional[str] = ..., seed: _Optional[int] = ..., skips_prompt_logprobs: bool = ..., max_len: _Optional[int] = ..., shared_window_blocks: _Optional[_Iterable[int]] = ..., snapshot: _Optional[int] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ..., num_partial_tokens: _Optional[int] = ..., adapter: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids", "min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs", "prompt_logprobs", "grammar")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    prompt_logprobs: int
    grammar: str
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., grammar: _Optional[str] = ...) -> None: ...

class ExecuteResponse(_message.Message):
    __slots__ = ("step", "token_ids", "details", "seconds", "draining", "compiling", "yields", "num_steps", "drafted", "accepted", "outputs", "unreplayed", "encoded", "encode_seconds", "listing", "store", "adapter")
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: TokenDetail
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[TokenDetail, _Mapping]] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    COMPILING_FIELD_NUMBER: _ClassVar[int]
    YIELDS_FIELD_NUMBER: _ClassVar[int]
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    UNREPLAYED_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    ENCODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    step: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    details: _containers.MessageMap[int, TokenDetail]
    seconds: float
    draining: bool
    compiling: _containers.RepeatedScalarFieldContainer[int]
    yields: _containers.RepeatedScalarFieldContainer[int]
    num_steps: int
    drafted: _containers.RepeatedScalarFieldContainer[int]
    accepted: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedScalarFieldContainer[bytes]
    unreplayed: _containers.RepeatedScalarFieldContainer[int]
    encoded: _containers.RepeatedCompositeFieldContainer[EncodedImage]
    encode_seconds: float
    listing: CacheListing
    store: StoreNews
    adapter: AdapterNews
    def __init__(self, step: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., details: _Optional[_Mapping[int, TokenDetail]] = ..., seconds: _Optional[float] = ..., draining: bool = ..., compiling: _Optional[_Iterable[int]] = ..., yields: _Optional[_Iterable[int]] = ..., num_steps: _Optional[int] = ..., drafted: _Optional[_Iterable[int]] = ..., accepted: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[bytes]] = ..., unreplayed: _Optional[_Iterable[int]] = ..., encoded: _Optional[_Iterable[_Union[EncodedImage, _Mapping]]] = ..., encode_seconds: _Optional[float] = ..., listing: _Optional[_Union[CacheListing, _Mapping]] = ..., store: _Optional[_Union[StoreNews, _Mapping]] = ..., adapter: _Optional[_Union[AdapterNews, _Mapping]] = ...) -> None: ...

class TokenDetail(_message.Message):
    __slots__ = ("logprobs", "prompt_logprobs", "error", "invalid")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    logprobs: _inference_pb2.Logprobs
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Logprobs]
    error: str
    invalid: bool
    def __init__(self, logprobs: _Optional[_Union[_inference_pb2.Logprobs, _Mapping]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[_inference_pb2.Logprobs, _Mapping]]] = ..., error: _Optional[str] = ..., invalid: bool = ...) -> None: ...
