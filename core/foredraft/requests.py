"""Builds gRPC requests from Python values."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from foredraft.errors import InvalidRequestError
from foredraft_proto.v1 import generation_pb2

# Raw text, chat messages with a `role` and a `content`, or token ids.
Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]
SpeculationMode = Literal["auto", "off", "lookup"]

_SPECULATION = {
    "auto": generation_pb2.SPECULATION_AUTO,
    "off": generation_pb2.SPECULATION_OFF,
    "lookup": generation_pb2.SPECULATION_LOOKUP,
}


class Options(TypedDict, total=False):
    """The settings of a request, named as in `foredraft.v1`. None means the server's default."""

    model: str | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    n: int | None
    logprobs: int | None
    speculation: SpeculationMode | None
    cache_salt: str | None


def _prompt_field(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if isinstance(prompt, bytes | Mapping):
        raise TypeError("it must be a string, a list of messages or a list of token ids")
    if not any(isinstance(item, Mapping) for item in prompt):
        return {"token_ids": {"ids": prompt}}
    if not all(isinstance(item, Mapping) and item.keys() == {"role", "content"} for item in prompt):
        raise TypeError("each message must have a role and a content, and nothing else")
    return {
        "chat": {"messages": [{"role": one["role"], "content": [{"text": one["content"]}]} for one in prompt]}
    }


def _option_field(name: str, value: Any) -> dict[str, Any]:
    if name == "stop" and isinstance(value, str):
        value = [value]
    if name == "speculation":
        if value not in _SPECULATION:
            raise ValueError(f"it must be one of {', '.join(_SPECULATION)}")
        value = _SPECULATION[value]
    if name in generation_pb2.Sampling.DESCRIPTOR.fields_by_name:
        return {"sampling": {name: value}}
    if name in generation_pb2.Stopping.DESCRIPTOR.fields_by_name:
        return {"stopping": {name: value}}
    return {name: value}


def build_request(prompt: Prompt, options: Options) -> generation_pb2.GenerateRequest:
    """Checks only that each value fits its field. The router checks the rest."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    request = generation_pb2.GenerateRequest()
    for name, value in (("prompt", prompt), *options.items()):
        if value is None:
            continue
        try:
            fields = _prompt_field(value) if name == "prompt" else _option_field(name, value)
            request.MergeFrom(generation_pb2.GenerateRequest(**fields))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequestError(f"{name} cannot be sent: {error}", field=name) from None
    return request
