"""What a call's headers say, be they gRPC's or HTTP's."""

import re
import time
import uuid
from collections.abc import Iterable
from typing import Any

from foredraft_common.authentication import bearer_in
from foredraft_common.telemetry import about

REQUEST_ID_HEADER = "x-request-id"
# Anything else could forge a line in the log.
_REQUEST_ID = re.compile(r"[!-~]{1,200}")
# What proxies and browsers add.
_RELAY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-proto", "x-real-ip", "via", "origin")


class Caller:
    def __init__(self, headers: Iterable[tuple[str, Any]] | None) -> None:
        found = dict(headers or ())
        self.arrived = time.monotonic()
        self.key = bearer_in(found.items())
        # Whether the caller's address may be that of a program which acts for someone else.
        self.relayed = not found.keys().isdisjoint(_RELAY_HEADERS)
        self.traceparent = str(found.get("traceparent", ""))
        # Always our own, since cancelling goes by it, and a client's need not be unique.
        self.request_id = uuid.uuid4().hex
        given = str(found.get(REQUEST_ID_HEADER, ""))
        self._client_request_id = given if _REQUEST_ID.fullmatch(given) else ""

    @property
    def response_headers(self) -> tuple[tuple[str, str], ...]:
        return ((REQUEST_ID_HEADER, self._client_request_id or self.request_id),)

    def facts(self, **facts: object) -> dict[str, object]:
        """The `extra` of a log line about this call."""
        given = {"x_request_id": self._client_request_id} if self._client_request_id else {}
        return about(self.request_id, **given, **facts)
