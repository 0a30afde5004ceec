"""A request that has been checked, with every default filled in."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from foredraft.errors import InvalidRequestError
from foredraft_common.sampling_params import (
    MAX_LOGPROBS,
    SamplingParams,
    check_fits,
    check_range,
    check_token_ids,
)
from foredraft_kv.keys import adapter_scope, cache_scope
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import (
    MAX_BIASES,
    MAX_CHOICES,
    MAX_SALT_CHARACTERS,
    MAX_STOP_CHARACTERS,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKENS,
    check_count,
)
from foredraft_router.admission.tenants import ANYONE, Tenant
from foredraft_router.lora.served import ServedAdapter
from foredraft_router.outputs.formats import PLAIN, ReplyStyle

# Drawn seeds survive JSON parsers that read numbers as doubles.
_DRAWN_SEED_BITS = 53


@dataclass(frozen=True)
class ValidatedRequest:
    prompt: Sequence[int]
    params: SamplingParams
    max_tokens: int
    # Whether max_tokens is just the room in the first verifier's context.
    open_ended: bool
    stop: Sequence[str]
    choices: int
    logprobs: int | None
    speculation: generation_pb2.Speculation.ValueType
    cache_scope: bytes
    # When resuming: the tokens that the client holds, by choice.
    received: Mapping[int, Sequence[int]]
    low_priority: bool
    traceparent: str = ""
    style: ReplyStyle = PLAIN
    grammar: str = ""
    tenant: str = ""
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_string: bool = False
    # How many sequences of an equal prompt come earlier in the same list.
    repeats: int = 0
    # Of the verifier that it was checked against. Only others with the same may go on with it.
    verifier_fingerprint: str = ""
    adapter: ServedAdapter | None = None

    @property
    def prefix_scope(self) -> bytes:
        """The scope that pods keep its blocks under."""
        return adapter_scope(self.cache_scope, self.adapter.digest if self.adapter else "")

    def params_of(self, choice: int) -> SamplingParams:
        """The first choice uses the request's seed, so that `n` does not change it."""
        if (choice := choice + self.repeats) == 0:
            return self.params
        digest = hashlib.sha256(f"foredraft choice {self.params.seed} {choice}".encode()).digest()
        return replace(self.params, seed=int.from_bytes(digest[:8], "little"))


def with_one_seed(requests: Sequence[ValidatedRequest]) -> list[ValidatedRequest]:
    """For a list of prompts. A prompt that is repeated gets further samples, as with a larger `n`."""
    if len(requests) == 1:
        return list(requests)
    seen: Counter[tuple[int, ...]] = Counter()
    seeded = []
    for request in requests:
        prompt = tuple(request.prompt)
        seeded.append(replace(request, params=requests[0].params, repeats=seen[prompt]))
        seen[prompt] += request.choices
    return seeded


def _read_params(
    request: generation_pb2.GenerateRequest, model: member_pb2.DescribeResponse, defaults: Mapping[str, float]
) -> SamplingParams:
    stopping = request.stopping
    check_count("logit_bias", len(request.sampling.logit_bias), MAX_BIASES, "ids")
    check_count("stop_token_ids", len(stopping.stop_token_ids), MAX_STOP_TOKENS, "ids")
    given: dict[str, Any] = {
        **defaults,
        **{field.name: value for field, value in request.sampling.ListFields()},
    }
    given["logit_bias"] = dict(request.sampling.logit_bias)
    given.setdefault("seed", secrets.randbits(_DRAWN_SEED_BITS))
    ends = frozenset(stopping.stop_token_ids).union(() if stopping.ignore_eos else model.eos_token_ids)
    params = SamplingParams(**given, min_tokens=stopping.min_tokens, end_token_ids=ends)
    params.check_vocabulary(model.vocab_size)
    if params.min_tokens and len(ends) == model.vocab_size:
        raise InvalidRequestError("min_tokens cannot be met: every token is a stop token", field="min_tokens")
    return params


def _read_received(
    request: generation_pb2.GenerateRequest, choices: int, vocab_size: int
) -> dict[int, list[int]]:
    if request.HasField("resume") and not request.sampling.HasField("seed"):
        raise InvalidRequestError("resume needs the seed from the stream's start event", field="seed")
    received = {}
    for choice in request.resume.choices:
        if not 0 <= choice.index < choices or choice.index in received:
            raise InvalidRequestError(
                f"resume must name each of the choices 0 to {choices - 1} at most once, got {choice.index}",
                field="resume",
            )
        check_token_ids("resume", choice.token_ids, vocab_size)
        received[choice.index] = list(choice.token_ids)
    return received


def validate_request(
    request: generation_pb2.GenerateRequest,
    prompt: Sequence[int],
    model: member_pb2.DescribeResponse,
    sampling_defaults: Mapping[str, float] | None = None,
    *,
    tenant: Tenant = ANYONE,
    clamp_max_tokens: bool = False,
    max_model_len: int | None = None,
) -> ValidatedRequest:
    """With `clamp_max_tokens`, a max_tokens beyond the room in the context is lowered instead of refused."""
    stopping, context_length = request.stopping, max_model_len or model.context_length
    asked = stopping.max_tokens if stopping.HasField("max_tokens") else None
    if clamp_max_tokens and asked is not None and len(prompt) + asked > context_length:
        asked = None
    scoring = request.HasField("prompt_logprobs")
    max_tokens = check_fits(len(prompt), asked, context_length, scoring=scoring)
    check_range("prompt_logprobs", request.prompt_logprobs, 0, MAX_LOGPROBS)
    check_token_ids("token_ids", prompt, model.vocab_size)
    check_range("min_tokens", stopping.min_tokens, 0, max_tokens)
    check_count("stop", len(stopping.stop), MAX_STOP_STRINGS, "strings")
    if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stopping.stop):
        raise InvalidRequestError(
            f"each stop string needs 1 to {MAX_STOP_CHARACTERS} characters", field="stop"
        )
    choices = request.n if request.HasField("n") else 1
    check_range("n", choices, 1, MAX_CHOICES)
    check_range("logprobs", request.logprobs, 0, MAX_LOGPROBS)
    if request.speculation not in generation_pb2.Speculation.values():
        raise InvalidRequestError(f"speculation has no mode {request.speculation}", field="speculation")
    if request.priority not in generation_pb2.Priority.values():
        raise InvalidRequestError(f"priority has no level {request.priority}", field="priority")
    check_count("cache_salt", len(request.cache_salt), MAX_SALT_CHARACTERS, "characters")
    received = _read_received(request, choices, model.vocab_size)
    if not max_tokens and any(received.values()):
        raise InvalidRequestError("resume holds tokens, and max_tokens is 0", field="resume")
    return ValidatedRequest(
        prompt=prompt,
        params=_read_params(request, model, sampling_defaults or {}),
        max_tokens=max_tokens,
        low_priority=tenant.batch or request.priority == generation_pb2.PRIORITY_BATCH,
        open_ended=asked is None,
        stop=list(stopping.stop),
        choices=choices,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        speculation=request.speculation if max_tokens else generation_pb2.SPECULATION_OFF,
        cache_scope=cache_scope(tenant.name, request.cache_salt),
        received=received,
        verifier_fingerprint=model.member.fingerprint,
        tenant=tenant.name,
        # A client that holds a token has had the scores.
        prompt_logprobs=request.prompt_logprobs if scoring and not any(received.values()) else None,
        skip_special_tokens=request.skip_special_tokens or not request.HasField("skip_special_tokens"),
        include_stop_string=stopping.include_stop_string,
    )
