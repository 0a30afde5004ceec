import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.rig import random_tokens


def test_batched_copies_equal_copies_made_one_by_one(device, target):
    cache, generator = Runner(target, CudaBackend(device), 2).executable, random.Random(0)
    expected = cache.layers.normal_().to("cpu", copy=True)
    for _ in range(25):
        source, destination = generator.randrange(10, 20), generator.randrange(10, 20)
        cache.copy_slot(source, destination)
        expected[:, destination] = expected[:, source]
    assert torch.equal(cache.read_slot(destination), expected[:, destination])
    assert torch.equal(cache.layers.cpu(), expected)


def test_reads_and_writes_of_blocks_come_after_the_copies_asked_for(device, target):
    cache = Runner(target, CudaBackend(device), 3).executable
    before = cache.layers.normal_().to("cpu", copy=True)
    cache.copy_slot(40, 1)
    data = cache.read_blocks([0])
    cache.copy_slot(16, 33)
    cache.write_blocks([1], data)
    assert torch.equal(cache.read_slot(17), before[:, 40])
    assert torch.equal(cache.read_slot(33), before[:, 16])


def test_blocks_read_beside_running_steps_continue_exactly_elsewhere(device, target):
    sender, receiver = (Runner(target, CudaBackend(device), 6) for _ in range(2))
    sender.forward([Segment(random_tokens(16), [4], 0, 0, 0)])
    with ThreadPoolExecutor(1) as threads:
        reads = [threads.submit(sender.storage.read_blocks, [4]) for _ in range(20)]
        expected = sender.forward([Segment([7], [4, 1], 16, 16, 1)])
        data, *others = (read.result(60) for read in reads)
    assert data.shape == (1, sender.storage.block_bytes)
    assert data.device == sender.storage.device
    assert all(torch.equal(data, other) for other in others)
    receiver.storage.write_blocks([2], data.cpu())
    assert torch.equal(receiver.forward([Segment([7], [2, 5], 16, 16, 1)]), expected)


def test_blocks_and_slots_outside_the_cache_are_refused(device, target):
    cache = Runner(target, CudaBackend(device), 2).executable
    assert cache.read_blocks([]).shape == (0, cache.block_bytes)
    with pytest.raises(ValueError, match="block 2 is outside"):
        cache.read_blocks([0, 2])
    with pytest.raises(ValueError, match="slot -1 is outside"):
        cache.copy_slot(0, -1)
    with pytest.raises(ValueError, match="2 blocks are uint8 of shape"):
        cache.write_blocks([0, 1], cache.read_blocks([0]))
