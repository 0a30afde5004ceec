"""How callers prove who they are, and how a gRPC server checks that. Internal."""

import hmac
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import grpc

from foredraft.errors import SetupError, UnauthenticatedError

POD_TOKEN_VARIABLE = "FOREDRAFT_POD_TOKEN"
MIN_KEY_CHARACTERS = 16

Metadata = tuple[tuple[str, str], ...]
# Takes a call's bearer token, empty if it has none, and raises if that will not do.
Check = Callable[[str], object]


def is_sendable(key: str) -> bool:
    return re.fullmatch(r"[!-~]+", key) is not None


def bearer(key: str) -> Metadata:
    return (("authorization", f"Bearer {key}"),) if key else ()


def bearer_in(headers: Iterable[tuple[str, Any]] | None) -> str:
    """Takes gRPC metadata or HTTP headers, with names in lower case."""
    found = {name: value for name, value in headers or () if name in ("authorization", "x-api-key")}
    scheme, _, key = str(found.get("authorization", "")).partition(" ")
    return key.strip() if scheme.lower() == "bearer" else str(found.get("x-api-key", ""))


def pod_token() -> str:
    """Empty if pods trust their network. It is derived, so the variable may hold the cluster secret."""
    secret = os.environ.get(POD_TOKEN_VARIABLE)
    if secret is None:
        return ""
    if len(secret.strip()) < MIN_KEY_CHARACTERS:
        raise SetupError(f"{POD_TOKEN_VARIABLE} needs at least {MIN_KEY_CHARACTERS} characters")
    return hmac.new(os.fsencode(secret.strip()), b"foredraft pod token 1", "sha256").hexdigest()


def pod_metadata() -> Metadata:
    return bearer(pod_token())


def pod_check() -> Check | None:
    token = pod_token().encode()

    def check(key: str) -> None:
        if not hmac.compare_digest(key.encode(errors="replace"), token):
            raise UnauthenticatedError(f"the caller's {POD_TOKEN_VARIABLE} is not this process's")

    return check if token else None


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
