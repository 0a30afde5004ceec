"""Runs steps with adapters on any back end."""

import torch

from foredraft_engine.lora import read_weights, shard_weights
from foredraft_engine.step import Segment
from support.adapters import save_adapter
from support.rig import random_tokens
from support.tiny_models import save_model

TOKENS = random_tokens(21)


def save_family(folder, **settings):
    """A model whose widths fill no panel or strip, and adapters that differ in every way that they can."""
    base = save_model(folder / "base", attention_bias=True, head_dim=12, intermediate_size=108, **settings)
    patterns = {"rank_pattern": {"k_proj": 19, r"0\.mlp\.up_proj": 1}, "alpha_pattern": {"o_proj": 3}}
    return base, [
        save_adapter(folder / "uneven", base, 1, r=5, use_rslora=True, lora_alpha=4, **patterns),
        save_adapter(folder / "some", base, 2, 0.1, torch.bfloat16, target_modules=["v_proj", "up_proj"]),
    ]


def install(runner, slot, folder, ranks=None):
    _, weights = read_weights(str(folder), runner.config, runner.lora.max_rank)
    if ranks:
        weights = shard_weights(weights, runner.config, runner.config.shard(ranks.rank, ranks.size))
    runner.load_adapter(slot, runner.pack_adapter(weights))


def mixed_logits(runner, slots, outputs=3):
    """The last logits of `TOKENS` in each slot, from one step that has fewer outputs than rows."""
    step = [Segment(TOKENS, [2 * at, 2 * at + 1], 0, 0, outputs, (), slot) for at, slot in enumerate(slots)]
    return runner.forward(step).to("cpu", copy=True).unflatten(0, (len(slots), outputs))


def last_alone(runner, slot):
    """The last logits of `TOKENS`, from a step of one row."""
    last = len(TOKENS) - 1
    runner.forward([Segment(TOKENS[:last], [6, 7], 0, 0, 0, (), slot)])
    return runner.forward([Segment(TOKENS[last:], [6, 7], last, last, 1, (), slot)])[0].to("cpu", copy=True)
