"""Copying blocks while the pool moves on, and deciding whether to fetch."""

import random
from types import SimpleNamespace

import pytest
import torch
from prometheus_client import CollectorRegistry

from foredraft_kv.costs import FetchCost, PrefillCost
from foredraft_kv.fetcher import PrefixFetcher, Source
from foredraft_kv.keys import short_key
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.redis_writer import RedisWriter
from foredraft_router.routing.prefix_index import PrefixIndex
from support.blocks import contents, keys_for, local_blocks
from support.processes import wait_until


def test_a_block_that_is_reused_while_it_is_read_is_not_passed_on():
    local, keys = local_blocks(3), keys_for(3)
    local.copy_in(keys, contents(keys))
    local.pool.refresh(keys)
    read = local.storage.read_blocks

    def evict_and_publish_again(blocks):
        block = local.pool.allocate()
        local.storage.data[block] = 0
        data = read(blocks)
        local.pool.release(block)
        local.copy_in(keys, contents(keys))
        return data

    local.storage.read_blocks = evict_and_publish_again
    assert torch.equal(local.copy_out(keys), contents(keys[:2]))


@pytest.mark.parametrize("lag", [1, 5, 200])
def test_a_router_follows_a_pool_however_seldom_it_asks(lag):
    local, keys, index, generator = local_blocks(8), keys_for(40), PrefixIndex(), random.Random(0)
    late = local.pool.journal.news(0)
    for _ in range(20):
        for key in generator.choices(keys, k=lag):
            local.copy_in([key], contents([key]))
        news = local.pool.journal.news(index.cursor)
        index.take(news)
        index.take(late)
        late = news
        assert [index.count([short_key(key)]) for key in keys] == [local.count([key]) for key in keys]


@pytest.fixture
def fetch(monkeypatch):
    """On a clock that only reads move, so that a stall cannot use up a fetch's deadline."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in ("costs", "fetcher"):
        monkeypatch.setattr(f"foredraft_kv.{module}.time", clock)

    def run(local, keys, *, piece_seconds, block_seconds, pace=None):
        def read(piece):
            clock.now += piece_seconds
            return contents(piece)

        prefill = PrefillCost()
        prefill.record(16, block_seconds)
        fetcher = PrefixFetcher(local, prefill, lambda call: call(), KvMetrics(CollectorRegistry()))
        fetcher.start(keys, [Source("redis", read, None, pace or FetchCost(), 1)]).done.result(60)
        fetcher.close()
        return local.count(keys)

    return run


def test_a_source_is_used_only_while_it_is_quicker_than_recomputing(fetch, monkeypatch):
    keys, pace = keys_for(20), FetchCost()
    assert fetch(local_blocks(32), keys, piece_seconds=0.01, block_seconds=1, pace=pace) == 20
    assert fetch(local_blocks(32), keys, piece_seconds=0.01, block_seconds=0.001, pace=pace) == 0
    # Old measurements lapse, and new ones show the same.
    assert fetch(local_blocks(32), keys, piece_seconds=0.01, block_seconds=0.001) == 3
    monkeypatch.setattr("foredraft_kv.costs._SAMPLE_SECONDS", 0)
    assert fetch(local_blocks(32), keys, piece_seconds=0, block_seconds=0.001, pace=pace) == 20


def test_a_prefix_that_does_not_fit_keeps_its_start_and_holds_no_block(fetch):
    local, keys = local_blocks(8), keys_for(20)
    local.copy_in(keys[:3], contents(keys[:3]))
    held = local.pool.allocate()
    assert fetch(local, keys, piece_seconds=0, block_seconds=1) == 7
    assert torch.equal(local.copy_out(keys), contents(keys[:7]))
    local.pool.release(held)
    assert local.pool.used == 0


def test_redis_gets_a_steps_worth_of_a_large_models_blocks_in_few_reads():
    """Qwen3-8B's blocks, and a prefill step of 2,048 tokens."""
    keys, local, reads = keys_for(128), local_blocks(128), []
    local.copy_in(keys, contents(keys))
    local.storage.block_bytes = 16 * 147456
    tier = SimpleNamespace(
        refresh_ttl=lambda keys: keys, write=lambda keys, data: not reads.append(len(data))
    )
    writer = RedisWriter(tier, local, KvMetrics(CollectorRegistry()), lambda: True)
    writer.offer(keys)
    wait_until(lambda: not writer.backlog)
    writer.close(10)
    assert sum(reads) == 128 and len(reads) <= 10


def test_only_the_blocks_that_are_lacking_are_written():
    keys, local = keys_for(6), local_blocks(6)
    local.copy_in(keys[2:3], contents(keys[2:3]))
    local.copy_in(keys, contents(keys))
    assert torch.equal(local.copy_out(keys), contents(keys))
