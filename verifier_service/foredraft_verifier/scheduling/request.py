"""A request as the verifier holds it."""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from foredraft.errors import ForedraftError
from foredraft_engine import _batch
from foredraft_engine.proposer import Draft, DraftRequest, ReadHiddenStates, StoredHiddenStates
from foredraft_engine.sampling import SamplerOutput, SequenceData
from foredraft_kv.saving_points import NO_ANCHORS, Anchors
from foredraft_kv.table import BlockTable
from foredraft_verifier.constraint import Constraint
from foredraft_verifier.spec_decode.controller import MAX_DEPTH

Interruption = Literal["failover", "handover", "preemption"]
Speculation = Literal["auto", "off", "lookup"]
FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class StepOutput:
    """What one step added to a request. The first `accepted` tokens were drafts."""

    tokens: list[int]
    drafted: int
    accepted: int
    cached_tokens: int
    finish_reason: FinishReason | None
    # Empty unless they were asked for.
    logprobs: Sequence[SamplerOutput] = ()
    prompt_logprobs: Sequence[SamplerOutput] = ()


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """One version of a LoRA adapter in host memory: at most `size` bytes, from `Model.pack_adapter`."""

    digest: str
    size: int
    packed: object


@dataclass(eq=False)
class Request(_batch.RequestState):
    """What changes at every step is native.

    Attributes:
        computed: The tokens whose keys and values its blocks hold.
        evicted: How many of those a KV budget has evicted. The others are `stored`.
        pending: Committed tokens that await computation: one while decoding, more in prefill.
        scored: The prompt tokens that have been scored.
        room: The tokens that it may still generate.
    """

    seq_data: SequenceData
    max_tokens: int
    emit: Callable[[StepOutput | ForedraftError], object]
    logprobs: int | None = None
    speculation: Speculation = "auto"
    drafter: str = ""
    constraint: Constraint | None = None
    tenant: str = ""
    # If set, the prompt's tokens after the first are scored, with this many alternatives.
    prompt_logprobs: int | None = None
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
    # Its digest must be in the cache scope.
    adapter: LoadedAdapter | None = None
    anchors: Anchors = NO_ANCHORS

    # The scheduler's.
    table: BlockTable = field(init=False)
    cached_tokens: int | None = None
    # The available blocks that it would have taken when it was last refused, those of its hit included.
    blocks_to_start: int = 0
    queued_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        counts = (-1 if one is None else one for one in (self.logprobs, self.prompt_logprobs))
        super().__init__(self.seq_data.native, self.max_tokens, *counts)
        # Lookup needs nothing that changes, so one serves every step.
        self.lookup_request = DraftRequest(self.id, self.seq_data, MAX_DEPTH)

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache. Those whose logits are needed may not."""
        return self.scored if self.is_scoring else len(self.seq_data.tokens) - 1

    def to_draft_request(self, max_depth: int, hint: Draft) -> DraftRequest:
        stored = None
        if read := self.read_hidden_states:
            window = self.table.window
            stored = StoredHiddenStates(
                self.computed, self.table.blocks, read, window.blocks if window else ()
            )
        return DraftRequest(
            self.id,
            self.seq_data,
            max_depth,
            self.drafter,
            hint,
            self.drafter_kv_source,
            self.traceparent,
            stored,
        )
