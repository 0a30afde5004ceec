"""Who may call, from a file of API keys that can change while the router runs."""

import hashlib
import hmac
import logging
import time
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from foredraft.errors import SetupError, UnauthenticatedError
from foredraft_common.authentication import MIN_KEY_CHARACTERS

_log = logging.getLogger(__name__)
_RELOAD_SECONDS = 2.0


@dataclass(frozen=True)
class Tenant:
    name: str
    max_requests: int | None = None
    # Whether all of its requests give way.
    batch: bool = False
    # Whether it may cancel requests, switch features and load adapters.
    admin: bool = False

    def is_within(self, limit: frozenset[str] | None) -> bool:
        return limit is None or self.name in limit


# Every caller of a router without keys.
ANYONE = Tenant("", admin=True)
# The owner of the keys that are given without a file.
DEFAULT_TENANT = Tenant("default", admin=True)


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    keys: list[Annotated[str, Field(min_length=MIN_KEY_CHARACTERS, pattern=r"^[!-~]+$")]]
    max_requests: int | None = Field(None, ge=1)
    batch: bool = False
    admin: bool = False


class _AdapterEntry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    # It may name a tenant that is gone. Refusing the file for that would keep revoked keys in force.
    tenants: list[str]


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: Literal[1]
    tenants: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,64}$")], _Entry]
    adapters: dict[str, _AdapterEntry] = {}


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _parse(path: Path, content: bytes) -> tuple[list[tuple[bytes, Tenant]], dict[str, frozenset[str]]]:
    """Returns each key's digest with its owner, and the tenants of each limited adapter."""
    try:
        file = _File.model_validate(tomllib.loads(content.decode("utf-8-sig")))
    except ValidationError as error:
        # Without the values, which may be keys.
        first = error.errors(include_input=False)[0]
        raise SetupError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except ValueError as error:
        raise SetupError(f"{path} is not TOML: {error}") from None
    owners: dict[bytes, Tenant] = {}
    for name, entry in file.tenants.items():
        tenant = Tenant(name, entry.max_requests, entry.batch, entry.admin)
        for key in entry.keys:
            if (owner := owners.setdefault(_digest(key), tenant)) is not tenant:
                raise SetupError(f"{path}: the tenants {owner.name} and {name} share a key")
    return list(owners.items()), {name: frozenset(entry.tenants) for name, entry in file.adapters.items()}


class Tenants:
    def __init__(self, path: Path | None, keys: Sequence[str] = ()) -> None:
        """Takes a file of tenants, or the keys of a single one. With neither, anyone may call."""
        self.has_keys = bool(path or keys)
        self._path = path
        self._content: bytes | None = None
        self._owners = [(_digest(key), DEFAULT_TENANT) for key in keys]
        self._adapter_limits: Mapping[str, frozenset[str]] = {}
        self._read_at = time.monotonic()
        self._complaint = ""
        if path:
            self._read(path)

    def identify(self, key: str) -> Tenant:
        if not self.has_keys:
            return ANYONE
        if self._path:
            self._reload(self._path)
        given = _digest(key)
        # Every key is compared, in constant time.
        matches = [tenant for digest, tenant in self._owners if hmac.compare_digest(digest, given)]
        if not matches:
            raise UnauthenticatedError("the API key is wrong" if key else "this router needs an API key")
        return matches[0]

    def limit_of(self, adapter: str) -> frozenset[str] | None:
        """The names of the tenants that may use an adapter. None if all may."""
        return self._adapter_limits.get(adapter)

    def _read(self, path: Path) -> None:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read the API keys: {error}") from error
        if content != self._content:
            self._owners, self._adapter_limits = _parse(path, content)
            self._content = content

    def _reload(self, path: Path) -> None:
        if time.monotonic() - self._read_at < _RELOAD_SECONDS:
            return
        self._read_at = time.monotonic()
        try:
            self._read(path)
            self._complaint = ""
        except SetupError as error:
            if str(error) != self._complaint:
                _log.error("keeping the earlier API keys: %s", error)
            self._complaint = str(error)
