"""Where each role listens. Beyond loopback it needs credentials, or --insecure."""

from pathlib import Path

from foredraft.errors import SetupError
from foredraft_common import rpc
from foredraft_common.authentication import pod_token


def router_endpoints(
    host: str,
    ports: tuple[int, int],
    insecure: bool,
    api_keys: Path | None,
    chain: Path | None,
    key: Path | None,
) -> list[rpc.Endpoint]:
    if bool(chain) != bool(key):
        raise SetupError("--tls-cert and --tls-key go together")
    tls = rpc.Certificate(chain, key) if chain and key else None
    if tls:
        tls.check()
    # A bad one would otherwise fail only at the first call to a pod.
    pod_token()
    return [rpc.Endpoint(host, port, insecure or api_keys is not None, tls) for port in ports]


def pod_endpoints(host: str, ports: tuple[int, int], insecure: bool) -> list[rpc.Endpoint]:
    has_token = bool(pod_token())
    return [rpc.Endpoint(host, port, insecure or has_token) for port in ports]
