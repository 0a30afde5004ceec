"""Channels to verifiers and drafters."""

from typing import Literal, overload

import grpc

from foredraft.channels import CHANNEL_OPTIONS
from foredraft_common.tls import POD_NAME, Pem, pod_certificate


def pod_pem() -> Pem | None:
    """What a channel would be opened with now."""
    certificate = pod_certificate()
    return certificate.current() if certificate else None


@overload
def open_pod_channel(address: str) -> grpc.Channel: ...


@overload
def open_pod_channel(address: str, *, aio: Literal[True]) -> grpc.aio.Channel: ...


def open_pod_channel(address: str, *, aio: bool = False) -> grpc.Channel | grpc.aio.Channel:
    """The one way to reach a pod.

    gRPC reconnects with the certificate that a channel was opened with, even once that has expired. So
    whoever keeps a channel must replace it after a failure, or when `pod_pem` has changed.
    """
    if not (pem := pod_pem()):
        return (grpc.aio.insecure_channel if aio else grpc.insecure_channel)(address, CHANNEL_OPTIONS)
    credentials = grpc.ssl_channel_credentials(pem.authorities, pem.key, pem.chain)
    options = (*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", POD_NAME))
    return (grpc.aio.secure_channel if aio else grpc.secure_channel)(address, credentials, options)
