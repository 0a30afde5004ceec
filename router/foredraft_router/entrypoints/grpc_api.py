"""The public gRPC services."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from foredraft.credentials import Metadata
from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_common import rpc
from foredraft_common.status import to_status
from foredraft_proto.v1 import adapters_pb2, adapters_pb2_grpc, generation_pb2, generation_pb2_grpc
from foredraft_router.admission.caller import Caller
from foredraft_router.admission.controller import Admission, AdmittedRequest
from foredraft_router.admission.local_callers import grpc_host
from foredraft_router.lora.admin import AdapterAdmin
from foredraft_router.router import Router


@asynccontextmanager
async def _errors_as_status(context: Any) -> AsyncIterator[Caller]:
    """It may swallow the error. Whatever the call then returns, its client gets the status."""
    caller = Caller(context.invocation_metadata())
    # A client's retry policy applies only to a call that was refused before any header or message.
    context.set_trailing_metadata(caller.response_headers)
    try:
        yield caller
    except InvalidRequestError as error:
        # Not `abort`: gRPC keeps its exception in a cycle, and with it a request of up to 32 MiB.
        code, details, metadata = to_status(error)
        context.set_code(code)
        context.set_details(details)
        context.set_trailing_metadata((*metadata, *caller.response_headers))
    except ForedraftError as error:
        await rpc.abort(context, error)


def record_refusal(
    admission: Admission, headers: Iterable[tuple[str, Any]] | None, error: ForedraftError
) -> Metadata:
    """For a call that never reaches a method."""
    caller = Caller(headers)
    admission.record_refusal(caller, error)
    return caller.response_headers


class GenerationService(generation_pb2_grpc.GenerationServiceServicer):
    NAME = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"].full_name

    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(
        self, request: generation_pb2.GenerateRequest, context: Any
    ) -> generation_pb2.GenerateResponse:
        async with (
            self._admit(context) as call,
            self._router.generate([request], call, context.time_remaining()) as run,
        ):
            return await run.whole()
        return generation_pb2.GenerateResponse()

    # It writes instead of yielding: a generator that is cancelled during a write is never closed.
    async def GenerateStream(  # type: ignore[override]
        self, request: generation_pb2.GenerateRequest, context: Any
    ) -> None:
        async with (
            self._admit(context) as call,
            self._router.generate([request], call, context.time_remaining(), reports_accepted=True) as run,
        ):
            async for event in run.events():
                await context.write(event)

    async def Tokenize(
        self, request: generation_pb2.TokenizeRequest, context: Any
    ) -> generation_pb2.TokenizeResponse:
        async with self._admit(context, generates=False) as call:
            return generation_pb2.TokenizeResponse(token_ids=await self._router.tokenize(request, call))
        return generation_pb2.TokenizeResponse()

    async def GetModelInfo(
        self, request: generation_pb2.GetModelInfoRequest, context: Any
    ) -> generation_pb2.GetModelInfoResponse:
        async with _errors_as_status(context) as caller:
            return self._router.model_info(request.model, self._router.admission.tenants.identify(caller.key))
        return generation_pb2.GetModelInfoResponse()

    async def GetClusterStatus(
        self, request: generation_pb2.GetClusterStatusRequest, context: Any
    ) -> generation_pb2.GetClusterStatusResponse:
        return await self._router.status()

    @asynccontextmanager
    async def _admit(self, context: Any, *, generates: bool = True) -> AsyncIterator[AdmittedRequest]:
        async with _errors_as_status(context) as caller:
            with self._router.admission.admit(caller, generates=generates) as call:
                yield call


class AdapterService(adapters_pb2_grpc.AdapterServiceServicer):
    NAME = adapters_pb2.DESCRIPTOR.services_by_name["AdapterService"].full_name

    def __init__(self, adapters: AdapterAdmin, admission: Admission) -> None:
        self._adapters = adapters
        self._admission = admission

    async def LoadAdapter(
        self, request: adapters_pb2.LoadAdapterRequest, context: Any
    ) -> adapters_pb2.LoadAdapterResponse:
        async with self._admit_admin(context) as call:
            adapter = await self._adapters.load(
                request.name, request.path, call.tenant, replace=request.replace
            )
            return adapters_pb2.LoadAdapterResponse(adapter=adapter)
        return adapters_pb2.LoadAdapterResponse()

    async def UnloadAdapter(
        self, request: adapters_pb2.UnloadAdapterRequest, context: Any
    ) -> adapters_pb2.UnloadAdapterResponse:
        async with self._admit_admin(context) as call:
            await self._adapters.unload(request.name, call.tenant)
        return adapters_pb2.UnloadAdapterResponse()

    async def ListAdapters(
        self, request: adapters_pb2.ListAdaptersRequest, context: Any
    ) -> adapters_pb2.ListAdaptersResponse:
        async with _errors_as_status(context) as caller:
            tenant = self._admission.tenants.identify(caller.key)
            return adapters_pb2.ListAdaptersResponse(adapters=self._adapters.describe_all(tenant))
        return adapters_pb2.ListAdaptersResponse()

    @asynccontextmanager
    async def _admit_admin(self, context: Any) -> AsyncIterator[AdmittedRequest]:
        async with _errors_as_status(context) as caller:
            with self._admission.admit(caller, generates=False) as call:
                self._adapters.authorize(call, grpc_host(context.peer()))
                yield call
