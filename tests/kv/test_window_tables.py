"""Block tables, hits and fetches with a window group, without a model."""

import random
from unittest import mock

import pytest
import torch
from prometheus_client import CollectorRegistry

from foredraft_kv import cache_groups
from foredraft_kv.cache_groups import FULL, WindowGroup, blocks_needed, longest_hit
from foredraft_kv.costs import FetchCost, PrefillCost
from foredraft_kv.fetcher import PrefixFetcher, Source
from foredraft_kv.keys import chain_keys, root_key
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable
from foredraft_router.routing.prefix_index import Prefix, PrefixIndex
from support.blocks import Storage, contents

WINDOW = WindowGroup(span=2, parts=3)
ROOT = root_key("model", b"")
DOCUMENT = list(range(1000))
each_layout = pytest.mark.parametrize("groups", [(WINDOW,), (FULL, WINDOW)], ids=["windows alone", "both"])


def compute(pool, tokens, prompt_length=None, root=ROOT):
    """Goes through a sequence as a verifier would, and returns the tokens that were cached."""
    prompt_length = prompt_length or len(tokens)
    table = BlockTable(pool, root, prompt_length)
    cached = table.match_prefix(tokens[:prompt_length])
    for computed in range(cached + 1, len(tokens) + 1):
        assert table.reserve(max(computed, prompt_length), computed)
        assert pool.used <= blocks_needed(pool.groups, len(tokens))
        table.publish(tokens, computed)
    table.offload(ended=True)
    table.shrink(0)
    assert pool.used == 0
    return cached


def crowded_pool(groups):
    """Like a pod's that has run for a while, it has no block that is free."""
    pool = BlockPool(400, groups)
    for block in [pool.allocate() for _ in range(pool.size)]:
        pool.publish(block, b"old %d" % block)
        pool.release(block)
    return pool


@each_layout
def test_a_hit_is_the_longest_prefix_that_every_group_can_serve(groups):
    generator = random.Random(0)
    for _ in range(300):
        there = {(group, place) for group in groups for place in range(12) if generator.random() < 0.85}
        served = [n for n in range(13) if all((one, at) in there for one in groups for at in one.needed(n))]
        assert longest_hit(groups, 12, lambda *block, there=there: block in there) == max(served)


def test_a_search_without_a_hit_looks_at_one_place_in_each_window():
    asked = []
    assert WindowGroup(span=64, parts=13).longest_hit(6400, asked.append) == 0
    assert len(asked) == 100


def test_a_router_hashes_one_part_of_each_place():
    with mock.patch.object(cache_groups, "part_key", wraps=cache_groups.part_key) as hashed:
        assert len(Prefix(DOCUMENT, b"").keys("model", WINDOW)) == hashed.call_count


@each_layout
def test_the_least_pool_is_enough_for_any_sequence(groups):
    compute(BlockPool(blocks_needed(groups, 1000), groups), DOCUMENT, 500)


@each_layout
def test_passed_windows_stay_cached_but_go_before_anything_else(groups):
    roomy, crowded = BlockPool(400, groups), crowded_pool(groups)
    for pool in (roomy, crowded):
        compute(pool, DOCUMENT)
    assert compute(roomy, DOCUMENT[:330]) == 320
    # Only what is worth keeping has pushed older blocks out.
    evicted = sum(not crowded.find(b"old %d" % block) for block in range(crowded.size))
    assert evicted <= 63 * (FULL in groups) + 3 * 19
    assert compute(crowded, DOCUMENT[:330]) == 0


@each_layout
def test_another_question_and_the_next_turn_hit_in_a_crowded_pool(groups):
    pool, turn = crowded_pool(groups), DOCUMENT + [1] * 200 + [2] * 500
    compute(pool, turn, prompt_length=1200)
    compute(pool, DOCUMENT[:500], root=b"another tenant")
    assert compute(pool, DOCUMENT + [3] * 30) == 992
    assert compute(pool, turn + [4] * 30) == 1696


def test_a_shared_start_hits_once_two_prompts_have_parted_there():
    pool = crowded_pool((FULL, WINDOW))
    assert [compute(pool, DOCUMENT[:100] + [ending] * 500) for ending in range(3)] == [0, 0, 96]


@each_layout
def test_redis_is_offered_only_the_windows_that_are_likely_to_hit(groups):
    pool, offered = BlockPool(400, groups), []
    pool.on_offload = offered.extend
    compute(pool, DOCUMENT, prompt_length=480)
    chain = chain_keys(ROOT, DOCUMENT[:992])
    windows = [key for place in (*range(12, 30), 60, 61) for key in WINDOW.keys(chain[place])]
    assert offered == (chain if FULL in groups else []) + windows


@each_layout
def test_a_tail_is_copied_whole_in_a_pool_with_nothing_to_spare(groups):
    pool, tokens = BlockPool(blocks_needed(groups, 40), groups), DOCUMENT[:41]
    giver, taker = BlockTable(pool, ROOT), BlockTable(pool, ROOT)
    giver.reserve(40)
    data = {block: block for block in range(pool.size)}
    tail = [*giver.blocks[2:], *giver.window.blocks_at(2)]
    giver.publish(tokens, 40)
    giver.cache_partial_block(tokens, 40)
    giver.shrink(0)
    assert taker.match_prefix(tokens) == 32
    assert taker.match_partial_block(tokens, 40, lambda source, target: data.update({target: data[source]}))
    assert [data[block] for block in (*taker.blocks[2:], *taker.window.blocks_at(2))] == tail


@each_layout
def test_a_router_sees_the_hit_that_the_pod_would(groups):
    pool, index = crowded_pool(groups), PrefixIndex()
    compute(pool, DOCUMENT)
    index.take(pool.journal.news(0))
    hits = [index.longest_hit(Prefix(DOCUMENT[:end], b""), "model", groups) for end in (1000, 900, 330)]
    assert hits == [62, 56, 0]


def fetch(source_pool, blocks, keys):
    """Returns the receiver's blocks, and the keys that were moved."""
    local, moved, prefill = (
        LocalBlocks(BlockPool(blocks, source_pool.groups), Storage(blocks, 32)),
        [],
        PrefillCost(),
    )

    def read(piece):
        assert all(map(source_pool.find, piece))
        moved.extend(piece)
        return contents(piece)

    source = Source("peer", read, lambda keys: list(map(source_pool.find, keys)), FetchCost(), 32 * 7)
    fetcher = PrefixFetcher(local, prefill, lambda call: call(), KvMetrics(CollectorRegistry()))
    fetcher.start(keys, [source]).done.result(60)
    fetcher.close()
    assert local.pool.used == 0
    return local, moved


@each_layout
def test_a_fetch_moves_just_what_the_longest_hit_needs(groups):
    source, prompt = crowded_pool(groups), DOCUMENT[:900] + [1] * 124
    compute(source, DOCUMENT)
    chain = chain_keys(ROOT, prompt)
    needed = (chain[:56] if FULL in groups else []) + WINDOW.keys(chain[54]) + WINDOW.keys(chain[55])
    local, moved = fetch(source, len(needed), chain)
    assert moved == needed
    assert torch.equal(local.copy_out(needed), contents(needed))
    assert BlockTable(local.pool, ROOT).match_prefix(prompt) == 896
    # Neither part of a window, nor full blocks without one, would save anything.
    assert fetch(source, len(needed) - 1, chain)[1] == fetch(source, 400, chain[:20])[1] == []
