"""What moving KV blocks may take of a GPU's memory. The KV cache is sized to leave that free."""

# Blocks are sent to peers and to Redis in chunks (pieces) of about this size.
PIECE_BYTES = 32 << 20
# Pieces that have arrived and wait for the end of a step.
STAGED_PIECES = 8
# Pieces being sent at once.
SENDING_PIECES = 4
# In both directions together. Further peers use Gloo.
MAX_NCCL_LINKS = 8
# NCCL's buffers grow with the multiprocessors that a link may use. Left free, it takes 0.5 GB over NVLink.
NCCL_LINK_CTAS = 4
NCCL_LINK_BYTES = 96 << 20
# NCCL's kernels, loaded for the first group.
NCCL_LIBRARY_BYTES = 512 << 20

# Reading a piece and writing one each take a second copy for a moment. One more is read for Redis.
_STAGING_BYTES = (STAGED_PIECES + 1 + 2 * (SENDING_PIECES + 1)) * PIECE_BYTES
RESERVED_BYTES = _STAGING_BYTES + NCCL_LIBRARY_BYTES + MAX_NCCL_LINKS * NCCL_LINK_BYTES
