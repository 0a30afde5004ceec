"""How a family asks for its weights. It needs no torch.

A family is built twice. A plain `Builder` only notes what it asks for, which gives the layers' specs and the
memory that it needs. A `Loader` also reads the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from foredraft_engine.layer_specs import Activation, AttentionSpec, ExpertsSpec, RecurrentSpec
from foredraft_engine.options import Options
from foredraft_engine.shard import Shard
from foredraft_engine.weight_scheme import SMALLEST_GROUP


@dataclass(frozen=True)
class Slice:
    """Some rows and columns of a module's `[outputs, inputs]` matrix. None stands for all."""

    module: str
    outputs: int
    inputs: int
    rows: range | None = None
    columns: range | None = None
    bias: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows or range(self.outputs)), len(self.columns or range(self.inputs))


@dataclass(frozen=True)
class StoredExperts:
    """The experts under `module`. `interleaved` is gpt-oss's form, in which gate and up outputs alternate."""

    module: str
    spec: ExpertsSpec
    bias: bool = False
    interleaved: bool = False

    def inner(self, shard: Shard) -> range:
        """Every rank has a share of each expert's width, so that all have as much to do at any routing."""
        groups, rest = divmod(self.spec.inner, SMALLEST_GROUP)
        return shard.of(self.spec.inner) if rest or groups < shard.size else shard.of(groups, SMALLEST_GROUP)

    def slices(self, shard: Shard, index: int) -> tuple[Slice, Slice, Slice]:
        """An expert's gate, up and down matrices, as they are named where experts are stored singly."""
        name, hidden, inner, ours = (
            f"{self.module}.{index}",
            self.spec.hidden,
            self.spec.inner,
            self.inner(shard),
        )
        return (
            Slice(f"{name}.gate_proj", inner, hidden, ours, bias=self.bias),
            Slice(f"{name}.up_proj", inner, hidden, ours, bias=self.bias),
            Slice(f"{name}.down_proj", hidden, inner, columns=ours, bias=self.bias),
        )


class Builder:
    """What its methods return is a back end's own, and only for passing to operations."""

    caches_experts = False

    def __init__(self, options: Options, shard: Shard, *, tied: bool) -> None:
        self.options = options
        self.shard = shard
        self.tied = tied
        self.hidden = options.integer("hidden_size")
        self.epsilon = options.number("rms_norm_eps")
        self.attention_specs: list[AttentionSpec] = []
        self.recurrent_specs: list[RecurrentSpec] = []
        # Each as the slices that are stacked in it.
        self.matrices: list[tuple[Slice, ...]] = []
        self.tables: list[Slice] = []
        self.floats: list[Slice] = []
        self.mixtures: list[StoredExperts] = []

    def attention(self, spec: AttentionSpec) -> int:
        """Takes the whole model's spec, and returns the number that operations know the layer by."""
        heads, kv_heads = (len(self.shard.of(count)) for count in (spec.heads, spec.kv_heads))
        self.attention_specs.append(replace(spec, heads=heads, kv_heads=kv_heads))
        return len(self.attention_specs) - 1

    def recurrent(self, spec: RecurrentSpec) -> int:
        """Like `attention`. The two kinds are numbered apart."""
        key_heads, value_heads = (len(self.shard.of(count)) for count in (spec.key_heads, spec.value_heads))
        self.recurrent_specs.append(replace(spec, key_heads=key_heads, value_heads=value_heads))
        return len(self.recurrent_specs) - 1

    def delta_weights(self, module: str, spec: RecurrentSpec, channels: Sequence[range]) -> Any:
        """`channels` are this rank's parts of the convolution."""

    def vector(
        self, name: str | None, size: int, rows: range | None = None, *, plus: float = 0, times: float = 1
    ) -> Any:
        """Returns `(stored + plus) * times` in float32. Without a name, ones stand for what is stored."""

    def array(self, name: str, *shape: int, index: int) -> Any:
        """Returns one of a tensor's stacked parts, in float32."""

    def scalar(self, name: str) -> float:
        return 1.0

    def head_norms(self, query: Any, key: Any, epsilon: float, value: Any = None) -> Any:
        """Takes vectors."""

    def table(self, module: str, tokens: int, width: int) -> Any:
        self.tables.append(Slice(module, tokens, width, self.shard.tokens(tokens)))

    def matrix(self, *parts: Slice) -> Any:
        """Stacks the slices' rows. The ranks sum their products with slices of columns."""
        self.matrices.append(parts)

    def gated_matrix(self, gate: Slice, up: Slice, activation: Activation) -> Any:
        self.matrices.append((gate, up))

    def float_matrix(self, *parts: Slice) -> Any:
        """One that is never quantised: it is small, and its errors would count, as a router's do."""
        self.floats += parts

    def experts(self, stored: StoredExperts, scales: Any = None) -> Any:
        self.mixtures.append(stored)
