"""Compiles grammars, and keeps them for the tenant that sent them."""

import asyncio
import functools
import re
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from warmlane_common.errors import RequestError
from warmlane_engine.bills import Bill
from warmlane_engine.constraints.constraint import Constraint, Grammar, check, unusable
from warmlane_engine.constraints.translation import Source
from warmlane_engine.constraints.trial import LIMITS, Verdict, try_grammar

_CACHE_BYTES = 64 * 2**20
_LEAST_ENTRY_BYTES = 2**18

_Cache = OrderedDict[Source, tuple[Grammar, int]]
"""One tenant's grammars and their bytes, least recently used first."""


class Grammars:
    """Each tenant has its own cache and mask thread, so no other can time or delay it."""

    def __init__(
        self, build_tokenizer: Callable[[], LLTokenizer], cache_bytes: int = _CACHE_BYTES
    ) -> None:
        self._cache_bytes = cache_bytes
        self._builder = ThreadPoolExecutor(1, "grammars")
        self._tokenizer = functools.cache(lambda: self._builder.submit(build_tokenizer))
        self._lock = threading.Lock()
        self._caches = defaultdict[str, _Cache](OrderedDict)
        # A thread ends with the last of its tenant's constraints.
        self._mask_threads = weakref.WeakValueDictionary[str, ThreadPoolExecutor]()

    def warm_up(self) -> None:
        """Begins to build llguidance's tokenizer, which takes 0.3 s for 50,000 tokens."""
        self._tokenizer()

    async def constraint(
        self, tenant: str, source: Source, bill: Bill, cached: bool = True
    ) -> Constraint:
        with self._lock:
            cache = self._caches[tenant] if cached else OrderedDict()
        if not (grammar := self._find(cache, source)):
            tokenizer = await asyncio.shield(asyncio.wrap_future(self._tokenizer()))
            grammar = await bill.compile(lambda: self._find_or_compile(cache, source, tokenizer))
        thread = self._mask_threads.setdefault(tenant, ThreadPoolExecutor(1, "masks"))
        return Constraint(grammar, thread, bill)

    def forget(self, tenant: str) -> None:
        """A grammar that is being compiled goes into the old cache, which is never read again."""
        with self._lock:
            self._caches.pop(tenant, OrderedDict()).clear()

    def close(self) -> None:
        for threads in (self._builder, *self._mask_threads.values()):
            threads.shutdown(cancel_futures=True)

    def _find(self, cache: _Cache, source: Source) -> Grammar | None:
        with self._lock:
            if source not in cache:
                return None
            cache.move_to_end(source)
            return cache[source][0]

    def _find_or_compile(self, cache: _Cache, source: Source, tokenizer: LLTokenizer) -> Grammar:
        if grammar := self._find(cache, source):  # It came with a request just ahead of this one.
            return grammar
        grammar, size_bytes = _compile(source, tokenizer)
        with self._lock:
            cache[source] = grammar, max(size_bytes, _LEAST_ENTRY_BYTES)
            # The tenant with the most gives way, so that a flood pushes out only its own.
            while sum(map(_size_bytes, self._caches.values())) > self._cache_bytes:
                max(self._caches.values(), key=_size_bytes).popitem(last=False)
        return grammar


def _explain(source: Source, verdict: Verdict) -> RequestError:
    """Rewords llguidance's message, which names its own options and lines that we wrote."""
    field, fault = verdict.field or source.field, verdict.fault
    if source.fields_by_line and (at := re.match(r"at (\d+)\(\d+\): [^:]*schema: ", fault)):
        field, fault = source.fields_by_line[int(at[1]) - 1], fault[at.end() :]
    if source.syntax == "regex":
        fault = re.sub(r"(?s)^at 1.*\nerror: ", "", fault)
    return unusable(field, re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf", fault))


def _size_bytes(cache: _Cache) -> int:
    return sum(size_bytes for _, size_bytes in cache.values())


def _compile(source: Source, tokenizer: LLTokenizer) -> tuple[Grammar, int]:
    source = source._replace(end_ids=tuple(tokenizer.eos_tokens))
    verdict = try_grammar(source, tokenizer.vocab_size)
    if verdict.fault:
        raise _explain(source, verdict)
    matcher = LLMatcher(tokenizer, verdict.grammar, log_level=0, limits=LIMITS)
    if warnings := matcher.get_grammar_warnings():  # Each tells of something that it would ignore.
        raise unusable(source.field, warnings[0])
    first_mask = matcher.compute_bitmask()
    check(source.field, matcher)
    return Grammar(source.field, matcher, first_mask, tuple(verdict.unenforced)), verdict.size_bytes
