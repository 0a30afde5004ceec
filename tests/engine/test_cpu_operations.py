"""What drafters and eviction ask of the `cpu` back end beside whole steps."""

import pytest
import torch

from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.step import Segment
from support.logits import error
from support.tiny_models import save_model

PAGES = [4, 1, 3]


def attention_layer(backend, folder, **shape):
    """Two layers that attend to rows of a random table. The first one's input and output are tapped."""
    config = ModelConfig.read(save_model(folder, **shape))
    torch.manual_seed(0)
    width = (config.heads + 2 * config.kv_heads) * config.head_dim
    table = backend.matrix(torch.randn(config.vocab_size, width).bfloat16())

    def forward(ops):
        qkv = ops.embed(table)
        ops.tap(qkv)
        ops.tap(ops.attention(qkv, 0))
        return ops.select_outputs(ops.attention(ops.embed(table), 1))

    executable = backend.compile(forward, config, 8)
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


def test_taps_and_keys_match_the_reference(tmp_path):
    ours, theirs = (attention_layer(backend, tmp_path) for backend in (CpuBackend(), ReferenceBackend()))
    assert torch.equal(ours.taps()[0], theirs.taps()[0])
    assert error(ours.taps()[1], theirs.taps()[1]) < 0.001
    assert error(ours.read_keys(1, PAGES, 37), theirs.read_keys(1, PAGES, 37)) < 0.001


@pytest.mark.parametrize("target", [PAGES, [0, 1]])
def test_each_head_gathers_its_own_slots_of_one_layer(tmp_path, target):
    model = attention_layer(CpuBackend(), tmp_path)

    def slots(pages, count):
        return torch.stack([model.read_slot(pages[at // 16] * 16 + at % 16) for at in range(count)])

    before, replaced = slots(PAGES, 40), slots(target, 25)
    kept = torch.stack([torch.randperm(40)[:25].sort().values for _ in range(before.shape[2])])
    model.gather_slots(1, PAGES, kept, target)
    after = slots(target, 25)
    assert torch.equal(after[:, 0], replaced[:, 0])
    assert torch.equal(after[:, 1], before[kept.T, 1, torch.arange(len(kept))])
    with pytest.raises(IndexError, match="no block"):
        model.gather_slots(1, PAGES, kept + 48, target)
