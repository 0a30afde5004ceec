"""Values that a release needs and that a chart cannot render the same way twice."""

import base64
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from foredraft_router.kubernetes.api import Api, version_of


def _write_once(
    api: Api,
    read: Callable[..., Any],
    patch: Callable[..., Any],
    name: str,
    key: str,
    make: Callable[[], str],
) -> str:
    """Returns the key's value in a Secret or a ConfigMap. Of two writers at once, one fails."""
    resource = api.call(read, name)
    if key not in (resource.data or {}):
        resource = api.patch(patch, name, {"data": {key: make()}}, version=version_of(resource))
    return str(resource.data[key])


def _write_secret_once(api: Api, name: str, key: str, text: str) -> str:
    read, patch = api.core.read_namespaced_secret, api.core.patch_namespaced_secret
    stored = _write_once(api, read, patch, name, key, lambda: base64.b64encode(text.encode()).decode())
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
    read, patch = api.core.read_namespaced_config_map, api.core.patch_namespaced_config_map
    return _write_once(api, read, patch, config_map, key, resolve)
