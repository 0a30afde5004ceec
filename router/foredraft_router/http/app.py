"""Routes, bodies and disconnects."""

import asyncio
import json
import math
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_router.generation import Generation
from foredraft_router.http.openai_requests import Body, ChatBody, CompletionBody
from foredraft_router.http.openai_responses import ChatShape, CompletionShape, Json, error_body, http_status
from foredraft_router.router import Router

MAX_BODY_BYTES = 16 << 20
_BODY_SECONDS = 60


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise InvalidRequestError(
                        f"the body exceeds {MAX_BODY_BYTES} bytes", reason="BODY_TOO_LARGE"
                    )
    except (TimeoutError, ClientDisconnect):
        raise InvalidRequestError(f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return bytes(body)


def _error_response(error: ForedraftError) -> Response:
    headers = {} if error.retry_after is None else {"Retry-After": str(math.ceil(error.retry_after))}
    return JSONResponse(error_body(error), http_status(error), headers)


async def _server_sent_events(run: Generation, shape: CompletionShape, usage: bool) -> AsyncIterator[str]:
    def frame(content: Json) -> str:
        return f"data: {json.dumps(content)}\n\n"

    try:
        async for event in run.events():
            if event.HasField("chunk"):
                yield frame(shape.chunk(event.chunk))
            elif event.HasField("end") and usage:
                yield frame(shape.end(event.end))
    except ForedraftError as error:
        yield frame(error_body(error))
    yield "data: [DONE]\n\n"


class _Answering(Response):
    """Generates while it is being sent, so that a disconnect cancels the request at any stage."""

    def __init__(self, router: Router, body: Body, shape: type[CompletionShape]) -> None:
        super().__init__()
        self._router = router
        self._body = body
        self._shape = shape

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
            async with self._router.generate(body.to_request()) as run:
                shape = self._shape(run.start)
                if body.stream:
                    events = _server_sent_events(run, shape, body.stream_options.include_usage)
                    headers = {"Cache-Control": "no-cache"}
                    await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
                    return
                response: Response = JSONResponse(shape.whole(await run.whole()))
        except ForedraftError as error:
            response = _error_response(error)
        await response(scope, receive, send)


def create_app(router: Router) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.exception_handler(ForedraftError)
    async def refuse(_: Request, error: ForedraftError) -> Response:
        return _error_response(error)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return _Answering(router, ChatBody.parse(await _read_body(request)), ChatShape)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return _Answering(router, CompletionBody.parse(await _read_body(request)), CompletionShape)

    @app.get("/v1/models")
    async def models() -> Json:
        model = {"id": router.model, "object": "model", "created": 0, "owned_by": "foredraft"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if router.problem else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
