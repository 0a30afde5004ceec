"""A thread that talks to the ranks over one channel.

Nothing can wake a thread that waits in Gloo. So callers wait here instead, where a rank's failure frees
them, and their exchanges run in the order of their arrival.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from foredraft.errors import UnavailableError
from foredraft_verifier.ranks.launch import Launch

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.1
# When a connection breaks, the driver soon reports the cause, which makes a better message.
_DIAGNOSIS_SECONDS = 5
_END_SECONDS = 2


class RankClient:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._pending_calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        self._thread = threading.Thread(target=self._run, name="ranks-link", daemon=True)
        self._thread.start()

    def call(self, exchange: Callable[[], _Result]) -> _Result:
        """Any thread may call it. Raises UnavailableError once the ranks have a problem."""
        return self.start(exchange)()

    def start(self, exchange: Callable[[], _Result]) -> Callable[[], _Result]:
        """Like `call`, but the wait is left to the call that it returns."""
        outcome: Future[_Result] = Future()
        self._pending_calls.put((exchange, outcome))
        return partial(self._await, outcome)

    def _await(self, outcome: Future[_Result]) -> _Result:
        while not self._launch.problem():
            if wait([outcome], _POLL_SECONDS).done:
                return outcome.result()
        raise UnavailableError(self._launch.problem(), reason="RANK_FAILED")

    def close(self) -> None:
        self._pending_calls.put(None)
        self._thread.join(_END_SECONDS)

    def _run(self) -> None:
        while (pending_call := self._pending_calls.get()) and not self._launch.problem():
            exchange, outcome = pending_call
            try:
                outcome.set_result(exchange())
            except Exception as error:  # After half an exchange the two sides would never agree again.
                self._launch.problem(_DIAGNOSIS_SECONDS)
                self._launch.fail(f"the link to the ranks broke: {error}")
