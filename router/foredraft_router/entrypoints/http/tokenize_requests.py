"""The bodies of vLLM's /tokenize and /detokenize."""

from typing import ClassVar

from pydantic import Field

from foredraft.errors import InvalidRequestError
from foredraft.requests import Options
from foredraft_proto.v1 import generation_pb2
from foredraft_router.entrypoints.http import unserved
from foredraft_router.entrypoints.http.dialect import Items, JsonBody, checked_request, unsupported
from foredraft_router.entrypoints.http.openai_messages import Message
from foredraft_router.entrypoints.http.openai_requests import ChatBody


class TokenizeBody(ChatBody):
    """Either a `prompt`, or the body of a chat request, whose settings for the answer have no effect."""

    UNSERVED: ClassVar = unserved.UNSERVED

    prompt: str | None = None
    messages: Items[Message] = Field(default_factory=list)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def to_request(self) -> generation_pb2.GenerateRequest:
        if (self.prompt is not None) == ("messages" in self.model_fields_set):
            raise InvalidRequestError("the body needs either prompt or messages", field="prompt")
        if self.prompt is not None:
            options = Options(model=self.model, add_special_tokens=self.add_special_tokens)
            return checked_request(self.prompt, options)
        if self.add_special_tokens:
            raise unsupported("add_special_tokens", "adding to a chat template's special tokens")
        return super().to_request()


class DetokenizeBody(JsonBody):
    model: str = ""
    tokens: Items[int]
