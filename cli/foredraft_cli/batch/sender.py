"""Sends requests to a router's HTTP port, and waits out overload and outages."""

import asyncio
import os
import random
import ssl
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import httpx

from foredraft import Client
from foredraft.credentials import client_credentials
from foredraft.errors import SetupError, UnauthenticatedError, UnavailableError
from foredraft_cli.batch.input_file import Line
from foredraft_cli.batch.output_file import OutputFile

_CONNECT_SECONDS = 30
# Well beyond the router's default --request-timeout, which should end a request first.
_ANSWER_SECONDS = 4 * 3600
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 15
# These say nothing about the request, so they are never its result.
_BUSY = (429, 502, 503)
# A 503 that concerns one model, and can last.
_NO_ADAPTER = "no_lora_verifier"
# For any other server error, which the request itself may cause.
_ATTEMPTS = 3


def _http_url(address: str) -> str:
    if "://" in address:
        return address.rstrip("/").removesuffix("/v1")
    with Client(address) as client:
        router = next(member for member in client.status().members if member.role == "router")
    # The router knows its port, but not the name under which it is reached.
    own = httpx.URL(router.metrics_url)
    return f"{own.scheme}://{address.rpartition(':')[0]}:{own.port or ''}"


def _body(response: httpx.Response) -> dict[str, Any] | None:
    """None if a proxy or some other server has answered with something else."""
    try:
        body = response.json()
    except ValueError:
        return None
    return body if isinstance(body, dict) else None


def _error(response: httpx.Response) -> dict[str, str]:
    given = (_body(response) or {}).get("error")
    error = given if isinstance(given, dict) else {}
    return {
        "code": error.get("code") or error.get("type") or "http_error",
        "message": error.get("message") or f"HTTP {response.status_code}: {response.text[:200]}",
    }


def _check_key(response: httpx.Response) -> None:
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise UnauthenticatedError(f"{_error(response)['message']}: check FOREDRAFT_API_KEY")


class Sender:
    def __init__(self, address: str, retry_seconds: float) -> None:
        """`address` is a router's gRPC address, or its URL. Raises unless a router answers there."""
        # Why requests are being held back. Empty if the last one was answered.
        self.obstacle = ""
        self._retry_seconds = retry_seconds
        self._answered_at = 0.0
        metadata, _ = client_credentials(None, None)
        authority = os.environ.get("FOREDRAFT_TLS", "")
        try:
            trust = ssl.create_default_context(cafile=None if authority in ("", "on", "off") else authority)
            self._options: dict[str, Any] = {
                "base_url": _http_url(address),
                "headers": [*metadata, ("content-type", "application/json")],
                "verify": trust,
                "timeout": httpx.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
                "trust_env": False,
            }
            with httpx.Client(**self._options) as http:
                models = http.get("/v1/models", timeout=_CONNECT_SECONDS)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise UnavailableError(f"cannot reach the HTTP port of {address}: {error}") from None
        _check_key(models)
        if not models.is_success or _body(models) is None:
            raise SetupError(f"{models.url} does not list models: {_error(models)['message']}")

    async def send(self, lines: Iterable[Line], output: OutputFile, concurrency: int) -> None:
        """Returns once every line has a result."""
        waiting = deque(lines)

        async def work() -> None:
            # A client each, because httpx searches its whole pool for every request.
            async with httpx.AsyncClient(**self._options) as http:
                while waiting:
                    line = waiting.popleft()
                    if (response := await self._answer(http, line)) is None:
                        # For a worker whose own request may still succeed.
                        waiting.append(line)
                        return
                    self._record(line, response, output)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(concurrency, len(waiting))):
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if waiting:
            raise UnavailableError(f"nothing was answered for {self._retry_seconds} seconds: {self.obstacle}")

    async def _answer(self, http: httpx.AsyncClient, line: Line) -> httpx.Response | None:
        """None if the cluster has answered no request for too long."""
        pause, attempts, refused_at = _FIRST_PAUSE_SECONDS, 0, None
        while True:
            asked = ""
            try:
                response = await http.post(line.url, content=line.body)
            except httpx.RequestError as error:
                self.obstacle = f"the connection failed ({str(error) or type(error).__name__})"
            else:
                _check_key(response)
                busy = response.status_code in _BUSY and _error(response)["code"] != _NO_ADAPTER
                attempts += not busy
                is_final = response.headers.get("x-should-retry") == "false" or attempts == _ATTEMPTS
                if is_final or not (busy or response.is_server_error):
                    return response
                self.obstacle, asked = _error(response)["message"], response.headers.get("retry-after", "")
            refused_at = refused_at or time.monotonic()
            left = max(refused_at, self._answered_at) + self._retry_seconds - time.monotonic()
            if left <= 0:
                return None
            # At random, so that those refused together do not return together.
            seconds = max(pause, int(asked) if asked.isdecimal() else 0) * random.uniform(1, 1.5)
            await asyncio.sleep(min(seconds, left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _record(self, line: Line, response: httpx.Response, output: OutputFile) -> None:
        self._answered_at, self.obstacle, body = time.monotonic(), "", _body(response)
        request_id = response.headers.get("x-request-id", "")
        described = {"status_code": response.status_code, "request_id": request_id, "body": body}
        output.add(line, described, None if response.is_success and body else _error(response))
