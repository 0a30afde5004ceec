"""The blocking client."""

import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from foredraft.channels import CHANNEL_OPTIONS
from foredraft.client_base import DEFAULT_ADDRESS, ClientBase, tokenize_request
from foredraft.progress import Progress, closed_early
from foredraft.requests import Options, Prompt
from foredraft.results import Chunk, ClusterStatus, Completion, ModelInfo, read_model_info, read_status
from foredraft_proto.v1 import generation_pb2, generation_pb2_grpc


def _read(stubs: Sequence[generation_pb2_grpc.GenerationServiceStub], progress: Progress) -> Generator[Chunk]:
    while True:
        failure, call = None, progress.call([stub.GenerateStream for stub in stubs])
        try:
            yield from filter(None, map(progress.take, call))
        except grpc.RpcError as error:
            failure = error
        finally:
            call.cancel()
        if progress.completion:
            return
        time.sleep(progress.pause_before_resuming(failure))


class Stream:
    """An answer's chunks. The first read sends the request. Closing or dropping the stream cancels it."""

    def __init__(
        self, stubs: Sequence[generation_pb2_grpc.GenerationServiceStub], progress: Progress
    ) -> None:
        self._progress = progress
        self._chunks = _read(stubs, progress)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Any thread may call it. A reader that has not reached the end gets an error."""
        self._progress.close()

    def result(self) -> Completion:
        """Reads what is left, and returns the whole answer."""
        for _ in self:
            pass
        return self._progress.completion or closed_early()


class Client(ClientBase):
    """Calls a router. Threads may share one.

    Args:
        address: The router's gRPC port, as host:port. Or a list: a call that one fails goes to the next.
        timeout: The seconds that one call may take in all.
        resume_timeout: For how many seconds to try resuming a broken stream. 0 never resumes.
        api_key: Default: FOREDRAFT_API_KEY.
        tls: True trusts the usual authorities, and a path those in that file. Default: FOREDRAFT_TLS.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        timeout: float = 3600,
        resume_timeout: float = 60,
        api_key: str | None = None,
        tls: bool | str | Path | None = None,
    ) -> None:
        super().__init__(address, timeout, resume_timeout, api_key, tls)
        self._channels = [
            grpc.secure_channel(one, self._tls, CHANNEL_OPTIONS)
            if self._tls
            else grpc.insecure_channel(one, CHANNEL_OPTIONS)
            for one in self._routers.addresses
        ]
        self._stubs = [generation_pb2_grpc.GenerationServiceStub(channel) for channel in self._channels]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close_streams()
        for channel in self._channels:
            channel.close()

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continues raw text or token ids, or answers a list of chat messages."""
        with self.stream(prompt, **options) as stream:
            return stream.result()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, chunk by chunk."""
        return Stream(self._stubs, self._begin(prompt, options))

    def tokenize(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        return list(self._ask("Tokenize", tokenize_request(prompt)).token_ids)

    def model_info(self) -> ModelInfo:
        return read_model_info(self._ask("GetModelInfo", generation_pb2.GetModelInfoRequest()))

    def status(self) -> ClusterStatus:
        return read_status(self._ask("GetClusterStatus", generation_pb2.GetClusterStatusRequest()))

    def _ask(self, method: str, request: object) -> Any:
        for router, attempt in self._quick_attempts():
            with attempt as timeout:
                return getattr(self._stubs[router], method)(request, timeout=timeout, metadata=self._metadata)
        raise AssertionError("the last attempt returns or raises")
