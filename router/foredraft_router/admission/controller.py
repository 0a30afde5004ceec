"""Lets calls in or refuses them, before they have cost anything, and records how each ends."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from foredraft.errors import ForedraftError, OverloadedError, UnavailableError
from foredraft_common.fair_share import has_room
from foredraft_common.telemetry import gauge
from foredraft_router.admission.caller import Caller
from foredraft_router.admission.tenants import Tenant, Tenants
from foredraft_router.metrics import RouterMetrics
from foredraft_router.routing.members import Members

_log = logging.getLogger(__name__)


@dataclass
class AdmittedRequest:
    """An admitted call. Whoever sets `outcome` has logged it, and it is then counted under that name."""

    caller: Caller
    tenant: Tenant
    sequences: int = 0
    outcome: str = ""


class Admission:
    def __init__(self, tenants: Tenants, members: Members, metrics: RouterMetrics) -> None:
        self.tenants = tenants
        self.draining = False
        self._members = members
        self._metrics = metrics
        self._requests: Counter[str] = Counter()
        self._sequences: Counter[str] = Counter()
        gauge(metrics.registry, "foredraft_open_requests", "Requests under way.", lambda: self.running)
        gauge(metrics.registry, "foredraft_draining", "1 after SIGTERM.", lambda: self.draining)

    @property
    def running(self) -> int:
        return self._requests.total()

    @property
    def capacity(self) -> int:
        """The sequences that the ready verifiers can hold."""
        return sum(peer.description.max_requests for peer in self._members.verifiers if not peer.problem)

    @contextmanager
    def admit(self, caller: Caller, *, generates: bool) -> Iterator[AdmittedRequest]:
        """Until the context is left, the call counts against its tenant: as a sequence if it `generates`."""
        try:
            call = AdmittedRequest(caller, self.tenants.identify(caller.key))
        except ForedraftError as error:
            self.record_refusal(caller, error)
            raise
        tenant = call.tenant
        self._requests[tenant.name] += 1
        try:
            if self.draining:
                raise UnavailableError("this router is draining", reason="DRAINING")
            if tenant.max_requests and self._requests[tenant.name] > tenant.max_requests:
                raise OverloadedError(
                    f"the tenant {tenant.name} already has its limit of {tenant.max_requests} requests",
                    reason="TENANT_LIMIT",
                )
            self.reserve(call, int(generates))
            yield call
        except ForedraftError as error:
            if not call.outcome:
                self.record_refusal(caller, error, tenant)
            raise
        finally:
            self._requests[tenant.name] -= 1
            self._sequences[tenant.name] -= call.sequences
            if call.outcome:
                self._metrics.requests.labels(call.outcome).inc()

    def reserve(self, call: AdmittedRequest, sequences: int) -> None:
        """Raises a call's count. Verifiers apply the same rule, to the sequences of every router together."""
        name, more = call.tenant.name, sequences - call.sequences
        limit = self.capacity
        # Without a ready verifier, the refusal will say that.
        if more > 0 and limit and not has_room(self._sequences, name, more, limit):
            raise OverloadedError(
                f"the verifiers hold at most {limit} sequences, and have no room for {sequences} more"
            )
        self._sequences[name] += more
        call.sequences = sequences

    def record_refusal(self, caller: Caller, error: ForedraftError, tenant: Tenant | None = None) -> None:
        outcome = error.reason.lower()
        self._metrics.requests.labels(outcome).inc()
        # Without the message, which may quote the request.
        _log.info(
            "request refused", extra=caller.facts(outcome=outcome, tenant=tenant.name if tenant else "")
        )
