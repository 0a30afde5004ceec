"""The file in which the experts that are not resident wait."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from foredraft.errors import SetupError
from foredraft_common.transformers_link import CACHE_VARIABLE, cache_folder
from foredraft_engine.backends.cpu import _native

_DEADLINE_S = 60.0


@contextmanager
def writing_experts() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"cannot keep the expert cache's file in {cache_folder()}: {error.strerror}. It needs room "
            f"for all the experts: free some, or set {CACHE_VARIABLE} to a folder on another disk"
        ) from error


def create_cache(share: float, bytes_per_second: float | None) -> _native.ExpertCache:
    """The file has no name, so it goes with the process. It is not in /tmp, which is often memory."""
    with writing_experts():
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_folder(), buffering=0) as file:
            return _native.ExpertCache.create(file.fileno(), share, bytes_per_second or 0, _DEADLINE_S)
