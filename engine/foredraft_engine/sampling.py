"""A sampler's inputs and outputs. `backends.reference.sampler` states the mathematics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft_common.sampling_params import SamplingParams

# Part of the fingerprint: raise it when the noise changes.
NOISE_VERSION = 1


@dataclass(slots=True)
class SequenceData:
    """A sequence's committed tokens, prompt first, and its sampling parameters. Tokens only grow."""

    tokens: list[int]
    prompt_length: int
    params: SamplingParams
    cache_scope: bytes

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length


@dataclass(slots=True)
class SamplingMetadata:
    """Asks for the token that follows a sequence and then the uncommitted tokens in `path`.

    Attributes:
        row: The row of logits to use.
        logprobs: If set, how many alternatives to report beside the sampled token's log probability.
        guesses: How many top candidates to report, for use as draft tokens.
        allowed: A bit for each token that may be chosen, the lowest first, in whole 32-bit words. Empty
            allows all.
    """

    row: int
    seq_data: SequenceData
    path: Sequence[int] = ()
    logprobs: int | None = None
    guesses: int = 0
    allowed: bytes = b""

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
