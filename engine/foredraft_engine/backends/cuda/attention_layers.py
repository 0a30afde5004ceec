"""Each layer's attention: where its keys lie, how it turns them, and which pattern of the plan it follows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels.attention import group_rows, part_floats, unit_programs
from foredraft_engine.backends.cuda.kernels.pages import LayerCache
from foredraft_engine.backends.cuda.plan import Pattern
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import AttentionSpec

ATTENTION_PARTS_BYTES = 256 << 20
# Not read from the device: NCCL needs all ranks to agree on whether a step is replayed, so on its plan.
_FILLING_PROGRAMS = 96


class AttentionLayer(NamedTuple):
    spec: AttentionSpec
    cache: LayerCache
    frequencies: torch.Tensor
    pattern: int


class AttentionLayers:
    """Layers that attend alike share a pattern, so that a step is planned once for all of them."""

    def __init__(
        self, device: Device, config: ModelConfig, caches: Mapping[int, LayerCache], graph_rows: int
    ) -> None:
        ropes = {spec.rope for spec in config.attention}
        tables = {rope: device.upload(torch.tensor(rope.frequencies, dtype=torch.float32)) for rope in ropes}
        # Each with the size of one of its parts.
        patterns: dict[tuple[Pattern, int], int] = {}
        self.layers: list[AttentionLayer] = []
        for index, spec in enumerate(config.attention):
            owner = index if spec.kv_layer is None else spec.kv_layer
            cache, floats = caches[owner], part_floats(spec.heads, spec.head_dim)
            pattern = Pattern(
                group_rows=group_rows(cache, spec.heads),
                # Each row needs a part in any case, and one that has forked may need two more.
                spare_parts=ATTENTION_PARTS_BYTES // (4 * floats) - 3 * graph_rows,
                filling_groups=max(2, _FILLING_PROGRAMS // unit_programs(cache, spec.heads)),
                window=min(spec.window or 0, 2**30),
                in_window_group=config.cache.locate(owner)[0] is config.cache.window,
                causal=spec.causal,
            )
            number = patterns.setdefault((pattern, floats), len(patterns))
            self.layers.append(AttentionLayer(spec, cache, tables[spec.rope], number))
        self.patterns = tuple(pattern for pattern, _ in patterns)
        self._part_floats = [floats for _, floats in patterns]

    def scratch_floats(self, parts: list[int]) -> int:
        """What a plan with so many parts of each pattern needs."""
        return max(count * floats for count, floats in zip(parts, self._part_floats, strict=True))
