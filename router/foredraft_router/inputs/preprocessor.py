"""Tokenizes prompts on threads that tenants take turns on, so that a long prompt stalls nobody else."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from foredraft.errors import ContextLengthError, InvalidRequestError
from foredraft_common.fair_executor import FairExecutor
from foredraft_proto.v1 import generation_pb2
from foredraft_router.inputs.prompts import PromptEncoder

# Tokenizing takes about a second and 100 MB of memory for each megabyte of text.
_LARGE_BYTES = 256 << 10
_Request = generation_pb2.GenerateRequest | generation_pb2.TokenizeRequest
_Result = TypeVar("_Result")


class Preprocessor:
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._small = FairExecutor("prompt", threads=8, per_owner=2)
        self._large = FairExecutor("large-prompt", threads=2, background=True)

    async def run(self, tenant: str, size: int, work: Callable[[], _Result]) -> _Result:
        """For work on an input of `size` bytes."""
        return await (self._large if size > _LARGE_BYTES else self._small).run(tenant, work)

    async def tokenize(self, request: _Request, tenant: str) -> list[int]:
        return await self.run(tenant, request.ByteSize(), lambda: self._encode(request, None))

    async def prompts(
        self, requests: Sequence[generation_pb2.GenerateRequest], tenant: str, context_length: int
    ) -> list[list[int]]:
        size = sum(request.ByteSize() for request in requests)
        return await self.run(tenant, size, lambda: [self._prompt(one, context_length) for one in requests])

    def _prompt(self, request: generation_pb2.GenerateRequest, context_length: int) -> list[int]:
        kept = _tokens_kept(request, context_length)
        ids: Sequence[int] = request.token_ids.ids
        if not request.HasField("token_ids"):
            ids = self._encode(request, None if kept else context_length)
        # Before the ids become Python's integers, which take ten times the room.
        if (length := min(len(ids), kept or len(ids))) > context_length:
            raise ContextLengthError(context_length, length)
        return list(ids[len(ids) - length :])

    def _encode(self, request: _Request, context_length: int | None) -> list[int]:
        if request.HasField("chat"):
            return self._encoder.encode_chat(request.chat, context_length)
        special = True
        if isinstance(request, generation_pb2.GenerateRequest) and request.HasField("add_special_tokens"):
            special = request.add_special_tokens
        return self._encoder.encode_text(request.text, context_length, add_special_tokens=special)


def _tokens_kept(request: generation_pb2.GenerateRequest, context_length: int) -> int | None:
    if not request.HasField("truncate_prompt_tokens"):
        return None
    if request.truncate_prompt_tokens == -1:
        stopping = request.stopping
        room = context_length - (stopping.max_tokens if stopping.HasField("max_tokens") else 1)
        # Such a max_tokens is refused or lowered later.
        return room if room > 0 else max(1, context_length - 1)
    if request.truncate_prompt_tokens < 1:
        raise InvalidRequestError(
            "truncate_prompt_tokens must be at least 1, or -1", field="truncate_prompt_tokens"
        )
    return request.truncate_prompt_tokens
