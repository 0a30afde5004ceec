"""What drafters and compaction ask of the back end: hidden states, products outside a step, stored keys."""

from unittest import mock

import pytest
import torch

from foredraft_engine.backends.cuda import executable as executables
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.runner import Runner
from foredraft_engine.step import Commit, Segment, slots_of
from support.interpreter import freeze
from support.logits import error
from support.rig import random_tokens
from support.slots import read_slots
from support.tiny_models import save_model

CAPTURED_LAYERS = HiddenStateSpec((0, 1), 128)
# Both are padded, to different buckets.
STEPS = [
    [Segment(random_tokens(15), [2, 0], 0, 0, 1), Segment([9, 8], [1], 0, 0, 0)],
    [Segment([4, 5, 6], [2, 0], 15, 15, 3, [-1, 0, 0])],
]


def run_steps(runner):
    results = []
    for segments in STEPS:
        logits = runner.forward(segments).to("cpu", copy=True)
        results.append((logits, torch.cat(runner.executable.captured_layers(), dim=1).cpu()))
    return [torch.cat(column) for column in zip(*results, strict=True)]


def test_captured_layers_survive_replay_and_padding_and_change_no_logit(device, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=1)
    with mock.patch.object(Device, "capture", freeze):
        replaying = Runner(folder, CudaBackend(device), 3, hidden_states=CAPTURED_LAYERS)
    logits, captured_layers = run_steps(replaying)
    with mock.patch.object(executables, "bucket", lambda rows, outputs: None):
        _, launched = run_steps(Runner(folder, CudaBackend(device), 3, hidden_states=CAPTURED_LAYERS))
    uncaptured = Runner(folder, CudaBackend(device), 3)

    assert (captured_layers.shape, captured_layers.dtype) == ((20, 128), torch.float32)
    assert torch.equal(captured_layers, launched)
    assert (
        error(
            captured_layers,
            run_steps(Runner(folder, ReferenceBackend(), 3, hidden_states=CAPTURED_LAYERS))[1],
        )
        < 0.02
    )
    assert torch.equal(logits, torch.cat([uncaptured.forward(step).to("cpu", copy=True) for step in STEPS]))


def test_hidden_states_follow_their_keys_through_trees_and_blocks(device, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=1)
    sender, receiver = (
        Runner(folder, CudaBackend(device, kv_int8=True), 3, hidden_states=CAPTURED_LAYERS) for _ in range(2)
    )
    _, captured_layers = run_steps(sender)
    sender.commit(Commit([1], [0]))
    receiver.storage.write_blocks([0, 1], sender.storage.read_blocks([2, 0]).cpu())
    assert torch.equal(
        receiver.read_hidden_states(range(17)).cpu(), captured_layers[[*range(15), 17, 19]].bfloat16()
    )
    expected = sender.forward([Segment([7], [2, 0], 17, 17, 1)])
    assert torch.equal(receiver.forward([Segment([7], [0, 1], 17, 17, 1)]), expected)


@pytest.mark.parametrize("settings", [{}, {"exact": False}, {"int8": True}], ids=str)
def test_a_product_outside_a_step(device, settings):
    backend, generator = CudaBackend(device, **settings), torch.Generator().manual_seed(0)
    weight, bias, rows = (torch.randn(shape, generator=generator) for shape in ((20, 1100), (20,), (1100, 3)))
    matrix, placed = backend.matrix(weight, 30 * bias), rows.to(backend.device).T
    product = backend.multiply(placed, matrix)
    assert (product.dtype, product.device) == (torch.float32, backend.device)
    assert error(product.cpu(), rows.T @ weight.T + 30 * bias) < 0.01
    assert backend.multiply(placed[:0], matrix).shape == (0, 20)
    with pytest.raises(ValueError, match="takes rows of 1100"):
        backend.multiply(placed[:, :64], matrix)


@pytest.mark.parametrize("kv_int8", [False, True])
def test_keys_are_read_as_stored_and_each_head_keeps_its_own_slots(device, target, kv_int8):
    runner, source, into = Runner(target, CudaBackend(device, kv_int8=kv_int8), 4), [3, 0, 2], [1, 0]
    cache = runner.executable
    for layer in cache.layers.values():
        layer.stored.copy_(torch.randint(-127, 128, layer.stored.shape))
        if kv_int8:
            layer.scales.uniform_()
    cache.copy_slot(slots_of(source, 39, 40)[0], slots_of(source, 0, 1)[0])
    keys = cache.read_keys(1, source, 40).cpu()
    before = read_slots(cache, source, 40)
    assert keys.dtype == torch.float32
    assert torch.equal(keys.bfloat16(), before[:, 1, :, 0].transpose(0, 1))

    kept = torch.tensor([[0, *range(2, 21)], [*range(1, 40, 2)]])
    cache.gather_slots(1, source, kept.to(device), into)
    after = read_slots(cache, into, 20)
    assert torch.equal(after[:, 1], before[kept.T, 1, torch.arange(2)])
    assert torch.equal(after[16:, 0], before[16:20, 0])
    assert torch.equal(cache.read_keys(1, source, 16).cpu(), keys[:, :16])
    with pytest.raises(ValueError, match="1 blocks do not hold 20"):
        cache.gather_slots(1, source, kept.to(device), [1])
    with pytest.raises(ValueError, match="block 4 is outside"):
        cache.read_keys(0, [4], 1)
