"""What a process that runs one role does before and after it serves."""

import gc
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager

from foredraft.errors import ForedraftError
from foredraft_cli.flags import LogStyle
from foredraft_common import rpc, tracing
from foredraft_common.lifecycle import Service, Signals
from foredraft_engine.machine import share_one_heap

_END_SECONDS = 4
_PACKAGES = ("common", "cli", "router", "verifier", "drafter", "engine", "kv")


def begin(role: str, style: LogStyle, supervised: bool, *endpoints: rpc.Endpoint) -> None:
    from foredraft_common.telemetry import JsonFormatter, TextFormatter

    as_text = sys.stderr.isatty() if style == LogStyle.auto else style == LogStyle.text
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter(role) if as_text else JsonFormatter(role))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    # gRPC would write a line of its own form for every peer that goes away.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    level = logging.DEBUG if os.environ.get("FOREDRAFT_DEBUG") else logging.INFO
    for name in ("foredraft", *(f"foredraft_{package}" for package in _PACKAGES)):
        logging.getLogger(name).setLevel(level)
    tracing.configure(role)
    if role == "router":
        share_one_heap()
    if supervised:
        threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    for endpoint in endpoints:
        endpoint.check()


def _exit_with_supervisor() -> None:
    # The supervisor holds the other end of standard input, which closes however it dies.
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


@contextmanager
def importing() -> Iterator[None]:
    """Hides imported objects from the garbage collector, whose scans slow the start and stall steps."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run(serving: AbstractAsyncContextManager[Service], drain_seconds: float) -> None:
    import uvloop

    async def until_signalled() -> None:
        async with serving as service:
            signals = Signals()
            print("listening on", service.address, service.url, flush=True)
            await signals.any.wait()
            await signals.allow(service.drain, drain_seconds)
            # An orderly end waits for the step under way, which can be long.
            deadline = threading.Timer(_END_SECONDS, os._exit, [0])
            deadline.daemon = True
            deadline.start()

    try:
        uvloop.run(until_signalled())
    except ExceptionGroup as group:
        if isinstance(group.exceptions[0], ForedraftError):
            raise group.exceptions[0] from None
        raise
