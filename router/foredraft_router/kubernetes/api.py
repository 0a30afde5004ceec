"""Calls to the Kubernetes API, within one namespace and with deadlines."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import urllib3
from kubernetes import client, config, watch

from foredraft.errors import SetupError

_Result = TypeVar("_Result")
CONFLICT, GONE, NOT_FOUND = 409, 410, 404
_CALL_SECONDS = 5
_WATCH_SECONDS = 60
# A call may read the account's token again, hence ConfigException.
_FAILURES = (urllib3.exceptions.HTTPError, config.ConfigException, OSError, ValueError)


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
    # A `Watch` makes a client of its own, which would take a proxy from the environment, or fail on one.
    client.Configuration.set_default(settings)
    return settings


def _message(error: client.ApiException) -> str:
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(error.body or "")["message"])
    return str(error.body or error.reason)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        raise ApiError(_message(error), error.status or 0) from error
    except _FAILURES as error:
        raise ApiError(str(error)) from error


class Api:
    """Runs the client's methods, as in `api.call(api.core.read_namespaced_secret, name)`. Calls block.

    The client imports an API group when it is first named, which is slow. So only `core` is made here.
    """

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.client = client.ApiClient(_configuration())
        self.core = client.CoreV1Api(self.client)

    def call(self, method: Callable[..., _Result], *name: str, **options: Any) -> _Result:
        with _explained():
            return method(
                *name, namespace=self.namespace, _request_timeout=(_CALL_SECONDS, _CALL_SECONDS), **options
            )

    def patch(
        self, method: Callable[..., _Result], name: str, changes: dict[str, Any], *, version: str = ""
    ) -> _Result:
        """With a resource `version`, it fails with CONFLICT if the object has changed since."""
        if version:
            changes = changes | {"metadata": {"resourceVersion": version}}
        return self.call(method, name, body=changes, _content_type="application/merge-patch+json")

    def watch(self, method: Callable[..., object], version: str, **options: Any) -> Iterator[dict[str, Any]]:
        """Yields events for a minute. Fails with GONE if the resource `version` is too old."""
        watcher: Any = watch.Watch
        with _explained():
            yield from watcher().stream(
                method,
                namespace=self.namespace,
                resource_version=version,
                allow_watch_bookmarks=True,
                timeout_seconds=_WATCH_SECONDS,
                _request_timeout=(_CALL_SECONDS, _WATCH_SECONDS + _CALL_SECONDS),
                **options,
            )


def version_of(resource: "client.V1PodList | client.V1Lease | client.V1Secret | client.V1ConfigMap") -> str:
    assert resource.metadata and resource.metadata.resource_version
    return resource.metadata.resource_version
