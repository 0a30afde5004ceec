"""The one request path, which gRPC and HTTP adapt."""

import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from typing import Any

from foredraft.errors import FingerprintMismatchError, ForedraftError, UnavailableError
from foredraft_common.sampling_params import SamplingParams, check_token_ids
from foredraft_common.switches import FEATURES
from foredraft_common.tracing import Span
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.controller import Admission, AdmittedRequest
from foredraft_router.admission.limits import (
    MAX_BODY_BYTES,
    MAX_CHOICES,
    MAX_OPEN_SEQUENCES,
    MAX_PROMPT_LOGPROBS,
    MAX_SEQUENCES,
    check_count,
)
from foredraft_router.admission.tenants import Tenant
from foredraft_router.execution.generation import Generation
from foredraft_router.execution.sequence_run import ClusterState
from foredraft_router.group import RouterGroup
from foredraft_router.inputs.preprocessor import Preprocessor
from foredraft_router.inputs.prompts import PromptEncoder
from foredraft_router.inputs.validation import ValidatedRequest, validate_request, with_one_seed
from foredraft_router.lora.admin import AdapterAdmin
from foredraft_router.lora.registry import ModelRegistry
from foredraft_router.lora.served import ServedAdapter, stream_fingerprint, verifiers_for
from foredraft_router.outputs.token_text import TokenText
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.prefix_index import Prefix
from foredraft_router.structured_output.planner import ReplyPlanner, requires_calls

_log = logging.getLogger(__name__)
_Request = generation_pb2.GenerateRequest
_TOKEN_BYTES = 4
_SAMPLING_SETTINGS = set(generation_pb2.Sampling.DESCRIPTOR.fields_by_name) - {"seed", "logit_bias"}


class Router:
    def __init__(
        self,
        models: ModelRegistry,
        adapter_admin: AdapterAdmin,
        encoder: PromptEncoder,
        planner: ReplyPlanner,
        cluster: ClusterState,
        admission: Admission,
        request_seconds: float,
        sampling_defaults: Mapping[str, float],
        max_model_len: int | None = None,
        group: RouterGroup | None = None,
    ) -> None:
        self.models = models
        self.adapter_admin = adapter_admin
        self.members = cluster.members
        self.metrics = cluster.metrics
        self.admission = admission
        self.preprocessor = Preprocessor(encoder)
        self.tokenizer = encoder.tokenizer
        self.group = group
        self.address = self.metrics_url = ""
        # Whether it has a verifier, but should not be given traffic yet.
        self.standing_by = False
        self._cluster = cluster
        self._planner = planner
        self._token_text = TokenText(encoder.tokenizer)
        self._request_seconds = request_seconds
        self._sampling_defaults = sampling_defaults
        self._max_model_len = max_model_len

    @property
    def problem(self) -> str:
        if self.admission.draining:
            return "it is draining"
        if not self.members.ready:
            return "no verifier is ready"
        try:
            self._verifiers()
        except UnavailableError as error:
            return str(error)
        return ""

    @property
    def context_length(self) -> int | None:
        """What any verifier in use can hold. None while that is unknown."""
        if self._max_model_len or not self.members.ready:
            return self._max_model_len
        return min(peer.description.context_length for peer in self._verifiers())

    def _verifiers(self) -> list[Peer]:
        """The ready ones that can hold --max-model-len. There is at least one."""
        ready = self.members.ready_verifiers()
        if not (wanted := self._max_model_len):
            return ready
        if not (fitting := [peer for peer in ready if peer.description.context_length >= wanted]):
            most = max(peer.description.context_length for peer in ready)
            raise UnavailableError(
                f"--max-model-len is {wanted}, but no verifier holds more than {most} tokens: lower it, or "
                "give the verifiers a larger --kv-cache-tokens",
                reason="NO_VERIFIER",
            )
        return fitting

    @asynccontextmanager
    async def generate(
        self,
        requests: Sequence[_Request],
        call: AdmittedRequest,
        seconds: float | None = None,
        *,
        clamp_max_tokens: bool = False,
        reports_accepted: bool = False,
    ) -> AsyncIterator[Generation]:
        """Checks and starts requests that differ only in their prompts, as one.

        Leaving the context cancels whatever is left of them. With `clamp_max_tokens`, a max_tokens beyond the
        room in the context is lowered instead of refused.
        """
        caller, tenant = call.caller, call.tenant
        generation, outcome, span = None, "cancelled", Span("generate", caller.traceparent)
        try:
            model, adapter = self.models.resolve(requests[0].model, tenant)
            validators = await self._prepare(requests, call, adapter, clamp_max_tokens, span)
            first, verifier, prefix = self._place(requests[0], adapter, validators[0])
            validated = with_one_seed([first, *(validate_for(verifier) for validate_for in validators[1:])])
            scores = sum(
                len(one.prompt) * (1 + one.prompt_logprobs)
                for one in validated
                if one.prompt_logprobs is not None
            )
            check_count("prompt_logprobs", scores, MAX_PROMPT_LOGPROBS, "tokens and alternatives")
            # A long list runs a part at a time. Batch work may fill only half of a verifier's queue.
            max_concurrent = min(
                MAX_OPEN_SEQUENCES, self.admission.capacity // (2 if first.low_priority else 1)
            )
            self.admission.reserve(
                call, min(len(validated) * first.choices, max(max_concurrent, first.choices))
            )
            start = generation_pb2.StreamStart(
                request_id=caller.request_id,
                model=model,
                seed=first.params.seed,
                fingerprint=stream_fingerprint(verifier, adapter),
            )
            run = Generation(
                validated, start, self._token_text, self._cluster, reports_accepted=reports_accepted
            )
            limit = self._request_seconds if seconds is None else min(seconds, self._request_seconds)
            with closing(run):
                await run.admit(verifier, prefix, limit, call.sequences)
                generation, prompt_tokens = run, run.usage.prompt_tokens
                self.metrics.count_tokens(tenant.name, "prompt", prompt_tokens)
                facts: dict[str, object] = {"tenant": tenant.name, "prompt_tokens": prompt_tokens}
                if adapter:
                    self.metrics.count_adapter_request(model, self.admission.tenants.limit_of(model))
                    facts["adapter"] = model
                _log.info("request started", extra=caller.facts(**facts))
                yield run
        except ForedraftError as error:
            outcome = error.reason.lower()
            raise
        finally:
            if generation:
                outcome = self._record_end(generation, call, outcome)
            if generation or outcome == "cancelled":
                call.outcome = outcome
            span.end(outcome=outcome, tenant=tenant.name, request_id=caller.request_id)

    async def _prepare(
        self,
        requests: Sequence[_Request],
        call: AdmittedRequest,
        adapter: ServedAdapter | None,
        clamp_max_tokens: bool,
        span: Span,
    ) -> list[Callable[[Peer], ValidatedRequest]]:
        """For each prompt, a function that checks it against a verifier, and fills in the defaults."""
        first, tenant = requests[0], call.tenant
        check_count("prompt", len(requests) * min(first.n or 1, MAX_CHOICES), MAX_SEQUENCES, "choices in all")
        longest = max(peer.description.context_length for peer in self._verifiers())
        prompts = await self.preprocessor.prompts(requests, tenant.name, self._max_model_len or longest)
        style, grammar = self._planner.style(first, prompts[0]), ""
        if first.HasField("output_format") or requires_calls(first.chat):
            model = self.members.ready_verifiers()[0].description
            grammar = await self._planner.grammar(first, style, model, tenant.name)

        def validate_for(prompt: list[int], peer: Peer) -> ValidatedRequest:
            validated = validate_request(
                first,
                prompt,
                peer.description,
                self._sampling_defaults,
                tenant=tenant,
                clamp_max_tokens=clamp_max_tokens,
                max_model_len=self._max_model_len,
            )
            return replace(
                validated, style=style, grammar=grammar, adapter=adapter, traceparent=span.traceparent
            )

        return [partial(validate_for, prompt) for prompt in prompts]

    def _place(
        self,
        request: _Request,
        adapter: ServedAdapter | None,
        validate_for: Callable[[Peer], ValidatedRequest],
    ) -> tuple[ValidatedRequest, Peer, Prefix]:
        fingerprint, placement = request.resume.fingerprint, self._cluster.placement
        candidates = verifiers_for(adapter, self._verifiers())
        if fingerprint:
            candidates = [peer for peer in candidates if stream_fingerprint(peer, adapter) == fingerprint]
        if not candidates:
            weights = f" with the weights that {adapter.name!r} has now" if adapter else ""
            raise FingerprintMismatchError(
                f"no ready verifier has the fingerprint {fingerprint[:64]!r}{weights}"
            )
        # The roomiest has the last word on what is too long, and it checks the ids before they are hashed.
        roomiest = max(candidates, key=lambda peer: peer.description.context_length)
        validated = validate_for(roomiest)
        prompt = validated.prompt
        length = len(prompt) + validated.max_tokens
        prefix = Prefix([*prompt, *validated.received.get(0, ())], validated.prefix_scope)
        needed = length if request.stopping.HasField("max_tokens") else prefix.length + 1
        fitting = [peer for peer in candidates if peer.description.context_length >= needed]
        verifier = placement.best(fitting or [roomiest], prefix, adapter)
        if verifier is not roomiest:
            validated = validate_for(verifier)
        prefill_verifier = placement.prefill_verifier(
            verifier, prefix, len(prompt) + validated.max_tokens, adapter
        )
        return validated, prefill_verifier or verifier, prefix

    def _record_end(self, generation: Generation, call: AdmittedRequest, outcome: str) -> str:
        arrived, tokens = call.caller.arrived, generation.generated_tokens
        seconds = time.monotonic() - arrived
        if tokens:
            self.metrics.count_tokens(call.tenant.name, "completion", tokens)
            self.metrics.count_tokens(call.tenant.name, "cached", generation.usage.cached_tokens)
            self.metrics.first_token_seconds.observe(generation.first_token_at - arrived)
        if tokens > 1:
            self.metrics.token_seconds.observe(
                (generation.last_token_at - generation.first_token_at) / (tokens - 1)
            )
        if generation.is_finished:
            self.metrics.request_seconds.observe(seconds)
            outcome = "ok"
        elif generation.failure:
            outcome = generation.failure.reason.lower()
        facts = call.caller.facts(outcome=outcome, tokens=tokens, seconds=round(seconds, 3))
        _log.info("request ended", extra=facts)
        return outcome

    async def tokenize(
        self, request: _Request | generation_pb2.TokenizeRequest, call: AdmittedRequest
    ) -> list[int]:
        self.models.resolve(request.model, call.tenant)
        return await self.preprocessor.tokenize(request, call.tenant.name)

    async def detokenize(self, model: str, tokens: Sequence[int], call: AdmittedRequest) -> str:
        self.models.resolve(model, call.tenant)
        # A model's table may be padded beyond the tokenizer's ids, and it can generate those too.
        padded = max((peer.description.vocab_size for peer in self.members.verifiers), default=0)

        def decode() -> str:
            check_token_ids("tokens", tokens, max(padded, self.tokenizer.get_vocab_size()))
            spell = self.tokenizer.id_to_token
            size = sum(count * len(spell(token) or "") for token, count in Counter(tokens).items())
            check_count("tokens", size, MAX_BODY_BYTES, "bytes of text")
            # Unlike `decode`, the batch call lets other threads run.
            text: str = self.tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
            return text

        return await self.preprocessor.run(call.tenant.name, _TOKEN_BYTES * len(tokens), decode)

    def model_info(self, model: str, tenant: Tenant) -> generation_pb2.GetModelInfoResponse:
        (name, adapter), neutral = self.models.resolve(model, tenant), SamplingParams()
        defaults: dict[str, Any] = {
            key: self._sampling_defaults.get(key, getattr(neutral, key)) for key in _SAMPLING_SETTINGS
        }
        verifiers = verifiers_for(adapter, self.members.ready_verifiers())
        return generation_pb2.GetModelInfoResponse(
            model=name,
            names=[name] if adapter else self.models.names,
            adapters=[one.name for one in self.models.adapters(tenant)],
            default_sampling=generation_pb2.Sampling(**defaults),
            context_length=self.context_length or 0,
            vocab_size=verifiers[0].description.vocab_size,
            eos_token_ids=verifiers[0].description.eos_token_ids,
            fingerprints=sorted({stream_fingerprint(peer, adapter) for peer in verifiers}),
        )

    def to_member(self) -> generation_pb2.Member:
        return generation_pb2.Member(
            role=generation_pb2.ROLE_ROUTER,
            address=self.address,
            pid=os.getpid(),
            ready=not self.problem,
            running=self.admission.running,
            model=self.models.names[0],
            problem=self.problem,
            metrics_url=self.metrics_url,
        )

    async def status(self) -> generation_pb2.GetClusterStatusResponse:
        others = await self.group.others(self.to_member()) if self.group else []
        await self.members.refresh()
        own = self.to_member()
        members = [own, *others, *(peer.to_member() for peer in self.members.peers)]
        off = [feature for feature in FEATURES if not self.members.switches.is_on(feature)]
        return generation_pb2.GetClusterStatusResponse(ready=own.ready, members=members, switched_off=off)
