"""Whether a call comes from the router's own machine."""

import ipaddress
import socket
from urllib.parse import unquote


def grpc_host(peer: str) -> str:
    """Takes gRPC's name for a caller, such as `ipv6:%5B::1%5D:4000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


class LocalCallers:
    def __init__(self, own_host: str) -> None:
        # A call from this machine to an address of its own comes from that address.
        self._own_addresses = {str(found[4][0]) for found in socket.getaddrinfo(own_host, None)}

    def __contains__(self, host: str) -> bool:
        try:
            return ipaddress.ip_address(host).is_loopback or host in self._own_addresses
        except ValueError:
            return False
