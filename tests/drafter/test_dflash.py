"""DFlash and DFlash2 against the authors' package."""

import itertools
import json

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from foredraft_engine.backends.reference.sampler import choose
from foredraft_engine.proposer import Draft
from foredraft_engine.sampling import SamplingMetadata
from support.hidden_state_drafters import change_config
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
from support.rig import random_tokens

BLOCK, MASK = 6, 7
TOKENS = random_tokens(60)
# The prompt, and then steps that accept nothing, everything and parts.
LENGTHS = list(itertools.accumulate([19, 1, BLOCK, 3, 2, BLOCK, 4]))
SECOND = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 9}
SLIDING = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 2.0}
VARIANTS = {
    "default taps": ({}, {}),
    "taps out of order, biases, yarn": (
        {"attention_bias": True, "rope_parameters": YARN, "max_position_embeddings": 128},
        {"target_layer_ids": [6, 0, 3]},
    ),
    "scales": ({}, SCALES),
    "a causal window": (SLIDING | {"sliding_window": 9}, {}),
    "a two-way window shorter than the block": (SLIDING | {"sliding_window": 4, "is_causal": False}, {}),
    "causal throughout": ({"is_causal": True}, {}),
    "dflash2": ({}, SECOND),
    "dflash2, as published": (SLIDING | {"sliding_window": 12, "is_causal": False}, SECOND | SCALES),
}


@pytest.fixture(scope="module")
def model(deep_target):
    return load_target(deep_target)


@pytest.fixture(scope="module")
def states(model):
    return hidden_states(model, TOKENS)


def save_theirs(folder, settings, options):
    config = Qwen3Config(
        vocab_size=259,
        hidden_size=64,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=16,
        num_target_layers=8,
        dflash_config={"block_size": BLOCK, "mask_token_id": MASK} | options,
        **settings,
    )
    torch.manual_seed(1)
    theirs = (DFlash2DraftModel if "selector_rank" in options else DFlashDraftModel)(config)
    for name, weight in theirs.requires_grad_(False).named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(0, 0.6 if "codebook" in name or "base_kernel" in name else 0.15)
    theirs.eval().save_pretrained(folder)
    return theirs


def their_block(theirs, model, states, length):
    """The final states of a whole block after `length` tokens."""
    scale = theirs.config.dflash_config.get("input_embedding_scale", 1)
    block = torch.tensor([[TOKENS[length - 1]] + [MASK] * (BLOCK - 1)])
    return theirs(
        position_ids=torch.arange(length - 1 + BLOCK)[None],
        noise_embedding=model.get_input_embeddings()(block) * scale,
        target_hidden=extract_context_feature(states, theirs.target_layer_ids)[None, : length - 1],
    )


def check_steps(folder, target, theirs, model, states):
    ours = load(folder, target)
    rows, seen = fuse(ours.spec, states), record_logits(ours)
    for length in LENGTHS:
        (draft,) = ours.propose([ask(TOKENS[:length], rows)], CHAIN)
        hidden = their_block(theirs, model, states, length)[:, 1:]
        logits = theirs.compute_logits(hidden, model.lm_head)
        torch.testing.assert_close(seen.pop(), logits[0], atol=2e-4, rtol=0)
        chain = logits.argmax(dim=2)
        if isinstance(theirs, DFlash2DraftModel):
            chain = theirs.propose(hidden, torch.tensor([TOKENS[length - 1]]), model.lm_head, 0)[0]
        assert best_path(draft) == chain[0].tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_drafts_are_the_authors_over_steps(tmp_path, deep_target, model, states, variant):
    check_steps(tmp_path, deep_target, save_theirs(tmp_path, *VARIANTS[variant]), model, states)


def convert(folder, theirs, model, head_tokens=None, **options):
    """Rewrites a checkpoint in the speculators format, with the published names of the codebooks."""
    layer = json.loads((folder / "config.json").read_text())
    own = layer.pop("dflash_config")
    for name in ("architectures", "is_causal", "num_target_layers"):
        layer.pop(name, None)
    own["speculators_model_type"] = "dflash2" if "selector_rank" in own else "dflash"
    own["aux_hidden_state_layer_ids"] = [one + 1 for one in theirs.target_layer_ids]
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.replace("codebook.weight", "codebook"): one.clone() for name, one in tensors.items()}
    tensors["embed_tokens.weight"] = model.get_input_embeddings().weight.data
    tensors["lm_head.weight"] = model.lm_head.weight.data
    if head_tokens is not None:
        own["draft_vocab_size"] = len(head_tokens)
        tensors["lm_head.weight"] = model.lm_head.weight[head_tokens]
        tensors["d2t"] = head_tokens - torch.arange(len(head_tokens))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(own | options | {"transformer_layer_config": layer}))


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("a causal window", {}),
        ("a two-way window shorter than the block", {"sliding_window_non_causal": True}),
        ("dflash2, as published", {}),
    ],
)
def test_the_speculators_format_needs_no_weights_of_the_target(
    tmp_path, deep_target, model, states, variant, options
):
    folder, bare = tmp_path / "drafter", tmp_path / "bare"
    theirs = save_theirs(folder, *VARIANTS[variant])
    convert(folder, theirs, model, **options)
    bare.mkdir()
    (bare / "config.json").write_text((deep_target / "config.json").read_text())
    check_steps(folder, bare, theirs, model, states)


def test_a_reduced_head_and_drafting_from_the_anchor(tmp_path, deep_target, model, states):
    theirs, kept = save_theirs(tmp_path, {}, {}), torch.arange(5, 259, 3)
    convert(tmp_path, theirs, model, kept, sample_from_anchor=True)
    ours = load(tmp_path, deep_target)
    (draft,) = ours.propose([ask(TOKENS[:30], fuse(ours.spec, states))], CHAIN)
    logits = model.lm_head(their_block(theirs, model, states, 30))[0, :, kept]
    assert best_path(draft) == kept[logits.argmax(dim=1)].tolist()


def test_the_block_size_may_stand_at_the_top_level(tmp_path, deep_target, model, states):
    theirs = save_theirs(tmp_path, {}, {})
    change_config(tmp_path, dflash_config={"mask_token_id": MASK}, block_size=BLOCK)
    check_steps(tmp_path, deep_target, theirs, model, states)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.8, "seed": 4},
        {"temperature": 1.5, "seed": 9, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
    ],
)
def test_the_selector_scores_each_node_given_its_own_parent(tmp_path, deep_target, model, states, params):
    theirs = save_theirs(tmp_path, {}, SECOND)
    ours, selector = load(tmp_path, deep_target), theirs.candidate_selector
    hint = Draft.chain([11, 12], [0.9, 0.9])
    request = ask(TOKENS[:30], fuse(ours.spec, states), hint=hint, **params)
    nodes = paths(ours.propose([request], TREES)[0])
    hidden = their_block(theirs, model, states, 30)[0, 1:]
    unary, candidates = model.lm_head(hidden).topk(SECOND["selector_top_k"])
    for (*before, token), confidence in nodes.items():
        row, parent = len(before), torch.tensor([TOKENS[29], *before][-1])
        paired = selector.predecessor_codebook(parent) * selector.hidden_projection(hidden[row])
        scores = unary[row] + selector.successor_codebook(candidates[row]) @ paired
        logits = torch.full((259,), -torch.inf).scatter(0, candidates[row], scores)
        expected = dict(choose(logits, SamplingMetadata(0, request.seq_data, before, guesses=6)).guesses)
        assert confidence == pytest.approx(expected.get(token, 0), abs=1e-3)
    assert len({path[:-1] for path in nodes if len(path) == 3}) > 1
    assert any(path[:2] == (11, 12) and len(path) > 2 for path in nodes)
