"""An adapter that PEFT saved, from the load route to a real worker's tokens."""

import torch

from tests.support.adapters import save_with_peft
from tests.support.checkpoints import NEAR_TIE, assert_greedy, ids
from tests.support.stack import Stack
from tests.support.tenants import call

KEY = "admin-key"
PROMPT = ids(70)


def test_a_loaded_adapter_gives_pefts_greedy_tokens_and_leaves_the_base_alone(tiny, tmp_path):
    reference = save_with_peft(tmp_path / "sql-v2", tiny, target_modules="all-linear")
    options = {"cpu_kernels": "portable", "max_model_len": 128, "num_kv_blocks": 17, "threads": 1}
    with Stack(tmp_path) as stack:
        stack.start(tiny, gateway={"api_key": KEY}, served_model_name="tiny", lora_dir=tmp_path, **options)

        response = call(stack.gateway, KEY, "/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": "sql-v2"})

        assert response.status == 200
        with stack.client(api_key=KEY) as client:
            base, adapted = (
                client.generate(PROMPT, model=name, max_tokens=12, temperature=0, ignore_eos=True).token_ids
                for name in ("tiny", "sql")
            )
    logits = reference(torch.tensor([PROMPT + adapted[:-1]])).logits[0, -len(adapted) :]
    assert (logits.amax(1) - logits[range(len(adapted)), adapted]).max() <= NEAR_TIE
    assert adapted != base
    assert_greedy(tiny, PROMPT, base)
