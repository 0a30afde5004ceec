"""Errors. `status` has their form on the wire."""

from typing import ClassVar

import grpc

_MAX_ERROR_CHARACTERS = 400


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


class ContextLengthError(InvalidRequestError):
    """The context cannot hold the prompt, or the prompt with `max_tokens` if that is given."""

    def __init__(self, context_length: int, prompt_tokens: int, max_tokens: int | None = None) -> None:
        if max_tokens is None:
            super().__init__(
                f"the prompt is too long: it has at least {prompt_tokens} tokens, and the context holds "
                f"{context_length} with the answer",
                reason="PROMPT_TOO_LONG",
                field="prompt",
            )
        else:
            super().__init__(
                f"max_tokens must be between 1 and {context_length - prompt_tokens} (a context of "
                f"{context_length} less a prompt of {prompt_tokens}), got {max_tokens}",
                field="max_tokens",
            )
        self.context_length = context_length
        self.prompt_tokens = prompt_tokens
        self.max_tokens = max_tokens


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


def aborted(message: str, reason: str) -> ForedraftError:
    """An error for a request that the cluster ended on purpose, and that no client should resume."""
    error = ForedraftError(message, reason=reason)
    error.code = grpc.StatusCode.ABORTED
    return error


def permission_denied(message: str, reason: str) -> ForedraftError:
    error = ForedraftError(message, reason=reason)
    error.code = grpc.StatusCode.PERMISSION_DENIED
    return error


def grammar_error(message: str, field: str | None) -> InvalidRequestError:
    # The lines after the cause point into our grammar, which the caller never wrote.
    cause = message.partition("\n   1 |")[0].partition("): ")[2] or message
    cause = " ".join(line.strip() for line in cause.splitlines() if " | " not in line and line.strip() != "^")
    return InvalidRequestError(
        f"{field or 'the output format'} cannot be enforced: {cause[:_MAX_ERROR_CHARACTERS]}",
        reason="BAD_GRAMMAR",
        field=field,
    )
