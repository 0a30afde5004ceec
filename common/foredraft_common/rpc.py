"""gRPC settings and server plumbing shared by every role."""

import ipaddress
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from foredraft.channels import KEEPALIVE_OPTIONS, SIZE_OPTIONS
from foredraft.errors import ForedraftError, SetupError
from foredraft_common.authentication import Check
from foredraft_common.interceptor import OnRefusal, RefusingInterceptor
from foredraft_common.status import to_status
from foredraft_common.tls import Certificate
from foredraft_proto.internal import member_pb2

VERSIONS = member_pb2.Versions(oldest=5, newest=5)

# The health service's name for "do not restart me". The other names say "give me work".
LIVENESS = "liveness"

_SERVER_OPTIONS = (
    *SIZE_OPTIONS,
    *KEEPALIVE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_permit_without_calls", 1),
    # By default, a burst of over 1,000 calls that Python has yet to see is cut with CANCELLED, unexplained.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 30_000),
    # So is any call that Python has not seen after 30 seconds, whatever its deadline.
    ("grpc.server_max_unrequested_time_in_server", 3600),
)


def check_versions(peer: member_pb2.Versions) -> None:
    if peer.newest < VERSIONS.oldest or peer.oldest > VERSIONS.newest:
        raise SetupError(
            f"the peer speaks protocol versions {peer.oldest} to {peer.newest}, and this process "
            f"{VERSIONS.oldest} to {VERSIONS.newest}",
            reason="VERSION_MISMATCH",
        )


async def abort(context: "grpc.aio.ServicerContext[Any, Any]", error: ForedraftError) -> NoReturn:
    code, details, metadata = to_status(error)
    await context.abort(code, details, (*metadata, *context.trailing_metadata()))


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens. Port 0 takes any free port. `insecure` allows hosts beyond loopback.

    Processes that all listen with `shared` divide the port's connections among them.
    """

    host: str = "127.0.0.1"
    port: int = 0
    insecure: bool = False
    tls: Certificate | None = None
    shared: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def bind(self) -> socket.socket:
        """Returns a listening socket, or says why this endpoint cannot be used."""
        try:
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            if not self.insecure and not ipaddress.ip_address(address[0]).is_loopback:
                raise SetupError(
                    f"refusing to listen on {self.host}: beyond loopback anyone could call this server. "
                    "Pass --insecure if the network is trusted, or set up credentials"
                )
            return socket.create_server(address[:2], family=family, reuse_port=self.shared)
        except OSError as error:
            raise SetupError(f"cannot listen on {self}: {error.strerror}") from error

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def reachable_host(self) -> str:
        """The host that peers should call: this one, unless it stands for every interface."""
        if not self.is_wildcard:
            return self.host
        try:
            return str(socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0])
        except OSError as error:
            raise SetupError(f"this machine's name does not resolve ({error}): pass --advertise") from error

    def check(self) -> None:
        """Fails early, so that nobody waits for a model only to learn that the port is taken."""
        self.bind().close()


class Server:
    """An asyncio gRPC server with standard health and reflection. Add services to `grpc`."""

    def __init__(
        self,
        endpoint: Endpoint,
        service_names: Sequence[str],
        connection_seconds: int = 0,
        check: Check | None = None,
        on_refusal: OnRefusal | None = None,
    ) -> None:
        """After `connection_seconds`, if set, a client is asked to reconnect. Its calls under way go on."""
        endpoint.check()
        ageing = [("grpc.max_connection_age_ms", 1000 * connection_seconds)] if connection_seconds else []
        # With gRPC's default, any two servers share a port without an error.
        options = [*_SERVER_OPTIONS, *ageing, ("grpc.so_reuseport", int(endpoint.shared))]
        self.grpc = grpc.aio.server(options=options, interceptors=[RefusingInterceptor(check, on_refusal)])
        self.alive = self.serving = False
        self._health = health.aio.HealthServicer()
        self._service_names = service_names
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection(
            [*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc
        )
        try:
            if endpoint.tls:
                self._credentials = endpoint.tls.grpc_credentials()
                port = self.grpc.add_secure_port(str(endpoint), self._credentials)
            else:
                port = self.grpc.add_insecure_port(str(endpoint))
        except RuntimeError as error:
            raise SetupError(f"cannot listen on {endpoint}: the port is taken") from error
        self.port = port
        self.address = str(Endpoint(endpoint.host, port))

    async def set_serving(self, serving: bool) -> None:
        self.serving = serving
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._service_names):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def set_alive(self, alive: bool) -> None:
        self.alive = alive
        statuses = health_pb2.HealthCheckResponse
        await self._health.set(LIVENESS, statuses.SERVING if alive else statuses.NOT_SERVING)

    @asynccontextmanager
    async def running(self, *, serving: bool = True) -> AsyncIterator[None]:
        await self.set_alive(True)
        await self.set_serving(serving)
        await self.grpc.start()
        try:
            yield
        finally:
            self.serving = False
            await self.grpc.stop(grace=None)
