"""Routes, bodies and disconnects."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.caller import REQUEST_ID_HEADER, Caller
from foredraft_router.admission.controller import AdmittedRequest
from foredraft_router.admission.limits import MAX_BODY_BYTES, JsonMeter
from foredraft_router.admission.tenants import Tenant
from foredraft_router.entrypoints.http.anthropic_requests import CountBody, MessagesBody
from foredraft_router.entrypoints.http.cors import Cors
from foredraft_router.entrypoints.http.dialect import Body, Json, http_status
from foredraft_router.entrypoints.http.lora_requests import LORA_FIELDS, LoadLoraBody, UnloadLoraBody
from foredraft_router.entrypoints.http.openai_requests import ChatBody, CompletionBody
from foredraft_router.entrypoints.http.openapi import openapi_document
from foredraft_router.entrypoints.http.responses_requests import ResponsesBody
from foredraft_router.entrypoints.http.tokenize_requests import DetokenizeBody, TokenizeBody
from foredraft_router.entrypoints.http.unread_bodies import DiscardUnreadBodies
from foredraft_router.lora.served import ServedAdapter
from foredraft_router.router import Router

_BODY_SECONDS = 60
# A larger body is parsed on a thread, so that streams get turns meanwhile.
_SMALL_BODY_BYTES = 32 << 10
_ECHOED_TOKEN_BYTES = 100
_ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountBody,
}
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


async def _read(
    router: Router, call: AdmittedRequest, request: Request, kind: type[_Body]
) -> tuple[_Body, list[generation_pb2.GenerateRequest]]:
    raw = await _read_bytes(request)

    def parse() -> tuple[_Body, list[generation_pb2.GenerateRequest]]:
        body = kind.parse(raw)
        return body, body.to_requests()

    if len(raw) < _SMALL_BODY_BYTES:
        return parse()
    return await router.preprocessor.run(call.tenant.name, len(raw), parse)


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Not JSONResponse, which fails on the infinite numbers and half characters that a model can write.
    return Response(json.dumps(content), status, headers, "application/json")


def _refusal(error: ForedraftError, kind: type[Body]) -> Response:
    if error.field and (name := kind.OWN_NAMES.get(error.field)):
        error.args, error.field = (str(error).replace(error.field, name, 1),), name
    headers = {} if error.retry_after is None else {"Retry-After": str(math.ceil(error.retry_after))}
    if error.code.name == "ABORTED":
        # The SDKs would otherwise send a cancelled or poisonous request again.
        headers["X-Should-Retry"] = "false"
    return _json(kind.error_body(error), http_status(error), headers)


class _IdentifyRequests:
    """Gives every request a `Caller`, and every response its id."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = scope["caller"] = Caller(Headers(scope=scope).items())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(dict(caller.response_headers))
            await send(message)

        await self._app(scope, receive, send_with_id)


async def _until_disconnected(receive: Receive, work: Coroutine[None, None, None]) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(disconnect())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()


class _Answering(Response):
    """Does all its work while it is being sent, so that a disconnect cancels the request at any stage."""

    def __init__(self, router: Router, kind: type[Body]) -> None:
        super().__init__()
        self._router = router
        self._kind = kind
        # Unless the answer was streamed.
        self._response: Response | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # Before the body is read, so that a refusal costs next to nothing.
            with self._router.admission.admit(scope["caller"], generates=self._kind is not CountBody) as call:
                body, requests = await _read(self._router, call, Request(scope, receive), self._kind)
                await _until_disconnected(receive, self._answer(call, body, requests, send))
        except ForedraftError as error:
            self._response = _refusal(error, self._kind)
        if self._response:
            await self._response(scope, receive, send)

    async def _answer(
        self, call: AdmittedRequest, body: Body, requests: list[generation_pb2.GenerateRequest], send: Send
    ) -> None:
        if self._kind is CountBody:
            self._response = _json({"input_tokens": len(await self._router.tokenize(requests[0], call))})
            return
        async with self._router.generate(requests, call, clamp_max_tokens=body.CLAMPS) as run:
            shape = body.shape(run)
            if body.stream:
                headers = {"Cache-Control": "no-cache"}
                stream = StreamingResponse(shape.stream(run), 200, headers, "text/event-stream")
                await stream.stream_response(send)
                return
            whole = await run.whole()
            size = whole.ByteSize() + _ECHOED_TOKEN_BYTES * sum(map(len, run.prompt_logprobs))
            if size < _SMALL_BODY_BYTES:
                self._response = _json(shape.whole(whole))
            else:
                preprocessor, tenant = self._router.preprocessor, call.tenant.name
                self._response = await preprocessor.run(tenant, size, lambda: _json(shape.whole(whole)))


async def _tokenize(router: Router, call: AdmittedRequest, request: Request) -> Response:
    body, requests = await _read(router, call, request, TokenizeBody)
    tokens = await router.tokenize(requests[0], call)
    answer = {"count": len(tokens), "max_model_len": router.context_length, "tokens": tokens}

    def respond() -> Response:
        spellings = list(map(router.tokenizer.id_to_token, tokens)) if body.return_token_strs else None
        return _json(answer | {"token_strs": spellings})

    return await router.preprocessor.run(call.tenant.name, requests[0].ByteSize(), respond)


async def _detokenize(router: Router, call: AdmittedRequest, request: Request) -> Response:
    raw, run, tenant = await _read_bytes(request), router.preprocessor.run, call.tenant.name
    body = await run(tenant, len(raw), lambda: DetokenizeBody.parse(raw))
    text = await router.detokenize(body.model, body.tokens, call)
    return await run(tenant, len(text), lambda: _json({"prompt": text}))


@contextmanager
def _admit_admin(router: Router, request: Request) -> Iterator[Tenant]:
    with router.admission.admit(request.scope["caller"], generates=False) as call:
        router.adapter_admin.authorize(call, request.client.host if request.client else "")
        try:
            yield call.tenant
        except ForedraftError as error:
            if error.field == "replace":
                error.args = (str(error).replace("replace", LORA_FIELDS["replace"], 1),)
            error.field = error.field and LORA_FIELDS.get(error.field, error.field)
            raise


def create_app(router: Router, cors: Cors | None = None) -> FastAPI:
    async def identify(request: Request) -> Tenant:
        caller = request.scope["caller"]
        try:
            return router.admission.tenants.identify(caller.key)
        except ForedraftError as error:
            router.admission.record_refusal(caller, error)
            raise

    app = FastAPI(openapi_url=None)
    app.add_middleware(DiscardUnreadBodies)
    app.add_middleware(_IdentifyRequests)
    if cors:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors.origins,
            allow_methods=[method.upper() for method in cors.methods],
            allow_headers=cors.headers,
            allow_credentials=cors.credentials,
            expose_headers=[REQUEST_ID_HEADER, "retry-after", "x-should-retry"],
        )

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
            return _Answering(router, kind)

        return answer

    for path, kind in _ROUTES.items():
        app.post(path)(generating(kind))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        with router.admission.admit(request.scope["caller"], generates=False) as call:
            return await _tokenize(router, call, request)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        with router.admission.admit(request.scope["caller"], generates=False) as call:
            return await _detokenize(router, call, request)

    @app.post("/v1/load_lora_adapter")
    async def load_adapter(request: Request) -> Response:
        with _admit_admin(router, request) as tenant:
            body = LoadLoraBody.parse(await _read_bytes(request))
            await router.adapter_admin.load(body.lora_name, body.lora_path, tenant, replace=body.load_inplace)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: Request) -> Response:
        with _admit_admin(router, request) as tenant:
            body = UnloadLoraBody.parse(await _read_bytes(request))
            await router.adapter_admin.unload(body.lora_name, tenant)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    def describe_model(name: str, adapter: ServedAdapter | None = None) -> Json:
        """With the fields of both dialects, which share the route."""
        theirs = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        openai = {"id": name, "object": "model", "created": 0, "owned_by": "foredraft"}
        base = router.models.names[0]
        lineage = {"root": adapter.path if adapter else base, "parent": base if adapter else None}
        return openai | theirs | lineage | {"max_model_len": router.context_length}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        adapters = router.models.adapters(await identify(request))
        data = [
            *map(describe_model, router.models.names),
            *(describe_model(one.name, one) for one in adapters),
        ]
        page = {"has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return _json({"object": "list", "data": data, **page})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        return _json(describe_model(*router.models.resolve(name, await identify(request))))

    release = version("foredraft")

    @app.get("/version", dependencies=[Depends(identify)])
    async def show_version() -> Response:
        return _json({"version": release})

    @cache
    def document() -> str:
        return json.dumps(openapi_document(release, has_keys=router.admission.tenants.has_keys))

    @app.get("/openapi.json", dependencies=[Depends(identify)])
    async def openapi() -> Response:
        return Response(await asyncio.to_thread(document), media_type="application/json")

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if router.problem or router.standing_by else 200)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        if router.group and request.scope["server"][1] != router.group.own_port:
            # Each scrape would reach another router, and its counters would seem to jump.
            advice = "Several routers share this port. `foredraft status` lists where each has its metrics.\n"
            return Response(advice, 404, media_type="text/plain")
        reader = await identify(request) if request.scope["caller"].key else None
        return Response(
            router.metrics.render(reader, router.admission.tenants), media_type=CONTENT_TYPE_LATEST
        )

    return app
