"""A sampler's inputs and outputs. `backends.reference.sampler` states the mathematics."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine import _batch

# Part of the fingerprint: raise it when the noise changes.
NOISE_VERSION = 1

# `SamplingRecord` in native/formats.h. Each `_at` counts words from the record's own start.
RECORD = np.dtype(
    [
        ("row", np.int32),
        ("index", np.uint32),
        ("seed", np.uint64),
        # `logprobs` is -1 if not even the sampled token's own is wanted.
        *((name, np.int32) for name in ("guesses", "logprobs", "filtered", "top_k")),
        # Both lists are empty unless there are penalties.
        *((name, np.int32) for name in ("history_at", "history_length", "prompt_length")),
        *((name, np.int32) for name in ("path_at", "path_length")),
        # Tokens, then as many float32 biases.
        *((name, np.int32) for name in ("bias_at", "bias_length")),
        *((name, np.int32) for name in ("allowed_at", "allowed_length")),
        # The gap is how far below the best logit min-p cuts.
        *((name, np.float32) for name in ("gpu_temperature", "gpu_top_p", "gpu_min_p_gap")),
        *((f"{name}_penalty", np.float32) for name in ("repetition", "presence", "frequency")),
        *((name, np.float64) for name in ("temperature", "top_p", "min_p")),
    ],
    align=True,
)
RECORD_WORDS = RECORD.itemsize // 4


@dataclass
class SequenceData:
    """A sequence's committed tokens, prompt first, and its sampling parameters. Only the tokens change: they
    grow, in place."""

    tokens: list[int]
    prompt_length: int
    params: SamplingParams
    cache_scope: bytes

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @cached_property
    def native(self) -> _batch.Sequence:
        return _batch.Sequence(self)


@dataclass(slots=True)
class SamplingMetadata:
    """Asks for the token that follows a sequence and then the uncommitted tokens in `path`.

    Attributes:
        row: The row of logits to use.
        logprobs: If set, how many alternatives to report beside the sampled token's log probability.
        guesses: How many top candidates to report, for use as draft tokens.
        allowed: A bit for each token that may be chosen, the lowest first. Empty allows all.
    """

    row: int
    seq_data: SequenceData
    path: Sequence[int] = ()
    logprobs: int | None = None
    guesses: int = 0
    allowed: bytes = field(default=b"", repr=False)

    @property
    def index(self) -> int:
        """The token's index in the output, which selects its noise."""
        return self.seq_data.output_length + len(self.path)

    @property
    def history(self) -> list[int]:
        """The tokens that penalties count."""
        return [*self.seq_data.tokens, *self.path] if self.seq_data.params.has_penalties else []

    @property
    def bias(self) -> list[tuple[int, float]]:
        params = self.seq_data.params
        banned = params.end_token_ids if self.index < params.min_tokens else ()
        return [*params.logit_bias.items(), *((token, -math.inf) for token in banned)]


class SamplingBatch:
    """A step's `SamplingMetadata` in one array: a `RECORD` for each, then the lists that those point to."""

    def __init__(self, words: NDArray[np.int32], count: int) -> None:
        self.words = words
        self.records = words[: count * RECORD_WORDS].view(RECORD)

    @staticmethod
    def of(inputs: Iterable[SamplingMetadata]) -> "SamplingBatch":
        if isinstance(inputs, SamplingBatch):
            return inputs
        rows = [
            (one.seq_data.native, one.path, one.row, _or_minus_one(one.logprobs), one.guesses, one.allowed)
            for one in inputs
        ]
        return SamplingBatch(_batch.pack_sampling(rows), len(rows))

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[SamplingMetadata]:
        """What it yields samples the same. Tokens that no penalty counts come back as zeros."""
        for at, record in enumerate(self.records):
            yield _unpack(record, self.words[at * RECORD_WORDS :])

    def result_shape(self) -> tuple[int, int]:
        """The `guesses` and the width of the `SamplerOutputs` that can hold the results."""
        guesses = max(self.records["guesses"].tolist(), default=0)
        return guesses, 2 * (1 + guesses + max([0, *self.records["logprobs"].tolist()]))


def _or_minus_one(count: int | None) -> int:
    return -1 if count is None else count


def _unpack(record: Any, words: NDArray[np.int32]) -> SamplingMetadata:
    def listed(name: str, parts: int = 1) -> NDArray[np.int32]:
        return words[record[f"{name}_at"] :][: parts * record[f"{name}_length"]]

    biased, biases = listed("bias", 2).reshape(2, -1)
    bias = dict(zip(biased.tolist(), biases.view(np.float32).tolist(), strict=True))
    # By way of their shortest decimals, or rounding could put one outside its range.
    penalties: dict[str, Any] = {
        name: float(str(record[name])) for name in RECORD.names or () if name.endswith("_penalty")
    }
    params = SamplingParams(
        **{name: record[name].item() for name in ("temperature", "top_k", "top_p", "min_p", "seed")},
        **penalties,
        logit_bias={token: value for token, value in bias.items() if value > -math.inf},
        min_tokens=int(record["index"]) + 1,
        end_token_ids=frozenset(token for token, value in bias.items() if value == -math.inf),
    )
    prompt_length, logprobs = int(record["prompt_length"]), int(record["logprobs"])
    tokens = [*listed("history").tolist(), *listed("path").tolist()]
    return SamplingMetadata(
        int(record["row"]),
        SequenceData(tokens or [0] * (prompt_length + int(record["index"])), prompt_length, params, b""),
        logprobs=None if logprobs < 0 else logprobs,
        guesses=int(record["guesses"]),
        allowed=listed("allowed").tobytes(),
    )


@dataclass(slots=True)
class SamplerOutput:
    """A sampled token.

    Attributes:
        logprob: Under the unprocessed logits. Only meaningful if asked for.
        top_logprobs: The likeliest tokens under those logits, best first.
        guesses: The top candidates under the same noise, with a rough probability for each, best first.
    """

    token: int
    logprob: float
    top_logprobs: Sequence[tuple[int, float]]
    guesses: Sequence[tuple[int, float]]


class SamplerOutputs:
    """A step's `SamplerOutput`s in one float32 table.

    A row holds pairs of a token and a value: the sample, then room for `guesses`, then the alternatives. The
    value of an unused pair is NaN.
    """

    def __init__(self, table: NDArray[np.float32], guesses: int = 0) -> None:
        self.table = table
        self.guesses = guesses

    @staticmethod
    def of(outputs: Sequence[SamplerOutput], guesses: int, width: int) -> "SamplerOutputs":
        table = np.full((len(outputs), width // 2, 2), np.nan, np.float32)
        for row, one in zip(table, outputs, strict=True):
            row[: 1 + len(one.guesses)] = [(one.token, one.logprob), *one.guesses]
            row[1 + guesses :][: len(one.top_logprobs)] = np.reshape(one.top_logprobs, (-1, 2))
        return SamplerOutputs(table.reshape(len(outputs), width), guesses)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, row: int) -> SamplerOutput:
        (token, logprob), *pairs = self.table[row].reshape(-1, 2).tolist()
        guesses = [(int(one), prob) for one, prob in pairs[: self.guesses] if prob > 0]
        top = [(int(one), value) for one, value in pairs[self.guesses :] if not math.isnan(value)]
        return SamplerOutput(int(token), logprob, top, guesses)

    def __iter__(self) -> Iterator[SamplerOutput]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Iterable) and list(self) == list(other)
