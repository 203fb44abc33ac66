"""Tensor parallelism on the tuned kernels. The ranks exchange activations in shared memory, inside their programs.

In an exchange, each rank copies its array into its own slot, waits for the others, and reads all the slots. There are
two sets of slots, which alternate, so a rank may begin the next exchange while a slower one still reads the last.
"""

import ctypes
import mmap
import os
from typing import Any

import numpy as np

from steeple.common.blocks import round_up
from worker_svc.devices.cpu.arithmetic import total, total_of_squares
from worker_svc.devices.cpu.compiling import program_kernel
from worker_svc.devices.cpu.matmul import Floats
from worker_svc.devices.cpu.program import Buffer
from worker_svc.devices.cpu.team import COUNTER_WORDS, Team, barrier, claim
from worker_svc.devices.group import Group
from worker_svc.models.spec import ModelSpec
from worker_svc.step.batch import Ints


class Collectives:
    """Each method records its kernels in the program of its buffer."""

    def __init__(self, group: Group, spec: ModelSpec, max_tokens: int) -> None:
        self._shard = group.shard
        size = group.shard.size
        per_layer_width = len(spec.layers) * spec.per_layer_mlp.width if spec.per_layer_mlp else 0
        widest = max(spec.hidden_size, len(spec.own_vocabulary), per_layer_width)
        slot_bytes = round_up(4 * max_tokens * widest, mmap.PAGESIZE)
        memory = _share_memory(group, mmap.PAGESIZE + 2 * size * slot_bytes)
        # How many exchanges each rank has come to.
        self._counters = np.frombuffer(memory, np.int64, size * COUNTER_WORDS).reshape(size, COUNTER_WORDS)
        self._slots = np.frombuffer(memory, np.float32, offset=mmap.PAGESIZE).reshape(2, size, -1)

    def all_reduce(self, x: Buffer[Any]) -> Buffer[Any]:
        x.program.add(add_slots, *self._exchange(x), x)
        return x

    def join_columns(self, x: Buffer[Any], width: int) -> Buffer[Any]:
        """Every rank's side by side, as far as that width."""
        out = x.new(width)
        x.program.add(join_slots, *self._exchange(x), x.width, out)
        return out

    def rms_norm(self, x: Buffer[Any], weight: Floats, first: int, eps: float, num_ranks: int) -> None:
        own = x.new(1)
        x.program.add(sum_squares, x, first, len(weight), own)
        sums = self.join_columns(own, self._shard.size)
        neighbours = self._shard.neighbours(num_ranks)
        x.program.add(norm_by_sums, x, first, weight, sums, neighbours.start, neighbours.stop, eps)

    def _exchange(self, x: Buffer[Any]) -> tuple[Floats, Ints]:
        """Returns the slots, and this rank's counter, whose parity tells which set was filled."""
        rank = self._shard.rank
        x.program.add(fill_slot, x, self._slots, self._counters[rank], rank)
        x.program.add(wait_for_ranks, self._counters, rank)
        return self._slots, self._counters[rank]


def _share_memory(group: Group, size: int) -> mmap.mmap:
    """A file without a name: nothing is left after a crash, and a container's small /dev/shm does not limit it."""
    # Through libc, since the Pythons that are built for old systems lack os.memfd_create.
    own = ctypes.CDLL(None).memfd_create(b"steeple-ranks", 0)
    os.ftruncate(own, size)
    path = group.gather_objects(f"/proc/{os.getpid()}/fd/{own}")[0]
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), size)
    group.gather_objects(None)  # Rank 0's file must stay open until all have mapped it.
    os.close(own)
    return memory


@program_kernel
def fill_slot(team: Team, x: Floats, slots: Floats, counter: Ints, rank: int) -> None:
    slot = slots[(counter[0] + 1) % 2, rank]
    if x.size > len(slot):
        raise ValueError("a pass is wider than --max-microbatch-tokens")
    for token in claim(team, len(x)):
        row = slot[token * x.shape[1] :]
        for i in range(x.shape[1]):
            row[i] = x[token, i]


@program_kernel
def wait_for_ranks(team: Team, counters: Ints, rank: int) -> None:
    """Also for a buffer without rows: rank 0 must not end a step while another still writes to its cache."""
    for _ in claim(team, 1):
        barrier(counters, rank)


@program_kernel
def add_slots(team: Team, slots: Floats, counter: Ints, out: Floats) -> None:
    """In the order of the ranks, so that neither the batch nor the rank changes a sum."""
    filled = slots[counter[0] % 2]
    for token in claim(team, len(out)):
        sums = out[token]
        sums[:] = 0
        for rank in range(len(filled)):
            row = filled[rank, token * len(sums) :]
            for i in range(len(sums)):
                sums[i] += row[i]


@program_kernel
def join_slots(team: Team, slots: Floats, counter: Ints, width: int, out: Floats) -> None:
    filled = slots[counter[0] % 2]
    for task in claim(team, len(out) * len(filled)):
        token, rank = divmod(task, len(filled))
        row = filled[rank, token * width :]
        columns = out[token, rank * width : (rank + 1) * width]
        for i in range(len(columns)):
            columns[i] = row[i]


@program_kernel
def sum_squares(team: Team, x: Floats, first: int, width: int, out: Floats) -> None:
    for token in claim(team, len(x)):
        out[token, 0] = total_of_squares(x[token, first : first + width])


@program_kernel
def norm_by_sums(
    team: Team, x: Floats, first: int, weight: Floats, sums: Floats, first_rank: int, end_rank: int, eps: float
) -> None:
    """`sums` are [tokens, ranks]. Those of the ranks in that range count."""
    width = len(weight) * (end_rank - first_rank)
    for token in claim(team, len(x)):
        factor = np.float32(1 / np.sqrt(total(sums[token, first_rank:end_rank]) / width + eps))
        columns = x[token, first:]
        for i in range(len(weight)):
            columns[i] = columns[i] * factor * weight[i]
