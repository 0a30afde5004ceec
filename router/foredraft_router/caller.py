"""What a call's headers say, be they gRPC's or HTTP's."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from foredraft.credentials import bearer_in
from foredraft_router.tenants import Tenant, Tenants


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    traceparent: str

    @classmethod
    def of(cls, headers: Iterable[tuple[str, Any]] | None, tenants: Tenants) -> Self:
        pairs = [(name, value) for name, value in headers or ()]
        return cls(tenants.identify(bearer_in(pairs)), str(dict(pairs).get("traceparent", "")))
