"""Values that a release needs and that a chart cannot render the same way twice."""

import base64
import json
import secrets
from collections.abc import Callable, Sequence

from foredraft_router.kubernetes.api import Api


def _write_once(api: Api, path: str, key: str, make: Callable[[], str]) -> str:
    """Returns the key's value. Of two writers at once, one fails."""
    holder = api.get(path)
    if key not in holder.get("data", {}):
        holder = api.patch(path, {"data": {key: make()}}, unchanged_since=holder)
    return str(holder["data"][key])


def _write_secret_once(api: Api, name: str, key: str, text: str) -> str:
    stored = _write_once(api, f"secrets/{name}", key, lambda: base64.b64encode(text.encode()).decode())
    return base64.b64decode(stored).decode(errors="replace")


def fill_secret(api: Api, name: str, keys: Sequence[str]) -> None:
    for key in keys:
        _write_secret_once(api, name, key, secrets.token_hex(32))


def make_api_key(api: Api, name: str) -> None:
    """The key for people to read, and the routers' file that lists it."""
    key = _write_secret_once(api, name, "api-key", secrets.token_hex(32)).strip()
    tenants = f"version = 1\n\n[tenants.default]\nkeys = [{json.dumps(key)}]\nadmin = true\n"
    _write_secret_once(api, name, "api-keys.toml", tenants)


def pin(api: Api, config_map: str, key: str, resolve: Callable[[], str]) -> str:
    return _write_once(api, f"configmaps/{config_map}", key, resolve)
