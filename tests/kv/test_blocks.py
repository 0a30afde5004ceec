import subprocess
import sys

from foredraft_kv.keys import block_key, cache_scope, root_key
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable

TOKENS = list(range(49))


def cache(pool, tokens, root=b"root"):
    table = BlockTable(pool, root)
    assert table.reserve(len(tokens))
    table.publish(tokens, len(tokens))
    table.shrink(0)


def test_keys_keep_their_fields_apart_and_are_chained():
    assert cache_scope("ab", "c") != cache_scope("a", "bc")
    assert root_key("one", b"scope") != root_key("other", b"scope")
    assert block_key(b"one", TOKENS[:16]) != block_key(b"other", TOKENS[:16])


def test_keys_are_the_same_in_another_process():
    code = "from foredraft_kv.keys import *; print(block_key(cache_scope('a', 'b'), [1, 2]).hex())"
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    assert theirs.strip() == block_key(cache_scope("a", "b"), [1, 2]).hex()


def test_a_prefix_is_shared_under_its_own_root_only():
    pool = BlockPool(8)
    cache(pool, TOKENS)
    assert BlockTable(pool, b"other").match_prefix(TOKENS) == 0
    assert BlockTable(pool, b"root").match_prefix([*TOKENS[:20], 999, *TOKENS[21:]]) == 16
    assert BlockTable(pool, b"root").match_prefix(TOKENS) == 48
    assert pool.used == 3


def test_the_end_of_a_prefix_is_evicted_first_and_held_blocks_never():
    pool = BlockPool(4)
    cache(pool, TOKENS)
    holder = BlockTable(pool, b"other")
    assert holder.reserve(32)
    assert BlockTable(pool, b"root").match_prefix(TOKENS) == 32
    assert not holder.reserve(33)
    assert len(holder.blocks) == 2
