"""Serves a router over gRPC and HTTP."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import uvicorn

from foredraft.errors import SetupError
from foredraft_common import rpc
from foredraft_common.lifecycle import Service, until
from foredraft_common.membership import Directory, Leases, StaticDirectory
from foredraft_common.model_files import read_sampling_defaults, tokenizer_hash
from foredraft_common.redis_link import RedisLink
from foredraft_common.settings import RedisSettings
from foredraft_common.telemetry import add_common_metrics
from foredraft_proto.internal import admin_pb2_grpc
from foredraft_proto.v1 import adapters_pb2_grpc, generation_pb2_grpc
from foredraft_router.admission.controller import Admission
from foredraft_router.admission.local_callers import LocalCallers
from foredraft_router.admission.tenants import Tenants
from foredraft_router.entrypoints.admin import AdminService
from foredraft_router.entrypoints.grpc_api import AdapterService, GenerationService, record_refusal
from foredraft_router.entrypoints.http.app import create_app
from foredraft_router.entrypoints.http.cors import Cors
from foredraft_router.entrypoints.http.protocol import BoundedHeadProtocol
from foredraft_router.execution.sequence_run import ClusterState
from foredraft_router.group import RouterGroup
from foredraft_router.inputs.prompts import PromptEncoder
from foredraft_router.lora.admin import AdapterAdmin
from foredraft_router.lora.files import read_flagged
from foredraft_router.lora.registry import ModelRegistry
from foredraft_router.metrics import RouterMetrics
from foredraft_router.router import Router
from foredraft_router.routing.members import Members
from foredraft_router.routing.placement import RoutingPolicy
from foredraft_router.structured_output.planner import ReplyPlanner

if TYPE_CHECKING:
    from foredraft_router.kubernetes.directory import PodDirectory

_log = logging.getLogger(__name__)
_REVIEW_SECONDS = 0.1
_LAST_WRITES_SECONDS = 2


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the process."""
        yield

    def leave_shared_port(self) -> None:
        """Answers under way go on, and their connections end with them."""
        self.servers[0].close()
        for connection in list(self.server_state.connections):
            connection.shutdown()


@asynccontextmanager
async def _serve_http(
    router: Router, endpoint: rpc.Endpoint, keep_alive: bool, cors: Cors | None
) -> AsyncIterator[tuple[_HttpServer, str]]:
    """Yields the server and its public URL."""
    config = uvicorn.Config(
        create_app(router, cors),
        http=BoundedHeadProtocol,
        log_config=None,
        access_log=False,
        lifespan="off",
        timeout_graceful_shutdown=1,
        # HTTP/1.1 can announce a connection's end only before an answer, when its length is not known.
        headers=[] if keep_alive else [("connection", "close")],
    )
    config.load()
    config.ssl = endpoint.tls.ssl_context() if endpoint.tls else None
    server = _HttpServer(config)
    ports = [endpoint.port, router.group.own_port] if router.group else [endpoint.port]
    with ExitStack() as stack:
        listeners = [stack.enter_context(replace(endpoint, port=port).bind()) for port in ports]
        for listener in listeners:
            # asyncio leaves this off for a socket that it did not make, and small writes would wait 40 ms.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme = "https" if endpoint.tls else "http"
        urls = [f"{scheme}://{replace(endpoint, port=one.getsockname()[1])}" for one in listeners]
        router.metrics_url = f"{urls[-1]}/metrics"
        serving = asyncio.create_task(server.serve(listeners))
        try:
            yield server, urls[0]
        finally:
            server.should_exit = True
            await serving


async def _supervise(
    router: Router, cluster: ClusterState, server: rpc.Server, pods: "PodDirectory | None"
) -> NoReturn:
    # A new router that reports ready ends an old one, so it waits until its model can bear the load.
    while True:
        if pods and router.standing_by:
            router.standing_by = not pods.has_half_the_verifiers()
        await server.set_serving(not router.standing_by and not router.problem)
        for sequence_run in list(cluster.sequence_runs):
            sequence_run.rebalance()
        for role, peers in (("verifier", cluster.members.verifiers), ("drafter", cluster.members.drafters)):
            states = ["draining" if one.is_draining else "down" if one.problem else "ready" for one in peers]
            for state in ("ready", "draining", "down"):
                cluster.metrics.members.labels(role, state).set(states.count(state))
        await asyncio.sleep(_REVIEW_SECONDS)


@asynccontextmanager
async def serve_router(
    folder: Path,
    names: Sequence[str],
    *,
    verifiers: Sequence[str],
    drafters: Sequence[str],
    redis: RedisSettings | None,
    grpc_endpoint: rpc.Endpoint,
    http_endpoint: rpc.Endpoint,
    request_seconds: float,
    failover_seconds: float,
    pods: "PodDirectory | None" = None,
    connection_seconds: int = 0,
    api_keys: Path | None = None,
    keys: Sequence[str] = (),
    generation_config: bool = True,
    max_model_len: int | None = None,
    chat_template: str | None = None,
    cors: Cors | None = None,
    group: RouterGroup | None = None,
    loras: Mapping[str, str] | None = None,
    lora_dir: Path | None = None,
) -> AsyncIterator[Service]:
    """Serves until the context is left.

    `api_keys` is a file of tenants, and `keys` are those of a single one. With `generation_config`, the
    model's file sets sampling defaults. In a `group`, both endpoints must be shared. `loras` has the paths
    of adapters by name, and admins may load more from `lora_dir`.
    """
    defaults = read_sampling_defaults(folder) if generation_config else {}
    if defaults:
        settings = ", ".join(f"{name} {value:g}" for name, value in defaults.items())
        _log.info("sampling defaults from generation_config.json: %s", settings)
    metrics, tenants = RouterMetrics(), Tenants(api_keys, keys)
    directories: list[Directory] = [StaticDirectory(verifiers, drafters)]
    if pods:
        directories.append(pods)
    if redis and redis.deployment:
        directories.append(Leases(RedisLink(redis.url, redis.secret, metrics.registry), redis.deployment))
    members = Members(directories, tokenizer_hash(folder))
    add_common_metrics(metrics.registry, members.switches)
    admission, encoder = Admission(tenants, members, metrics), PromptEncoder(folder, chat_template)
    cluster = ClusterState(members, RoutingPolicy(members), metrics, failover_seconds, set(), encoder.anchors)
    planner = ReplyPlanner(encoder, folder)
    models = ModelRegistry(names, read_flagged(loras or {}, folder, names), members.adapter_changes, tenants)
    local = LocalCallers(grpc_endpoint.host)
    adapters = AdapterAdmin(models, members, local, folder, lora_dir)
    router = Router(
        models,
        adapters,
        encoder,
        planner,
        cluster,
        admission,
        request_seconds,
        defaults,
        max_model_len,
        group,
    )
    server = rpc.Server(
        grpc_endpoint,
        [GenerationService.NAME, AdapterService.NAME],
        connection_seconds,
        tenants.identify if tenants.has_keys else None,
        partial(record_refusal, admission),
    )
    router.standing_by = pods is not None
    router.address = server.address
    generation_pb2_grpc.add_GenerationServiceServicer_to_server(GenerationService(router), server.grpc)
    adapters_pb2_grpc.add_AdapterServiceServicer_to_server(AdapterService(adapters, admission), server.grpc)
    admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminService(cluster, tenants, local), server.grpc)

    async def drain() -> None:
        _log.info("draining")
        admission.draining = True
        await server.set_serving(False)
        if group:
            # New connections then go to the other routers, instead of being refused here.
            await until(lambda: http.started)
            http.leave_shared_port()
            closing = asyncio.create_task(server.grpc.stop(request_seconds + _LAST_WRITES_SECONDS))
        await until(lambda: not admission.running)
        await server.grpc.stop(_LAST_WRITES_SECONDS)
        if group:
            await closing

    @asynccontextmanager
    async def watching() -> AsyncIterator[None]:
        async with members.watching():
            # Verifiers are ready, but too small for --max-model-len.
            if members.ready and router.problem:
                raise SetupError(router.problem)
            yield

    async with (
        watching(),
        _serve_http(router, http_endpoint, keep_alive=not connection_seconds, cors=cors) as (http, url),
        server.running(serving=members.ready and not pods),
        group.answering(router.to_member) if group else nullcontext(),
        asyncio.TaskGroup() as tasks,
    ):
        supervising = tasks.create_task(_supervise(router, cluster, server, pods))
        try:
            yield Service(server.address, url, drain)
        finally:
            supervising.cancel()
