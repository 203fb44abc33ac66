"""What to change, from where the time went."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from steeple_cli.report.kv_store import Recomputed, StoreUse
from steeple_cli.report.log import Log
from steeple_cli.report.summary import Summary, summarise
from steeple_cli.text import counted, duration, model_name, name, percent

# Each cause's name in a sentence, and the share of the time, in all or in the slowest 1%, from which it gets advice.
RULES = {
    "gateway": ("The gateway", 0.1),
    "queue": ("Queueing", 0.2),
    "restore": ("Waiting for the KV store", 0.2),
    "image_encode": ("Encoding images", 0.2),
    "prefill": ("Prefill", 0.4),
    "decode": ("Undisturbed decoding", 0.7),
    "interrupt": ("Waiting for others' prefills", 0.15),
    "stall": ("Stalls", 0.1),
    "other": ("What no phase covers", 0.2),
}
MANY_PREEMPTED = 0.01
# Of the tokens that were prefilled.
MANY_RECOMPUTED = 0.2
# A worker is slow when its median time per token is this many times the fastest one's, over enough requests.
SLOW_WORKER_RATIO = 1.5
ENOUGH_REQUESTS = 20
MAX_MODELS = 16

LARGER_POOL = "Enlarge the pool (--num-kv-blocks), run fewer requests at once (--max-num-seqs), or add workers."
NO_WORKER = "Waiting for a lost worker or scheduler also counts here: look for worker_left in the scheduler's log."
ADD_STORE = (
    "On cpu or cuda, set --kv-store to a folder, or to a Valkey server for workers on several machines. They then load "
    "such tokens, which saves that time less the time to load them."
)
STORE_MISSES = (
    "Enlarge the store (--kv-store-size, or the server's memory), and give all workers the same one. Look for errors "
    "and dropped writes in the status command. A store that is slower than computing is passed over."
)
CHANGES = {
    "gateway": "Run more gateways, or send token ids. Checking a new grammar also counts here.",
    "queue": "Add workers (--workers), or watch the status command under load. With no free KV blocks, raise "
    "--num-kv-blocks; with --max-num-seqs running, raise that. Otherwise prompts wait for others' prefills: raise "
    "--target-itl-ms, or let them share steps with --long-prefill-token-threshold. " + NO_WORKER,
    "restore": "Put the store (--kv-store) on a faster disk or a nearer server, or enlarge the pool (--num-kv-blocks) "
    "so that more prefixes stay in memory. A narrower --kv-cache-dtype has fewer bytes to load.",
    "image_encode": "Send smaller images, and send one that comes again as the same file, since only then is it "
    "cached. Add workers (--workers), or give each more compute (--threads). While others decode, images get only the "
    "time that --target-itl-ms leaves.",
    "prefill": "Use larger chunks (raise --max-num-batched-tokens, and on cpu or cuda --target-itl-ms), and start "
    "prompts with the text that they share. If short prompts wait behind long ones on cpu or cuda, set "
    "--long-prefill-token-threshold.",
    "decode": "This is the model's own speed, unless the host has other load. Ask for fewer tokens, run fewer requests "
    "at once (--max-num-seqs) on more hardware, or give a worker more (--threads or --tensor-parallel-size).",
    "interrupt": "For a lower ITL, lower --target-itl-ms; on Spyre, use a smaller chunk (--max-num-batched-tokens) "
    "and leave --interleave on. To lose less time in all, add workers (--workers).",
    "stall": "Add workers (--workers) or lower --max-num-seqs. On Spyre, requests pause when a batch would exceed "
    "--max-batch-tkv.",
    "other": "Requests were cancelled or failed long after their last token. Look for a hung or lost worker in the "
    "scheduler's log.",
}
UPSTREAM_CHANGES = CHANGES | {
    "queue": "Add replicas, or raise --max-num-seqs or the pool (--num-gpu-blocks-override).",
    "prefill": "Use larger chunks (--max-num-batched-tokens), and start prompts with the text that they share.",
    "decode": "Ask for fewer tokens, or use more cards (--tensor-parallel-size). Pauses and most prefill chunks are "
    "hidden in this figure, so more replicas may help too.",
    "interrupt": "For a lower ITL, use a smaller chunk (--max-num-batched-tokens) and leave "
    "VLLM_SPYRE_CP_INTERLEAVE_STEPS on. To lose less time in all, add replicas.",
    "other": "This time passed before the queue or after the last token. Look at the load on the API server.",
}
ENCODER_CHANGES = CHANGES | {
    "gateway": "Run more gateways, since tokenizing the inputs counts here.",
    "queue": "Add workers (--workers), or give indexing jobs a higher priority value than queries. " + NO_WORKER,
    # A record does not say whether the weights are quantized, or on which device that would help.
    "prefill": "This is the model's own speed. Use shorter inputs, more compute (--threads), or more workers.",
}


@dataclass(frozen=True)
class Advice:
    topic: str
    finding: str
    change: str


def advise_each_model(log: Log, summary: Summary) -> list[Advice]:
    """Each model has its own workers and settings, and what is slow for one may be fast for another."""
    if len(summary.models) == 1:
        return advise(summary)
    return [
        replace(advice, finding=f"{model_name(model)}: {advice.finding}")
        for model, rows in list(log.rows_by(log.models).items())[:MAX_MODELS]
        for advice in advise(summarise(log.part(rows), top=1))
    ]


def advise(summary: Summary) -> list[Advice]:
    """The causes that cost most come first."""
    causes = [c for c, (_, least) in RULES.items() if max(summary.shares[c], summary.tail_shares[c]) >= least]
    causes.sort(key=lambda cause: summary.shares[cause] + summary.tail_shares[cause], reverse=True)
    return [
        *(_for_cause(summary, cause) for cause in causes),
        *_for_recomputing(summary.kv_store),
        *_for_events(summary, causes),
        *_for_workers(summary),
    ]


def _for_cause(summary: Summary, cause: str) -> Advice:
    finding = (
        f"{RULES[cause][0]} took {percent(summary.shares[cause])} of all time, "
        f"and {percent(summary.tail_shares[cause])} in the slowest 1%."
    )
    if cause == "restore":
        return _for_restoring(summary.kv_store, finding)
    if summary.encoder_requests == summary.requests:
        return Advice(cause, finding, ENCODER_CHANGES[cause])
    change = (UPSTREAM_CHANGES if summary.upstream_requests == summary.requests else CHANGES)[cause]
    if cause == "prefill" and summary.prefill_chunks and not summary.upstream_requests:
        chunks = summary.prefill_chunks / summary.phases["prefill"].count if summary.phases["prefill"].count else 0
        finding += f" A prompt took {chunks:.1f} chunks on average."
        if chunks < 1.5:
            change = (
                "Most prompts fit one chunk, so a larger one will not help. Start prompts with the text that they "
                "share, add workers (--workers), or give each more compute (--threads). On Spyre, a smaller chunk "
                "(--max-num-batched-tokens) computes less padding."
            )
    if cause == "prefill" and any(_for_recomputing(summary.kv_store)):
        change = "First see the advice on recomputed tokens below. " + change
    if cause == "stall" and "restore" in summary.phases:
        finding += " Loading from the KV store after a preemption, a failover or a handoff also counts here."
    if cause in ("queue", "interrupt") and summary.shares["image_encode"]:
        finding += " Waiting for other requests' images to be encoded also counts here."
    if cause == "stall" and summary.preempted_requests + summary.migrated_requests:
        if summary.preempted_requests >= summary.migrated_requests:
            finding += f" Preemption hit {counted(summary.preempted_requests, 'request')}."
            change = LARGER_POOL
        else:
            change = "Keep a spare worker (--workers), so that the requests of a lost one resume at once."
        change += _store_for_resuming(summary.kv_store)
    return Advice(cause, finding, change)


def _for_restoring(use: StoreUse, finding: str) -> Advice:
    if use.miss_seconds > use.hit_seconds:
        finding += " Most of that was spent by requests that got nothing from it."
        change = (
            "Look for store errors in the status command, and for their cause in the workers' logs. Lower "
            "--kv-store-timeout to give up sooner. If prompts never repeat, leave out --kv-store."
        )
        return Advice("restore", finding, change)
    change = CHANGES["restore"]
    if loading := use.restored_tokens_per_second:
        finding += f" It gave a request {loading:,.0f} tokens a second."
        if (computing := use.prefill_tokens_per_second) and computing > loading:
            finding += f" Prefill was faster, at {computing:,.0f}."
            change += " If it stays slower than prefill, leave out --kv-store."
    return Advice("restore", finding, change)


def _for_recomputing(use: StoreUse) -> Iterator[Advice]:
    if use.recomputed_without_store.share >= MANY_RECOMPUTED:
        yield Advice("kv_store", f"Without a KV store, {_recomputed(use.recomputed_without_store)}", ADD_STORE)
    if use.recomputed_with_store.share >= MANY_RECOMPUTED:
        yield Advice("store_misses", f"Despite the KV store, {_recomputed(use.recomputed_with_store)}", STORE_MISSES)


def _recomputed(recomputed: Recomputed) -> str:
    return (
        f"workers recomputed {counted(recomputed.tokens, 'token')}, {percent(recomputed.share)} of all that they "
        f"prefilled. That cost requests about {duration(recomputed.seconds)} in all."
    )


def _store_for_resuming(use: StoreUse) -> str:
    """A sentence to add, if requests that were preempted or moved had no store to load from."""
    if not use.recomputed_without_store.resumed_tokens:
        return ""
    return " On cpu or cuda, --kv-store lets a request that resumes load its context instead of computing it again."


def _for_events(summary: Summary, causes: list[str]) -> Iterator[Advice]:
    preempted = summary.preempted_requests
    migrated = summary.migrated_requests
    covered = "stall" in causes and preempted >= migrated
    store = _store_for_resuming(summary.kv_store)
    if preempted >= MANY_PREEMPTED * summary.requests and not covered:
        yield Advice("preemptions", f"Preemption hit {counted(preempted, 'request')}.", LARGER_POOL + store)
    if migrated:
        finding = f"{counted(migrated, 'request')} lost a worker or the scheduler."
        change = "Unless that was a planned restart, find the reason in the services' logs."
        yield Advice("migrations", finding, change if "stall" in causes else change + store)
    if errors := summary.finish_reasons.get("error"):
        finding = f"{counted(errors, 'request')} ended in an error."
        yield Advice("errors", finding, "The callers were told why. Look in the services' logs around those times.")


def _for_workers(summary: Summary) -> Iterator[Advice]:
    """Only those of one revision are compared, since other weights may well be slower."""
    medians: defaultdict[str | None, list[tuple[float, str]]] = defaultdict(list)
    for worker in summary.workers:
        spread = worker.decode_only_per_token
        if spread.p50 and spread.count >= ENOUGH_REQUESTS:
            medians[worker.revision].append((spread.p50, worker.worker))
    for peers in medians.values():
        fast, fastest = min(peers)
        slow, slowest = max(peers)
        if slow >= SLOW_WORKER_RATIO * fast:
            finding = f"Worker {name(slowest)} took {duration(slow)} a token, and {name(fastest)} {duration(fast)}."
            change = "Compare their devices, their --threads and what else their hosts run."
            yield Advice("slow_worker", finding, change)
