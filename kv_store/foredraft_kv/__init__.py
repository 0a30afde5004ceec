"""The KV cache: blocks, prefix keys, and the ways to get blocks from elsewhere. Internal."""

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
