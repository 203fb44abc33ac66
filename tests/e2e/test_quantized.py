"""A GGUF file through the whole stack."""

import re

from steeple import Completion
from tests.support.checkpoints import write_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.tokenizers import BOS, END_OF_TURN, spell

SAMPLED = {"max_tokens": 1000, "seed": 1, "ignore_eos": True}


def test_a_file_of_every_bit_width_needs_nothing_else_and_fails_over_only_to_its_like(stack):
    kinds = {"token_embd": "Q6_K", "attn_q": "Q5_K", "attn_k": "Q5_0", "attn_v": "Q8_0", "ffn_up": "Q4_K"}
    folder = write_checkpoint(stack.folder / "floats", "granite-3", hidden_size=256, intermediate_size=96)
    path = write_gguf(folder, stack.folder / "model.gguf", lambda name: kinds.get(name.split(".")[-2], "Q4_0"))
    stack.start(path, threads=1)
    (worker,) = stack.workers
    # With this variable, Python names each module that it imports.
    stranger = stack.add_worker(path, env={"PYTHONPROFILEIMPORTTIME": "1"}, kv_cache_dtype="float32", threads=1)
    with stack.client() as client:
        messages = [{"role": "user", "content": "the"}]
        assert client.tokenize(messages) == [BOS, *spell("user: the"), END_OF_TURN, *spell("assistant: ")]
        undisturbed = client.generate("the", **SAMPLED)
        chunks = iter(client.stream("the", **SAMPLED))
        first = next(chunks)
        worker.kill()
        worker.start()
        moved = Completion.from_chunks([first, *chunks])
    assert moved.timings.num_migrations == 1
    assert moved.token_ids == undisturbed.token_ids and len(set(moved.token_ids)) > 10

    assert stranger.process.wait(120) == 2 and "this fleet's model" in stranger.log()
    imported = set(re.findall(r"\| +([a-z]\w*)", stranger.log()))
    assert "gguf" in imported and not imported & {"transformers", "fms"}
