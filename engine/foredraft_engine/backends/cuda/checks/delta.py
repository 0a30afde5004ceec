"""Checks the recurrent layers' kernels."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from foredraft_engine import _batch
from foredraft_engine.backends.cuda.checks.compare import (
    BFLOAT16_ERROR,
    Inputs,
    require_close,
    require_same_bits,
)
from foredraft_engine.backends.cuda.kernels.delta import Weights, commit, gated_delta
from foredraft_engine.backends.cuda.kernels.states import DeltaShape, States
from foredraft_engine.backends.cuda.plan import Limits, make_plan
from foredraft_engine.step import Segment, Step

# The first is odd in every size. The others are Qwen3.8-27B's and Qwen3.5-0.8B's.
_SHAPES = (DeltaShape(1, 3, 22, 11, 4, 2),)
_FULL_SHAPES = (DeltaShape(16, 48, 128, 128, 4, 2), DeltaShape(16, 16, 128, 128, 4, 2))
# A tree, and a path that leaves its largest subtree.
_PARENTS, _PATH = [-1, 0, 0, 1, 2, 2, 3, 6], [0, 2, 5]
_PARTS, _STATES, _PADDING, _MULTIPROCESSORS = 5, 6, 2, 2


class _Layers:
    """Each token stands for a random row of inputs. Blocks start as NaN."""

    def __init__(self, inputs: Inputs, shape: DeltaShape) -> None:
        self.name = f"the recurrence of {shape.value_heads} heads of {shape.key_dim} by {shape.value_dim}"
        self.prompt = list(range(len(_PARENTS), len(_PARENTS) + (300 if inputs.full_size else 4)))
        self._shape, heads = shape, shape.value_heads
        count = self.prompt[-1] + 1
        self._qkvz = inputs.normal(count, shape.channels + heads * shape.value_dim, dtype=torch.bfloat16)
        self._ba = inputs.normal(2, count, 2 * heads)
        self._weights = [
            Weights(
                inputs.normal(shape.channels, shape.conv_width),
                inputs.normal(heads),
                inputs.normal(heads) - 3,
                inputs.normal(shape.value_dim),
                1e-6,
            )
            for _ in range(shape.layers)
        ]
        # The last block is slack, and so is some of the one before.
        floats = (shape.layers * shape.layer_floats // (_PARTS - 1) // 64 + 1) * 64
        pool = self._ba.new_full((_STATES * _PARTS, floats), torch.nan)
        self._states = States.empty(shape, pool, _PARTS, len(_PARENTS))
        self._blocks = inputs.shuffled(len(pool))
        self._limits = Limits(count, len(pool), (), full=False, state_parts=_PARTS)

    def blocks(self, state: int) -> list[int]:
        return self._blocks[state * _PARTS :][:_PARTS]

    def read(self, state: int) -> torch.Tensor:
        return self._states.pool[self.blocks(state)]

    def segment(
        self, tokens: Sequence[int], start: int, source: int, target: int, parents: Sequence[int] = ()
    ) -> Segment:
        return Segment(tokens, [], start, start, 0, parents, states=self.blocks(source) + self.blocks(target))

    def run(self, *segments: Segment) -> torch.Tensor:
        """Returns `[row, layer, value]`."""
        self._step = Step.of(segments)
        tokens = [token for one in segments for token in one.tokens] + [0] * _PADDING
        plan = make_plan(self._step, len(tokens), self._limits).words.to(self._ba.device)
        qkvz, ba = self._qkvz[tokens], self._ba[:, tokens].contiguous()
        outputs = [
            gated_delta(qkvz, ba, plan, self._states, layer, weights, _MULTIPROCESSORS)
            for layer, weights in enumerate(self._weights)
        ]
        return torch.stack(outputs, 1)[:-_PADDING]

    def commit(self, path: Sequence[int]) -> None:
        words, _ = _batch.plan_commit_for_cuda(
            self._step.words, np.array([len(path), *path], np.int32), _PARTS
        )
        commit(torch.from_numpy(words).to(self._ba.device), 1, self._states)

    def exact(self, tokens: list[int]) -> torch.Tensor:
        return torch.stack([torch.stack(list(self._exact(tokens, one))) for one in self._weights], 1)

    def _exact(self, tokens: list[int], weights: Weights) -> Iterator[torch.Tensor]:
        key_heads, heads, key_dim, value_dim, width, _ = self._shape
        qkv, z = self._qkvz[tokens].double().tensor_split([self._shape.channels], dim=1)
        b, a = self._ba[:, tokens].double().sum(0).chunk(2, dim=1)
        windows = functional.pad(qkv, (0, 0, width - 1, 0)).unfold(0, width, 1)
        mixed = functional.silu((windows * weights.convolution).sum(2))
        both = mixed[:, : 2 * key_heads * key_dim].view(-1, 2, key_heads, key_dim, 1)
        both = both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        queries, keys = both.repeat_interleave(heads // key_heads, dim=2).unbind(1)
        values = mixed[:, 2 * key_heads * key_dim :].view(-1, heads, 1, value_dim)
        decays = (-weights.log_rates.exp() * functional.softplus(a + weights.step_biases)).exp()
        state = z.new_zeros(heads, key_dim, value_dim)
        for at, key in enumerate(keys):
            state = state * decays[at, :, None, None]
            state = state + key * b[at, :, None, None].sigmoid() * (values[at] - key.mT @ state)
            output = (state * queries[at]).sum(1) / key_dim**0.5
            normed = functional.rms_norm(output, (value_dim,), weights.gain.double(), weights.epsilon)
            yield normed.flatten() * functional.silu(z[at])


def _cases(inputs: Inputs) -> Iterator[_Layers]:
    return (_Layers(inputs, shape) for shape in _SHAPES + _FULL_SHAPES * inputs.full_size)


def _path_to(node: int) -> list[int]:
    return [*_path_to(_PARENTS[node]), node] if node >= 0 else []


def check_recurrence(inputs: Inputs) -> str:
    errors = []
    for layers in _cases(inputs):
        prompt, nodes = layers.prompt, range(len(_PARENTS))
        chain = layers.run(layers.segment(prompt, 0, 0, 0))
        tree = layers.run(layers.segment(nodes, len(prompt), 0, 0, _PARENTS))
        layers.commit(_PATH)
        after = layers.run(layers.segment([1], len(prompt) + len(_PATH), 0, 0))
        branches = torch.stack([layers.exact(prompt + _path_to(node))[-1] for node in nodes])
        for what, ours, exact in (
            ("over a chain", chain, layers.exact(prompt)),
            ("over a tree", tree, branches),
            ("after a commit", after, layers.exact([*prompt, *_PATH, 1])[-1:]),
        ):
            errors.append(require_close(f"{layers.name}, {what},", ours, exact, BFLOAT16_ERROR))
    return f"{len(errors)} cases, off by {max(errors):.1e} at most"


def check_invariance(inputs: Inputs) -> str:
    for layers in _cases(inputs):
        prompt, start = layers.prompt, len(layers.prompt)
        tokens, alone = prompt + _PATH, []
        for at, token in enumerate(tokens):
            # The state after the prompt stays in the first blocks.
            alone.append(layers.run(layers.segment([token], at, int(at > start), int(at >= start))))
        chain, tree = (
            layers.segment(tokens, 0, 2, 2),
            layers.segment(range(len(_PARENTS)), start, 0, 4, _PARENTS),
        )
        chain.states = [*chain.states, start, *layers.blocks(3)]
        rows = layers.run(tree, chain, layers.segment(_PATH[:1], start, 0, 5))
        layers.commit(_PATH)
        for what, first, second in (
            ("a chain's rows", rows[len(_PARENTS) : -1], torch.cat(alone)),
            ("a tree's rows", rows[_PATH], torch.cat(alone[start:])),
            ("a row that shares its source", rows[-1:], alone[start]),
            ("a chain's state", layers.read(2), layers.read(1)),
            ("a state saved on the way", layers.read(3), layers.read(0)),
            ("a committed state", layers.read(4), layers.read(1)),
            ("a state's slack", layers.read(4)[-1], torch.zeros_like(layers.read(4)[-1])),
        ):
            require_same_bits(f"{layers.name}: {what}, and plain decoding", first, second)
    return "chains, trees, saved states and commits have the bits of plain decoding"
