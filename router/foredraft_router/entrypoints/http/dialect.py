"""What every HTTP dialect is made of: a body that becomes a gRPC request, and a shape for the answer."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import grpc
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft.requests import Options, build_request
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import MAX_MESSAGES, MAX_TOOLS, check_count, parse_metered_json
from foredraft_router.execution.generation import Generation
from foredraft_router.inputs.conversation import check_prompt_size

Json = dict[str, Any]
_Item = TypeVar("_Item")
# A list whose check ends at the first bad item. An error for each of a million would take seconds.
Items = Annotated[list[_Item], Field(fail_fast=True)]
# Some clients write every number as a float.
Integer = Annotated[
    int, BeforeValidator(lambda one: int(one) if type(one) is float and one.is_integer() else one)
]
# Agents' stores often number what they keep.
CallId = Annotated[str, BeforeValidator(lambda one: str(one) if type(one) is int else one)]

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.ABORTED: 503,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
# How pydantic names an alternative of a union in an error's path.
_ALTERNATIVE = re.compile(r"str|int|float|bool|_[A-Z]\w*|.*\[.*\]")
_COUNTED = {"messages": MAX_MESSAGES, "input": MAX_MESSAGES, "tools": MAX_TOOLS}


def http_status(error: ForedraftError) -> int:
    return _HTTP_STATUS.get(error.code, 500)


def event(content: Json, *, named: bool = False) -> str:
    """One server-sent event."""
    name = f"event: {content['type']}\n" if named else ""
    return f"{name}data: {json.dumps(content)}\n\n"


def unsupported(place: str, what: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{place}: {what[:100]} is not supported", reason="UNSUPPORTED", field=place.partition(".")[0]
    )


def checked_request(prompt: str | list[int] | list[Json], options: Options) -> generation_pb2.GenerateRequest:
    """Refuses a huge prompt before it is copied into a message and out again."""
    if isinstance(prompt, str):
        check_prompt_size(len(prompt))
    else:
        check_prompt_size(sum(len(one.get("content", "")) for one in prompt if isinstance(one, dict)))
    return build_request(prompt, options)


class Fields(BaseModel):
    """A JSON object in which null means unset, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True)
    # Known fields that cannot change an answer, for an object that refuses unknown ones.
    IGNORED: ClassVar[Collection[str]] = ()
    # Known fields that cannot be honoured, each with the values that ask for nothing.
    UNSERVED: ClassVar[Mapping[str, Collection[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {}
        for name, value in data.items():
            if value is None or name in cls.IGNORED:
                continue
            if name not in cls.UNSERVED:
                kept[name] = value
            elif value not in cls.UNSERVED[name]:
                raise PydanticCustomError("unserved", "this field is not supported", {"name": name})
        return kept


class Shape(ABC):
    @abstractmethod
    def whole(self, response: generation_pb2.GenerateResponse) -> Json: ...

    @abstractmethod
    def stream(self, run: Generation) -> AsyncIterator[str]:
        """Ends with an event that the dialect's SDK raises, if the answer fails."""


class JsonBody(Fields):
    @classmethod
    def parse(cls, raw: bytearray) -> Self:
        """Takes a body that has passed a `JsonMeter`."""
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InvalidRequestError(f"the body is not UTF-8: {error.reason}") from None
        data = parse_metered_json("body", text)
        for name, limit in _COUNTED.items():
            if isinstance(data, dict) and isinstance(data.get(name), list):
                check_count(name, len(data[name]), limit, "tools" if name == "tools" else "messages")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest is the one that was meant.
            first = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
            path = [str(part)[:200] for part in first["loc"] if not _ALTERNATIVE.fullmatch(str(part))]
            if first["type"] == "unserved":
                raise unsupported(".".join([*path, first["ctx"]["name"]]), "this field") from None
            place = ".".join(path)[:200] or "the body"
            problem = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            field = str(first["loc"][0])[:200] if first["loc"] else None
            raise InvalidRequestError(f"{place}: {problem}", field=field) from None


class Body(JsonBody):
    # Whether a max_tokens beyond the context is lowered, as clients that send a large constant expect.
    CLAMPS: ClassVar[bool] = False
    # What this dialect calls the fields that errors name otherwise.
    OWN_NAMES: ClassVar[dict[str, str]] = {}

    stream: bool = False

    @staticmethod
    @abstractmethod
    def error_body(error: ForedraftError) -> Json: ...

    @abstractmethod
    def to_request(self) -> generation_pb2.GenerateRequest: ...

    def to_requests(self) -> list[generation_pb2.GenerateRequest]:
        """One for each prompt."""
        return [self.to_request()]

    @abstractmethod
    def shape(self, run: Generation) -> Shape: ...
