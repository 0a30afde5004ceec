"""Refuses gRPC calls that must not reach a service."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from foredraft.credentials import Metadata
from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_common.authentication import Check, bearer_in
from foredraft_common.status import to_status

_HEALTH = "/grpc.health.v1.Health/"
# Takes a refused call's metadata, and returns more trailing metadata for it.
OnRefusal = Callable[[Iterable[tuple[str, Any]] | None, ForedraftError], Metadata]


class RefusingInterceptor(grpc.aio.ServerInterceptor):
    """A call that fails `check` is refused before its message is read. So is one whose message is corrupt."""

    def __init__(self, check: Check | None, on_refusal: OnRefusal | None) -> None:
        self._check = check
        self._on_refusal = on_refusal

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        if details.method.startswith(_HEALTH):
            return await continuation(details)
        try:
            if self._check:
                self._check(bearer_in(details.invocation_metadata))
        except ForedraftError as error:
            refusal = error.with_traceback(None)

            async def refuse(_: object, context: Any) -> None:
                await self._refuse(context, refusal)

            return grpc.stream_stream_rpc_method_handler(refuse)
        handler = await continuation(details)
        return handler if handler is None or handler.request_streaming else self._parsing(handler)

    def _parsing(self, handler: Any) -> Any:
        """gRPC answers UNKNOWN when a deserializer raises, so this one returns None instead."""
        kind = "unary_stream" if handler.response_streaming else "unary_unary"

        def parse(data: bytes) -> Any:
            try:
                return handler.request_deserializer(data)
            except DecodeError:
                return None

        async def call(request: Any, context: Any) -> Any:
            if request is None:
                problem = "the request is not a protobuf message of this method's type"
                await self._refuse(context, InvalidRequestError(problem, reason="CORRUPT_MESSAGE"))
            return await getattr(handler, kind)(request, context)

        return handler._replace(request_deserializer=parse, **{kind: call})

    async def _refuse(self, context: Any, error: ForedraftError) -> None:
        code, details, metadata = to_status(error)
        more = self._on_refusal(context.invocation_metadata(), error) if self._on_refusal else ()
        await context.abort(code, details, (*metadata, *more))
