"""Where each role listens. Beyond loopback it needs credentials, or --insecure."""

from collections.abc import Sequence
from pathlib import Path

from foredraft.errors import SetupError
from foredraft_common import rpc
from foredraft_common.authentication import MIN_KEY_CHARACTERS, pod_token
from foredraft_common.hosts import is_loopback
from foredraft_common.tls import Certificate, pod_certificate


def router_endpoints(
    host: str,
    ports: tuple[int, int],
    insecure: bool,
    api_keys: Path | None,
    chain: Path | None,
    key: Path | None,
    keys: Sequence[str] = (),
) -> list[rpc.Endpoint]:
    """`api_keys` is a file of tenants, and `keys` are those of --api-key."""
    if ports[0] == ports[1] != 0:
        raise SetupError(f"--port is for gRPC and --http-port is for HTTP, and both are {ports[0]}")
    if any(len(one) < MIN_KEY_CHARACTERS for one in keys) and not (insecure or is_loopback(host)):
        raise SetupError(
            f"beyond loopback an API key needs at least {MIN_KEY_CHARACTERS} characters, since a shorter one "
            "can be guessed. Pass --insecure if the network is trusted"
        )
    if bool(chain) != bool(key):
        raise SetupError("--tls-cert and --tls-key go together")
    tls = Certificate(chain, key) if chain and key else None
    # Bad ones would otherwise fail only at the first call to a pod.
    _has_pod_credentials()
    return [rpc.Endpoint(host, port, insecure or bool(api_keys or keys), tls) for port in ports]


def pod_endpoints(host: str, ports: Sequence[int], insecure: bool) -> list[rpc.Endpoint]:
    allowed = _has_pod_credentials() or insecure
    return [rpc.Endpoint(host, port, allowed) for port in ports]


def _has_pod_credentials() -> bool:
    """Raises if the token or the certificate is unusable."""
    return any([pod_token(), pod_certificate()])
