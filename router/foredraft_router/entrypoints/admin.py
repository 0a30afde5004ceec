"""The controls for an incident."""

import asyncio
import logging
from typing import Any

from foredraft.errors import ForedraftError, InvalidRequestError, SetupError
from foredraft_common import rpc
from foredraft_common.authentication import bearer_in, pod_metadata
from foredraft_common.telemetry import about
from foredraft_proto.internal import admin_pb2, admin_pb2_grpc, verifier_pb2
from foredraft_router.admission.local_callers import LocalCallers, grpc_host
from foredraft_router.admission.tenants import Tenants
from foredraft_router.execution.sequence_run import ClusterState

_log = logging.getLogger(__name__)
_CALL_SECONDS = 3.0
_MAX_ID_CHARACTERS = 128


class AdminService(admin_pb2_grpc.AdminServiceServicer):
    NAME = admin_pb2.DESCRIPTOR.services_by_name["AdminService"].full_name

    def __init__(self, cluster: ClusterState, tenants: Tenants, local: LocalCallers) -> None:
        self._cluster = cluster
        self._tenants = tenants
        self._local = local

    async def Cancel(self, request: verifier_pb2.CancelRequest, context: Any) -> verifier_pb2.CancelResponse:
        await self._check_caller(context)
        if not 0 < len(request.request_id) <= _MAX_ID_CHARACTERS:
            await rpc.abort(context, InvalidRequestError("that is not a request id", field="request_id"))
        calls = (
            one.verifier_stub.Cancel(request, timeout=_CALL_SECONDS, metadata=pod_metadata())
            for one in self._cluster.members.verifiers
        )
        answers = await asyncio.gather(*calls, return_exceptions=True)
        choices = sum(answer.choices for answer in answers if not isinstance(answer, BaseException))
        _log.warning("an operator cancelled a request", extra=about(request.request_id, choices=choices))
        return verifier_pb2.CancelResponse(choices=choices)

    async def SetSwitch(
        self, request: admin_pb2.SetSwitchRequest, context: Any
    ) -> admin_pb2.SetSwitchResponse:
        await self._check_caller(context)
        members = self._cluster.members
        try:
            members.switches.set(request.feature, request.on)
        except ForedraftError as error:
            await rpc.abort(context, error)
        await members.refresh()
        wanted = members.switches.known[request.feature]
        unreached = [one for one in members.peers if one.description.switches.get(request.feature) != wanted]
        return admin_pb2.SetSwitchResponse(unreached=map(str, unreached))

    async def _check_caller(self, context: Any) -> None:
        if grpc_host(context.peer()) not in self._local:
            refusal = SetupError("run this command on the router's own machine", reason="NOT_LOCAL")
            await rpc.abort(context, refusal)
        if not self._tenants.identify(bearer_in(context.invocation_metadata())).admin:
            await rpc.abort(
                context, SetupError("this needs the key of a tenant with admin = true", reason="NOT_ADMIN")
            )
