"""Logs and Prometheus metrics."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
    make_wsgi_app,
    start_http_server,
)

from foredraft.errors import SetupError
from foredraft_common.rpc import Endpoint
from foredraft_common.switches import FEATURES, Switches

# From a GPU's step to a CPU's long prompt.
SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_PROBE_SECONDS = 10


def about(request_id: str, **facts: object) -> dict[str, object]:
    """The `extra` of a log line about one request. No fact may hold a user's text."""
    return {"facts": {"request_id": request_id, **facts}}


class TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__(f"[{role}] %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = (f"{name}={value}" for name, value in getattr(record, "facts", {}).items())
        return " ".join([super().formatMessage(record), *facts])


class JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "facts", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def gauge(registry: CollectorRegistry, name: str, meaning: str, read: Callable[[], float]) -> None:
    """Adds a gauge that is read at each scrape, on another thread."""
    Gauge(name, meaning, registry=registry).set_function(read)


def add_common_metrics(registry: CollectorRegistry, switches: Switches) -> None:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    ProcessCollector(registry=registry)
    states = Gauge("foredraft_switch_on", "0 if an operator switched it off.", ["feature"], registry=registry)
    for feature in FEATURES:
        states.labels(feature).set_function(partial(switches.is_on, feature))


@contextmanager
def serve_metrics(
    registry: CollectorRegistry, endpoint: Endpoint, probes: Mapping[str, Callable[[], bool]]
) -> Iterator[int]:
    """Yields the port, which is plain HTTP. Threads of its own answer, so a scrape never waits behind a step.

    `probes` maps a path to its check. That runs in the caller's event loop, so that a stuck loop fails it.
    """
    loop, metrics = asyncio.get_running_loop(), make_wsgi_app(registry)

    async def passes(path: str) -> bool:
        return probes[path]()

    def answer(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if (path := request["PATH_INFO"]) not in probes:
            return list(metrics(request, start_response))
        try:
            passed = asyncio.run_coroutine_threadsafe(passes(path), loop).result(_PROBE_SECONDS)
        except TimeoutError:
            passed = False
        start_response("200 OK" if passed else "503 Service Unavailable", [])
        return []

    endpoint.check()
    try:
        server, _ = start_http_server(endpoint.port, endpoint.host, registry)
    except OSError as error:
        raise SetupError(f"cannot listen on {endpoint}: {error.strerror}") from error
    server.set_app(answer)
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
