"""The settings that decide each token, shared by router, verifier and drafter."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from foredraft.errors import ContextLengthError, InvalidRequestError

MAX_LOGPROBS = 20

_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "seed": (0, 2**64 - 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "min_tokens": (0, 2**31 - 1),
}


def check_range(name: str, value: float, low: float, high: float) -> None:
    # Written so that NaN fails.
    if not low <= value <= high:
        raise InvalidRequestError(f"{name} must be between {low} and {high}, got {value}", field=name)


def check_token_ids(name: str, ids: Collection[int], vocab_size: int) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            raise InvalidRequestError(
                f"{name} holds token id {token}, but ids run from 0 to {vocab_size - 1}", field=name
            )


def check_fits(
    prompt_length: int, max_tokens: int | None, context_length: int, *, scoring: bool = False
) -> int:
    """Returns the output limit of a request, which is all the room left if it names none.

    A request that is `scoring` its prompt may ask for no output.
    """
    room, least = context_length - prompt_length, 0 if scoring and max_tokens == 0 else 1
    if prompt_length == 0:
        raise InvalidRequestError("the prompt is empty", reason="EMPTY_PROMPT", field="prompt")
    if room < least:
        raise ContextLengthError(context_length, prompt_length)
    if max_tokens is None:
        return room
    if max_tokens > room:
        raise ContextLengthError(context_length, prompt_length, max_tokens)
    check_range("max_tokens", max_tokens, least, room)
    return max_tokens


@dataclass(frozen=True)
class SamplingParams:
    """Everything besides the logits and the earlier tokens that decides a token.

    The defaults are the public API's. Making one checks every range.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    end_token_ids: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        if self.top_p == 0:
            raise InvalidRequestError("top_p must be above 0 and at most 1, got 0", field="top_p")
        for bias in self.logit_bias.values():
            check_range("logit_bias", bias, -100, 100)

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    def check_vocabulary(self, vocab_size: int) -> None:
        check_token_ids("logit_bias", self.logit_bias.keys(), vocab_size)
        check_token_ids("stop_token_ids", self.end_token_ids, vocab_size)
