"""An NVIDIA GPU: cuBLAS matmuls and Triton kernels, replayed as CUDA graphs."""

from importlib.util import find_spec

from steeple.common.settings import StartupError
from worker_svc.devices import Device
from worker_svc.devices.cuda.gpu import Gpu
from worker_svc.devices.group import Group
from worker_svc.devices.pool import ImageDemand
from worker_svc.models.checkpoint import Checkpoint
from worker_svc.settings import WorkerSettings


def open_device(
    settings: WorkerSettings, checkpoint: Checkpoint, draft: Checkpoint | None, images: ImageDemand, group: Group
) -> Device:
    gpu = Gpu(settings.host_share)
    if not find_spec("triton"):
        raise StartupError("--device cuda needs Triton, which comes with torch's CUDA build for Linux")
    from worker_svc.devices.cuda.device import CudaDevice

    return CudaDevice(settings, checkpoint, gpu, draft, images, group)
