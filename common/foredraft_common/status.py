"""Errors as gRPC statuses. `foredraft.status` reads them back."""

from typing import Any

import grpc
from google.protobuf import any_pb2

# Google's own messages, so that grpcurl finds them by reflection.
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo

from foredraft.errors import ForedraftError
from foredraft.status import DETAILS_KEY
from foredraft_proto.status import status_pb2

_DOMAIN = "foredraft"
# Statuses travel in HTTP/2 trailers, which peers cap at a few kilobytes.
_MAX_MESSAGE_BYTES = 900


def _to_message(error: ForedraftError) -> Any:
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


def to_status(error: ForedraftError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """Returns the code, message and trailing metadata to abort a call with."""
    status = _to_message(error)
    return error.code, status.message, ((DETAILS_KEY, status.SerializeToString()),)


def pack_error(error: ForedraftError) -> bytes:
    """For an error that travels inside a message."""
    return bytes(_to_message(error).SerializeToString())
