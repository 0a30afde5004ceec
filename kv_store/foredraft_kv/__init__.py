"""KV cache bookkeeping: blocks and prefix keys. Internal."""

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
