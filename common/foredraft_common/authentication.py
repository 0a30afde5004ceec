"""How pods prove who they are, and how a server checks its callers."""

import hmac
import os
from collections.abc import Callable, Iterable
from typing import Any

from foredraft.credentials import Metadata, bearer
from foredraft.errors import SetupError, UnauthenticatedError

POD_TOKEN_VARIABLE = "FOREDRAFT_POD_TOKEN"
MIN_KEY_CHARACTERS = 16

# Takes a call's bearer token, empty if it has none, and raises if that will not do.
Check = Callable[[str], object]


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
