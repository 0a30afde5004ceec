"""Sends one prompt to a server, and times the answer as a client sees it."""

import json
import os
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import httpx

from foredraft import AsyncClient, ForedraftError, Options
from foredraft.errors import SetupError
from foredraft_cli.bench.prompts import Prompt

_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Sample:
    """One answer, reasoning included. Times are seconds; `steps` is None where the server does not say."""

    text: str = ""
    prompt_tokens: int = 0
    tokens: int = 0
    steps: int | None = None
    first_token_s: float = 0.0
    decode_s: float = 0.0
    error: str | None = None


class Target(Protocol):
    async def ask(self, prompt: Prompt, options: Options) -> Sample: ...


class _GrpcTarget:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def ask(self, prompt: Prompt, options: Options) -> Sample:
        answer = await self._client.generate(prompt.content, **options)
        usage, timing = answer.usage, answer.timing
        return Sample(
            text=answer.reasoning + answer.text,
            prompt_tokens=usage.prompt_tokens,
            tokens=usage.completion_tokens,
            steps=answer.speculation.steps,
            first_token_s=timing.first_token_s,
            decode_s=timing.decode_s,
        )


def _read_piece(choice: dict[str, Any]) -> str:
    delta = choice.get("delta") or {}
    # Servers differ on the name, and some send both.
    reasoning: str = delta.get("reasoning_content") or delta.get("reasoning") or ""
    text: str = choice.get("text") or delta.get("content") or ""
    return reasoning + text


class _OpenAiTarget:
    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self._client = client
        self._model = model

    async def ask(self, prompt: Prompt, options: Options) -> Sample:
        raw = isinstance(prompt.content, str)
        body = {name: value for name, value in options.items() if value is not None} | {
            "model": self._model,
            "prompt" if raw else "messages": prompt.content,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started = time.monotonic()
        pieces, arrivals, totals = [], [], None
        try:
            async for event in self._events("completions" if raw else "chat/completions", body):
                for choice in event.get("choices") or ():
                    piece = _read_piece(choice)
                    # Some servers open with an empty delta, before any token exists.
                    if piece or choice.get("finish_reason"):
                        pieces.append(piece)
                        arrivals.append(time.monotonic())
                totals = event if event.get("usage") else totals
            if not arrivals or not totals:
                raise ForedraftError("the stream ended without an answer and its usage")
            return Sample(
                text="".join(pieces),
                prompt_tokens=int(totals["usage"]["prompt_tokens"]),
                tokens=int(totals["usage"]["completion_tokens"]),
                steps=totals.get("speculation", {}).get("steps"),
                first_token_s=arrivals[0] - started,
                decode_s=arrivals[-1] - arrivals[0],
            )
        except (httpx.HTTPError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ForedraftError(f"no usable answer: {error!r}") from error

    async def _events(self, route: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        async with self._client.stream("POST", route, json=body) as response:
            if response.is_error:
                await response.aread()
                raise ForedraftError(f"HTTP {response.status_code}: {response.text[:300]}")
            pending = b""
            # Split as bytes: decoded lines would also end at separators inside JSON strings.
            async for received in response.aiter_bytes():
                *lines, pending = (pending + received).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        event = json.loads(data)
                        if event.get("error"):
                            raise ForedraftError(f"the stream reported {event['error']}")
                        yield event


@asynccontextmanager
async def connect(target: str, model: str | None) -> AsyncIterator[Target]:
    """`target` is a router's HOST:PORT, or the URL of any server with OpenAI's routes."""
    if "://" not in target:
        async with AsyncClient(target, resume_timeout=0) as client:
            await client.model_info()
            yield _GrpcTarget(client)
        return
    key = os.environ.get("FOREDRAFT_BENCH_API_KEY")
    try:
        http = httpx.AsyncClient(
            base_url=target.rstrip("/").removesuffix("/v1") + "/v1/",
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(_TIMEOUT_SECONDS, connect=10),
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )
        if not model:
            model = (await http.get("models", timeout=30)).raise_for_status().json()["data"][0]["id"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"cannot list the models at {target}: {error}") from None
    async with aclosing(http):
        yield _OpenAiTarget(http, str(model))


async def measure(target: Target, prompt: Prompt, options: Options) -> Sample:
    # A fresh salt keeps every cache, and lookup, from having seen this prompt.
    try:
        return await target.ask(prompt, options | {"cache_salt": uuid.uuid4().hex})
    except ForedraftError as error:
        return Sample(error=str(error))
