"""The arguments of the sampling kernels, packed as one int32 array: records, then lists."""

import math
import struct
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import triton.language as tl

ROW = tl.constexpr(0)
INDEX = tl.constexpr(1)
# Two words.
SEED = tl.constexpr(2)
GUESSES = tl.constexpr(4)
# -1 if not even the sampled token's own is wanted.
LOGPROBS = tl.constexpr(5)
FILTERED = tl.constexpr(6)
TOP_K = tl.constexpr(7)
HISTORY_AT = tl.constexpr(8)
HISTORY_LENGTH = tl.constexpr(9)
PROMPT_LENGTH = tl.constexpr(10)
PATH_AT = tl.constexpr(11)
PATH_LENGTH = tl.constexpr(12)
# Tokens, then as many float32 biases.
BIAS_AT = tl.constexpr(13)
BIAS_LENGTH = tl.constexpr(14)
# A bit for each token that may be chosen, or 0 if all may.
ALLOWED_AT = tl.constexpr(15)
# The rest are float32.
TEMPERATURE = tl.constexpr(16)
TOP_P = tl.constexpr(17)
# How far below the best logit min-p cuts.
MIN_P_GAP = tl.constexpr(18)
REPETITION = tl.constexpr(19)
PRESENCE = tl.constexpr(20)
FREQUENCY = tl.constexpr(21)
RECORD = tl.constexpr(22)

_FORMAT = struct.Struct("=iIQ12i6f")
# Its inverse still fits a float32.
_MIN_TEMPERATURE = 1e-30


@dataclass(slots=True)
class SamplerArgs:
    """A `SamplingMetadata` in plain values. `history` and `path` are empty unless there are penalties."""

    row: int
    index: int = 0
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    history: Sequence[int] = ()
    prompt_length: int = 0
    path: Sequence[int] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    guesses: int = 0
    allowed: bytes = field(default=b"", repr=False)

    @property
    def filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def edited(self) -> bool:
        return bool(self.history or self.path or self.bias)


def pack(all_args: Sequence[SamplerArgs], vocab_size: int) -> torch.Tensor:
    words = array("i", bytes(len(all_args) * _FORMAT.size))
    # The rows of one request's draft share their history, which can be long.
    history_at: dict[int, int] = {}

    def append(values: Sequence[int]) -> int:
        words.fromlist(list(values))
        return len(words) - len(values)

    for sample_index, args in enumerate(all_args):
        if id(args.history) not in history_at:
            history_at[id(args.history)] = append(args.history)
        path_at, bias_at = append(args.path), append(list(args.bias))
        words.frombytes(array("f", args.bias.values()).tobytes())
        allowed_at = len(words) if args.allowed else 0
        words.frombytes(args.allowed and args.allowed.ljust(-(-vocab_size // 32) * 4, b"\0"))
        temperature = args.temperature and max(args.temperature, _MIN_TEMPERATURE)
        _FORMAT.pack_into(
            *(words, sample_index * _FORMAT.size, args.row, args.index, args.seed, args.guesses),
            *(-1 if args.logprobs is None else args.logprobs, args.filtered),
            args.top_k if args.top_k < vocab_size else 0,
            *(history_at[id(args.history)], len(args.history), args.prompt_length, path_at, len(args.path)),
            *(bias_at, len(args.bias), allowed_at, temperature, args.top_p),
            -temperature * math.log(args.min_p) if args.min_p > 0 else math.inf,
            *(args.repetition_penalty, args.presence_penalty, args.frequency_penalty),
        )
    return torch.frombuffer(words, dtype=torch.int32)
