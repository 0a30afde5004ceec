"""The blocks that families are made of. Each reads the residual stream through its own norm."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from foredraft_engine.layer_specs import Activation, AttentionSpec, RecurrentSpec
from foredraft_engine.models.builder import Builder, Slice, StoredExperts

if TYPE_CHECKING:
    from foredraft_engine.backends.interface import Operations

    Ops = Operations[Any, Any]

# A step's rows, in a back end's own form.
Rows = Any
# Once the last layer has stored its keys, this drops the rows that need no logits. Before, it drops none.
Select = Callable[[Rows], Rows]
# How a block reads the residual stream. It is usually a `Norm`.
Read = Callable[["Ops", Rows], Rows]


@dataclass(frozen=True)
class Norm:
    gain: Any
    epsilon: float

    def __call__(self, ops: Ops, rows: Rows) -> Rows:
        return ops.rms_norm(rows, self.gain, self.epsilon)


class Attention:
    """`projections` name the queries', keys' and values' modules, or one module that holds all three.

    If it is `gated`, each query head is followed by as many outputs whose sigmoids scale that head's result.
    `inputs` is the width of what `norm` returns, if that is not the stream's.
    """

    def __init__(
        self,
        build: Builder,
        name: str,
        norm: Read,
        spec: AttentionSpec,
        *,
        projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norms: Any = None,
        sinks: bool = False,
        gated: bool = False,
        inputs: int | None = None,
    ) -> None:
        self._norm, self._head_norms, self._layer = norm, head_norms, build.attention(spec)
        counts = (spec.heads, spec.kv_heads, spec.kv_heads) if spec.kv_layer is None else (spec.heads,)
        fused, parts, first = len(projections) == 1, [], 0
        for at, count in enumerate(counts):
            ours, module = build.shard.of(count, spec.head_dim), f"{name}.{projections[0 if fused else at]}"
            outputs = (sum(counts) if fused else count) * spec.head_dim
            rows = range(first + ours.start, first + ours.stop)
            parts.append(Slice(module, outputs, inputs or build.hidden, rows, bias=qkv_bias))
            first += count * spec.head_dim if fused else 0
        self._gates = None
        if gated:
            queries, gates = (_halves_of_heads(parts[0], spec.head_dim, half) for half in (0, 1))
            parts[:1], self._gates = queries, build.matrix(*gates)
        self._qkv = build.matrix(*parts)
        self._sinks = build.vector(f"{name}.sinks", spec.heads, build.shard.of(spec.heads)) if sinks else None
        width, ours = spec.heads * spec.head_dim, build.shard.of(spec.heads, spec.head_dim)
        self.out = build.matrix(Slice(f"{name}.o_proj", build.hidden, width, columns=ours, bias=output_bias))

    def __call__(self, ops: Ops, hidden: Rows) -> Rows:
        """Returns what `out` is to multiply."""
        rows = self._norm(ops, hidden)
        attended = ops.attention(ops.linear(rows, self._qkv), self._layer, self._head_norms, self._sinks)
        return (
            attended if self._gates is None else ops.gate(ops.linear(rows, self._gates), attended, "sigmoid")
        )


def _halves_of_heads(heads: Slice, head_dim: int, half: int) -> list[Slice]:
    """The same heads, in a module that has two halves of `head_dim` for each."""
    firsts = (2 * first + half * head_dim for first in (heads.rows or range(0))[::head_dim])
    return [
        replace(heads, outputs=2 * heads.outputs, rows=range(first, first + head_dim)) for first in firsts
    ]


class GatedDeltaNet:
    """Takes the place of attention, with a state of fixed size instead of keys and values."""

    def __init__(self, build: Builder, name: str, norm: Norm, spec: RecurrentSpec) -> None:
        self._norm, self._layer, hidden = norm, build.recurrent(spec), build.hidden
        keys, values = (
            build.shard.of(spec.key_heads, spec.key_dim),
            build.shard.of(spec.value_heads, spec.value_dim),
        )
        key_width, value_width = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        starts = ((0, keys), (key_width, keys), (2 * key_width, values))
        channels = [range(first + ours.start, first + ours.stop) for first, ours in starts]
        qkv = (Slice(f"{name}.in_proj_qkv", spec.channels, hidden, rows) for rows in channels)
        self._qkvz = build.matrix(*qkv, Slice(f"{name}.in_proj_z", value_width, hidden, values))
        heads = build.shard.of(spec.value_heads)
        self._ba = build.float_matrix(
            *(Slice(f"{name}.in_proj_{part}", spec.value_heads, hidden, heads) for part in "ba")
        )
        self._weights = build.delta_weights(name, spec, channels)
        self.out = build.matrix(Slice(f"{name}.out_proj", hidden, value_width, columns=values))

    def __call__(self, ops: Ops, hidden: Rows) -> Rows:
        """Returns what `out` is to multiply."""
        rows = self._norm(ops, hidden)
        return ops.gated_delta(
            ops.linear(rows, self._qkvz), ops.linear(rows, self._ba), self._layer, self._weights
        )


class FeedForward(Protocol):
    def add_to(self, ops: Ops, hidden: Rows) -> Rows:
        """Returns the stream with its output added."""


class Mlp:
    """With `fused`, that one module holds the gate's rows and then the up rows."""

    def __init__(
        self,
        build: Builder,
        name: str,
        norm: Read,
        inner: int,
        activation: Activation = "silu",
        fused: str = "",
    ) -> None:
        self._norm, ours = norm, build.shard.of(inner)
        gate, up = (Slice(f"{name}.{part}_proj", inner, build.hidden, ours) for part in ("gate", "up"))
        if fused:
            gate, up = (
                Slice(
                    f"{name}.{fused}", 2 * inner, build.hidden, range(first + ours.start, first + ours.stop)
                )
                for first in (0, inner)
            )
        self._gate_up = build.gated_matrix(gate, up, activation)
        self._down = build.matrix(Slice(f"{name}.down_proj", build.hidden, inner, columns=ours))

    def __call__(self, ops: Ops, hidden: Rows) -> Rows:
        """Returns this rank's part of the output."""
        return ops.linear(ops.gated_linear(self._norm(ops, hidden), self._gate_up), self._down)

    def add_to(self, ops: Ops, hidden: Rows) -> Rows:
        return ops.add_linear(hidden, ops.gated_linear(self._norm(ops, hidden), self._gate_up), self._down)


class Mixture:
    """A mixture of experts. The router reads what the experts read, unless it has a norm of its own."""

    def __init__(
        self,
        build: Builder,
        router: str,
        norm: Norm,
        stored: StoredExperts,
        *,
        router_norm: Norm | None = None,
        scales: Any = None,
    ) -> None:
        self._norm, self._router_norm = norm, router_norm or norm
        self._router = build.float_matrix(Slice(router, stored.spec.count, build.hidden, bias=stored.bias))
        self._experts = build.experts(stored, scales)
        # The mixture whose experts are fetched ahead.
        self.following: Mixture | None = None

    def _route(self, ops: Ops, hidden: Rows) -> Rows:
        return ops.linear(self._router_norm(ops, hidden), self._router)

    def __call__(self, ops: Ops, hidden: Rows) -> Rows:
        """Returns this rank's part of the output."""
        rows, following = self._norm(ops, hidden), self.following
        logits = (
            ops.linear(rows, self._router) if self._router_norm is self._norm else self._route(ops, hidden)
        )
        # One layer changes the stream little, so the next router can be asked already.
        ahead = (following._route(ops, hidden), following._experts) if following else None
        return ops.experts(rows, logits, self._experts, ahead)

    def add_to(self, ops: Ops, hidden: Rows) -> Rows:
        return ops.add(hidden, ops.sum_ranks(self(ops, hidden)))


class Layer(Protocol):
    def __call__(self, ops: Ops, hidden: Rows, select: Select) -> Rows: ...


@dataclass(frozen=True)
class PreNormLayer:
    """Adds attention to the stream, and then an MLP or a mixture."""

    attention: Attention | GatedDeltaNet
    feed_forward: FeedForward

    def __call__(self, ops: Ops, hidden: Rows, select: Select) -> Rows:
        attended = self.attention(ops, hidden)
        hidden = ops.add_linear(select(hidden), select(attended), self.attention.out)
        return self.feed_forward.add_to(ops, hidden)
