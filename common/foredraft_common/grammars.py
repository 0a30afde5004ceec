"""llguidance, set up in one way for the router that checks a grammar and the verifier that follows it."""

import functools
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from foredraft.errors import InvalidRequestError, grammar_error
from foredraft_common.bounded_cache import BoundedCache
from foredraft_common.fair_executor import FairExecutor
from foredraft_common.model_files import read_tokenizer

# A step's limits end an answer under way, so they lie above what an admitted schema needs: each optional
# property that may come next takes four items. Verbose errors would quote the answer so far.
_LIMITS = LLParserLimits(
    # The router limits the time to compile instead.
    initial_lexer_fuel=100_000_000,
    max_items_in_row=100_000,
    step_max_items=1_000_000,
    step_lexer_fuel=3_000_000,
    verbose_errors=False,
)
# llguidance does not tell a grammar's size, but takes about a CPU second to fill 100 MB.
_KEPT_CPU_SECONDS = 4.0
_MAX_KEPT = 32
# llguidance recurses along a schema's references, and a stack that overflows ends the process.
STACK_BYTES = 256 << 20
# A router starts a grammar with this comment if it was slow to compile.
SLOW_MARK = "// slow\n"
_Result = TypeVar("_Result")


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """It releases the GIL. A fault shows as the matcher's error."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def make_tokenizer(folder: Path, vocab_size: int, end_token_ids: Collection[int]) -> LLTokenizer:
    """It holds the GIL, for up to a second."""
    if not end_token_ids:
        raise InvalidRequestError("this model has no end token, so its output cannot be constrained")
    try:
        return LLTokenizer(read_tokenizer(folder).to_str(), vocab_size, sorted(end_token_ids))
    except ValueError as error:
        raise InvalidRequestError(f"this model's output cannot be constrained: {error}") from error


class Grammars:
    """Compiles grammars that a router has found cheap enough. Later threads all get a large stack."""

    def __init__(self, folder: Path) -> None:
        threading.stack_size(STACK_BYTES)
        self._threads = FairExecutor("grammar", threads=4)
        self._slow_threads = FairExecutor("slow-grammar", threads=2, background=True)
        self._compiled = BoundedCache[LLMatcher](_KEPT_CPU_SECONDS)
        self._compiled_lock = threading.Lock()
        self._tokenizer = functools.cache(functools.partial(make_tokenizer, folder))
        self._tokenizer_lock = threading.Lock()

    def tokenizer(self, vocab_size: int, end_token_ids: Collection[int]) -> LLTokenizer:
        with self._tokenizer_lock:
            return self._tokenizer(vocab_size, frozenset(end_token_ids))

    async def run(self, tenant: str, work: Callable[[], _Result], grammar: str = "") -> _Result:
        """Tenants take turns at their work with grammars, and slow grammars have threads of their own."""
        threads = self._slow_threads if grammar.startswith(SLOW_MARK) else self._threads
        return await threads.run(tenant, work)

    def matcher(
        self, tokenizer: LLTokenizer, grammar: str, scope: bytes, field: str | None = None
    ) -> LLMatcher:
        """A fresh one. A grammar is compiled once for requests of the same cache scope."""
        key = tokenizer, grammar, scope
        with self._compiled_lock:
            compiled = self._compiled.get(key)
        if compiled is not None:
            # Copies share their lexer, which stays broken once an answer has reached one of its limits.
            matcher = compiled.deep_copy()
            matcher.compute_bitmask()
            if not matcher.is_error():
                return matcher
        began = time.thread_time()
        compiled = compile_grammar(tokenizer, grammar)
        if compiled.is_error():
            raise grammar_error(compiled.get_error(), field)
        cost = max(time.thread_time() - began, _KEPT_CPU_SECONDS / _MAX_KEPT)
        with self._compiled_lock:
            self._compiled.put(key, compiled, cost)
        return compiled.deep_copy()
