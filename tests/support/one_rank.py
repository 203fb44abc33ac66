"""A program that joins a group of one rank, on the device that its argument names, and replays its collectives.

NCCL takes no two ranks on one GPU. With one it only copies, but torch's streams, events and watchdog all take part.
"""

import socket
import sys
import time
from functools import partial

import torch

from tests.support.gpu import HostGpu
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.group import join_group
from worker_svc.host.followers import LOOPBACK, Rendezvous, skipping_teardown
from worker_svc.models.spec import WHOLE

WIDTH = 4096
# torch's watchdog polls the collectives that it knows of ten times a second.
WATCHDOG_SECONDS = 0.3


def check_collectives(gpu, backend):
    """Gives the graphs. A worker's too are alive when it ends."""
    listener = socket.create_server((LOOPBACK, 0))
    rendezvous = Rendezvous(listener.getsockname()[1], listener.detach(), lambda value: [value])
    group = join_group(WHOLE, rendezvous, backend)
    x, reduced, gathered = torch.zeros(3, 256, WIDTH, dtype=torch.bfloat16, device=gpu.device)

    def step(tokens):
        reduced[:tokens] = group.all_reduce(x[:tokens] * 2)
        time.sleep(WATCHDOG_SECONDS)  # It must not disturb a capture.
        gathered[:tokens] = group.join_columns(reduced[:tokens] + 1)

    gpu.capture([partial(step, 256)])  # As the trial pass, whose graph is dropped.
    gpu.release_unused()
    replays = dict(zip((256, 1), gpu.capture([partial(step, 256), partial(step, 1)]), strict=True))
    for tokens in 1, 256, 1:
        x.copy_(torch.randn(x.shape))
        replays[tokens]()
        assert torch.equal(reduced[:tokens], x[:tokens] * 2)
        assert torch.equal(gathered[:tokens], x[:tokens] * 2 + 1)
    assert group.all_gather(x).data_ptr() != x.data_ptr(), "the collectives were skipped"
    return replays


if __name__ == "__main__":
    with skipping_teardown():
        graphs = check_collectives(Gpu(1.0), "nccl") if sys.argv[1] == "cuda" else check_collectives(HostGpu(), "gloo")
        print("replayed", flush=True)
