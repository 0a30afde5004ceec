"""Reads errors from gRPC statuses. Internal."""

from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import any_pb2

from foredraft.errors import FingerprintMismatchError, ForedraftError, aborted
from foredraft_proto.status import status_pb2

DETAILS_KEY = "grpc-status-details-bin"
_BY_CODE = {kind.code: kind for kind in ForedraftError.__subclasses__()}


def _rebuild(code: grpc.StatusCode, message: str, details: Iterable[any_pb2.Any]) -> ForedraftError:
    error = _BY_CODE.get(code, ForedraftError)(message or code.name)
    error.code = code
    for detail in details:
        if detail.TypeName() == "google.rpc.ErrorInfo":
            info = status_pb2.ErrorInfo.FromString(detail.value)
            error.reason, error.field = info.reason, info.metadata.get("field")
        elif detail.TypeName() == "google.rpc.RetryInfo":
            retry = status_pb2.RetryInfo.FromString(detail.value)
            error.retry_after = retry.retry_delay.ToMilliseconds() / 1000
    if isinstance(error, FingerprintMismatchError) and error.reason != "FINGERPRINT_MISMATCH":
        return aborted(str(error), error.reason)
    return error


def from_rpc_error(failure: grpc.RpcError) -> ForedraftError:
    """Rebuilds the error behind a failed call, blocking or asyncio."""
    trailers: Any = failure.trailing_metadata()
    statuses = (status_pb2.Status.FromString(value) for key, value in trailers or () if key == DETAILS_KEY)
    details = (detail for status in statuses for detail in status.details)
    return _rebuild(failure.code(), failure.details() or "", details)


def unpack_error(data: bytes) -> ForedraftError:
    status = status_pb2.Status.FromString(data)
    code = next((one for one in grpc.StatusCode if one.value[0] == status.code), grpc.StatusCode.UNKNOWN)
    return _rebuild(code, status.message, status.details)
