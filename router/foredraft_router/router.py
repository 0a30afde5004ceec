"""The one request path, which gRPC and HTTP adapt."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from foredraft import rpc
from foredraft.errors import (
    FingerprintMismatchError,
    ForedraftError,
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
)
from foredraft.rules import check_fits
from foredraft.switches import FEATURES
from foredraft.telemetry import about, gauge
from foredraft.tracing import Span
from foredraft_proto.v1 import generation_pb2
from foredraft_router.caller import Caller
from foredraft_router.generation import Generation
from foredraft_router.job import Job, read_job
from foredraft_router.journey import Fleet
from foredraft_router.peer import Peer
from foredraft_router.prefix_index import Prefix
from foredraft_router.prompts import PromptEncoder
from foredraft_router.replies.formats import ReplyStyle
from foredraft_router.replies.planner import ReplyPlanner, requires_calls
from foredraft_router.tenants import Tenant, Tenants
from foredraft_router.token_text import TokenText

_log = logging.getLogger(__name__)


class Router:
    def __init__(
        self,
        model: str,
        encoder: PromptEncoder,
        planner: ReplyPlanner,
        fleet: Fleet,
        tenants: Tenants,
        request_seconds: float,
    ) -> None:
        self.model = model
        self.members = fleet.members
        self.metrics = fleet.metrics
        self.url = ""
        self.running = 0
        self.tenants = tenants
        self.draining = False
        # Whether it has a verifier, but should not be given traffic yet.
        self.standing_by = False
        self._running_by_tenant: Counter[str] = Counter()
        self._fleet = fleet
        self._encoder = encoder
        self._planner = planner
        self._token_text = TokenText(encoder.tokenizer)
        self._request_seconds = request_seconds
        gauge(self.metrics.registry, "foredraft_open_requests", "Requests under way.", lambda: self.running)
        gauge(self.metrics.registry, "foredraft_draining", "1 after SIGTERM.", lambda: self.draining)

    @property
    def problem(self) -> str:
        return "it is draining" if self.draining else "" if self.members.ready else "no verifier is ready"

    @asynccontextmanager
    async def generate(
        self,
        request: generation_pb2.GenerateRequest,
        caller: Caller,
        seconds: float | None = None,
        *,
        clamp: bool = False,
    ) -> AsyncIterator[Generation]:
        """Checks and admits a request. Leaving the context cancels whatever is left of it.

        With `clamp`, a max_tokens beyond the room in the context is lowered instead of refused.
        """
        arrived, generation, outcome, tenant = time.monotonic(), None, "cancelled", caller.tenant
        span = Span("generate", caller.traceparent)
        self.running += 1
        self._running_by_tenant[tenant.name] += 1
        try:
            self._check_room(tenant)
            prompt, style, grammar = await self._prepare(request, tenant)

            def job_for(peer: Peer) -> Job:
                job = read_job(request, prompt, peer.description, tenant=tenant, clamp=clamp)
                return replace(job, style=style, grammar=grammar, traceparent=span.traceparent)

            generation, verifier, prefix = self._place(request, job_for, bool(grammar))
            limit = self._request_seconds if seconds is None else min(seconds, self._request_seconds)
            await generation.admit(verifier, prefix, limit)
            self.metrics.tokens.labels(tenant.name, "prompt").inc(len(prompt))
            facts = about(generation.start.request_id, tenant=tenant.name, prompt_tokens=len(prompt))
            _log.info("request started", extra=facts)
            yield generation
        except ForedraftError as error:
            outcome = error.reason.lower()
            raise
        finally:
            self.running -= 1
            self._running_by_tenant[tenant.name] -= 1
            if generation:
                generation.close()
                outcome = self._record_end(generation, tenant, arrived, outcome)
            self.metrics.requests.labels(outcome).inc()
            span.end(
                outcome=outcome,
                tenant=tenant.name,
                request_id=generation.start.request_id if generation else "",
            )

    def _check_room(self, tenant: Tenant) -> None:
        if self.draining:
            raise UnavailableError("this router is draining", reason="DRAINING")
        if tenant.max_requests and self._running_by_tenant[tenant.name] > tenant.max_requests:
            raise OverloadedError(
                f"the tenant {tenant.name} already has its limit of {tenant.max_requests} requests under way",
                reason="TENANT_LIMIT",
            )

    async def _prepare(
        self, request: generation_pb2.GenerateRequest, tenant: Tenant
    ) -> tuple[list[int], ReplyStyle, str]:
        """Returns the prompt, the style of its answers, and their grammar."""
        if request.HasField("token_ids"):
            self.check_model(request.model)
            # Before the ids become Python's integers, which take ten times the room.
            ready = self.members.ready_verifiers()
            check_fits(len(request.token_ids.ids), None, max(one.description.context_length for one in ready))
            prompt = list(request.token_ids.ids)
        else:
            contexts = (peer.description.context_length for peer in self.members.verifiers)
            prompt = await self._tokenize(request, max(contexts, default=0) or None)
        style, grammar = self._planner.style(request, prompt), ""
        if request.HasField("output_format") or requires_calls(request.chat):
            model = self.members.ready_verifiers()[0].description
            grammar = await self._planner.grammar(request, style, model, tenant.name)
        return prompt, style, grammar

    def _place(
        self, request: generation_pb2.GenerateRequest, job_for: Callable[[Peer], Job], grammar: bool
    ) -> tuple[Generation, Peer, Prefix]:
        fingerprint, placement = request.resume.fingerprint, self._fleet.placement
        candidates = [
            peer for peer in self.members.ready_verifiers() if fingerprint in ("", peer.fingerprint)
        ]
        if not candidates:
            raise FingerprintMismatchError(f"no ready verifier has the fingerprint {fingerprint[:64]!r}")
        if grammar:
            able = [
                one for one in candidates if one.description.versions.newest >= rpc.GRAMMAR_VERSIONS.oldest
            ]
            candidates = able or candidates
        # The roomiest has the last word on what is too long, and it checks the ids before they are hashed.
        roomiest = max(candidates, key=lambda peer: peer.description.context_length)
        job = job_for(roomiest)
        prompt = job.prompt
        length = len(prompt) + job.max_tokens
        prefix = Prefix([*prompt, *job.received.get(0, ())], job.cache_scope)
        needed = length if request.stopping.HasField("max_tokens") else prefix.length + 1
        fitting = [peer for peer in candidates if peer.description.context_length >= needed]
        verifier = placement.best(fitting or [roomiest], prefix)
        if verifier is not roomiest:
            job = job_for(verifier)
        reader = placement.prefill_verifier(verifier, prefix, len(prompt) + job.max_tokens)
        generation = Generation(job, self.model, self._token_text, self._fleet, verifier.fingerprint)
        return generation, reader or verifier, prefix

    def _record_end(self, generation: Generation, tenant: Tenant, arrived: float, outcome: str) -> str:
        seconds, tokens = time.monotonic() - arrived, generation.generated_tokens
        if tokens:
            self.metrics.tokens.labels(tenant.name, "completion").inc(tokens)
            self.metrics.tokens.labels(tenant.name, "cached").inc(generation.usage.cached_tokens)
            self.metrics.first_token_seconds.observe(generation.first_token_at - arrived)
        if tokens > 1:
            self.metrics.token_seconds.observe(
                (generation.last_token_at - generation.first_token_at) / (tokens - 1)
            )
        if generation.is_whole:
            self.metrics.request_seconds.observe(seconds)
            outcome = "ok"
        elif generation.failure:
            outcome = generation.failure.reason.lower()
        facts = about(generation.start.request_id, outcome=outcome, tokens=tokens, seconds=round(seconds, 3))
        _log.info("request ended", extra=facts)
        return outcome

    async def tokenize(
        self, request: generation_pb2.GenerateRequest | generation_pb2.TokenizeRequest, caller: Caller
    ) -> list[int]:
        self._running_by_tenant[caller.tenant.name] += 1
        try:
            self._check_room(caller.tenant)
            return await self._tokenize(request)
        finally:
            self._running_by_tenant[caller.tenant.name] -= 1

    async def _tokenize(
        self,
        request: generation_pb2.GenerateRequest | generation_pb2.TokenizeRequest,
        context_length: int | None = None,
    ) -> list[int]:
        self.check_model(request.model)
        # In a thread, so that a long prompt stalls no stream.
        if request.HasField("chat"):
            return await asyncio.to_thread(self._encoder.encode_chat, request.chat, context_length)
        return await asyncio.to_thread(self._encoder.encode_text, request.text, context_length)

    def model_info(self, model: str) -> generation_pb2.GetModelInfoResponse:
        self.check_model(model)
        descriptions = [peer.description for peer in self.members.ready_verifiers()]
        return generation_pb2.GetModelInfoResponse(
            model=self.model,
            context_length=min(one.context_length for one in descriptions),
            vocab_size=descriptions[0].vocab_size,
            eos_token_ids=descriptions[0].eos_token_ids,
            fingerprints=sorted({one.member.fingerprint for one in descriptions}),
        )

    async def status(self, own_address: str) -> generation_pb2.GetClusterStatusResponse:
        await self.members.refresh()
        ready = not self.problem
        own = generation_pb2.Member(
            role=generation_pb2.ROLE_ROUTER,
            address=own_address,
            pid=os.getpid(),
            ready=ready,
            running=self.running,
            model=self.model,
            problem=self.problem,
            metrics_url=f"{self.url}/metrics",
        )
        members = [own, *(peer.to_member() for peer in self.members.peers)]
        off = [feature for feature in FEATURES if not self.members.switches.is_on(feature)]
        return generation_pb2.GetClusterStatusResponse(ready=ready, members=members, switched_off=off)

    def check_model(self, model: str) -> None:
        if model not in ("", self.model):
            raise ModelNotFoundError(
                f"unknown model {model[:200]!r}: this cluster serves {self.model!r}", field="model"
            )
