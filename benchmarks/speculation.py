"""What drafts gain on real text, through HTTP: `speculation MODEL [--draft MODEL] [--llama-server PATH]`.

With llama.cpp, the models are GGUF files. The servers take turns request by request, and see each request once.
"""

import argparse
import asyncio
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.common import SMALL_BATCH, new_stack, start_llama_cpp
from steeple_cli.bench.load import Trace, figures, run_workload
from steeple_cli.bench.targets import open_target
from steeple_cli.bench.workloads import CHAT, Workload

PLAIN = "no drafts"


async def run(url: str, workload: Workload, seed: int) -> list[Trace]:
    async with open_target(url) as target:
        return await run_workload(target, workload, 32000, str(seed))


def compare(urls: dict[str, str], workload: Workload) -> None:
    turns = [replace(workload, messages=(message,)) for message in workload.messages] or [workload] * 2
    runs = defaultdict(list)
    for index, turn in enumerate(turns):
        for name in reversed(urls) if index % 2 else urls:
            runs[name].append(asyncio.run(run(urls[name], turn, index)))
    speeds = {}
    for name in urls:
        if workload.messages:
            speeds[name] = figures([traces[0] for traces in runs[name]])["decode_tokens_per_second"]
        else:
            speeds[name] = len(turns) / sum(1 / figures(traces)["output_tokens_per_second"] for traces in runs[name])
    found = ", ".join(f"{name} {speed:.1f} ({speed / speeds[PLAIN]:.2f} x)" for name, speed in speeds.items())
    print(f"{workload.name}, tokens/s: {found}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--llama-server")
    model, draft, llama_server = vars(parser.parse_args()).values()
    ours = {PLAIN: {"speculate": False}, "default": {}} | ({"draft model": {"draft_model": draft}} if draft else {})
    theirs = {
        "llama.cpp n-grams": ["ngram-simple"],
        "llama.cpp short n-grams": ["ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 4],
    }
    if draft:
        theirs["llama.cpp draft model"] = ["draft-simple", "-md", draft]
        sure = ["--spec-draft-n-max", 8, "--spec-draft-p-min", 0.6]
        theirs["llama.cpp sure drafts"] = ["draft-simple", "-md", draft, *sure]
    with ExitStack() as stacks:
        urls = {}
        for name, options in ours.items():
            stack = stacks.enter_context(new_stack())
            urls[name] = stack.start(model, num_kv_blocks=33, max_model_len=2048, **options).gateway.url
        for name, arguments in theirs.items() if llama_server else ():
            urls[name] = start_llama_cpp(stack, llama_server, model, "-np", 1, "-c", 2048, "--spec-type", *arguments)
        for workload in CHAT.values():
            compare(urls, workload)
        compare({name: urls[name] for name in (PLAIN, "default")}, SMALL_BATCH)
        if draft:
            sampled = replace(CHAT["chat"], name="chat at temperature 0.7", sampling={"temperature": 0.7})
            compare({name: urls[name] for name in (PLAIN, "draft model")}, sampled)


if __name__ == "__main__":
    main()
