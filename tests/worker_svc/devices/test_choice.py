"""Flags that are for another device are refused, with what to use in their place."""

import pytest

from steeple.common.settings import StartupError
from worker_svc.devices.choice import choose_device
from worker_svc.settings import WorkerSettings


@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
def test_fp8_is_refused_with_int8_as_the_alternative_only_where_that_works(setting):
    with pytest.raises(StartupError, match=r"fp8 is for --device cuda, not cpu; use int8$"):
        choose_device(WorkerSettings(device="cpu", **{setting: "fp8"}))
    with pytest.raises(StartupError, match=r"fp8 is for --device cuda, not spyre$"):
        choose_device(WorkerSettings(device="spyre", **{setting: "fp8"}))
