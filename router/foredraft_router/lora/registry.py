"""The names that requests may give as their model."""

from collections.abc import Sequence

from foredraft.errors import ModelNotFoundError
from foredraft_common.adapter_changes import AdapterChanges
from foredraft_proto.internal import member_pb2
from foredraft_router.admission.tenants import Tenant, Tenants
from foredraft_router.lora.served import ServedAdapter

_NAMES_SHOWN = 20


class ModelRegistry:
    """The model's own names, and the adapters: those of --lora, as admins have changed them since."""

    def __init__(
        self,
        names: Sequence[str],
        flagged: Sequence[ServedAdapter],
        changes: AdapterChanges,
        tenants: Tenants,
    ) -> None:
        self.names = names
        self._flagged = {adapter.name: adapter for adapter in flagged}
        self._changes = changes
        self._tenants = tenants

    def find(self, name: str) -> ServedAdapter | None:
        """Whoever may use it."""
        if name in self.names:
            return None
        flagged, change = self._flagged.get(name), self._changes.known.get(name)
        # Pods outlive routers, so an old change would otherwise override a new flag for good.
        if not change or (flagged and flagged.path != change.flagged_path):
            return flagged
        return (
            ServedAdapter(name, change.path, change.source, change.digest, change.rank)
            if change.digest
            else None
        )

    def adapters(self, tenant: Tenant | None = None) -> list[ServedAdapter]:
        """Those that the tenant may use, or all."""
        names = sorted(self._flagged.keys() | self._changes.known.keys())
        allowed = (name for name in names if not tenant or tenant.is_within(self._tenants.limit_of(name)))
        return list(filter(None, map(self.find, allowed)))

    def resolve(self, model: str, tenant: Tenant) -> tuple[str, ServedAdapter | None]:
        """Returns the name to answer under. Another tenant's adapter is as unknown as any other name."""
        if not model or model in self.names:
            return model or self.names[0], None
        if tenant.is_within(self._tenants.limit_of(model)) and (adapter := self.find(model)):
            return model, adapter
        adapters = [one.name for one in self.adapters(tenant)]
        served = ", ".join(map(repr, [*self.names, *adapters[:_NAMES_SHOWN]]))
        more = " and more" if len(adapters) > _NAMES_SHOWN else ""
        raise ModelNotFoundError(
            f"unknown model {model[:200]!r}: this cluster serves {served}{more}", field="model"
        )

    def assign(self, name: str, adapter: ServedAdapter | None) -> None:
        """None unloads the name. Pods learn of it at their next poll."""
        change = member_pb2.AdapterChange()
        if adapter:
            change.path, change.source = adapter.path, adapter.source
            change.digest, change.rank = adapter.digest, adapter.rank
        if name in self._flagged:
            change.flagged_path = self._flagged[name].path
        self._changes.record(name, change)
