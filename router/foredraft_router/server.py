"""Serves a router over gRPC and HTTP."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path

import uvicorn

from foredraft import rpc
from foredraft.model_files import tokenizer_hash
from foredraft_proto.v1 import generation_pb2_grpc
from foredraft_router.grpc_api import GenerationService
from foredraft_router.http.app import create_app
from foredraft_router.members import Members
from foredraft_router.prompts import PromptEncoder
from foredraft_router.router import Router


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the process."""
        yield


@asynccontextmanager
async def _serve_http(router: Router, endpoint: rpc.Endpoint) -> AsyncIterator[str]:
    config = uvicorn.Config(
        create_app(router), log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1
    )
    server = _HttpServer(config)
    with endpoint.bind() as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{replace(endpoint, port=listener.getsockname()[1])}"
        finally:
            server.should_exit = True
            await serving


@asynccontextmanager
async def serve_router(
    folder: Path,
    model: str,
    *,
    verifiers: Sequence[str],
    drafters: Sequence[str],
    grpc_endpoint: rpc.Endpoint,
    http_endpoint: rpc.Endpoint,
    request_seconds: float,
) -> AsyncIterator[tuple[str, str]]:
    """Serves until the context is left. Yields the gRPC address and the HTTP URL."""
    members = Members(verifiers, drafters, tokenizer_hash(folder))
    router = Router(model, PromptEncoder(folder), members, request_seconds)
    server = rpc.Server(grpc_endpoint, [GenerationService.NAME])
    service = GenerationService(router, server.address)
    generation_pb2_grpc.add_GenerationServiceServicer_to_server(service, server.grpc)
    async with (
        members.watching(server.set_serving),
        _serve_http(router, http_endpoint) as url,
        server.running(serving=members.ready),
    ):
        yield server.address, url
