"""Lists a service's flags by topic in --help."""

import click

# In the order shown. A flag that is in none comes last.
TOPICS = {
    "Usual options": "host port grpc-port scheduler api-key served-model-name device quantization max-model-len "
    "workers for log-level help",
    "Model": "revision dtype tensor-parallel-size load-format served-model-aliases chat-template tool-call-parser "
    "reasoning-parser generation-config",
    "Images": "limit-mm-per-prompt language-model-only mmproj allowed-media-domains",
    "LoRA adapters": "lora-modules lora-dir max-loras max-lora-rank",
    "Batching and the KV cache": "max-num-seqs max-num-batched-tokens max-microbatch-tokens target-itl-ms max-burst-ms "
    "long-prefill-token-threshold enable-prefix-caching num-kv-blocks num-window-blocks num-snapshots "
    "kv-cache-dtype disable-sliding-window",
    "KV store and roles": "kv-store kv-store-size kv-store-password kv-store-timeout role",
    "Speculative decoding": "speculate draft-model speculative-config",
    "CPU and CUDA": "threads cpu-kernels cuda-kernels start-cache-size host-share turn-file first-core "
    "gpu-memory-utilization enforce-eager",
    "Spyre": "max-batch-tkv interleave compile-cache require-precompiled max-load-processes "
    "warmup-prompt-lens warmup-batch-sizes",
    "Security": "keys allowed-origins internal-token tls-cert tls-key tls-ca tls-mutual tls-server-name tls-internal",
    "Observability": "metrics-port metrics-host metrics-from perf-log-dir step-trace",
    "Limits and timeouts": "max-waiting-requests max-waiting-tokens max-waiting-image-bytes max-buffered-tokens "
    "max-buffered-bytes client-timeout scheduler-timeout model-timeout worker-timeout step-timeout drain-timeout",
    "Fleet": "advertise-host replace",
}


class TopicCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        records = {max(o.opts, key=len)[2:]: record for o in options if (record := o.get_help_record(ctx))}
        for topic, flags in (TOPICS | {"Other options": " ".join(records)}).items():
            if rows := [records.pop(flag) for flag in flags.split() if flag in records]:
                with formatter.section(topic):
                    formatter.write_dl(rows)
