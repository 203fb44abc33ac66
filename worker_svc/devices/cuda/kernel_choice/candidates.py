"""The ways to multiply by a packed matrix. A new kernel is a row of CANDIDATES."""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from worker_svc.devices.cuda.kernel_choice import integer_mm, scaled_mm
from worker_svc.devices.cuda.matrices import MAX_PACKED_TOKENS, Launch, Matmul, MatrixKind, PackedMatrix

ANY_BATCH = range(1, sys.maxsize)
DEFAULT = "default"
SCALED_MM = "torch_scaled_mm"


class Candidate(NamedTuple):
    bind: Callable[[PackedMatrix], Matmul]
    tokens: range  # The batches in which it has a chance to win.
    suits: Callable[[MatrixKind, torch.dtype], bool] = lambda kind, dtype: True
    copy_bytes: Callable[[MatrixKind], int] = lambda kind: 0  # What `bind` keeps beside the matrix.


def _triton(launch: Launch, tokens: range) -> Candidate:
    launch = launch._replace(widens_in_16_bits=True)
    return Candidate(lambda matrix: partial(matrix.multiply_packed, launch=launch), tokens)


CANDIDATES = {
    DEFAULT: Candidate(lambda matrix: matrix.multiply_by_default, ANY_BATCH),
    "triton_16_bits": _triton(Launch(), range(1, 129))._replace(suits=lambda kind, dtype: kind.format.is_integer),
    # A narrow batch waits for memory, and more programs keep more loads in flight.
    "triton_many_programs": _triton(Launch(programs_per_processor=8, min_share_spans=2), range(1, 65)),
    # Each tile reads all of its tokens' inputs, and so half as many tiles read half as much.
    "triton_128_outputs": _triton(Launch(tile_outputs=128, num_warps=8, num_stages=2), range(16, 129)),
    # Each weight is widened once for 128 tokens, where the default does it twice.
    "triton_128_tokens": _triton(Launch(max_tile_tokens=128, num_stages=2), range(65, 513)),
    "widen_for_cublas": Candidate(lambda matrix: matrix.multiply_widened, range(32, MAX_PACKED_TOKENS + 1)),
    "torch_int4pack_mm": Candidate(integer_mm.bind_int4, range(1, 129), integer_mm.suits_int4, integer_mm.int4_bytes),
    "torch_int8pack_mm": Candidate(integer_mm.bind_int8, range(1, 17), integer_mm.suits_int8, integer_mm.int8_bytes),
    SCALED_MM: Candidate(scaled_mm.bind, ANY_BATCH, lambda kind, dtype: scaled_mm.suits(kind)),
}
