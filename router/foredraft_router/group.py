"""Routers on one machine that share their public ports."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from foredraft.errors import SetupError
from foredraft_proto.v1 import generation_pb2

_ASK_SECONDS = 3.0


@dataclass(frozen=True)
class RouterGroup:
    """A call to a shared port reaches any one router, so they ask each other for their states.

    Attributes:
        folder: Holds a Unix socket for each router. Only this user can enter it.
        own_port: An HTTP port that reaches this router alone.
        ports: Those of all the routers.
    """

    folder: Path
    own_port: int
    ports: Sequence[int]

    @asynccontextmanager
    async def answering(self, describe: Callable[[], generation_pb2.Member]) -> AsyncIterator[None]:
        def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(describe().SerializeToString())
            writer.close()

        try:
            server = await asyncio.start_unix_server(answer, self._socket(self.own_port))
        except OSError as error:
            raise SetupError(f"cannot listen in {self.folder} ({error}): set another TMPDIR") from error
        with closing(server):
            yield

    async def others(self, own: generation_pb2.Member) -> list[generation_pb2.Member]:
        return await asyncio.gather(*(self._ask(port, own) for port in self.ports if port != self.own_port))

    async def _ask(self, port: int, own: generation_pb2.Member) -> generation_pb2.Member:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                reader, writer = await asyncio.open_unix_connection(self._socket(port))
                with closing(writer):
                    answer = await reader.read()
        except OSError:
            answer = b""
        if answer:
            return generation_pb2.Member.FromString(answer)
        url = own.metrics_url.replace(f":{self.own_port}/", f":{port}/")
        return generation_pb2.Member(
            role=own.role, address=own.address, problem="it does not answer", metrics_url=url
        )

    def _socket(self, port: int) -> str:
        return str(self.folder / str(port))
