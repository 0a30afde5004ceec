"""EAGLE-3 against a plain statement of its formulas, without a cache."""

import pytest
import torch
from safetensors.torch import load_file

from foredraft_engine.proposer import Draft, DraftBudget
from support.hidden_state_drafters import save_drafter
from support.hidden_state_feed import (
    CHAIN,
    TREES,
    ask,
    best_path,
    fuse,
    hidden_states,
    load,
    load_target,
    paths,
    record_logits,
    unrounded_cache,  # noqa: F401
)
from support.rig import SteadyCosts, random_tokens

TOKENS = random_tokens(40)
HEAD_DIM, THETA, EPSILON = 24, 500.0, 1e-5
IDS = "eagle_aux_hidden_state_layer_ids"
WINDOW = {"layer_types": ["sliding_attention"], "sliding_window": 3}
# The options, and the hidden states that they stand for.
VARIANTS = {
    "original": ({IDS: None, "draft_vocab_size": 100}, [2, 4, 5]),
    "specforge 3.1": (
        {IDS: None, "eagle_config": {IDS: [0, 2, 6]}, "fc_norm": True, "norm_output": True},
        [1, 3, 7],
    ),
    "speculators": ({"speculators": True, IDS: [6, 1, 3], "norm_before_residual": True}, [6, 1, 3]),
    "speculators, qwen3, narrower": (
        {
            "speculators": True,
            "layer": {"model_type": "qwen3", "hidden_size": 48},
            "target_hidden_size": 64,
            "draft_vocab_size": 77,
            "norm_before_fc": True,
        },
        [1, 0, 7],
    ),
    "speculators, two layers": (
        {"speculators": True, "layer": {"num_hidden_layers": 2}, "fc_norm": True, "norm_output": True},
        [1, 0, 7],
    ),
    "speculators, a window": ({"speculators": True, "layer": WINDOW}, [1, 0, 7]),
}


@pytest.fixture(scope="module")
def model(deep_target):
    return load_target(deep_target)


def sharpen(factor):
    return lambda tensors: tensors["lm_head.weight"].mul_(factor)


class Formulas:
    def __init__(self, folder, model, options):
        tensors = load_file(folder / "model.safetensors")
        offsets = tensors.get("d2t", torch.zeros(259, dtype=torch.long))
        self.ids = torch.arange(len(offsets)) + offsets
        self.weights = {name.replace("midlayer", "layers.0"): one.float() for name, one in tensors.items()}
        self.embedding = self.weights.get("embed_tokens.weight", model.get_input_embeddings().weight)
        self.options = options | options.get("layer", {})

    def norm(self, name, rows):
        return self.weights[f"{name}.weight"] * rows / (rows.square().mean(-1, keepdim=True) + EPSILON).sqrt()

    def linear(self, name, rows):
        return rows @ self.weights[f"{name}.weight"].T

    def hidden_states(self, captured_layers):
        if self.options.get("fc_norm"):
            captured_layers = [
                self.norm(f"fc_norm.{at}", capture_layer) for at, capture_layer in enumerate(captured_layers)
            ]
        joined = torch.cat(captured_layers, dim=1)
        return self.linear(
            "fc", self.norm("input_norm", joined) if self.options.get("norm_before_fc") else joined
        )

    def attention(self, name, rows):
        positions = torch.arange(len(rows))
        angles = positions[:, None] * THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)

        def heads(part):
            split = self.linear(f"{name}.{part}_proj", rows).view(len(rows), -1, HEAD_DIM).transpose(0, 1)
            if part == "v":
                return split
            if self.options.get("model_type") == "qwen3":
                split = self.norm(f"{name}.{part}_norm", split)
            low, high = split.chunk(2, dim=2)
            cos, sin = angles.cos(), angles.sin()
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)

        scores = heads("q") @ heads("k").repeat_interleave(2, 0).mT / HEAD_DIM**0.5
        behind = positions[:, None] - positions
        scores[:, (behind < 0) | (behind >= self.options.get("sliding_window", len(rows)))] = -torch.inf
        attended = scores.softmax(dim=2) @ heads("v").repeat_interleave(2, 0)
        return self.linear(f"{name}.o_proj", attended.transpose(0, 1).flatten(1))

    def step(self, states, following):
        """Returns the last row's logits, and the state that it hands on."""
        for layer in (f"layers.{index}" for index in range(self.options.get("num_hidden_layers", 1))):
            if layer == "layers.0":
                normed = self.norm(f"{layer}.hidden_norm", states)
                rows = torch.cat(
                    [self.norm(f"{layer}.input_layernorm", self.embedding[following]), normed], 1
                )
                states = normed if self.options.get("norm_before_residual") else states
            else:
                rows = self.norm(f"{layer}.input_layernorm", states)
            states = states + self.attention(f"{layer}.self_attn", rows)
            rows = self.norm(f"{layer}.post_attention_layernorm", states)
            gate, up = (self.linear(f"{layer}.mlp.{part}_proj", rows) for part in ("gate", "up"))
            states = states + self.linear(f"{layer}.mlp.down_proj", gate * gate.sigmoid() * up)
        normed = self.norm("norm", states[-1])
        return self.linear("lm_head", normed), normed if self.options.get("norm_output") else states[-1]

    def logits(self, captured_layers, tokens, path):
        states, following = self.hidden_states(captured_layers)[: len(tokens) - 1], tokens[1:]
        logits, state = self.step(states, following)
        for token in path:
            states, following = torch.cat([states, state[None]]), [*following, token]
            logits, state = self.step(states, following)
        return logits

    def probs(self, captured_layers, tokens, path):
        return dict(
            zip(
                self.ids.tolist(), self.logits(captured_layers, tokens, path).softmax(0).tolist(), strict=True
            )
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_chains_and_trees_follow_the_formulas_over_steps(tmp_path, deep_target, model, variant):
    options, layers = VARIANTS[variant]
    ours = load(save_drafter(tmp_path, deep_target, "eagle3", edit=sharpen(3), **options), deep_target)
    plain, states = Formulas(tmp_path, model, options), hidden_states(model, TOKENS)
    rows, captured_layers, seen = (
        fuse(ours.spec, states),
        [states[layer] for layer in layers],
        record_logits(ours),
    )
    ours.prefetch([ask(TOKENS[:15], rows, count=9)])
    for length in (15, 16, 20, 22):
        seen.clear()
        path = best_path(ours.propose([ask(TOKENS[:length], rows, depth=3)], CHAIN)[0])
        assert len(seen) == len(path) == 3
        for depth, logits in enumerate(seen):
            expected = plain.logits(captured_layers, TOKENS[:length], path[:depth])
            torch.testing.assert_close(logits[0, plain.ids], expected, atol=5e-4, rtol=0)

    ours.prefetch([ask(TOKENS[:30], rows)])
    hint = Draft.chain([11, 12, 13], [0.98] * 3)
    nodes = paths(ours.propose([ask(TOKENS[:30], rows, depth=4, hint=hint)], TREES)[0])
    probs = {
        before: plain.probs(captured_layers, TOKENS[:30], before) for before in {path[:-1] for path in nodes}
    }
    for path, confidence in nodes.items():
        if confidence:
            assert confidence == pytest.approx(probs[path[:-1]][path[-1]], abs=1e-4)
    assert len(probs) > 6 and (11, 12) in probs


def test_it_stops_when_unsure_or_late(tmp_path, target):
    def levels(sharpness, seconds=60):
        folder = tmp_path / f"{sharpness} {seconds}"
        save_drafter(folder, target, "eagle3", edit=sharpen(sharpness))
        ours = load(folder, target)
        ours.drafter.costs, seen = SteadyCosts({1: 0.004, 16: 0.006}), record_logits(ours)
        rows = torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
        assert ours.propose([ask(TOKENS, rows)], DraftBudget(seconds, 20, [0.05] * 24))[0]
        return len(seen)

    assert (levels(0.1), levels(50), levels(50, seconds=0)) == (1, 8, 1)
