"""A request as the verifier holds it."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from foredraft.errors import ForedraftError
from foredraft_engine.proposer import Draft, DraftRequest, ReadHiddenStates, StoredHiddenStates
from foredraft_engine.sampling import SamplerOutput, SequenceData
from foredraft_kv.table import BlockTable
from foredraft_verifier.constraint import Constraint

Interruption = Literal["failover", "handover", "preemption"]
Speculation = Literal["auto", "off", "lookup"]
FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class StepOutput:
    """What one step added to a request. The first `accepted` tokens were drafts."""

    samples: Sequence[SamplerOutput]
    drafted: int
    accepted: int
    cached_tokens: int
    finish_reason: FinishReason | None
    prompt_logprobs: Sequence[SamplerOutput] = ()


@dataclass(eq=False)
class Request:
    seq_data: SequenceData
    max_tokens: int
    emit: Callable[[StepOutput | ForedraftError], object]
    logprobs: int | None = None
    speculation: Speculation = "auto"
    drafter: str = ""
    constraint: Constraint | None = None
    tenant: str = ""
    # If set, the prompt's tokens after the first are scored, with this many alternatives. `scored` have been.
    prompt_logprobs: int | None = None
    scored: int = 0
    # Whether it has batch priority, and so waits for interactive requests.
    low_priority: bool = False
    traceparent: str = ""
    drafter_kv_source: str = ""
    # Shared by the sequences of one request. Empty for none.
    request_id: str = ""
    # If set, the request is handed over once its prompt is read, and this is told `computed`.
    on_prefilled: Callable[[int], object] | None = None
    # How many tokens had been computed before, here or elsewhere, and what interrupted the request then.
    computed_before: int = 0
    interruption: Interruption = "failover"
    id: int = field(default_factory=itertools.count(1).__next__)
    # The verifier's, if its model keeps hidden states.
    read_hidden_states: ReadHiddenStates | None = None

    # The scheduler's: the blocks, and the tokens whose keys and values they hold.
    table: BlockTable = field(init=False)
    computed: int = 0
    # Of those, how many a KV budget has evicted.
    evicted: int = 0
    cached_tokens: int | None = None
    queued_at: float = field(default_factory=time.monotonic)

    @property
    def pending(self) -> int:
        """Committed tokens that await computation: one while decoding, more in prefill."""
        return len(self.seq_data.tokens) - self.computed

    @property
    def stored(self) -> int:
        """The slots that hold committed tokens."""
        return self.computed - self.evicted

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and self.scored < self.seq_data.prompt_length - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache. Those whose logits are needed may not."""
        return self.scored if self.is_scoring else len(self.seq_data.tokens) - 1

    @property
    def room(self) -> int:
        return self.max_tokens - self.seq_data.output_length

    def to_draft_request(self, max_depth: int, hint: Draft) -> DraftRequest:
        read = self.read_hidden_states
        return DraftRequest(
            self.id,
            self.seq_data,
            max_depth,
            self.drafter,
            hint,
            self.drafter_kv_source,
            self.traceparent,
            StoredHiddenStates(self.computed, self.table.blocks, read) if read else None,
        )

    def finish_reason(self) -> FinishReason | None:
        """Whether the latest token ends the request, and why."""
        if self.seq_data.tokens[-1] in self.seq_data.params.end_token_ids:
            return "stop"
        return None if self.room else "length"
