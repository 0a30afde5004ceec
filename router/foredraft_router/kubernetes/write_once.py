"""Values that a release needs and that a chart cannot render the same way twice."""

import base64
import secrets
from collections.abc import Callable, Sequence

from foredraft_router.kubernetes.api import Api


def _write_once(api: Api, path: str, key: str, make: Callable[[], str]) -> str:
    """Returns the key's value. Of two writers at once, one fails."""
    holder = api.get(path)
    if key not in holder.get("data", {}):
        holder = api.patch(path, {"data": {key: make()}}, unchanged_since=holder)
    return str(holder["data"][key])


def fill_secret(api: Api, name: str, keys: Sequence[str]) -> None:
    for key in keys:
        _write_once(
            api, f"secrets/{name}", key, lambda: base64.b64encode(secrets.token_hex(32).encode()).decode()
        )


def pin(api: Api, config_map: str, key: str, resolve: Callable[[], str]) -> str:
    return _write_once(api, f"configmaps/{config_map}", key, resolve)
