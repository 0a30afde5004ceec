"""Leader election on a Lease that already exists, so that nobody needs the right to create one."""

import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from kubernetes.client import CoordinationV1Api, V1Lease, V1LeaseSpec

from foredraft_router.kubernetes.api import CONFLICT, Api, ApiError, version_of

_log = logging.getLogger(__name__)
# A leader stops acting well before another may take its place.
_RENEW_DEADLINE_SHARE = 0.5


class LeaderElector:
    """Call `campaign` several times in every `seconds`. Machines' clocks need not agree."""

    def __init__(self, api: Api, lease: str, identity: str, seconds: int) -> None:
        self._api = api
        self._leases = CoordinationV1Api(api.client)
        self._name = lease
        self._identity = identity
        self._seconds = seconds
        self._seen_version, self._seen_at = "", 0.0
        self._leads_until = 0.0

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._leads_until

    def campaign(self) -> bool:
        began, lease = time.monotonic(), self._read()
        spec = lease.spec or V1LeaseSpec()
        if version_of(lease) != self._seen_version:
            self._seen_version, self._seen_at = version_of(lease), time.monotonic()
        holder = spec.holder_identity
        expired = began - self._seen_at > (spec.lease_duration_seconds or self._seconds)
        won = (not holder or holder == self._identity or expired) and self._claim(lease)
        if won and holder != self._identity:
            _log.info("%s is the leader now", self._identity)
        self._leads_until = began + _RENEW_DEADLINE_SHARE * self._seconds if won else 0.0
        return self.leads

    def resign(self) -> None:
        """Lets another take over at once. If this fails, the Lease expires."""
        self._leads_until = 0.0
        with suppress(ApiError):
            lease = self._read()
            if lease.spec and lease.spec.holder_identity == self._identity:
                self._update(lease, {"holderIdentity": None})

    def _read(self) -> V1Lease:
        return self._api.call(self._leases.read_namespaced_lease, self._name)

    def _update(self, lease: V1Lease, spec: object) -> None:
        self._api.patch(
            self._leases.patch_namespaced_lease, self._name, {"spec": spec}, version=version_of(lease)
        )

    def _claim(self, lease: V1Lease) -> bool:
        claim = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        try:
            self._update(lease, claim)
        except ApiError as error:
            if error.status != CONFLICT:
                raise
            return False
        return True
