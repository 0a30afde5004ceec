"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from foredraft.channels import CHANNEL_OPTIONS
from foredraft.client_base import DEFAULT_ADDRESS, ClientBase, tokenize_request
from foredraft.progress import Progress, closed_early
from foredraft.requests import Options, Prompt
from foredraft.results import Chunk, ClusterStatus, Completion, ModelInfo, read_model_info, read_status
from foredraft_proto.v1 import generation_pb2, generation_pb2_grpc

if TYPE_CHECKING:
    from foredraft_proto.v1.generation_pb2_grpc import GenerationServiceAsyncStub


async def _read(stubs: Sequence["GenerationServiceAsyncStub"], progress: Progress) -> AsyncGenerator[Chunk]:
    while True:
        failure, call = None, progress.call([stub.GenerateStream for stub in stubs])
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

    def __init__(self, stubs: Sequence["GenerationServiceAsyncStub"], progress: Progress) -> None:
        self._progress = progress
        self._chunks = _read(stubs, progress)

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
            grpc.aio.secure_channel(one, self._tls, CHANNEL_OPTIONS)
            if self._tls
            else grpc.aio.insecure_channel(one, CHANNEL_OPTIONS)
            for one in self._routers.addresses
        ]
        self._stubs = [generation_pb2_grpc.GenerationServiceStub(channel) for channel in self._channels]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._close_streams()
        for channel in self._channels:
            await channel.close()

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        async with self.stream(prompt, **options) as stream:
            return await stream.result()

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        return AsyncStream(self._stubs, self._begin(prompt, options))

    async def tokenize(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        return list((await self._ask("Tokenize", tokenize_request(prompt))).token_ids)

    async def model_info(self) -> ModelInfo:
        return read_model_info(await self._ask("GetModelInfo", generation_pb2.GetModelInfoRequest()))

    async def status(self) -> ClusterStatus:
        return read_status(await self._ask("GetClusterStatus", generation_pb2.GetClusterStatusRequest()))

    async def _ask(self, method: str, request: object) -> Any:
        for router, attempt in self._quick_attempts():
            with attempt as timeout:
                return await getattr(self._stubs[router], method)(
                    request, timeout=timeout, metadata=self._metadata
                )
        raise AssertionError("the last attempt returns or raises")
