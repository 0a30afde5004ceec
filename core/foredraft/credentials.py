"""How a client proves who it is, and checks its server. Internal."""

import os
import re
from pathlib import Path

import grpc

from foredraft.errors import SetupError

Metadata = tuple[tuple[str, str], ...]


def is_sendable(key: str) -> bool:
    return re.fullmatch(r"[!-~]+", key) is not None


def bearer(key: str) -> Metadata:
    return (("authorization", f"Bearer {key}"),) if key else ()


def client_credentials(
    api_key: str | None, tls: bool | str | Path | None
) -> tuple[Metadata, grpc.ChannelCredentials | None]:
    """None for either takes the environment's."""
    key = os.environ.get("FOREDRAFT_API_KEY", "").strip() if api_key is None else api_key
    if key and not is_sendable(key):
        raise SetupError("an API key may hold only printable ASCII characters, and no spaces")
    if tls is None:
        setting = os.environ.get("FOREDRAFT_TLS", "")
        tls = setting == "on" or (setting != "off" and setting)
    try:
        authorities = None if isinstance(tls, bool) or not tls else Path(tls).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read the certificate authority for TLS: {error}") from error
    return bearer(key), grpc.ssl_channel_credentials(authorities) if tls else None
