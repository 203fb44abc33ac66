"""The model-free worker as a process, behind the real WorkerService. Its one argument is a JSON object of options.

A request named in the `scripts` folder says the tokens in that file. One whose id starts with "poison" kills the
process, and one whose id starts with "hang" blocks its step for ever. With `queued`, steps run beside the main
thread, as on a GPU.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import structlog

from steeple.common.logs import configure_logging
from steeple.v1.scheduler_pb2 import AnnounceRequest, WorkerLimits
from steeple.v1.worker_pb2 import ExecuteResponse
from tests.support import tokenizers
from tests.support.model_free import ModelFreeWorker
from worker_svc import service
from worker_svc.service import WorkerService
from worker_svc.settings import WorkerSettings

LIMITS = {"device": "cpu", "max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128, "num_blocks": 33}


class ScriptedWorker(ModelFreeWorker):
    def __init__(self, limits, options, may_go_on):
        super().__init__(limits)
        self.may_go_on = may_go_on
        self.options, self.device, self.last = options, ThreadPoolExecutor(1), None

    def choose(self, slot, checksum):
        name = slot.admission.request_id
        if name.startswith("poison"):
            os._exit(1)
        if name.startswith("hang") and self.options.get("may_hang"):
            time.sleep(1e6)
        if name.startswith("script"):
            script = json.loads(Path(self.options["scripts"], name.partition("-")[0]).read_text())
            position = len(slot.tokens) - slot.admission.prompt_len
            return script[position] if position < len(script) else tokenizers.EOS
        return super().choose(slot, checksum)

    def step(self, plan):
        started, seconds = time.monotonic(), self.options.get("step_seconds", 0)

        def end_step():
            time.sleep(max(0, started + self.num_steps * seconds - time.monotonic()))

        def may_go_on():
            end_step()
            return time.monotonic() + seconds <= started + plan.burst_seconds and self.may_go_on(plan.step)

        tokens = self.run(plan, may_go_on if not self.options.get("queued") else lambda: False)
        if plan.slots:
            end_step()
        counts = {
            "yields": self.yields,
            "num_steps": self.num_steps,
            "drafted": self.drafted,
            "accepted": self.accepted,
        }
        return ExecuteResponse(step=plan.step, token_ids=tokens, seconds=time.monotonic() - started, **counts)

    def draft(self):
        return self.options.get("draft", (0, 0))

    def launch(self, plan):
        if not self.options.get("queued"):
            return self.step(plan)
        if self.last and not self.last.done():
            structlog.get_logger().info("launched_ahead", step=plan.step)
        self.last = self.device.submit(self.step, plan)
        return self.last


def main(options):
    configure_logging("worker", "info")
    service.HUNG_SECONDS = 2
    limits = WorkerLimits(**LIMITS | options.get("limits", {}))
    model = tokenizers.tiny_model(tokenizers.byte_level if options.get("tokenizer", True) else None)
    model.MergeFrom(type(model)(**options.get("model", {})))
    if "padding" in options:
        model.special_tokens["padding"] = "x" * options["padding"]
    settings = {
        key: Path(value) if key in ("tls_cert", "tls_key", "tls_ca") else value
        for key, value in options["settings"].items()
    }
    hello = AnnounceRequest(worker_id=f"fake-{os.getpid()}", model=model, limits=limits)
    server = WorkerService(
        WorkerSettings(**settings), hello, lambda: ScriptedWorker(limits, options, server.may_go_on).launch
    )
    server.serve()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
