"""Errors as gRPC statuses, and back. Internal."""

from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import any_pb2

from foredraft.errors import FingerprintMismatchError, ForedraftError, aborted
from foredraft_proto.status import status_pb2

_DOMAIN = "foredraft"
_DETAILS_KEY = "grpc-status-details-bin"
# Statuses travel in HTTP/2 trailers, which peers cap at a few kilobytes.
_MAX_MESSAGE_BYTES = 900
_BY_CODE = {kind.code: kind for kind in ForedraftError.__subclasses__()}


def _to_message(error: ForedraftError) -> Any:
    # Only servers write a status. They use Google's messages, which grpcurl then finds by reflection.
    from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo

    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    info = ErrorInfo(reason=error.reason, domain=_DOMAIN)
    if error.field:
        info.metadata["field"] = error.field
    details = [any_pb2.Any()]
    details[0].Pack(info)
    if error.retry_after is not None:
        retry = RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        details.append(any_pb2.Any())
        details[1].Pack(retry)
    return status_pb2.Status(code=error.code.value[0], message=message, details=details)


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


def to_status(error: ForedraftError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """Returns the code, message and trailing metadata to abort a call with."""
    status = _to_message(error)
    return error.code, status.message, ((_DETAILS_KEY, status.SerializeToString()),)


def from_rpc_error(failure: grpc.RpcError) -> ForedraftError:
    """Rebuilds the error behind a failed call, blocking or asyncio."""
    trailers: Any = failure.trailing_metadata()
    statuses = (status_pb2.Status.FromString(value) for key, value in trailers or () if key == _DETAILS_KEY)
    details = (detail for status in statuses for detail in status.details)
    return _rebuild(failure.code(), failure.details() or "", details)


def pack_error(error: ForedraftError) -> bytes:
    """For an error that travels inside a message."""
    return bytes(_to_message(error).SerializeToString())


def unpack_error(data: bytes) -> ForedraftError:
    status = status_pb2.Status.FromString(data)
    code = next((one for one in grpc.StatusCode if one.value[0] == status.code), grpc.StatusCode.UNKNOWN)
    return _rebuild(code, status.message, status.details)
