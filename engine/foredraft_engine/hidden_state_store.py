"""Keeps each token's hidden state beside its keys and values, so that it is cached and moved with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from foredraft_engine.backends.interface import Backend, Executable
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.step import Step
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.streams import WriteEvents


class Fusion:
    """Turns the captured layers of a step's rows into their hidden states."""

    def __init__(self, spec: HiddenStateSpec, capture_width: int, backend: Backend[Any]) -> None:
        self._spec = spec
        self._backend = backend
        self._matrix = self._gain = None
        self.identity = f"{spec.layers} {spec.norm} {spec.epsilon}"
        if spec.folder is None:
            return
        checkpoint, layer_count = Checkpoint(Path(spec.folder)), len(spec.layers)
        self._matrix = backend.matrix(checkpoint.read("fc.weight", spec.width, layer_count * capture_width))
        if spec.norm == "joint":
            self._gain = checkpoint.read("input_norm.weight", layer_count * capture_width).to(
                backend.device, torch.float32
            )
        elif spec.norm == "each":
            gains = [
                checkpoint.read(f"fc_norm.{index}.weight", capture_width) for index in range(layer_count)
            ]
            self._gain = torch.stack(gains).to(backend.device, torch.float32)
        self.identity += f" {checkpoint.digest}"

    def __call__(self, captured_layers: Sequence[torch.Tensor]) -> torch.Tensor:
        """The captured layers come once each, in the order of their layers."""
        by_layer = dict(zip(sorted(set(self._spec.layers)), captured_layers, strict=True))
        rows = torch.cat([by_layer[layer] for layer in self._spec.layers], dim=1)
        if self._gain is not None:
            parts = rows.view(len(rows), *self._gain.shape)
            normed = functional.rms_norm(parts, self._gain.shape[-1:], eps=self._spec.epsilon)
            rows = (normed * self._gain).flatten(1)
        return rows if self._matrix is None else self._backend.multiply(rows, self._matrix)


class LastHiddenStates:
    """Those of the last step alone. Any other slot gives that of some row, which can only spoil a draft."""

    def __init__(self, executable: Executable, width: int, blocks: int) -> None:
        self._executable = executable
        self._rows = torch.zeros(1, width, device=executable.device)
        self._row_of_slot = np.zeros(blocks * BLOCK_SIZE, np.int32)

    def record(self, step: Step) -> None:
        # Not a copy: it is read only before the next step.
        (self._rows,) = self._executable.captured_layers()
        self._row_of_slot[step.row_slots()] = np.arange(step.rows)

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._row_of_slot[list(targets)] = self._row_of_slot[list(sources)]

    def read(self, slots: Sequence[int]) -> torch.Tensor:
        rows = np.minimum(self._row_of_slot[list(slots)], len(self._rows) - 1).tolist()
        return self._rows[_upload_index(rows, self._rows.device)].to(torch.bfloat16)


def _upload_index(indexes: Sequence[int], device: torch.device) -> torch.Tensor:
    # Not `torch.tensor`, which lets go of the GIL and may then wait for it.
    index = torch.from_numpy(np.array(indexes, np.int64))
    return index.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else index


class HiddenStateStore:
    """A `BlockStorage` whose blocks are the executable's, each followed by its tokens' hidden states.

    Only the full group's blocks have any. In a window's block that part means nothing.

    On a GPU it queues on the default stream, as the executable does. So its work follows every step queued
    before it, and what `read` returns is ready for that stream.
    """

    def __init__(self, executable: Executable, fusion: Fusion, width: int, blocks: int) -> None:
        self._executable = executable
        self._fusion = fusion
        self.device = executable.device
        self._slots = torch.empty(blocks * BLOCK_SIZE, width, dtype=torch.bfloat16, device=self.device)
        self._blocks = self._slots.view(blocks, -1).view(torch.uint8)
        self.block_bytes = executable.block_bytes + self._blocks.shape[1]
        self._writes = WriteEvents(self.device)

    def _index(self, indexes: Sequence[int]) -> torch.Tensor:
        return _upload_index(indexes, self.device)

    def record(self, step: Step) -> None:
        """Stores the hidden states of the step that the executable has just run."""
        slots = step.row_slots().tolist()
        self._slots[self._index(slots)] = self._fusion(self._executable.captured_layers()).to(torch.bfloat16)
        self._writes.record({slot // BLOCK_SIZE for slot in slots})

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._slots[self._index(targets)] = self._slots[self._index(sources)]
        self._writes.record(slot // BLOCK_SIZE for slot in targets)

    def read(self, slots: Sequence[int]) -> torch.Tensor:
        return self._slots[self._index(slots)]

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        keys_and_values = self._executable.read_blocks(blocks)
        with self._writes.reading(blocks):
            return torch.cat([keys_and_values, self._blocks[self._index(blocks)]], dim=1)

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        split = self._executable.block_bytes
        self._executable.write_blocks(blocks, data[:, :split].contiguous())
        self._blocks[self._index(blocks)] = data[:, split:].to(self.device)
        self._writes.record_copy(blocks, data)
