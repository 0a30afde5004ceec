"""The one order of tokens: by score, and the lower id wins a tie. An int64 key holds both."""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(-(2**63))
# Scores are kept finite, so that differences of them are never NaN.
LOWEST_SCORE = tl.constexpr(-1e30)
LAST_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit
def bounded(scores: tl.tensor) -> tl.tensor:
    """A NaN counts as the lowest score."""
    return tl.where(scores > LOWEST_SCORE, tl.minimum(scores, -LOWEST_SCORE), LOWEST_SCORE)


@triton.jit
def to_key(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    # The two zeros are a tie. With a negative float's magnitude flipped, the bits sort as integers.
    bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) | (token ^ 0x7FFFFFFF)


@triton.jit
def score_of(key: tl.tensor) -> tl.tensor:
    bits = (key >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def token_of(key: tl.tensor) -> tl.tensor:
    return (key & 0x7FFFFFFF).to(tl.int32) ^ 0x7FFFFFFF
