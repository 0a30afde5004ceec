"""What drafters and eviction ask of the `cpu` back end beside whole steps."""

import random

import pytest
import torch

from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.step import Segment
from support.logits import error
from support.slots import read_slot
from support.tiny_models import save_model

PAGES = [4, 1, 3]


def attention_layer(backend, folder, blocks=8, **shape):
    """Two layers that attend to rows of a random table. The first one's input and output are captured."""
    config = ModelConfig.read(save_model(folder, **shape)).with_full_cache()
    torch.manual_seed(0)
    spec = config.attention[0]
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    table = backend.matrix(torch.randn(config.vocab_size, width).bfloat16())

    def forward(ops):
        qkv = ops.embed(table)
        ops.capture_layer(qkv)
        ops.capture_layer(ops.attention(qkv, 0))
        return ops.select_outputs(ops.attention(ops.embed(table), 1))

    executable = backend.compile(forward, config, blocks)
    executable.run([Segment(list(range(40)), PAGES, 0, 0, 1)])
    return executable


@pytest.mark.parametrize("path", kernel_paths())
def test_an_eager_product_has_no_padding(path):
    torch.manual_seed(0)
    backend, weight, bias = CpuBackend(path, 2), torch.randn(75, 54).bfloat16(), torch.randn(75)
    matrix, rows = backend.matrix(weight, bias), torch.randn(17, 60)[:, 3:57]
    product = backend.multiply(rows, matrix)
    assert error(product, rows @ weight.float().T + bias) < 0.005
    assert torch.equal(backend.multiply(rows[4:5], matrix), product[4:5])
    assert backend.multiply(rows[:0], matrix).shape == (0, 75)
    with pytest.raises(ValueError, match="widths differ"):
        backend.multiply(rows[:, 1:], matrix)


def test_captured_layers_and_keys_match_the_reference(tmp_path):
    ours, theirs = (attention_layer(backend, tmp_path) for backend in (CpuBackend(), ReferenceBackend()))
    assert torch.equal(ours.captured_layers()[0], theirs.captured_layers()[0])
    # One rounding to bfloat16, which keys, values and on some paths queries and weights undergo.
    assert error(ours.captured_layers()[1], theirs.captured_layers()[1]) < 2**-9
    assert error(ours.read_keys(1, PAGES, 37), theirs.read_keys(1, PAGES, 37)) < 0.001


@pytest.mark.parametrize("head_dim", [18, 64, 80])
@pytest.mark.parametrize("path", kernel_paths())
def test_an_8_bit_cache_stays_close_and_gives_keys_in_the_models_basis(tmp_path, path, head_dim):
    backends = CpuBackend(path, kv_int8=True), ReferenceBackend()
    ours, theirs = (attention_layer(backend, tmp_path, head_dim=head_dim) for backend in backends)
    assert error(ours.captured_layers()[1], theirs.captured_layers()[1]) < 0.015
    assert error(ours.read_keys(1, PAGES, 37), theirs.read_keys(1, PAGES, 37)) < 0.01
    assert error(read_slot(ours, 21).float(), read_slot(theirs, 21).float()) < 0.01
    assert ours.block_bytes * (1.8 if head_dim == 64 else 1) < theirs.block_bytes


@pytest.mark.parametrize("shape", [{}, {"family": "mistral", "sliding_window": 19}])
@pytest.mark.parametrize("path", kernel_paths())
def test_a_trees_path_equals_a_chain_over_8_bit_pages_and_slots_that_moved(tmp_path, path, shape):
    model = attention_layer(CpuBackend(path, kv_int8=True), tmp_path, **shape)
    tree = model.run([Segment([7, 8, 9], PAGES, 40, 40, 1, [-1, -1, 1])]).clone()
    model.write_blocks([7, 0, 5], model.read_blocks(PAGES))
    model.copy_slot(5 * 16 + 9, 5 * 16 + 8)
    assert torch.equal(model.run([Segment([9], [7, 0, 5], 41, 41, 1)]), tree)


@pytest.mark.parametrize("window", [None, 1, 2, 5, 18])
@pytest.mark.parametrize("path", kernel_paths())
def test_a_trees_rows_equal_single_steps_whatever_the_unread_slots_hold(tmp_path, path, window):
    model = attention_layer(CpuBackend(path), tmp_path, 70, family="mistral", sliding_window=window)
    parents = [-1, -1, 0, 1, 3, 2, 4, 6, 5]
    tree_pages, plain_pages = [69, 31, 32], [64, 0, 63]
    for start in (0, 1, 15, 32):
        not_numbers = torch.full((70, model.block_bytes), 255, dtype=torch.uint8)
        model.write_blocks(range(70), not_numbers)
        for pages in (tree_pages, plain_pages):
            model.run([Segment(list(range(start + 1)), pages, 0, 0, 1)])
        tokens = [50 + node for node in range(len(parents))]
        tree = model.run([Segment(tokens, tree_pages, start, start, len(tokens), parents)]).clone()
        for branch in ([0, 2, 5, 8], [1, 3, 4, 6, 7]):
            for at, node in enumerate(branch, start):
                assert torch.equal(
                    model.run([Segment([tokens[node]], plain_pages, at, at, 1)])[0], tree[node]
                )


@pytest.mark.parametrize(("head_dim", "window"), [(64, None), (64, 3), (64, 37), (128, None), (512, 50)])
@pytest.mark.parametrize("path", kernel_paths())
def test_a_tree_over_several_pages_matches_the_reference_and_equals_single_steps(
    tmp_path, path, head_dim, window
):
    shape = {"family": "mistral", "sliding_window": window, "head_dim": head_dim}
    ours, theirs = (
        attention_layer(one, tmp_path, **shape) for one in (CpuBackend(path, 2), ReferenceBackend())
    )
    ours.write_blocks(range(8), torch.full((8, ours.block_bytes), 255, dtype=torch.uint8))
    pages, start, choose = [6, 2, 7, 0, 5, 1, 3], 45, random.Random(0).choice
    parents = [choose(range(max(-1, node - 3), node)) for node in range(60)]
    tokens = list(range(100, 160))
    for model in (ours, theirs):
        model.run([Segment(list(range(start)), pages, 0, 0, 1)])
    tree = Segment(tokens, pages, start, start, len(tokens), parents)
    rows = ours.run([tree]).clone()
    assert error(rows, theirs.run([tree])) < 2**-8

    branch = [59]
    while parents[branch[0]] >= 0:
        branch.insert(0, parents[branch[0]])
    assert len(branch) > 20
    for at, node in enumerate(branch, start):
        assert torch.equal(ours.run([Segment([tokens[node]], pages, at, at, 1)])[0], rows[node])


def test_every_page_of_a_large_cache_keeps_its_own_bytes(tmp_path):
    model = attention_layer(CpuBackend(), tmp_path, 70)
    data = torch.randint(256, (70, model.block_bytes), dtype=torch.uint8)
    model.write_blocks(range(70), data)
    assert torch.equal(model.read_blocks(range(70)), data)


def test_each_setting_has_its_own_identity():
    identities = [
        CpuBackend(int8=int8, kv_int8=kv).identity for int8 in (False, True) for kv in (False, True)
    ]
    assert len(set(identities)) == 4


@pytest.mark.parametrize("kv_int8", [False, True])
@pytest.mark.parametrize("target", [PAGES, [0, 1]])
def test_each_head_gathers_its_own_slots_of_one_layer(tmp_path, target, kv_int8):
    model = attention_layer(CpuBackend(kv_int8=kv_int8), tmp_path)

    def slots(pages, count):
        return torch.stack([read_slot(model, pages[at // 16] * 16 + at % 16) for at in range(count)])

    before, replaced = slots(PAGES, 40), slots(target, 25)
    kept = torch.stack([torch.randperm(40)[:25].sort().values for _ in range(before.shape[2])])
    model.gather_slots(1, PAGES, kept, target)
    after = slots(target, 25)
    assert torch.equal(after[:, 0], replaced[:, 0])
    assert torch.equal(after[:, 1], before[kept.T, 1, torch.arange(len(kept))])
    with pytest.raises(IndexError, match="no block"):
        model.gather_slots(1, PAGES, kept + 48, target)
