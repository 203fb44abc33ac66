"""Stands in for IBM's runtime: backends that count graphs and run them on the CPU, and a cache of "programs".

A program's name is a hash of its graph, the graph's inputs, the rank and the sizes. As on a card, programs are made on
leaving `warmup_mode`. STAND_IN_JOURNAL names a file that gets a line for each. While the file that STAND_IN_FAULTS
names holds RANK:flood or RANK:crash, that rank's graphs misbehave as native code that holds the GIL would.
"""

import ctypes
import hashlib
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import torch

_READ = ("VLLM_DT_", "COMPILATION_", "DISABLE_COMPILATION", "FLEX_", "TORCH_SENDNN_", "DT", "RANK", "WORLD_SIZE")
environment_at_import = {name: value for name, value in os.environ.items() if name.startswith(_READ)}
had_group_at_import = torch.distributed.is_initialized()
# For each graph, whether it was traced during warm-up, and the type of its first output.
graphs = []
# For each graph, its code and its inputs.
texts = []
_warming_up = False
_pending = []
_rank = int(environment_at_import.get("RANK", 0))


@contextmanager
def warmup_mode():
    global _warming_up
    _warming_up = True
    yield
    _warming_up = False
    while _pending:
        _build(*_pending.pop(0))


def _register(name):
    def backend(graph, example_inputs, options=None):
        is_decoder = os.environ["COMPILATION_MODE"] == "offline_decoder"
        assert options == ({"sendnn.dynamic": True} if is_decoder else None)
        assert (name == "sendnn_compile_only") == (os.environ["FLEX_DEVICE"] == "COMPILE")
        graphs.append((_warming_up, graph.graph.output_node().args[0][0].meta["example_value"].dtype))
        inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        described = [(x.shape, x.stride(), x.dtype, x.requires_grad) if torch.is_tensor(x) else x for x in inputs]
        texts.append("\n".join([graph.code, *map(str, described)]))
        _pending.append((name, texts[-1]))

        def program(*inputs):
            _misbehave()
            return graph.forward(*inputs)

        return program

    torch._dynamo.register_backend(backend, name)


_register("sendnn")
_register("sendnn_compile_only")


def _build(backend, text):
    started, variables = time.time(), environment_at_import
    sizes = {name: value for name, value in sorted(variables.items()) if name.startswith(("VLLM_DT_", "COMPILATION_"))}
    program = hashlib.sha256(f"{text} {_rank} {sizes}".encode()).hexdigest()
    is_kept = variables.get("TORCH_SENDNN_CACHE_ENABLE") == "1"
    was_cached = is_kept and Path(variables["TORCH_SENDNN_CACHE_DIR"], program).exists()
    if not was_cached:
        if variables.get("DISABLE_COMPILATION") == "true":
            raise RuntimeError("compilation is disabled")
        time.sleep(0.05)
        if is_kept:
            Path(variables["TORCH_SENDNN_CACHE_DIR"], program).touch()
    if path := os.environ.get("STAND_IN_JOURNAL"):
        line = {"rank": _rank, "backend": backend, "program": program, "was_cached": was_cached, "started": started}
        line |= {"ended": time.time(), "had_group": had_group_at_import, "environment": variables}
        with open(path, "a") as journal:
            journal.write(json.dumps(line) + "\n")


def _misbehave():
    libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
    faults = Path(os.environ.get("STAND_IN_FAULTS", os.devnull)).read_text().split()
    if f"{_rank}:flood" in faults:
        flood = b"".join(b"flood %d of rank %d %s\n" % (line, _rank, b"." * 80) for line in range(5000))
        libc.write(2, flood, len(flood))
    if f"{_rank}:crash" in faults:
        libc.printf(b"rank %d printed this\n", _rank)
        libc.dprintf(2, b"DtException on rank %d", _rank)
        libc.abort()
