"""Lists an adapter's tensors, and copies them out of its file. Nothing is mapped, since the file may be overwritten."""

import os
import zipfile
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import torch

from worker_svc.adapters import AdapterError
from worker_svc.adapters.lora import AnyFloats
from worker_svc.host.resources import available_memory

SAFETENSORS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"
MAX_HEADER_BYTES = 8 << 20
# A load holds the weights as they were read and as they are packed. The third share is left for the steps.
MEMORY_FACTOR = 3

_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_TORCH_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_Size = Annotated[int, msgspec.Meta(ge=0)]


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.
    read: Callable[[], AnyFloats]

    @property
    def is_float(self) -> bool:
        return self.dtype in _DTYPES


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


def list_safetensors(file: BinaryIO) -> dict[str, StoredTensor]:
    size = os.fstat(file.fileno()).st_size
    header_bytes = int.from_bytes(file.read(8), "little")
    start = 8 + header_bytes
    if start > size or header_bytes > MAX_HEADER_BYTES:
        raise _damaged(SAFETENSORS_FILE, "it does not start with a header of safetensors, of 8 MiB at most")
    try:
        header = msgspec.json.decode(file.read(header_bytes), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _damaged(SAFETENSORS_FILE, error) from None
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, own_end = entry.data_offsets
        dtype = _DTYPES.get(entry.dtype)
        if first != end or (dtype and own_end - first != prod(entry.shape) * np.dtype(dtype).itemsize):
            raise _damaged(SAFETENSORS_FILE, f"{name:.200} is not where its header says")
        end = own_end
    if start + end != size:
        raise _damaged(SAFETENSORS_FILE, f"it has {size} bytes, and its header says {start + end}")
    _check_memory(size)
    return {
        name: StoredTensor(entry.shape, entry.dtype, partial(_read, file, start, entry))
        for name, entry in entries.items()
    }


def list_pickled(file: BinaryIO) -> dict[str, StoredTensor]:
    """What PEFT wrote before its release 0.7. torch's restricted unpickler runs none of the file's code."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
        size = sum(member.file_size for member in members)
        _check_memory(size)
        if any(member.file_size > MAX_HEADER_BYTES for member in members if member.filename.endswith(".pkl")):
            raise ValueError("its index is too large")
        file.seek(0)
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except (AdapterError, MemoryError):
        raise
    except Exception as error:  # torch's own message would advise loading it without restrictions.
        raise _damaged(PICKLE_FILE, f"it is not a file of plain tensors ({type(error).__name__})") from None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        raise _damaged(PICKLE_FILE, "it holds more than named tensors")
    _check_memory(sum(tensor.numel() * tensor.itemsize for tensor in tensors.values()))  # Views may repeat bytes.
    return {
        str(name): StoredTensor(
            tuple(tensor.shape), _TORCH_NAMES.get(tensor.dtype, str(tensor.dtype)), partial(_as_array, tensor.data)
        )
        for name, tensor in tensors.items()
    }


def _read(file: BinaryIO, start: int, entry: _Entry) -> AnyFloats:
    first, end = entry.data_offsets
    file.seek(start + first)
    data = file.read(end - first)
    if len(data) < end - first:
        raise _damaged(SAFETENSORS_FILE, "it became shorter while it was being read")
    return np.frombuffer(data, _DTYPES[entry.dtype]).reshape(entry.shape)


def _as_array(tensor: torch.Tensor) -> AnyFloats:
    return np.ascontiguousarray((tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy())


def _check_memory(size: int) -> None:
    """Beforehand, since Linux would sooner kill the worker than refuse it memory."""
    needed = MEMORY_FACTOR * size
    if needed > (free := available_memory()):
        raise AdapterError(f"loading it needs {needed >> 20} MiB of memory, and the worker has {free >> 20} MiB free")


def _damaged(name: str, cause: Any) -> AdapterError:
    return AdapterError(f"{name} is damaged: {cause}")
