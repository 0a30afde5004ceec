"""Errors, and their form on the wire."""

from typing import Any, ClassVar

import grpc
from google.protobuf import any_pb2
from google.rpc import error_details_pb2, status_pb2

_DOMAIN = "foredraft"
_DETAILS_KEY = "grpc-status-details-bin"
# Statuses travel in HTTP/2 trailers, which peers cap at a few kilobytes.
_MAX_MESSAGE_BYTES = 900


class ForedraftError(Exception):
    """Base of every error that Foredraft raises.

    Attributes:
        code: The gRPC status.
        reason: A stable name for the cause, such as `PROMPT_TOO_LONG`.
        field: The request field at fault, if there is one.
        retry_after: Seconds after which trying again can help, if it can.
    """

    code: grpc.StatusCode = grpc.StatusCode.INTERNAL
    _default_reason: ClassVar[str] = "INTERNAL"
    _default_retry_after: ClassVar[float | None] = None

    def __init__(
        self,
        message: str,
        *,
        reason: str | None = None,
        field: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason or self._default_reason
        self.field = field
        self.retry_after = self._default_retry_after if retry_after is None else retry_after


class InvalidRequestError(ForedraftError):
    """The request is wrong, and would be wrong again."""

    code = grpc.StatusCode.INVALID_ARGUMENT
    _default_reason = "INVALID_FIELD"


class UnauthenticatedError(ForedraftError):
    """The call has no API key, or a wrong one."""

    code = grpc.StatusCode.UNAUTHENTICATED
    _default_reason = "BAD_KEY"


class ModelNotFoundError(ForedraftError):
    """The cluster does not serve the model named."""

    code = grpc.StatusCode.NOT_FOUND
    _default_reason = "MODEL_NOT_FOUND"


class OverloadedError(ForedraftError):
    """The queues are full."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED
    _default_reason = "OVERLOADED"
    _default_retry_after = 1.0


class UnavailableError(ForedraftError):
    """No router or no verifier can be reached."""

    code = grpc.StatusCode.UNAVAILABLE
    _default_reason = "UNAVAILABLE"
    _default_retry_after = 0.5


class DeadlineExceededError(ForedraftError):
    """The call ran out of time."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED
    _default_reason = "DEADLINE_EXCEEDED"


class FingerprintMismatchError(ForedraftError):
    """An answer cannot be resumed, because no verifier would continue it exactly."""

    code = grpc.StatusCode.ABORTED
    _default_reason = "FINGERPRINT_MISMATCH"


class SetupError(ForedraftError):
    """A process cannot start, or cannot work with a peer, as it is set up."""

    code = grpc.StatusCode.FAILED_PRECONDITION
    _default_reason = "BAD_SETUP"


_BY_CODE = {kind.code: kind for kind in ForedraftError.__subclasses__()}


def aborted(message: str, reason: str) -> ForedraftError:
    """An error for a request that the cluster ended on purpose, and that no client should resume."""
    error = ForedraftError(message, reason=reason)
    error.code = grpc.StatusCode.ABORTED
    return error


def to_status(error: ForedraftError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """Returns the code, message and trailing metadata to abort a call with."""
    message = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=_DOMAIN)
    if error.field:
        info.metadata["field"] = error.field
    details = [any_pb2.Any()]
    details[0].Pack(info)
    if error.retry_after is not None:
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(error.retry_after * 1000))
        details.append(any_pb2.Any())
        details[1].Pack(retry)
    status = status_pb2.Status(code=error.code.value[0], message=message, details=details)
    return error.code, message, ((_DETAILS_KEY, status.SerializeToString()),)


def from_rpc_error(failure: grpc.RpcError) -> ForedraftError:
    """Rebuilds the error behind a failed call, blocking or asyncio."""
    code = failure.code()
    error = _BY_CODE.get(code, ForedraftError)(failure.details() or code.name)
    error.code = code
    trailers: Any = failure.trailing_metadata()
    for key, value in trailers or ():
        if key != _DETAILS_KEY:
            continue
        for detail in status_pb2.Status.FromString(value).details:
            info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
            if detail.Unpack(info):
                error.reason, error.field = info.reason, info.metadata.get("field")
            elif detail.Unpack(retry):
                error.retry_after = retry.retry_delay.ToMilliseconds() / 1000
    if isinstance(error, FingerprintMismatchError) and error.reason != "FINGERPRINT_MISMATCH":
        return aborted(str(error), error.reason)
    return error
