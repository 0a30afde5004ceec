"""Leader election on a Lease that already exists, so that nobody needs the right to create one."""

import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from foredraft_router.kubernetes.api import CONFLICT, Api, ApiError, Json, version_of

_log = logging.getLogger(__name__)
# A leader stops acting well before another may take its place.
_TRUSTED_SHARE = 0.5


class LeaderElector:
    """Call `campaign` several times in every `seconds`. Machines' clocks need not agree."""

    def __init__(self, api: Api, lease: str, identity: str, seconds: int) -> None:
        self._api = api
        self._path = f"leases/{lease}"
        self._identity = identity
        self._seconds = seconds
        self._seen_version, self._seen_at = "", 0.0
        self._leads_until = 0.0

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._leads_until

    def campaign(self) -> bool:
        began, lease = time.monotonic(), self._api.get(self._path)
        spec = lease.get("spec", {})
        if version_of(lease) != self._seen_version:
            self._seen_version, self._seen_at = version_of(lease), time.monotonic()
        holder = spec.get("holderIdentity")
        lapsed = began - self._seen_at > spec.get("leaseDurationSeconds", self._seconds)
        won = (not holder or holder == self._identity or lapsed) and self._claim(lease)
        if won and holder != self._identity:
            _log.info("%s is the leader now", self._identity)
        self._leads_until = began + _TRUSTED_SHARE * self._seconds if won else 0.0
        return self.leads

    def resign(self) -> None:
        """Lets another take over at once. If this fails, the Lease lapses."""
        self._leads_until = 0.0
        with suppress(ApiError):
            lease = self._api.get(self._path)
            if lease.get("spec", {}).get("holderIdentity") == self._identity:
                self._api.patch(self._path, {"spec": {"holderIdentity": None}}, unchanged_since=lease)

    def _claim(self, lease: Json) -> bool:
        claim = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        try:
            self._api.patch(self._path, {"spec": claim}, unchanged_since=lease)
        except ApiError as error:
            if error.status != CONFLICT:
                raise
            return False
        return True
