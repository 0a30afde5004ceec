"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Self, Unpack

import grpc

from foredraft.client_base import DEFAULT_ADDRESS, ClientBase, tokenize_request
from foredraft.progress import Progress, closed_early
from foredraft.requests import Options, Prompt
from foredraft.results import Chunk, ClusterStatus, Completion, ModelInfo, read_message, read_status
from foredraft.rpc import CHANNEL_OPTIONS
from foredraft_proto.v1 import generation_pb2, generation_pb2_grpc

if TYPE_CHECKING:
    from foredraft_proto.v1.generation_pb2_grpc import GenerationServiceAsyncStub


async def _read(stub: "GenerationServiceAsyncStub", progress: Progress) -> AsyncGenerator[Chunk]:
    while True:
        failure, call = None, progress.call(stub.GenerateStream)
        try:
            async for event in call:
                if chunk := progress.take(event):
                    yield chunk
        except grpc.RpcError as error:
            failure = error
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, when nobody has cancelled the task.
            if not progress.closed or ((task := asyncio.current_task()) and task.cancelling()):
                raise
        finally:
            call.cancel()
        if progress.completion:
            return
        await asyncio.sleep(progress.pause_before_resuming(failure))


class AsyncStream:
    """`Stream` for asyncio. Use it in `async with`, so that leaving early cancels the request at once."""

    def __init__(self, stub: "GenerationServiceAsyncStub", progress: Progress) -> None:
        self._progress = progress
        self._chunks = _read(stub, progress)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        return await anext(self._chunks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._progress.close()

    async def result(self) -> Completion:
        async for _ in self:
            pass
        return self._progress.completion or closed_early()


class AsyncClient(ClientBase):
    """`Client` for asyncio. Make it inside the event loop that uses it."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, timeout: float = 3600, resume_timeout: float = 60
    ) -> None:
        super().__init__(address, timeout, resume_timeout)
        self._channel = grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)
        self._stub = generation_pb2_grpc.GenerationServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._close_streams()
        await self._channel.close()

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        async with self.stream(prompt, **options) as stream:
            return await stream.result()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._stub, self._begin(prompt, options))

    async def tokenize(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        with self._quick_call() as timeout:
            return list((await self._stub.Tokenize(tokenize_request(prompt), timeout=timeout)).token_ids)

    async def model_info(self) -> ModelInfo:
        with self._quick_call() as timeout:
            info = await self._stub.GetModelInfo(generation_pb2.GetModelInfoRequest(), timeout=timeout)
        return read_message(ModelInfo, info)

    async def status(self) -> ClusterStatus:
        with self._quick_call() as timeout:
            status = await self._stub.GetClusterStatus(
                generation_pb2.GetClusterStatusRequest(), timeout=timeout
            )
        return read_status(status)
