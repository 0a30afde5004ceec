"""Routes, bodies and disconnects."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.caller import Caller
from foredraft_router.http.anthropic_requests import CountBody, MessagesBody
from foredraft_router.http.dialect import Body, Json, http_status
from foredraft_router.http.openai_requests import ChatBody, CompletionBody
from foredraft_router.http.responses_requests import ResponsesBody
from foredraft_router.http.unread_bodies import DiscardUnreadBodies
from foredraft_router.limits import MAX_BODY_BYTES, JsonMeter
from foredraft_router.router import Router

_BODY_SECONDS = 60
# A larger body is parsed on a thread, so that streams get turns meanwhile.
_SMALL_BODY_BYTES = 32 << 10
_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_OPEN_ROUTES = ("/health", "/metrics")
_Body = TypeVar("_Body", bound=Body)


async def _read_bytes(request: Request) -> bytearray:
    def check(size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise InvalidRequestError(f"the body exceeds {MAX_BODY_BYTES} bytes", reason="BODY_TOO_LARGE")

    check(int(request.headers.get("content-length", 0)))
    body, meter = bytearray(), JsonMeter("body")
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                meter.add(piece)
                body += piece
                check(len(body))
    except (TimeoutError, ClientDisconnect):
        raise InvalidRequestError(f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return body


async def _read(request: Request, kind: type[_Body]) -> tuple[_Body, generation_pb2.GenerateRequest]:
    raw = await _read_bytes(request)

    def parse() -> tuple[_Body, generation_pb2.GenerateRequest]:
        body = kind.parse(raw)
        return body, body.to_request()

    return parse() if len(raw) < _SMALL_BODY_BYTES else await asyncio.to_thread(parse)


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Not JSONResponse, which fails on the infinite numbers and half characters that a model can write.
    return Response(json.dumps(content), status, headers, "application/json")


def _refusal(error: ForedraftError, kind: type[Body]) -> Response:
    if error.field and (name := kind.OWN_NAMES.get(error.field)):
        error = InvalidRequestError(str(error).replace(error.field, name, 1), reason=error.reason, field=name)
    headers = {} if error.retry_after is None else {"Retry-After": str(math.ceil(error.retry_after))}
    if error.code.name == "ABORTED":
        # The SDKs would otherwise send a cancelled or poisonous request again.
        headers["X-Should-Retry"] = "false"
    return _json(kind.error_body(error), http_status(error), headers)


class _Answering(Response):
    """Generates while it is being sent, so that a disconnect cancels the request at any stage."""

    def __init__(
        self, router: Router, caller: Caller, body: Body, request: generation_pb2.GenerateRequest
    ) -> None:
        super().__init__()
        self._router = router
        self._caller = caller
        self._body = body
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with asyncio.TaskGroup() as group:
            answering = group.create_task(self._answer(scope, receive, send))
            watching = group.create_task(disconnect())
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
            answering.cancel()
            watching.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._body
        try:
            async with self._router.generate(self._request, self._caller, clamp=body.CLAMPS) as run:
                shape = body.shape(run)
                if body.stream:
                    headers = {"Cache-Control": "no-cache"}
                    await StreamingResponse(
                        shape.stream(run), 200, headers, "text/event-stream"
                    ).stream_response(send)
                    return
                response = _json(shape.whole(await run.whole()))
        except ForedraftError as error:
            response = _refusal(error, type(body))
        await response(scope, receive, send)


def create_app(router: Router) -> FastAPI:
    async def identify(request: Request) -> None:
        # Before any route reads a body.
        if request.scope["path"] not in _OPEN_ROUTES:
            request.state.caller = Caller.of(request.headers.items(), router.tenants)

    app = FastAPI(openapi_url=None, dependencies=[Depends(identify)])
    app.add_middleware(DiscardUnreadBodies)

    def dialect(request: Request) -> type[Body]:
        anthropic = request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        return MessagesBody if anthropic else ChatBody

    @app.exception_handler(ForedraftError)
    async def refuse(request: Request, error: ForedraftError) -> Response:
        return _refusal(error, dialect(request))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        missing = InvalidRequestError(
            f"there is no route {request.method} {request.url.path[:200]}", reason="NO_ROUTE"
        )
        return _json(dialect(request).error_body(missing), error.status_code, dict(error.headers or {}))

    def generating(kind: type[Body]) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return _Answering(router, request.state.caller, *await _read(request, kind))

        return answer

    for path, kind in _ROUTES.items():
        app.post(path)(generating(kind))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        _, message = await _read(request, CountBody)
        return _json({"input_tokens": len(await router.tokenize(message, request.state.caller))})

    def describe_model() -> Json:
        """With the fields of both dialects, which share the route."""
        theirs = {"type": "model", "display_name": router.model, "created_at": "1970-01-01T00:00:00Z"}
        return {"id": router.model, "object": "model", "created": 0, "owned_by": "foredraft"} | theirs

    @app.get("/v1/models")
    async def models() -> Response:
        page = {"has_more": False, "first_id": router.model, "last_id": router.model}
        return _json({"object": "list", "data": [describe_model()], **page})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        router.check_model(name)
        return _json(describe_model())

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if router.problem or router.standing_by else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
