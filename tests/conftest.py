import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# Before torch loads. Tests run side by side, and threads that spin while they wait would starve each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Or every random model that a server loads would stay in the user's cache.
os.environ["STEEPLE_START_CACHE_SIZE"] = "0"

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

if torch.cuda.is_available():
    os.environ["STEEPLE_DEVICE"] = "cpu"  # Most tests hold a server to float32 results.
else:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported, which transformers may do first.
    if find_spec("triton"):
        from tests.support import triton_interpreter

        triton_interpreter.speed_up()

from tests.support.stack import Stack  # noqa: E402

# `make test` hands the files to two processes in this order, and then the short ones, so that both end together.
# The first compiles most of the CPU kernels. The next five need none, or both processes would compile the same ones.
LONG_FILES = [
    "worker_svc/devices/test_same_bits.py",
    "e2e/test_spyre.py",
    "scheduler_svc/core/test_properties.py",
    "e2e/test_several_models.py",
    "worker_svc/devices/test_cuda_kernels.py",
    "e2e/test_streamed_calls.py",
    "worker_svc/weights/test_gguf.py",
    "e2e/test_failover.py",
    "worker_svc/models/test_models.py",
    "e2e/test_real_models.py",
    "worker_svc/weights/test_quantization.py",
    "e2e/test_kv_store.py",
]


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture
def stack(tmp_path):
    with Stack(tmp_path) as stack:
        yield stack


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_image_model(tmp_path_factory):
    """Gives the folder of a family in IMAGE_FAMILIES, which is written once and must not be changed."""
    from tests.support.image_models import write_image_checkpoint

    return cache(lambda family: write_image_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_server(tiny, tmp_path_factory):
    """A real worker with a random model, in a pool small enough to preempt."""
    options = {"max_model_len": 512, "max_num_batched_tokens": 128, "num_kv_blocks": 17, "threads": 1}
    with Stack(tmp_path_factory.mktemp("tiny-server")) as stack:
        yield stack.start(tiny, served_model_name="tiny", **options)


@pytest.fixture(scope="session")
def fake_server(tmp_path_factory):
    """A model-free worker that takes 5 ms a step."""
    with Stack(tmp_path_factory.mktemp("fake-server")) as stack:
        yield stack.start(step_seconds=0.005)
