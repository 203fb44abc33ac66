"""How many KV blocks a worker takes: in one pool, or in two if the layers with a sliding window get their own.

The states of any recurrent layers and the features of images come out of the same memory, and are sized first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import structlog
import torch

from steeple.common.blocks import BLOCK_SIZE, SNAPSHOTS_PER_CONVERSATION, blocks_for
from steeple.common.settings import StartupError
from steeple.v1.scheduler_pb2 import WorkerLimits
from worker_svc.models.kv_cache import block_bytes, state_bytes
from worker_svc.models.spec import ModelSpec
from worker_svc.settings import WorkerSettings
from worker_svc.settings.speculative_config import max_draft_tokens
from worker_svc.step.states import StateSizes

log = structlog.get_logger()

# Of the host's free memory, which it shares with other programs.
USUAL_SHARE = 0.25
MOST_SHARE = 0.8
# A running request holds one window. The prefix cache keeps one at the end of a prompt, and one after its output.
WINDOWS_PER_SEQUENCE = 3
# By default, a model's recurrent states take these shares of the cache's memory. Its KV blocks get the rest.
LIVE_STATES_SHARE = 1 / 6
SNAPSHOTS_SHARE = 1 / 3
# For this many, the cache takes more than its usual memory. The snapshots serve four agents' conversations.
FEW_LIVE_STATES = 16
FEW_SNAPSHOTS = 4 * SNAPSHOTS_PER_CONVERSATION
# Of the memory that a worker may still take, for the features of images. The most is about 60 pages.
IMAGE_CACHE_SHARE = 1 / 16
MAX_IMAGE_CACHE_TOKENS = 1 << 16


class Room(NamedTuple):
    """Limits on the cache's size, in bytes."""

    usual: int
    most: int  # When one full context needs more than the usual.
    if_asked: int  # When --num-kv-blocks names a size.

    def after_taking(self, size: int) -> "Room":
        """The blocks keep at least half of the usual."""
        most = max(0, self.most - size)
        return Room(min(max(self.usual - size, self.usual // 2), most), most, max(0, self.if_asked - size))


class Pools(NamedTuple):
    """Each counts its padding block."""

    blocks: int
    window_blocks: int = 0  # 0 leaves the layers with a window in the first pool.


class ImageDemand(NamedTuple):
    """What a `VisionModel`, which describes these, asks of a device. Zeros are for a worker that takes no images."""

    depth: int = 0
    bytes_per_token: int = 0
    peak_bytes: int = 0

    def cache_tokens(self, spare_bytes: int) -> int:
        if not self.depth:
            return 0
        return max(1, min(MAX_IMAGE_CACHE_TOKENS, int(spare_bytes * IMAGE_CACHE_SHARE) // self.bytes_per_token))

    def bytes_with(self, cache_tokens: int) -> int:
        return cache_tokens * self.bytes_per_token + self.peak_bytes


NO_IMAGES = ImageDemand()


@dataclass(frozen=True)
class CacheDemand:
    """What a model and a worker's limits ask of the KV cache."""

    max_len: int
    num_seqs: int
    # Of one block in the layers that keep every position, which may be none, and in those that have a window.
    full_bytes: int
    window_bytes: int = 0
    window: int = 0
    step_tokens: int = 0

    @classmethod
    def of(cls, limits: WorkerLimits, spec: ModelSpec, dtype: torch.dtype, draft_bytes: int) -> "CacheDemand":
        """`draft_bytes` are those of a draft model's block, which keeps every position."""
        window_bytes = block_bytes(spec, dtype, only_windows=True)
        full_bytes = block_bytes(spec, dtype) - window_bytes + draft_bytes
        window = max(spec.windows, default=0)
        step_tokens = limits.max_num_batched_tokens
        return cls(limits.max_model_len, limits.max_num_seqs, full_bytes, window_bytes, window, step_tokens)

    def for_requests(self, count: int, windows_each: int = 1) -> Pools:
        """What that many requests of the longest context can use."""
        blocks = count * blocks_for(self.max_len)
        # A window also holds the block that is being written and the next. Two plans may be in flight.
        window_blocks = count * windows_each * (blocks_for(self.window) + 2) + 2 * blocks_for(self.step_tokens)
        return Pools(blocks + 1, min(blocks, window_blocks) + 1)

    def bytes_of(self, pools: Pools) -> int:
        return pools.blocks * self.full_bytes + (pools.window_blocks or pools.blocks) * self.window_bytes


class CachePlan(NamedTuple):
    """The sizes that a device chose. With tensor parallelism, each rank has a cache of these sizes."""

    demand: CacheDemand
    pools: Pools
    states: StateSizes
    image_tokens: int

    @property
    def num_bytes(self) -> int:
        return self.demand.bytes_of(self.pools)

    def limits(self, spec: ModelSpec) -> WorkerLimits:
        return WorkerLimits(
            num_blocks=self.pools.blocks,
            num_window_blocks=self.pools.window_blocks,
            window=self.demand.window if self.pools.window_blocks else 0,
            max_num_seqs=self.states.num_live,
            is_recurrent=bool(spec.recurrents),
            num_snapshots=self.states.num_snapshots,
            image_cache_tokens=self.image_tokens,
        )


TooLarge = Callable[[str, int], StartupError]


def choose_pool_sizes(settings: WorkerSettings, demand: CacheDemand, room: Room, too_large: TooLarge) -> Pools:
    """`too_large` words the error, given what was wanted and its bytes."""
    least, wanted = _bounds(settings, demand)
    if asked := settings.num_kv_blocks:
        window_blocks = wanted.window_blocks if settings.num_window_blocks else min(wanted.window_blocks, asked)
        pools = Pools(asked, window_blocks)
        if demand.bytes_of(pools) > room.if_asked:
            raise too_large(_flags(settings, f"--num-kv-blocks {asked}"), demand.bytes_of(pools))
        return pools

    if demand.bytes_of(least) <= room.most:
        usual = _divide(room.usual, demand, least, wanted)
        pools = Pools(max(usual.blocks, least.blocks), usual.window_blocks)
        if demand.bytes_of(pools) > room.most:  # The context comes before a roomy window pool.
            left = room.most - least.blocks * demand.full_bytes
            pools = Pools(least.blocks, left // demand.window_bytes)
        return pools

    pools = _divide(room.most, demand, least, wanted)
    if pools.blocks <= pools.window_blocks and not settings.num_window_blocks:  # No window would move on.
        pools = Pools(room.most // demand.bytes_of(Pools(1)))
    if settings.max_model_len or pools.blocks < 2:
        context = f"a context of {demand.max_len} tokens (--max-model-len)"
        raise too_large(_flags(settings, context), demand.bytes_of(least))
    log.warning("context_limited_by_memory", max_model_len=(pools.blocks - 1) * BLOCK_SIZE, model_allows=demand.max_len)
    return pools


def choose_state_sizes(settings: WorkerSettings, spec: ModelSpec, demand: CacheDemand, room: Room) -> StateSizes:
    """Each slot has a live state, so `num_live` takes the place of a default --max-num-seqs."""
    if not spec.recurrents:
        return StateSizes(demand.num_seqs)
    max_drafts = max_draft_tokens(settings)
    snapshot_bytes = state_bytes(spec, StateSizes())  # Those of the empty state, which is always there.
    live_bytes = state_bytes(spec, StateSizes(1, 0, max_drafts)) - snapshot_bytes
    # The defaults give way to the blocks that a flag asks for.
    asked = Pools(settings.num_kv_blocks or (blocks_for(demand.max_len) + 1 if settings.max_model_len else 0))
    spare = room.most - demand.bytes_of(asked)
    # The most that the shares may be shares of. It allows for the empty state.
    whole = min(room.most, spare / (LIVE_STATES_SHARE + SNAPSHOTS_SHARE)) - 2 * snapshot_bytes

    def affordable(size: int, share: float, few: int) -> int:
        usual = int(room.usual * share / size)
        most = max(0, int(whole * share / size))
        return min(max(usual, few), most)

    num_live = settings.max_num_seqs
    if num_live is None:
        num_live = max(1, min(affordable(live_bytes, LIVE_STATES_SHARE, FEW_LIVE_STATES), demand.num_seqs))
    num_snapshots = settings.num_snapshots
    if num_snapshots is None:
        wanted = max(FEW_SNAPSHOTS, SNAPSHOTS_PER_CONVERSATION * num_live)
        # They also give way to a large --max-num-seqs, and then leave half of the rest to the blocks.
        taken = snapshot_bytes + num_live * live_bytes
        left = max(0, min(spare - taken, (room.most - taken) // 2))
        num_snapshots = min(wanted, affordable(snapshot_bytes, SNAPSHOTS_SHARE, FEW_SNAPSHOTS), left // snapshot_bytes)
    sizes = StateSizes(num_live, num_snapshots, max_drafts)
    if (size := state_bytes(spec, sizes)) > room.most:
        raise StartupError(
            f"the recurrent states of --max-num-seqs {num_live} and --num-snapshots {num_snapshots} need "
            f"{size >> 20} MiB, but only {room.most >> 20} MiB can be spared"
        )
    log.info("state_pool", max_num_seqs=num_live, snapshots=num_snapshots, megabytes=size >> 20)
    if settings.num_snapshots is None and num_snapshots < SNAPSHOTS_PER_CONVERSATION:
        log.warning("prefix_cache_limited_by_memory", snapshots=num_snapshots, wanted=SNAPSHOTS_PER_CONVERSATION)
    return sizes


def host_room(settings: WorkerSettings, free_bytes: int) -> Room:
    own = free_bytes * settings.host_share
    return Room(int(own * USUAL_SHARE), int(own * MOST_SHARE), free_bytes)


def host_pool_sizes(settings: WorkerSettings, demand: CacheDemand, free_bytes: int, taken_bytes: int = 0) -> Pools:
    room = host_room(settings, free_bytes).after_taking(taken_bytes)

    def too_large(what: str, size: int) -> StartupError:
        spare = room.if_asked if settings.num_kv_blocks else room.most
        return StartupError(f"{what} needs {size >> 20} MiB of KV cache, but only {spare >> 20} MiB can be spared")

    return choose_pool_sizes(settings, demand, room, too_large)


def _bounds(settings: WorkerSettings, demand: CacheDemand) -> tuple[Pools, Pools]:
    """The pools that one request needs, and the largest that are of any use."""
    least = demand.for_requests(1)
    wanted = demand.for_requests(demand.num_seqs, WINDOWS_PER_SEQUENCE)
    # The window, a block to move on to, and the padding block.
    fewest = blocks_for(demand.window) + 2
    asked = settings.num_window_blocks
    if not demand.window or least.blocks <= fewest:  # No request outgrows the window.
        asked = 0
    if asked is None:
        return least, wanted
    if 0 < asked < fewest:
        raise StartupError(f"--num-window-blocks {asked} is below the {fewest} that a window of {demand.window} needs")
    return Pools(least.blocks, asked), Pools(wanted.blocks, asked)


def _divide(size: int, demand: CacheDemand, least: Pools, wanted: Pools) -> Pools:
    """Divides that many bytes between the pools. The window pool gets at least its least, whatever the size."""
    if not wanted.window_blocks:
        return Pools(min(wanted.blocks, size // demand.bytes_of(Pools(1))))
    # Short requests need as many blocks in either pool, and long ones far more in the first. So each pool gets half of
    # the bytes, as far as the ratio of their blocks stays between those two cases.
    ratio = max(1.0, min(demand.window_bytes / max(demand.full_bytes, 1), least.blocks / least.window_blocks))
    share = int(size / (demand.window_bytes + ratio * demand.full_bytes))
    window_blocks = max(least.window_blocks, min(share, wanted.window_blocks))
    left = size - window_blocks * demand.window_bytes
    if left < 0:
        return Pools(0, window_blocks)
    # Even where it costs no bytes, the first pool has no use for more contexts than there are windows.
    useful = (window_blocks // blocks_for(demand.window) + 1) * least.blocks
    affordable = left // demand.full_bytes if demand.full_bytes else useful
    return Pools(min(wanted.blocks, useful, affordable), window_blocks)


def _flags(settings: WorkerSettings, what: str) -> str:
    return f"{what} with --num-window-blocks {settings.num_window_blocks}" if settings.num_window_blocks else what
