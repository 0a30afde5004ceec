"""A model's shards on threads of this process, joined by real Gloo, so that sharding needs no Ray."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.distributed import HashStore

from foredraft_verifier.ranks.collectives import Collectives
from foredraft_verifier.ranks.groups import join_group
from support.logits import load


def on_each(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def join_ranks(size):
    store, device = HashStore(), torch.device("cpu")
    return on_each(
        lambda rank: Collectives(join_group(store, "", rank, size, "127.0.0.1", device)), range(size)
    )


class Shards:
    def __init__(self, folder, path, size):
        self.runners = [load(folder, path, ranks=ranks) for ranks in join_ranks(size)]
        self.config = self.runners[0].config

    def forward(self, segments):
        first, *others = on_each(lambda runner: runner.forward(segments), self.runners)
        assert all(torch.equal(first, other) for other in others)
        return first
