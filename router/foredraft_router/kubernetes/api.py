"""Calls to the Kubernetes API, within one namespace and with deadlines."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import urllib3
from kubernetes import client, config

from foredraft.errors import SetupError

Json = dict[str, Any]
CONFLICT, GONE, NOT_FOUND = 409, 410, 404
_CALL_SECONDS = 5
_WATCH_SECONDS = 60
# A call may read the account's token again, hence ConfigException.
_FAILURES = (urllib3.exceptions.HTTPError, client.ApiException, config.ConfigException, OSError, ValueError)
_GROUPS = {"deployments": "apis/apps/v1", "leases": "apis/coordination.k8s.io/v1"}


class ApiError(SetupError):
    """`status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(f"the Kubernetes API {'refused' if status else 'does not answer'}: {cause}")
        self.status = status


def _configuration() -> client.Configuration:
    """Never the user's default kubeconfig, which may well point at some other cluster."""
    settings = client.Configuration()
    try:
        if path := os.environ.get("KUBECONFIG"):
            config.load_kube_config(path, client_configuration=settings, persist_config=False)  # type: ignore[no-untyped-call]
        else:
            config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
    except config.ConfigException as error:
        raise SetupError(f"Kubernetes needs a pod's service account, or KUBECONFIG: {error}") from error
    # A proxy set for downloads must not get these calls, and callers do their own retrying.
    settings.proxy, settings.retries = None, 0
    return settings


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise ApiError(str(error)) from error


class Api:
    """Objects are plain JSON: the client's typed models take seconds to import. Calls block.

    A path is a resource, then perhaps a name and a subresource, as in `deployments/chat/scale`.
    """

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._client: Any = client.ApiClient(_configuration())

    def get(self, path: str, **query: str) -> Json:
        return self._exchange("GET", path, query)

    def create(self, path: str, body: Json) -> Json:
        return self._exchange("POST", path, {}, body)

    def patch(self, path: str, changes: Json, *, unchanged_since: Json | None = None) -> Json:
        """Fails with CONFLICT if the object is no longer `unchanged_since`."""
        if unchanged_since:
            changes = changes | {"metadata": {"resourceVersion": version_of(unchanged_since)}}
        return self._exchange("PATCH", path, {}, changes)

    def watch(self, path: str, version: str, **query: str) -> Iterator[tuple[str, Json]]:
        """Yields each event's type and object for a minute. Fails with GONE if `version` is too old."""
        query |= {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        with _explained(), self._send("GET", path, query, None, _WATCH_SECONDS + _CALL_SECONDS) as response:
            for line in response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["message"], event["object"]["code"])
                yield event["type"], event["object"]

    def _exchange(self, method: str, path: str, query: Mapping[str, str], body: Json | None = None) -> Json:
        with _explained():
            answer: Json = json.loads(self._send(method, path, query, body, _CALL_SECONDS).data)
        return answer

    def _send(self, method: str, path: str, query: Mapping[str, str], body: Json | None, seconds: int) -> Any:
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._client.param_serialize(
            method,
            f"/{group}/namespaces/{self.namespace}/{path}",
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self._client.call_api(*request, _request_timeout=(_CALL_SECONDS, seconds)).response
        if response.status >= 300:
            text = response.data.decode(errors="replace")
            status = json.loads(text) if text.startswith("{") else {}
            raise ApiError(status.get("message", text), response.status)
        return response


def version_of(resource: Json) -> str:
    return str(resource["metadata"]["resourceVersion"])
