"""A model's recurrent layers: where their states lie, and what a step's trees keep for their commit."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
import torch

from foredraft_engine import _batch
from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.delta import commit
from foredraft_engine.backends.cuda.kernels.states import DeltaShape, States
from foredraft_engine.config import ModelConfig
from foredraft_engine.step import Step


def _shape(config: ModelConfig) -> DeltaShape:
    (spec,) = set(config.recurrent)
    return DeltaShape._make((*astuple(spec), len(config.recurrent)))


def least_block_bytes(config: ModelConfig) -> int:
    """For a state to fit in its blocks."""
    if not config.recurrent:
        return 0
    shape = _shape(config)
    return torch.float32.itemsize * -(-shape.layers * shape.layer_floats // config.cache.state_parts)


def recurrent_bytes(config: ModelConfig, step_rows: int, kept_rows: int) -> int:
    """The working space for a step through one layer, and for the rows that trees keep of every layer."""
    if not config.recurrent:
        return 0
    shape = _shape(config)
    # The inputs and the outputs in float32 and in bfloat16, and the convolution's results.
    row = 10 * shape.channels + 12 * shape.value_heads * shape.value_dim
    return step_rows * row + kept_rows * shape.layers * (2 * shape.channels + 4 * shape.record_floats)


class RecurrentLayers:
    """`states` are those that the graphs use."""

    def __init__(self, device: Device, config: ModelConfig, blocks: torch.Tensor, graph_rows: int) -> None:
        self._device = device
        pool = blocks.view(torch.float32)
        self.states = States.empty(_shape(config), pool, config.cache.state_parts, graph_rows)
        self._uncommitted = self._nothing = Step.of([]).words, self.states
        if device.compiles:
            # No graph holds this kernel, and no request should wait for the compiler.
            commit(device.upload(torch.zeros(layout.HEADER.value, dtype=torch.int32)), 1, self.states)

    def start(self, step: Step, kept_rows: int) -> States:
        """Returns what the step is to use."""
        self._uncommitted, states = self._nothing, self.states
        if kept_rows > len(states.records):
            # Such a step is too large for a graph.
            states = States.empty(states.shape, states.pool, states.parts, kept_rows)
        if kept_rows:
            self._uncommitted = step.words.copy(), states
        return states

    def commit(self, paths: Sequence[int]) -> list[int]:
        """Queues one launch, and returns the blocks that it writes."""
        step, states = self._uncommitted
        words, written = _batch.plan_commit_for_cuda(step, np.asarray(paths, np.int32), states.parts)
        # A second commit would advance a state twice.
        self._uncommitted = self._nothing
        if written:
            commit(self._device.upload(torch.from_numpy(words)), len(written) // states.parts, states)
        return written
