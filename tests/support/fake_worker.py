"""The model-free worker as a process, behind the real WorkerService. Its one argument is a JSON object of options.

A request named in the `scripts` folder says the tokens in that file, and leaves its prompt beside it. One whose id
starts with "poison" kills the process, and one whose id starts with "hang" blocks its step for ever. With `queued`,
steps run beside the main thread, as on a GPU. `weights` makes another revision, whose outputs differ.

With `images`, the model takes them, as `tokenizers.tiny_image_model` says. Each takes `image_seconds` to encode, is
really decoded, and is logged as "image_encoded". A scripted request leaves its images' spans beside its prompt.

An adapter is a folder under the settings' `lora_dir`, whose file "weights" has its fingerprint. `adapters` has those of
--lora-modules, by name.

A model with an `encoder` gets the model-free encoder, whose steps take `token_seconds` a token. If `fragile`, it
dies of an input with the token POISON and refuses one with REFUSED.
"""

import json
import os
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import structlog

from steeple.common.images import InvalidImage, decode
from steeple.common.logs import configure_logging
from steeple.v1.scheduler_pb2 import AnnounceRequest, WorkerLimits
from steeple.v1.worker_pb2 import ExecuteResponse
from tests.support import tokenizers
from tests.support.model_free import ModelFreeWorker, expected_vector
from tests.support.model_free_images import ModelFreeTower
from worker_svc import service
from worker_svc.adapters.registry import AdapterRegistry
from worker_svc.kv.kept_cache import KeptCache
from worker_svc.service import WorkerService
from worker_svc.settings import WorkerSettings

LIMITS = {"device": "cpu", "max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128, "num_blocks": 33}
IMAGE_CACHE_TOKENS = 1024
POISON, REFUSED = 0, 7


def fault_of(file):
    try:
        decode(file)
    except InvalidImage as error:
        return str(error), True
    return None


class ScriptedWorker(ModelFreeWorker):
    def __init__(self, limits, options, may_go_on):
        super().__init__(limits, options.get("weights", 0))
        self.may_go_on = may_go_on
        self.options, self.device, self.last = options, ThreadPoolExecutor(1), None
        self.tower = ModelFreeTower(options.get("image_seconds", 0), fault_of)

    def choose(self, slot, checksum):
        name = slot.admission.request_id
        if name.startswith("poison"):
            os._exit(1)
        if name.startswith("hang") and self.options.get("may_hang"):
            time.sleep(1e6)
        if name.startswith("script"):
            path = Path(self.options["scripts"], name.partition("-")[0])
            script = json.loads(path.read_text())
            position = len(slot.tokens) - slot.admission.prompt_len
            if position == 0:
                path.with_suffix(".prompt").write_text(json.dumps(list(slot.admission.token_ids)))
                spans = [[each.start, each.end, each.num_tokens, each.columns] for each in slot.admission.images]
                path.with_suffix(".images").write_text(json.dumps(spans))
            return script[position] if position < len(script) else tokenizers.EOS
        return super().choose(slot, checksum)

    def step(self, plan):
        started, seconds = time.monotonic(), self.options.get("step_seconds", 0)

        def end_step():
            time.sleep(max(0, started + self.num_steps * seconds - time.monotonic()))

        def may_go_on():
            end_step()
            return time.monotonic() + seconds <= started + plan.burst_seconds and self.may_go_on(plan.step)

        for new in plan.admissions:
            for image in new.images:
                found = new.token_ids[image.start : image.end].count(tokenizers.IMAGE)
                assert found == image.num_tokens and image.end <= new.prompt_len, "a span does not match its tokens"
        tokens = self.run(plan, may_go_on if not self.options.get("queued") else lambda: False)
        if plan.slots:
            end_step()
        counts = {
            "yields": self.yields,
            "num_steps": self.num_steps,
            "drafted": self.drafted,
            "accepted": self.accepted,
            "unreplayed": self.unreplayed,
        }
        response = ExecuteResponse(step=plan.step, token_ids=tokens, seconds=time.monotonic() - started, **counts)
        if self.encode_seconds:
            time.sleep(self.encode_seconds)
            response.encode_seconds = self.encode_seconds
        for image_hash, error, invalid in self.encoded:
            structlog.get_logger().info("image_encoded", hash=image_hash.hex(), error=error)
            response.encoded.add(hash=image_hash, error=error, invalid=invalid)
        return response

    def draft(self):
        return self.options.get("draft", (0, 0))

    def launch(self, plan):
        if not self.options.get("queued"):
            return self.step(plan)
        if self.last and not self.last.done():
            structlog.get_logger().info("launched_ahead", step=plan.step)
        self.last = self.device.submit(self.step, plan)
        return self.last


def encode(model, limits, options, plan):
    lengths = [len(each.token_ids) for each in plan.inputs]
    assert 0 < min(lengths) <= max(lengths) <= limits.max_model_len and len(lengths) <= limits.max_num_seqs
    assert len(lengths) == 1 or sum(lengths) <= limits.max_num_batched_tokens
    seconds = options.get("step_seconds", 0) + options.get("token_seconds", 0) * sum(lengths)
    time.sleep(seconds)
    response = ExecuteResponse(step=plan.step, seconds=seconds)
    for place, each in enumerate(plan.inputs):
        if POISON in each.token_ids and options.get("fragile"):
            os._exit(1)
        if REFUSED in each.token_ids and options.get("fragile"):
            response.details[place].error, response.details[place].invalid = "it is not to my taste", True
        facts = each.second_start, each.prompt_len, options.get("weights", 0)
        vector = expected_vector(each.token_ids, model.encoder.dimensions, *facts)
        response.outputs.append(struct.pack(f"<{len(vector)}f", *vector))
    return response


def read_adapter(folder):
    return SimpleNamespace(fingerprint=(folder / "weights").read_text())


def main(options):
    configure_logging("worker", "info")
    service.HUNG_SECONDS = 2
    limits = WorkerLimits(**LIMITS | options.get("limits", {}))
    model = tokenizers.tiny_model(tokenizers.byte_level if options.get("tokenizer", True) else None)
    if options.get("images"):
        model = tokenizers.tiny_image_model()
        limits.image_cache_tokens = limits.image_cache_tokens or IMAGE_CACHE_TOKENS
    model.MergeFrom(type(model)(**options.get("model", {})))
    if "weights" in options:
        model.fingerprint = str(options["weights"])
    if "padding" in options:
        model.special_tokens["padding"] = "x" * options["padding"]
    lora_dir = options["settings"].pop("lora_dir", None)
    settings = {
        key: Path(value) if key in ("tls_cert", "tls_key", "tls_ca") else value
        for key, value in options["settings"].items()
    }
    hello = AnnounceRequest(
        worker_id=f"fake-{os.getpid()}", model=model, limits=limits, replaces=options.get("replace")
    )
    if "token_seconds" in options:
        for count in (16, 256):
            hello.timed_steps.add(num_tokens=count, seconds=count * options["token_seconds"])

    adapters = AdapterRegistry(read_adapter, lora_dir and Path(lora_dir))
    for name, fingerprint in options.get("adapters", {}).items():
        adapters.add(name, SimpleNamespace(fingerprint=fingerprint))
    kept = KeptCache(adapters=adapters)
    blocks = {"cache": {}, "window_cache": {}, "snapshots": {}}

    def new_runner():
        if model.HasField("encoder"):
            return partial(encode, model, limits, options)
        worker = ScriptedWorker(limits, options, server.may_go_on)
        vars(worker).update(blocks, directory=kept._directory, holds=adapters.get)
        return worker.launch

    server = WorkerService(WorkerSettings(**settings), hello, new_runner, kept)
    server.serve()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
