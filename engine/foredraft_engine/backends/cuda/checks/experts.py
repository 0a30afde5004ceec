"""Checks routing, the experts' products in every format, and the expert cache."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from foredraft_engine.backends.cuda.checks.compare import (
    BFLOAT16_ERROR,
    Inputs,
    Mismatch,
    require_close,
    require_same_bits,
)
from foredraft_engine.backends.cuda.checks.layers import exact_gate
from foredraft_engine.backends.cuda.checks.quantised import as_read, random_weight
from foredraft_engine.backends.cuda.device import open_device
from foredraft_engine.backends.cuda.expert_cache import ExpertCache, ExpertStore
from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.arithmetic import is_hopper
from foredraft_engine.backends.cuda.kernels.experts import run_experts
from foredraft_engine.backends.cuda.kernels.packing import Kind
from foredraft_engine.backends.cuda.kernels.routing import Routing, route
from foredraft_engine.backends.cuda.kernels.tiles import Tile, expert_tiles
from foredraft_engine.backends.cuda.weights import WeightLoader
from foredraft_engine.backends.interface import Expert
from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.quantised import Quantised, Weight

# The spec, the format, and whether there are biases and scales.
_Case = tuple[ExpertsSpec, Kind | None, bool]
_CASES: tuple[_Case, ...] = (
    (ExpertsSpec(5, 3, 150, 36, "gelu_tanh", renormalise=False), None, True),
    (ExpertsSpec(3, 2, 96, 32, "swigluoai"), "mxfp4", True),
    (ExpertsSpec(3, 1, 40, 24), "int8", True),
    (ExpertsSpec(2, 2, 64, 32), "fp8", False),
    (ExpertsSpec(3, 2, 64, 32), "int4", False),
)
# The experts of Qwen3-30B-A3B, gpt-oss and Gemma 4, though fewer of them.
_FULL_CASES: tuple[_Case, ...] = (
    (ExpertsSpec(16, 8, 2048, 768), None, False),
    (ExpertsSpec(8, 4, 2880, 2880, "swigluoai"), "mxfp4", True),
    (ExpertsSpec(10, 8, 2816, 704, "gelu_tanh"), "fp8", False),
)
_GROUP = 32


class _Mixture:
    """Random experts, as the back end holds them and as floats."""

    def __init__(self, inputs: Inputs, case: _Case, *, pinned: bool = False) -> None:
        spec, kind, biased = case
        self.spec, self.kind, self.name = (
            spec,
            kind,
            f"{spec.count} {kind or 'bfloat16'} experts of {spec.inner}",
        )
        self._floats: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []
        shapes = [(spec.inner, spec.hidden)] * 2 + [(spec.hidden, spec.inner)]

        def draw(outputs: int, width: int) -> tuple[Weight, torch.Tensor]:
            if kind is None:
                return (floats := inputs.normal(outputs, width, dtype=torch.bfloat16) / width**0.5), floats
            weight = random_weight(inputs, kind, outputs, width, width if kind == "int8" else _GROUP)
            return Quantised(*weight), as_read(weight, inputs.device)

        def read(index: int) -> Expert:
            (gate, up, down), floats = zip(*(draw(*shape) for shape in shapes), strict=True)
            biases = [inputs.normal(outputs) * biased for outputs, _ in shapes]
            self._floats.append((list(floats), biases))
            return Expert(gate, up, down, (biases[0], biases[1], biases[2]) if biased else None)

        device = open_device(inputs.device)
        self.experts = WeightLoader(inputs.device, int8=False).experts(
            spec,
            read,
            inputs.normal(spec.count) if biased else None,
            device.allocate_pinned if pinned else device.allocate,
        )
        self.store = ExpertStore(device, [self.experts])

    def route(self, logits: torch.Tensor, padding: int = 0, results: torch.Tensor | None = None) -> Routing:
        plan, tally = (logits.new_zeros(size, dtype=torch.int32) for size in (1, self.spec.count))
        plan.fill_(len(logits) - padding)
        return route(logits[None], self.spec, plan, layout.ROWS, tally, self.experts.scales, results)

    def run(
        self,
        rows: torch.Tensor,
        logits: torch.Tensor,
        padding: int = 0,
        tile: Tile | None = None,
        ahead: tuple["_Mixture", torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Returns `[row, rank, hidden]`."""
        results = logits.new_full((self.spec.top_k, *rows.shape), torch.nan)
        routing = self.route(logits, padding, results)
        resident = self.store.fetch(self.experts, routing.tally)
        if ahead:
            self.store.fetch_ahead(ahead[0].experts, ahead[0].route(ahead[1]).tally)
        run_experts(rows, self.spec, routing, self.experts.form, resident, results, tile)
        return results.transpose(0, 1)

    def exact(self, rows: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        spec, scales, outputs = self.spec, self.experts.scales, []
        for weights, biases in self._floats:
            gates, ups = (rows.double() @ weights[at].double().T + biases[at] for at in (0, 1))
            outputs.append(exact_gate(gates, ups, spec.activation) @ weights[2].double().T + biases[2])
        chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
        shares = logits.double().softmax(1).gather(1, chosen)
        shares /= shares.sum(1, keepdim=True) if spec.renormalise else 1
        shares *= 1 if scales is None else scales[chosen]
        return torch.stack(outputs, 1).take_along_dim(chosen[..., None], 1) * shares[..., None]


def _draw_rows(inputs: Inputs, spec: ExpertsSpec, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns rows, and their logits, of which many tie."""
    return inputs.normal(count, spec.hidden, dtype=torch.bfloat16), inputs.normal(count, spec.count).round()


def _mixtures(inputs: Inputs) -> Iterator[_Mixture]:
    return (_Mixture(inputs, case) for case in _CASES + _FULL_CASES * inputs.full_size)


def check_experts(inputs: Inputs) -> str:
    errors = []
    for mixture in _mixtures(inputs):
        for count in (6,) + (1, 40, 700) * inputs.full_size:
            rows, logits = _draw_rows(inputs, mixture.spec, count + 2)
            ours, exact = mixture.run(rows, logits, padding=2), mixture.exact(rows, logits)
            exact[count:] = 0
            errors.append(require_close(f"{mixture.name} at {count} rows", ours, exact, BFLOAT16_ERROR))
    return f"{len(errors)} cases, off by {max(errors):.1e} at most"


def check_invariance(inputs: Inputs) -> str:
    count = 300 if inputs.full_size else 22
    for mixture in _mixtures(inputs):
        rows, logits = _draw_rows(inputs, mixture.spec, count)
        alone = [mixture.run(rows[at : at + 1].clone(), logits[at : at + 1].clone()) for at in (0, count - 1)]
        tiles = expert_tiles(packed=bool(mixture.kind), hopper=is_hopper(inputs.device))
        first, *others = (
            mixture.run(rows, logits, tile=tile) for tile in tiles[:: 1 if inputs.full_size else 2]
        )
        require_same_bits(f"{mixture.name}, for rows alone and in a batch", torch.cat(alone), first[[0, -1]])
        for other in others:
            require_same_bits(f"{mixture.name}, with two tiles", first, other)
    return "the same bits alone, in a batch and with any tile"


def check_cache(inputs: Inputs) -> str:
    """Layers of two formats take turns in the smallest cache, with guesses that are right or wrong."""
    cases, device = _FULL_CASES[:2] if inputs.full_size else _CASES[:2], open_device(inputs.device)
    layers = [_Mixture(inputs, case, pinned=True) for case in cases]
    steps = [[_draw_rows(inputs, layer.spec, count) for layer in layers] for count in (1, 1, 5, 1)]

    def run_steps() -> list[torch.Tensor]:
        (first, second), results = layers, []
        for at, (early, late) in enumerate(steps):
            results.append(first.run(*early, ahead=(second, -late[1] if at % 2 else late[1])))
            results.append(second.run(*late))
        return results

    cache = ExpertCache(device, [layer.experts for layer in layers], 0)
    cache.pool.fill_(255)
    stores = [layer.store for layer in layers]
    for layer in layers:
        layer.store = cache
    cached = run_steps()
    cache.report()
    device.fence()()
    for layer, store in zip(layers, stores, strict=True):
        layer.store, layer.experts = (
            store,
            replace(layer.experts, records=layer.experts.records.to(device.where)),
        )
    for ours, expected in zip(cached, run_steps(), strict=True):
        require_same_bits("experts that are cached and experts that are all resident", ours, expected)
    counts = cache.counts()
    if not (counts.misses and counts.bytes_moved):
        raise Mismatch(f"the expert cache reports no loads: {counts}")
    return f"the same bits with {len(cache.pool)} slots as with all, over {counts.misses} misses"
