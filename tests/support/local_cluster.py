"""Real gRPC servers in this process, so that a test can choose the proposer or hold one up."""

import asyncio
import threading
from contextlib import AsyncExitStack

from foredraft import Client
from foredraft.rpc import Endpoint
from foredraft_drafter.server import serve_drafter
from foredraft_router.server import serve_router
from foredraft_verifier.server import serve_verifier


class Servers:
    def __enter__(self):
        self._loop, self._leave, self._tasks = asyncio.new_event_loop(), asyncio.Event(), []
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        async def leave():
            self._leave.set()
            await asyncio.gather(*self._tasks)

        self._call(leave())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(30)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def _start(self, service):
        async def hold(started):
            async with AsyncExitStack() as stack:
                started.set_result(await stack.enter_async_context(service))
                await self._leave.wait()

        async def start():
            started = self._loop.create_future()
            self._tasks.append(asyncio.create_task(hold(started)))
            return await started

        return self._call(start())

    def drafter(self, proposer):
        return self._start(serve_drafter(proposer, "draft", Endpoint()))

    def verifier(self, rig, **options):
        return self._start(serve_verifier(rig.verifier, "tiny", Endpoint(), **options))

    def router(self, folder, verifiers, drafters=(), request_seconds=60):
        """Returns a client."""
        self.address, self.url = self._start(
            serve_router(
                folder,
                "tiny",
                verifiers=verifiers,
                drafters=drafters,
                grpc_endpoint=Endpoint(),
                http_endpoint=Endpoint(),
                request_seconds=request_seconds,
            )
        )
        return Client(self.address, timeout=60)
