"""Tries a grammar in a process of its own, before an engine compiles it.

llguidance's limits do not cover everything: a long chain of rules overflows its stack, and a short
regex can take minutes and gigabytes. Only a process can be stopped, or crash alone.
"""

import contextlib
import itertools
import json
import random
import re
import resource
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from warmlane_engine.constraints.translation import Source, TranslationError, translate

CPU_SECONDS = 2
MEMORY_BYTES = 128 * 2**20
LIMITS = LLParserLimits(verbose_errors=False)

_STACK_BYTES = 2 * 2**20  # Well below that of an engine's threads.
_REHEARSED_BYTES = 200
_MOST_FRAMES = 10_000  # A translation takes several for each rule or reference of a chain.


class Verdict(NamedTuple):
    grammar: str = ""  # In llguidance's own form.
    unenforced: Sequence[str] = ()
    size_bytes: int = 0  # Once compiled.
    fault: str = ""
    field: str = ""  # That has the fault, if it is known.


_TOO_COMPLEX = Verdict(
    fault=f"it is nested too deeply, or needs over {CPU_SECONDS} s or "
    f"{MEMORY_BYTES // 2**20} MiB to compile"
)


def try_grammar(source: Source, vocabulary_size: int) -> Verdict:
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([source, vocabulary_size]).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # It could quote the grammar.
        start_new_session=True,  # Ctrl-C lets open requests finish.
    )
    if done.returncode < 0:
        return _TOO_COMPLEX
    done.check_returncode()
    return Verdict(*json.loads(done.stdout))


class _Bytes:
    """Stands in for the model's slow-to-build tokenizer: bytes, and the grammar's own tokens."""

    bos_token_id = None
    eos_token_id = 256

    def __init__(self, grammar: str, size: int) -> None:
        names = sorted({"<end>", *re.findall(r"<[^<>\s]+>", grammar)})
        self.tokens = [bytes([b]) for b in range(256)] + [b"\xff" + n.encode() for n in names]
        if "<[" in grammar:
            self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _judge(source: Source, vocabulary_size: int) -> Verdict:
    try:
        grammar, unenforced = translate(source)
    except TranslationError as error:
        return Verdict(fault=error.args[0], field=error.args[1])
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(grammar, vocabulary_size)), slices=[])
    before_bytes = psutil.Process().memory_info().rss
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    if matcher.is_error():
        return Verdict(fault=matcher.get_error())
    choose = random.Random(0).choice
    for _ in range(_REHEARSED_BYTES):
        mask = matcher.compute_logit_bias()
        if matcher.is_stopped():
            break
        allowed = itertools.islice(re.finditer(b"[^\0]", mask), 256)
        matcher.consume_token(choose(list(allowed)).start())
    return Verdict(grammar, unenforced, psutil.Process().memory_info().rss - before_bytes)


def _main() -> None:
    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: CPU_SECONDS,
        resource.RLIMIT_DATA: MEMORY_BYTES,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # It is lower already, or macOS has no such limit.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    sys.setrecursionlimit(_MOST_FRAMES)
    try:
        source, vocabulary_size = json.load(sys.stdin)
        verdict = ThreadPoolExecutor(1).submit(_judge, Source(*source), vocabulary_size).result()
    except (MemoryError, RecursionError):
        verdict = _TOO_COMPLEX
    json.dump(verdict, sys.stdout)


if __name__ == "__main__":
    _main()
