"""Real gRPC servers in this process, so that a test can choose the proposer or hold one up."""

import asyncio
import threading
from unittest import mock

from prometheus_client.exposition import ThreadingWSGIServer

from foredraft import Client
from foredraft_common.rpc import Endpoint
from foredraft_common.settings import PodSettings
from foredraft_drafter.serving.server import serve_drafter
from foredraft_router.server import serve_router
from foredraft_verifier.serving.server import serve_verifier
from support.metrics import scrape


class _PromptlyStopping(ThreadingWSGIServer):
    def serve_forever(self):
        super().serve_forever(poll_interval=0.05)


class Servers:
    def __enter__(self):
        self._loop, self._running, self._clients = asyncio.new_event_loop(), {}, []
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        self.stop(*self._running)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(30)

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _start(self, serving):
        async def hold(started, leave):
            async with serving as service:
                started.set_result(service)
                await leave.wait()

        async def start():
            started, leave = self._loop.create_future(), asyncio.Event()
            task = asyncio.create_task(hold(started, leave))
            await asyncio.wait([started, task], return_when=asyncio.FIRST_COMPLETED)
            service = task.result() if task.done() else started.result()
            self._running[service.address] = service, leave, task
            return service

        # A pod's metrics server would hold up each stop, and with it the whole loop, for half a second.
        with mock.patch("prometheus_client.exposition.ThreadingWSGIServer", _PromptlyStopping):
            return self._call(start()).result(60)

    def stop(self, *addresses):
        """Without a drain, as if they had died."""

        async def stop(leave, task):
            leave.set()
            await task

        for stopping in [self._call(stop(*self._running.pop(address)[1:])) for address in addresses]:
            stopping.result(60)

    def drain(self, address):
        """Returns a future."""
        return self._call(self._running[address][0].drain())

    def call(self, coroutine):
        return self._call(coroutine).result(60)

    def url_of(self, address):
        return self._running[address][0].url

    def metrics(self, address):
        return scrape(f"{self.url_of(address)}/metrics")

    def drafter(self, proposer, redis=None):
        return self._start(serve_drafter(proposer, "draft", Endpoint(), PodSettings(redis))).address

    def verifier(self, rig, redis=None, port=0, max_requests=512, **options):
        serving = serve_verifier(
            rig.verifier,
            rig.grammars,
            "tiny",
            Endpoint(port=port),
            PodSettings(redis),
            max_requests=max_requests,
            **options,
        )
        return self._start(serving).address

    def router(
        self,
        folder,
        verifiers=(),
        drafters=(),
        redis=None,
        request_seconds=60,
        failover_seconds=15,
        names=("tiny",),
        endpoint=None,
        **options,
    ):
        """Returns a client that does not resume, so that it hides no failure."""
        service = self._start(
            serve_router(
                folder,
                names,
                verifiers=verifiers,
                drafters=drafters,
                redis=redis,
                grpc_endpoint=endpoint or Endpoint(),
                http_endpoint=endpoint or Endpoint(),
                request_seconds=request_seconds,
                failover_seconds=failover_seconds,
                **options,
            )
        )
        self.address, self.url = service.address, service.url
        self._clients.append(Client(self.address, timeout=max(60, request_seconds), resume_timeout=0))
        return self._clients[-1]
