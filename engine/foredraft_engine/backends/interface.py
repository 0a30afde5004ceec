"""What a back end provides. `Matrix` and `Rows` are its own types, opaque to models.

Weights arrive on the CPU: matrices in the checkpoint's dtype (bfloat16, float16 or float32), for the back end
to convert, or already `Quantised`; and norms in float32. The residual, the ranks' partial results and the
logits are float32. Other rows may be as narrow as bfloat16.

The KV cache is bfloat16, or int8 with scales that never span tokens or heads.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch

from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import Activation, ExpertsSpec
from foredraft_engine.lora import Lora, Update
from foredraft_engine.quantised import Weight
from foredraft_engine.sampling import SamplerOutputs, SamplingMetadata
from foredraft_engine.step import Segment
from foredraft_kv.storage import BlockStorage

Matrix = TypeVar("Matrix")
Operand = TypeVar("Operand", contravariant=True)
Rows = TypeVar("Rows")
# Waits for a step that was started, and returns its sampled tokens.
Collect = Callable[[], SamplerOutputs]


class Ranks(Protocol):
    """The tensor-parallel ranks, as one of them sees them. All make the same calls in the same order.

    The calls take float32 `[rows, width]` on the rank's device, of any row stride and with as many rows on
    every rank, none included. They return a new tensor. On a GPU they only queue work on the current stream.
    """

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        """Returns `(partial of rank 0 + partial of rank 1) + ...`, the same bits on every rank."""

    def partials(self, partial: torch.Tensor) -> torch.Tensor:
        """Returns `[count, rows, width]`, with `size` parts or one. Added in order they give `sum`."""

    def join(self, part: torch.Tensor) -> torch.Tensor:
        """Returns `[rows, size * width]`: every rank's columns, in rank order."""


@dataclass(frozen=True, eq=False)
class HeadNorms:
    """RMS norms over each head. The gains are `[head_dim]`, and heads without one are left alone."""

    query: torch.Tensor
    key: torch.Tensor | None
    epsilon: float
    value: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class DeltaWeights:
    """A Gated DeltaNet's weights besides its matrices.

    Attributes:
        convolution: `[channel, conv_width]`, the oldest input first.
        log_rates: `A_log`, by value head.
        step_biases: `dt_bias`, by value head.
        gain: Of the RMS norm over each value head's output.
    """

    convolution: torch.Tensor
    log_rates: torch.Tensor
    step_biases: torch.Tensor
    gain: torch.Tensor
    epsilon: float


class Expert(NamedTuple):
    """One gated MLP. The experts of a layer are stored alike, and have all three biases or none."""

    gate: Weight
    up: Weight
    down: Weight
    biases: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None


class ExpertCounts(NamedTuple):
    """Totals since the start. An expert counts once in each step that uses it, and a miss had to be loaded.

    Attributes:
        prefetched: The hits that only fetching ahead made hits.
        bytes_moved: Wrong guesses included.
    """

    hits: int = 0
    misses: int = 0
    prefetched: int = 0
    bytes_moved: int = 0


class Operations(Protocol[Operand, Rows]):
    """Operations on all rows of a step. A back end may run them at once or record them.

    Only `embed`, `add_linear`, `sum_ranks` and `logits` meet the other ranks, where there are any. A product
    with one of LoRA's targets includes what each row's adapter adds to it.
    """

    def embed(self, table: Operand) -> Rows:
        """A table of `n` rows holds the tokens from `rank * n`. Others give zeros; `Ranks.sum` follows."""

    def hidden_states(self, width: int) -> Rows:
        """The rows that `Executable.run` is given. A model asks for them at most once."""

    def rms_norm(self, rows: Rows, weight: torch.Tensor, epsilon: float) -> Rows: ...

    def scale(self, rows: Rows, factor: float) -> Rows:
        """Returns new float32 rows."""

    def add(self, residual: Rows, rows: Rows) -> Rows:
        """Returns float32. It may reuse the storage of `residual`."""

    def columns(self, rows: Rows, start: int, stop: int) -> Rows: ...

    def join_columns(self, first: Rows, second: Rows) -> Rows: ...

    def convolve_blocks(self, rows: Rows, changes: Rows, kernel: torch.Tensor, block_size: int) -> Rows:
        """DFlash2's convolution, which mixes each row with those before it among every `block_size` rows.

        The row `back` rows earlier weighs `kernel[back]`, of `[kernel size, width]`, plus the row's own
        `changes`. Those are `[kernel size, group]`, where a group is some neighbouring columns.
        """

    def sum_ranks(self, rows: Rows) -> Rows:
        """Returns `Ranks.sum(rows)`. It may reuse their storage."""

    def linear(self, rows: Rows, matrix: Operand) -> Rows:
        """Adds the matrix's bias, if it has one, to the finished sums."""

    def add_linear(self, residual: Rows, rows: Rows, matrix: Operand) -> Rows:
        """Returns `add(residual, sum_ranks(linear(rows)))`."""

    def gate(self, gates: Rows, rows: Rows, activation: Activation) -> Rows:
        """Returns new rows, each value scaled by its gate. A single column of gates serves all."""

    def gated_linear(self, rows: Rows, gated: Operand) -> Rows:
        """Returns `gate(linear(rows, gate matrix), linear(rows, up matrix))`."""

    def experts(self, rows: Rows, logits: Rows, experts: Any, ahead: tuple[Rows, Any] | None = None) -> Rows:
        """Routes by `logits`, and returns this rank's float32 part of the experts' weighted sum.

        Each row adds its experts in the order of its own ranking, so other rows change none of its bits.
        `ahead` has a guess at the next mixture's logits, and that mixture. It changes no result.
        """

    def attention(
        self, qkv: Rows, layer: int, norms: HeadNorms | None = None, sinks: torch.Tensor | None = None
    ) -> Rows:
        """Applies the norms and then RoPE, stores keys and values, and attends to them as stored.

        `config.attention[layer]` has the sizes. A layer that reads another's keys gets queries alone. A row
        sees the last `window` keys of its own path, whichever slots they lie in. `sinks` is float32 `[head]`:
        unscaled scores that join the softmax and have no value. It may overwrite `qkv`.
        """

    def store_kv(self, kv: Rows, layer: int, norms: HeadNorms | None = None) -> None:
        """Does what `attention` does to keys and values, for rows that have no queries."""

    def gated_delta(self, qkvz: Rows, ba: Rows, layer: int, weights: DeltaWeights) -> Rows:
        """Convolves `q`, `k` and `v`, runs the recurrence along each row's path, and gates the result by `z`.

        `config.recurrent[layer]` has the sizes. State is float32, and prefill, decoding, trees and commits
        all use one recurrence, token by token. `Segment.states` says where states are read and written.
        """

    def capture_layer(self, rows: Rows) -> None:
        """Copies the rows for `Executable.captured_layers`. Padding may follow selected outputs."""

    def select_outputs(self, rows: Rows) -> Rows:
        """Keeps the rows whose logits are wanted. All later products are of such rows."""

    def logits(self, rows: Rows, head: Operand, cap: float | None = None) -> Rows:
        """Returns the first `config.vocab_size` columns of `Ranks.join(linear(rows))`. It comes last.

        With a `cap`, each becomes `cap * tanh(logit / cap)`.
        """


Forward = Callable[[Operations[Matrix, Any]], Any]


class Executable(BlockStorage, Protocol):
    """A model together with its KV cache. Slots are numbered `block * BLOCK_SIZE + offset`."""

    def run(self, segments: Iterable[Segment], hidden_states: torch.Tensor | None = None) -> torch.Tensor:
        """Returns float32 logits, one row for each output, valid until the next run.

        `hidden_states` are floats `[row, width]` on `device`, for a model that takes them.
        """

    def captured_layers(self) -> list[torch.Tensor]:
        """Returns float32 `[row, width]` on `device` for each captured layer, valid until the next run."""

    def pack_adapter(self, updates: Sequence[Update]) -> Any:
        """Lays out an update for each of LoRA's targets, in host memory. Any thread may call it."""

    def load_adapter(self, slot: int, packed: Any) -> None:
        """Puts it in a slot, for the runs that are started from now on."""

    def copy_slot(self, source: int, target: int, window: bool = False) -> None:
        """Both lie in blocks of the full group, or with `window` in blocks of the window group."""

    def commit_states(self, paths: Sequence[int]) -> None:
        """Advances the recurrent states of the last run's trees, each to its target blocks.

        For each tree in turn, `paths` has a count and then so many of its nodes, each the child of the one
        before. A count of zero writes nothing. Call it before the next run.
        """

    def expert_counts(self) -> ExpertCounts:
        """All zero without an expert cache. Any thread may call it, and it waits for no step."""

    def read_keys(self, layer: int, blocks: Sequence[int], count: int) -> torch.Tensor:
        """Returns a sequence's first keys as attention reads them: float32 `[kv head, count, head_dim]`.

        This and `gather_slots` are for layers of the full group.
        """

    def gather_slots(
        self, layer: int, source: Sequence[int], kept: torch.Tensor, target: Sequence[int]
    ) -> None:
        """Copies slot `kept[head, i]` of the `source` blocks to slot `i` of the `target` blocks, bit for bit.

        `kept` is int64 `[kv head, count]` on `device`, rising in each row. The two lists may have blocks in
        common, at the same places.
        """


class Backend(Protocol[Matrix]):
    @property
    def identity(self) -> str:
        """Everything about this back end that can change a bit of its results."""

    @property
    def device(self) -> torch.device: ...

    @property
    def kv_int8(self) -> bool: ...

    @property
    def caches_experts(self) -> bool:
        """Whether only some experts are resident, so that a guess at the next routing is of use."""

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None, *, quantise: bool = True) -> Matrix:
        """Takes `[outputs, inputs]` and `[outputs]`. Without `quantise`, floats never become int8."""

    def gated_matrix(self, gate: Weight, up: Weight, activation: Activation = "silu") -> Matrix: ...

    def experts(
        self, spec: ExpertsSpec, read: Callable[[int], Expert], scales: torch.Tensor | None = None
    ) -> Any:
        """Reads a layer's experts, once each and in order. `scales` multiply their routing weights."""

    def multiply(self, rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        """`linear` outside any step: float32 `[row, inputs]` on the device in, a new such tensor out."""

    def compile(
        self,
        forward: Forward[Matrix],
        config: ModelConfig,
        blocks: int,
        ranks: Ranks | None = None,
        lora: Lora[Matrix] | None = None,
        *,
        cache_of: Any = None,
    ) -> Executable:
        """With `ranks`, `config` is narrowed to this rank's shard, and every rank runs the same steps.

        `config.cache` says how the `blocks` are laid out. `cache_of` is an executable of this back end with
        the same layout and blocks, whose cache is then shared.
        """

    def sample(self, logits: torch.Tensor, sampler_inputs: Iterable[SamplingMetadata]) -> SamplerOutputs: ...


@runtime_checkable
class QueueingBackend(Protocol):
    """A back end whose `Executable.run` only queues its work, and which can queue the sampling too."""

    def start_sampling(self, logits: torch.Tensor, sampler_inputs: Iterable[SamplingMetadata]) -> Collect: ...


@runtime_checkable
class Interruptible(Protocol):
    """An executable that can abandon a run, which leaves the slots of the run's rows undefined."""

    def set_interrupted(self, interrupted: bool) -> None:
        """While this is set, a run raises `InterruptedError`, also one under way. Any thread may call it."""
