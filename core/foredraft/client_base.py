"""What the blocking and the asyncio client share. Internal."""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import grpc

from foredraft.channels import BROKEN_CONNECTION
from foredraft.credentials import client_credentials
from foredraft.errors import InvalidRequestError
from foredraft.progress import Progress, explain
from foredraft.requests import Options, Prompt, build_request
from foredraft.routers import Routers
from foredraft_proto.v1 import generation_pb2

DEFAULT_ADDRESS = "127.0.0.1:50051"
_QUICK_CALL_SECONDS = 30


def tokenize_request(prompt: str | Sequence[Mapping[str, str]]) -> generation_pb2.TokenizeRequest:
    request = build_request(prompt, {})
    if request.token_ids.ids:
        raise InvalidRequestError("only text and chat messages can be tokenized", field="prompt")
    if request.HasField("text"):
        return generation_pb2.TokenizeRequest(text=request.text)
    return generation_pb2.TokenizeRequest(chat=request.chat)


class ClientBase:
    def __init__(
        self,
        address: str | Sequence[str],
        timeout: float,
        resume_timeout: float,
        api_key: str | None,
        tls: bool | str | Path | None,
    ) -> None:
        if not (0 < timeout <= 1e9 and resume_timeout >= 0):
            raise ValueError("timeout must be positive and finite, and resume_timeout not negative")
        self._routers = Routers(address)
        self._metadata, self._tls = client_credentials(api_key, tls)
        self._timeout = timeout
        self._resume_timeout = resume_timeout
        self._streams: weakref.WeakSet[Progress] = weakref.WeakSet()
        self._lock = threading.Lock()

    def _begin(self, prompt: Prompt, options: Options) -> Progress:
        progress = Progress(
            build_request(prompt, options), self._routers, self._metadata, self._timeout, self._resume_timeout
        )
        with self._lock:
            self._streams.add(progress)
        return progress

    def _close_streams(self) -> None:
        with self._lock:
            for progress in self._streams:
                progress.close()

    def _quick_attempts(self) -> Iterator[tuple[int, AbstractContextManager[float]]]:
        """For a call that runs no model: yields each router in turn, with a context to call it in.

        The context gives the timeout, and lets the loop go on if another router is worth a try.
        """
        first, count = self._routers.current, len(self._routers.addresses)
        for tried in range(count):
            router = (first + tried) % count
            yield router, self._quick_attempt(router, last=tried == count - 1)

    @contextmanager
    def _quick_attempt(self, router: int, last: bool) -> Iterator[float]:
        try:
            yield min(self._timeout, _QUICK_CALL_SECONDS)
        except grpc.RpcError as failure:
            if last or failure.code() not in BROKEN_CONNECTION:
                raise explain(failure, self._routers.addresses[router]) from None
            self._routers.leave(router)
