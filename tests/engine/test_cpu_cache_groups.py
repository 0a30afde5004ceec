"""The `cpu` back end's one pool of blocks, for full and window layers of any shapes."""

import pytest
import torch

from foredraft_engine.step import Segment
from support.logits import BLOCKS, load, logits_in_chunks, segment
from support.rig import random_tokens
from support.tiny_models import FAMILY_SETTINGS, save_model

TOKENS = random_tokens(64)
# Blocks with room to spare: a last part that is not full, and heads that do not divide a cell.
SETTINGS = {
    "one shape": FAMILY_SETTINGS["gemma 3"]
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"],
    },
    "heads of 16 and 64": FAMILY_SETTINGS["gemma 4, shared KV"],
    "heads of 256 and 512": FAMILY_SETTINGS["gemma 4 moe"] | {"head_dim": 256},
}


@pytest.fixture(scope="module", params=SETTINGS)
def folder(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), **SETTINGS[request.param])


@pytest.fixture(params=[False, True], ids=["bfloat16", "int8"])
def runners(request, folder):
    return [load(folder, None, kv_int8=request.param) for _ in range(2)]


def whole_blocks(runner):
    ours = segment(runner, TOKENS, 0, 0, blocks=BLOCKS[:4])
    return [*ours.blocks, *ours.window_blocks]


def test_a_block_keeps_nothing_of_what_it_held_before(runners):
    fresh, used = runners
    cache, every = used.executable, list(range(used.blocks))
    cache.write_blocks(every, torch.full((len(every), cache.block_bytes), 255, dtype=torch.uint8))
    exact, blocks = logits_in_chunks(fresh, TOKENS, 7), whole_blocks(fresh)
    for _ in range(2):
        assert torch.equal(logits_in_chunks(used, TOKENS, 7), exact)
        assert torch.equal(cache.read_blocks(blocks), fresh.executable.read_blocks(blocks))
        # Another sequence takes each block for the other group.
        used.forward([Segment(TOKENS[::-1], blocks[-4:], 0, 0, 0, (), 0, blocks[:-4])])


def test_a_branch_goes_on_from_slots_and_blocks_that_moved(runners):
    plain, moved = runners
    exact = logits_in_chunks(plain, TOKENS, 64)
    moved.forward([segment(moved, TOKENS[:47], 0, 0)])
    tree = segment(moved, [5, TOKENS[47]], 47, 0, [-1, -1])
    moved.forward([tree])
    parts = moved.config.cache.window.parts
    places = [
        BLOCKS[2:4],
        *(tree.window_blocks[part::parts][2 - tree.window_start :] for part in range(parts)),
    ]
    for group, (target, source, *_) in enumerate(places):
        moved.executable.copy_slot(source * 16, target * 16 + 15, window=group > 0)
    every = list(range(moved.blocks))
    plain.executable.write_blocks(every, moved.executable.read_blocks(every))
    assert torch.equal(plain.forward([segment(plain, TOKENS[48:], 48, 16)]), exact[48:])


def test_a_step_without_its_window_is_refused(folder):
    runner = load(folder, None)
    late = segment(runner, [1], 40, 1)
    late.window_start += 1
    with pytest.raises(ValueError, match="a window has no block"):
        runner.forward([late])
