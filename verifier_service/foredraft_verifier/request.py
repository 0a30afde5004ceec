"""A request as the verifier holds it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from foredraft_engine.sampling import Choice, Transcript
from foredraft_kv.table import BlockTable
from foredraft_proto.v1 import generation_pb2


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What one step added to a request. The first `accepted` tokens were drafts."""

    choices: Sequence[Choice]
    drafted: int
    accepted: int
    cached_tokens: int
    finish_reason: generation_pb2.FinishReason.ValueType


@dataclass(eq=False)
class Request:
    transcript: Transcript
    max_tokens: int
    emit: Callable[[StepOutput], object]
    logprobs: int | None = None
    speculation: generation_pb2.Speculation.ValueType = generation_pb2.SPECULATION_AUTO
    drafter: str = ""
    # Shared by the choices of one call. Empty for none.
    call_id: str = ""
    id: int = field(default_factory=itertools.count(1).__next__)

    # The scheduler's: the blocks, and the tokens whose keys and values they hold.
    table: BlockTable = field(init=False)
    computed: int = 0
    cached_tokens: int | None = None

    @property
    def pending(self) -> int:
        """Committed tokens that await computation: one while decoding, more in prefill."""
        return len(self.transcript.tokens) - self.computed

    @property
    def room(self) -> int:
        return self.max_tokens - self.transcript.output_length

    def finish_reason(self) -> generation_pb2.FinishReason.ValueType:
        """Whether the latest token ends the request, and why."""
        if self.transcript.tokens[-1] in self.transcript.rules.end_token_ids:
            return generation_pb2.FINISH_REASON_STOP
        return generation_pb2.FINISH_REASON_UNSPECIFIED if self.room else generation_pb2.FINISH_REASON_LENGTH
