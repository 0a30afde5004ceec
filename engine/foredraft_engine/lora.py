"""LoRA adapters' weights, and the matrices that they change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from foredraft_common.adapters import Adapter, StoredTensor, read_adapter
from foredraft_engine.config import ModelConfig
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.shard import Shard

_Matrix = TypeVar("_Matrix")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Pair(NamedTuple):
    """A module's outputs gain `b @ a @ inputs`. Both are bfloat16, and `b` includes the scale."""

    a: torch.Tensor
    b: torch.Tensor


# By module.
AdapterWeights = Mapping[str, Pair]
# What an adapter adds to one matrix: a pair for each module in it, of rank 0 for one that it leaves alone.
Update = Sequence[Pair]


@dataclass(frozen=True, eq=False)
class Target(Generic[_Matrix]):
    """A matrix that adapters may change. `widths` has the outputs of each module that is fused into it."""

    matrix: _Matrix
    inputs: int
    widths: Mapping[str, int]
    gated: bool = False

    def update(self, weights: AdapterWeights) -> Update:
        def nothing(width: int) -> Pair:
            return Pair(*(torch.empty(one, dtype=torch.bfloat16) for one in ((0, self.inputs), (width, 0))))

        return [weights.get(module) or nothing(width) for module, width in self.widths.items()]


@dataclass(frozen=True, eq=False)
class Lora(Generic[_Matrix]):
    """What a back end needs to make room for adapters."""

    limits: LoraLimits
    targets: Sequence[Target[_Matrix]]

    def indexes(self) -> dict[int, int]:
        """Each target's place, by the `id` of its matrix."""
        return {id(target.matrix): index for index, target in enumerate(self.targets)}


def read_weights(source: str, config: ModelConfig, max_rank: int) -> tuple[Adapter, AdapterWeights]:
    halves: dict[str, dict[str, torch.Tensor]] = {"A": {}, "B": {}}

    def keep(stored: StoredTensor, bits: np.ndarray) -> None:
        values = torch.from_numpy(bits.view(np.uint8)).view(_DTYPES[stored.dtype])
        scaled = values.float() * stored.scale if stored.half == "B" else values
        halves[stored.half][stored.module] = scaled.bfloat16()

    adapter = read_adapter(source, config.base_shape, max_rank, keep)
    return adapter, {module: Pair(a, halves["B"][module]) for module, a in halves["A"].items()}


def shard_weights(weights: AdapterWeights, config: ModelConfig, shard: Shard) -> AdapterWeights:
    """Cuts B as a module is cut by outputs, and A as one is cut by inputs. The other half stays whole."""
    slices = {part.module: part for parts in config.outline(shard).matrices for part in parts}

    def cut(module: str, pair: Pair) -> Pair:
        rows, columns = (
            slice(one.start, one.stop) if one else slice(None)
            for one in (slices[module].rows, slices[module].columns)
        )
        return Pair(pair.a[:, columns].contiguous(), pair.b[rows])

    return {module: cut(module, pair) for module, pair in weights.items()}
