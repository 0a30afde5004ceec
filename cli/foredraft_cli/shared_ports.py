"""The ports of `serve --routers`, which its routers share with each other and with nobody else."""

import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from foredraft.errors import SetupError
from foredraft_common.rpc import Endpoint

_LAST_PORT = 65535


def metrics_endpoints(http: Endpoint, routers: int, first_port: int) -> list[Endpoint]:
    """One for each router, unless it is alone and so has the HTTP port to itself."""
    if routers == 1:
        if first_port:
            raise SetupError("--metrics-port needs --routers 2 or more: one router's are on --http-port")
        return []
    if sys.platform != "linux":
        raise SetupError("--routers needs Linux, which spreads a port's connections over its listeners")
    if first_port + routers - 1 > _LAST_PORT:
        raise SetupError(f"--metrics-port {first_port} leaves no room for {routers} routers")
    return [replace(http, port=first_port and first_port + index) for index in range(routers)]


@contextmanager
def reserved(endpoints: Sequence[Endpoint]) -> Iterator[list[int]]:
    """Yields the ports. Even while no router runs, a socket without SO_REUSEPORT cannot bind them.

    That keeps out another `serve`, which binds without it here before its routers bind with it.
    """
    with ExitStack() as stack:
        # Given ports first, so that none of them is handed out as a free one.
        order = sorted(range(len(endpoints)), key=lambda index: not endpoints[index].port)
        ports = {index: stack.enter_context(_hold(endpoints[index])) for index in order}
        yield [ports[index] for index in range(len(endpoints))]


@contextmanager
def _hold(endpoint: Endpoint) -> Iterator[int]:
    # A socket that stops listening keeps its port only if it asked for that number.
    with endpoint.bind() as probe:
        port = probe.getsockname()[1]
    with replace(endpoint, port=port).bind() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        # It would otherwise be given a share of the connections.
        holder.shutdown(socket.SHUT_RD)
        yield port
