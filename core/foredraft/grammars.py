"""llguidance, set up in one way for the router that checks a grammar and the verifier that follows it."""

import functools
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from foredraft.errors import InvalidRequestError, grammar_error
from foredraft.fair_executor import FairExecutor
from foredraft.model_files import read_tokenizer

# Verbose errors would quote the answer so far.
_LIMITS = LLParserLimits(verbose_errors=False)
_THREADS = 4
_GRAMMARS_KEPT = 16
# llguidance recurses along a schema's references, and a stack that overflows ends the process.
_STACK_BYTES = 256 << 20
_Result = TypeVar("_Result")


class Grammars:
    """Any thread may use it. The first use takes about a second. Later threads all get a large stack."""

    def __init__(self, folder: Path) -> None:
        threading.stack_size(_STACK_BYTES)
        self._threads = FairExecutor("grammar", _THREADS)
        self._compiled = functools.lru_cache(_GRAMMARS_KEPT)(_compile)
        self._folder = folder
        self._lock = threading.Lock()
        self._cached_tokenizer = functools.cache(self._make_tokenizer)

    def tokenizer(self, vocab_size: int, end_token_ids: Collection[int]) -> LLTokenizer:
        if not end_token_ids:
            raise InvalidRequestError("this model has no end token, so its output cannot be constrained")
        with self._lock:
            return self._cached_tokenizer(vocab_size, tuple(sorted(end_token_ids)))

    async def run(self, tenant: str, work: Callable[[], _Result]) -> _Result:
        """Does work with grammars on threads of their own, so that a costly one holds up no other request."""
        return await self._threads.run(tenant, work)

    def matcher(
        self, tokenizer: LLTokenizer, grammar: str, scope: bytes, field: str | None = None
    ) -> LLMatcher:
        """A fresh one. A grammar is compiled once for requests of the same cache scope."""
        matcher = self._compiled(tokenizer, grammar, scope)
        with self._lock:
            if matcher.is_error():
                raise grammar_error(matcher.get_error(), field)
            return matcher.deep_copy()

    def _make_tokenizer(self, vocab_size: int, end_token_ids: tuple[int, ...]) -> LLTokenizer:
        try:
            return LLTokenizer(read_tokenizer(self._folder).to_str(), vocab_size, list(end_token_ids))
        except ValueError as error:
            raise InvalidRequestError(f"this model's output cannot be constrained: {error}") from error


def _compile(tokenizer: LLTokenizer, grammar: str, scope: bytes) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
