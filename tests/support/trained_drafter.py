"""A tiny target whose answers can be learnt, and a DFlash drafter trained for it in seconds."""

import json
import random

import torch

from foredraft_drafter.training.run import TrainingArguments, train_drafter
from foredraft_engine.backends.choice import BackendChoice
from foredraft_router.inputs.prompts import PromptEncoder
from support.tiny_models import save_model

ANSWER_TOKENS = 40
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
_FIRST_LETTER = 67
_KINDS = 11


def make_prompts(count, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices(_LETTERS, k=chance.randrange(8, 40))) for _ in range(count)]


# Raw texts like those that the drafter is trained on, and none of them.
PROMPTS = make_prompts(16, seed=1)


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def save_learnable_target(folder, **settings):
    """Its greedy answers never end, whatever the prompt. Each letter follows from the token two before it.

    So a block's first guess needs the hidden states: with wrong ones, hardly a draft is accepted.
    """

    def interleave(model):
        for layer in model.model.layers:
            for weight in (*layer.self_attn.o_proj.parameters(), layer.mlp.down_proj.weight):
                weight *= 0.01
        table, first = model.model.embed_tokens.weight, model.model.layers[0].self_attn
        kinds = (torch.arange(len(table)) - _FIRST_LETTER) % _KINDS
        table[:, :_KINDS] = 2 * torch.eye(_KINDS)[kinds]
        # The first head looks at the token before its own, and copies that one's kind.
        angles = 10000.0 ** -(torch.arange(8) / 8)
        first.q_proj.weight[:16] = first.k_proj.weight[:16] = first.v_proj.bias[:16] = 0
        first.q_proj.bias[:16] = 8 * torch.cat([angles.cos(), -angles.sin()])
        first.k_proj.bias[:16] = 8 * torch.cat([torch.ones(8), torch.zeros(8)])
        first.v_proj.weight[:16] = torch.eye(16, 64)
        first.o_proj.weight[32 : 32 + _KINDS, :_KINDS] = 0.4 * torch.eye(_KINDS)
        model.lm_head.weight *= 0.2
        for kind in range(_KINDS):
            model.lm_head.weight[_FIRST_LETTER + (kind + 1) % _KINDS, 32 + kind] = 2

    return save_model(folder, edit=interleave, **{"num_hidden_layers": 3, "attention_bias": True} | settings)


def train_toy(target, out, prompts=None, **settings):
    """Returns the run's `History`."""
    encoder = PromptEncoder(target)
    settings = {"max_tokens": ANSWER_TOKENS, "block_size": 4, "steps": 45} | settings
    job = TrainingArguments(str(target), target, out, BackendChoice("cpu"), **settings)
    return train_drafter(job, [encoder.encode_text(prompt) for prompt in prompts or make_prompts(160)])


def save_trained_pair(folder):
    """Returns the folders of the target, which can run on two ranks, and of its drafter."""
    target, drafter = save_learnable_target(folder / "target"), folder / "drafter"
    train_toy(target, drafter)
    return target, drafter
