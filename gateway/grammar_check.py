"""Compiles each grammar in a throw-away process first. A schema can make llguidance spin or overflow its stack."""

import asyncio
import json
import os
import re
import resource
import signal
import sys
from collections import OrderedDict
from functools import partial
from hashlib import sha256

from llguidance import LLMatcher, LLTokenizer

from gateway.turns import Turns
from steeple.common.grammar_tokenizer import grammar_tokenizer
from steeple.errors import InvalidRequestError, UnavailableError
from steeple.v1.scheduler_pb2 import Model

# A worker compiles the grammar again, so this bounds its work too.
PROCESSOR_SECONDS = 1.0
# A quarter of what a worker has.
STACK_BYTES = 2 << 20
REMEMBERED = 1024


def unenforceable(name: str, problem: str) -> InvalidRequestError:
    """A problem that begins with "the tool" is that tool's, whichever option called for the grammar."""
    name = "tools" if problem.startswith("the tool") else name
    return InvalidRequestError(f"{name} cannot be enforced as a grammar: {problem[:400]}", param=name)


class GrammarChecker:
    """Its helper process starts on first use, and ends with `close` or with the gateway."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._helper: asyncio.subprocess.Process | None = None
        self._turns = Turns("grammars")
        self._problems: OrderedDict[bytes, str] = OrderedDict()

    async def check(self, grammar: str, name: str, spare: str = "") -> str:
        """Returns the grammar, or the spare one if only that works."""
        for text in filter(None, (grammar, spare)):
            key = sha256(text.encode()).digest()
            if (problem := self._problems.get(key)) is None:
                problem = await self._turns.run(len(text), partial(self._ask, key, text))
            if not problem:
                return text
        raise unenforceable(name, str(problem))

    def close(self) -> None:
        if self._helper and self._helper.stdin:
            self._helper.stdin.close()

    async def _ask(self, key: bytes, grammar: str) -> str:
        if key in self._problems:
            return self._problems[key]
        lines = [grammar]
        if self._helper is None:
            pipe = asyncio.subprocess.PIPE
            self._helper = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, start_new_session=True
            )
            lines.insert(0, self._model.SerializeToString().hex())
        assert self._helper.stdin and self._helper.stdout
        self._helper.stdin.write("".join(json.dumps(line) + "\n" for line in lines).encode())
        if not (answer := await self._helper.stdout.readline()):
            self._helper = None
            raise UnavailableError("the process that checks grammars was lost")
        self._problems[key] = problem = str(json.loads(answer))
        if len(self._problems) > REMEMBERED:
            self._problems.popitem(last=False)
        return problem


def _serve() -> None:
    """Reads the model, then answers each grammar with its problem, or an empty string. Lines are JSON strings."""
    tokenizer = grammar_tokenizer(Model.FromString(bytes.fromhex(json.loads(sys.stdin.readline()))))
    for line in sys.stdin:
        if os.fork() == 0:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A panic's message would quote the grammar.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
            signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)  # Its signal kills.
            problem = tokenizer if isinstance(tokenizer, str) else _problem(tokenizer, json.loads(line))
            signal.setitimer(signal.ITIMER_PROF, 0)
            print(json.dumps(problem), flush=True)
            os._exit(0)
        if os.wait()[1]:
            print(json.dumps(f"it is nested too deeply, or takes over {PROCESSOR_SECONDS:g} s to compile"), flush=True)


def _problem(tokenizer: LLTokenizer, grammar: str) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    # An object with many hundreds of optional properties is too much for the parser only once it has been opened.
    allowed = [token_id for token_id, bias in enumerate(matcher.compute_logit_bias()) if bias]
    if allowed and not matcher.is_stopped() and matcher.consume_token(allowed[0]):
        matcher.compute_bitmask()
    problem = matcher.get_error() or "".join(matcher.get_grammar_warnings())
    # llguidance goes on to quote the grammar, which must not reach the log.
    problem = " ".join([problem.partition("\n")[0], *re.findall(r"^error: (.*)", problem, re.MULTILINE)]).strip()
    if place := re.match(r"at (\d+)\(\d+\): ", problem):
        # The line that holds a tool's schema ends in a comment that names the tool.
        tool = re.search(r"// (the tool \S+: )$", grammar.split("\n")[int(place[1]) - 1])
        problem = (tool[1] if tool else "") + problem[place.end() :]
    return problem[:400]


if __name__ == "__main__":
    _serve()
